"""A read-only view of a run's directory. The input paths of its experiment need not exist on this machine."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pyarrow.fs import FileSelector

from mcbert_ray.checkpoints.index import get_replica_seeds
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.stored import parse_stored_experiment
from mcbert_ray.config.sweep import SweepConfig
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import MissingFileError, StoragePath
from mcbert_ray.storage.run_layout import CURVE_NAME, TASK_RECORD_NAME, RunLayout
from mcbert_ray.tasks.store import TaskRecord, read_encoded_records, read_task_record

CurveRecord = dict[str, Any]  # the content of a replica's curve.json


@dataclass(frozen=True)
class StoredRun:
    directory: StoragePath
    experiment_record: dict[str, Any]  # the content of experiment.json

    @classmethod
    def from_directory(cls, directory: StoragePath) -> Self:
        """Return the run in `directory`, or raise `McbertError` if experiment.json is missing."""
        experiment_file = RunLayout(directory).experiment_file
        try:
            return cls(directory, experiment_file.read_record())
        except MissingFileError:
            raise McbertError(
                f"{directory} has no {experiment_file.name}. Pass a run directory: <storage>/<name>."
            ) from None

    @cached_property
    def experiment(self) -> Experiment:
        """The most recently stored experiment. Take paths from `layout`, since the run may have moved."""
        return parse_stored_experiment(self.experiment_record["experiment"])

    @property
    def layout(self) -> RunLayout:
        return RunLayout(self.directory)

    @property
    def sweep_config(self) -> SweepConfig:
        """The `sweep` section, which exists in every run that has trials."""
        assert self.experiment.sweep
        return self.experiment.sweep

    @property
    def task_names(self) -> list[str]:
        return [task.name for task in self.sweep_config.tasks] if self.experiment.sweep else []

    @property
    def is_synthetic(self) -> bool:
        return bool(self.experiment_record["synthetic"])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the experiment and of the trial files' sizes and modification times, not contents."""
        directory = self.layout.trials_directory
        selector = FileSelector(directory.path, allow_not_found=True, recursive=True)
        file_infos = directory.call_with_retry("list", lambda filesystem: filesystem.get_file_info(selector))
        metadata_by_path = {
            file_info.path.removeprefix(directory.path): [file_info.size, file_info.mtime_ns]
            for file_info in file_infos
            if file_info.is_file
        }
        return compute_fingerprint([self.experiment_record, metadata_by_path])

    @cached_property
    def device_hours(self) -> dict[str, float]:
        """The device-hours per device type, including startup and work repeated after failures."""
        status_file = self.layout.status_file
        return status_file.read_record()["hours"] if status_file.exists() else {}

    @cached_property
    def task_records(self) -> dict[str, TaskRecord]:
        """The record of each stored task, by task name."""
        return {
            task: read_task_record(self.directory, task)
            for task in self.task_names
            if (self.layout.get_task_directory(task) / TASK_RECORD_NAME).exists()
        }

    @cached_property
    def truncated_counts(self) -> dict[str, int]:
        """By stored task, the highest number of examples that any model's tokenizer truncated."""
        counts_by_task = {}
        for task in self.task_records:
            records = read_encoded_records(self.directory, task)
            counts_by_task[task] = max(
                (record.train_truncated + record.dev_truncated for record in records), default=0
            )
        return counts_by_task

    @cached_property
    def pretrain_curves(self) -> dict[str, dict[int, CurveRecord]]:
        """The pre-training curve of each replica that has started, by model and pre-training seed."""
        curves: dict[str, dict[int, CurveRecord]] = {}
        for model in self.experiment.trained_models:
            for replica_name, seed in get_replica_seeds(self.experiment, model).items():
                curve_file = self.layout.get_pretraining_directory(replica_name) / CURVE_NAME
                if curve_file.exists():
                    curves.setdefault(model, {})[seed] = curve_file.read_record()
        return curves
