"""Records the settings, corpus and initial weights of a model's stored files. Needs neither torch nor Ray.

The settings record is stored three times: in pretraining/<replica>/, beside the resume states, and in each
checkpoint.json. Every copy must agree with the experiment, and missing copies are restored from any copy.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET, TRIAL_FILE_PATTERN, get_replica_seeds
from mcbert_ray.checkpoints.pretrained import compute_model_identity
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.stored import read_stored_experiment
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.settings_record import build_settings_record, drop_replaced_size
from mcbert_ray.storage.fingerprint import validate_settings_unchanged
from mcbert_ray.storage.path import CorruptedFileError, MissingFileError, StoragePath
from mcbert_ray.storage.run_layout import (
    CHECKPOINT_RECORD_NAME,
    RESUME_DIRECTORY_NAME,
    SETTINGS_NAME,
    RunLayout,
)

type Record = dict[str, Any]


@dataclass(frozen=True)
class Replica:
    """One pre-training seed of one model."""

    experiment: Experiment
    model_name: str
    name: str
    seed: int

    @cached_property
    def artifact_files(self) -> list[StoragePath]:
        """The resume state and checkpoint record files, or if none exists, the checkpoints' trial files."""
        state_files = [
            file for file in self._resume_directory.list_files() if file.name.endswith(".safetensors")
        ]
        if files := state_files + self._checkpoint_record_files:
            return files
        trials_directory = self.experiment.layout.trials_directory / self.model_name / f"seed{self.seed}"
        files = trials_directory.list_files(recursive=True)
        return [
            file
            for file in files
            if TRIAL_FILE_PATTERN.fullmatch(file.name) and file.parent.parent.name != PUBLISHED_BUDGET
        ]

    def validate_records(self, corpus_fingerprint: str | None) -> None:
        """Raise if `artifact_files` came from different settings, initial weights or a different corpus.

        `corpus_fingerprint` is None until the corpus is prepared.
        """
        if not self.artifact_files:
            return
        settings, model_key = self.experiment.trained_models[self.model_name], f"models.{self.model_name}"
        for directory, record in (self._read_records() or self._recover_record(corpus_fingerprint)).items():
            validate_settings_unchanged(
                drop_replaced_size(record["settings"]),
                build_settings_record(settings, self.seed),
                model_key,
                directory,
            )
            if corpus_fingerprint not in (None, record["corpus"]):
                raise McbertError(
                    f"corpus: {directory} was trained on another corpus: its fingerprint is "
                    f"{record['corpus']}, not {corpus_fingerprint}. Restore that corpus or its settings and "
                    "sources, or give the model or the experiment a new name."
                )
            if stored_identity := record.get("init_from_identity"):
                validate_settings_unchanged(
                    {"init_from": stored_identity},
                    {"init_from": self._init_from_identity},
                    model_key,
                    directory,
                )

    def write_records(self, corpus_fingerprint: str) -> None:
        """Write the settings record's missing copies, or all copies if `artifact_files` is empty.

        Call `validate_records` first.
        """
        records = self._read_records() if self.artifact_files else {}
        settings_record = build_settings_record(self.experiment.trained_models[self.model_name], self.seed)
        record: Record = {"settings": settings_record, "corpus": corpus_fingerprint}
        if records:
            record = next(iter(records.values()))
        elif self._init_from_identity:
            record["init_from_identity"] = self._init_from_identity
        if not self.artifact_files:  # an attempt that saved no state may have left stale metrics
            self._directory.delete_matching_files(r"curve\.json|events\.out\.tfevents\.[\d.]+\.mcbert")
        for directory in self._record_directories:
            if directory not in records:
                (directory / SETTINGS_NAME).write_record(record)

    @property
    def _directory(self) -> StoragePath:
        return self.experiment.layout.get_pretraining_directory(self.name)

    @property
    def _resume_directory(self) -> StoragePath:
        return self._directory / RESUME_DIRECTORY_NAME

    @property
    def _record_directories(self) -> tuple[StoragePath, StoragePath]:
        return self._directory, self._resume_directory

    @cached_property
    def _checkpoint_record_files(self) -> list[StoragePath]:
        files = self.experiment.layout.get_replica_checkpoints_directory(self.name).list_files(recursive=True)
        return [
            file
            for file in files
            if file.name == CHECKPOINT_RECORD_NAME and file.parent.name != PUBLISHED_BUDGET
        ]

    @cached_property
    def _init_from_identity(self) -> str | None:
        if not (init_from := self.experiment.trained_models[self.model_name].init_from):
            return None
        record_file = (
            self.experiment.layout.get_initial_model_directory(self.model_name) / CHECKPOINT_RECORD_NAME
        )
        if record_file.exists():
            return str(record_file.read_record()["settings"]["init_from"])
        return compute_model_identity(init_from)

    def _read_records(self) -> dict[StoragePath, Record]:
        """Return the readable copies of the settings record, by directory."""
        records = {}
        for directory in self._record_directories:
            with suppress(MissingFileError, CorruptedFileError):
                records[directory] = (directory / SETTINGS_NAME).read_record()
        return records | {
            file.parent: file.read_record()["settings"] for file in self._checkpoint_record_files
        }

    def _recover_record(self, corpus_fingerprint: str | None) -> dict[StoragePath, Record]:
        """Return the record by directory, from experiment.json, which stores no input fingerprints."""
        stored_experiment = read_stored_experiment(self.experiment.run)
        settings = stored_experiment.trained_models.get(self.model_name) if stored_experiment else None
        artifact_directory = self.artifact_files[0].parent
        if not corpus_fingerprint or not settings or settings.objective.endswith(".py"):
            raise McbertError(
                f"models.{self.model_name}: {self._directory / SETTINGS_NAME} is missing or corrupted, and "
                f"no other file shows which settings produced {artifact_directory}. Restore the file from a "
                "backup, or give the model a new name."
            )
        seed = self.seed if self.name != self.model_name else settings.seed
        return {
            artifact_directory: {
                "settings": build_settings_record(settings, seed),
                "corpus": corpus_fingerprint,
            }
        }


def list_replicas(experiment: Experiment) -> list[Replica]:
    return [
        Replica(experiment, model_name, replica_name, seed)
        for model_name in experiment.trained_models
        for replica_name, seed in get_replica_seeds(experiment, model_name).items()
    ]


def read_corpus_fingerprint(layout: RunLayout) -> str | None:
    """Return the corpus's fingerprint, or None if the corpus is not prepared."""
    return (
        Manifest.from_directory(layout.corpus_directory).fingerprint
        if layout.manifest_file.exists()
        else None
    )
