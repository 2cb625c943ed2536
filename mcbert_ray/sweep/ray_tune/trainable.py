"""The Tune trainable: an actor that runs consecutive trials, and stores the result of each."""

import traceback
from dataclasses import dataclass, replace
from typing import Any

from ray import tune

from mcbert_ray.errors import DeviceError, get_first_line
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.sweep.ray_tune.gpu_engine import GpuEngineClient, TrialRunner, TrialRunnerSpec
from mcbert_ray.sweep.store import write_trial
from mcbert_ray.sweep.trial_logs import write_trial_logs
from mcbert_ray.sweep.trials import Trial

SPEC_KEY = "spec"  # the key of the `TrialSpec` or `StartupSpec` in the trainable's `config`


def create_trial_runner(device_type: str, use_cuda_graphs: bool) -> TrialRunner:
    """Return the default `TrialRunner` for `device_type`. Only the calling process imports torch."""
    import torch

    from mcbert_ray.finetune.scheduler import TrialScheduler
    from mcbert_ray.finetune.trainer import FineTuner

    torch.set_num_threads(1)
    return TrialScheduler(FineTuner("cuda", use_cuda_graphs)) if device_type == "GPU" else FineTuner("cpu")


@dataclass(frozen=True)
class StartupSpec:
    """A new actor's first task: create its `TrialRunner`, and report the memory of its GPU."""

    runner_spec: TrialRunnerSpec
    previous_failure_count: int  # the number of consecutive failed startups before this startup


@dataclass(frozen=True)
class TrialSpec:
    trial: Trial
    run: StoragePath
    checkpoint_directory: StoragePath
    encoded_directory: StoragePath


class FinetuneTrainable(tune.Trainable):
    _runner: TrialRunner

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        """Run the spec in `config`, and return a result with the key `done` and these keys:

        - after a `StartupSpec`: `gpu_bytes`;
        - after a `TrialSpec`: `trial` and, unless it failed, `backends` and `warnings`;
        - if the trial could not be stored: only `storage_error`.
        """
        spec: TrialSpec | StartupSpec = self.config[SPEC_KEY]
        if isinstance(spec, StartupSpec):
            client = GpuEngineClient(spec.runner_spec) if spec.runner_spec.device_type == "GPU" else None
            self._runner = client or spec.runner_spec.create_runner()
            return {"gpu_bytes": client.gpu_bytes if client else 0, "done": True}
        try:
            return self._run_trial(spec) | {"done": True}
        except StorageError as error:  # fatal, since later results could not be stored either
            return {"storage_error": str(error), "done": True}

    def _run_trial(self, spec: TrialSpec) -> dict[str, Any]:
        try:
            finetune_result = self._runner.run_to_completion(
                spec.checkpoint_directory, spec.encoded_directory, spec.trial.settings
            )
        except DeviceError:
            raise  # counts as an actor failure, after which the trial is retried
        except Exception as error:
            return {"trial": write_failed_trial(spec, get_first_line(error), traceback.format_exc())}
        trial = replace(
            spec.trial,
            status="done",
            scores=tuple(finetune_result.scores),
            diverged=finetune_result.diverged,
            seconds=finetune_result.elapsed_seconds,
        )
        write_trial_logs(spec.run, trial)  # before `write_trial`, so that a stored trial always has logs
        write_trial(spec.run, trial, finetune_result.predictions)
        return {
            "trial": trial,
            "backends": finetune_result.backend_summary,
            "warnings": finetune_result.warnings,
        }


def write_failed_trial(spec: TrialSpec, message: str, traceback_text: str) -> Trial:
    """Store and return `spec.trial` as failed with `message`. Write `traceback_text` to its error file."""
    trial = replace(spec.trial, status="failed", error=message)
    write_trial_logs(spec.run, trial, traceback_text)
    write_trial(spec.run, trial)
    return trial
