"""The server process that runs all the trials on one GPU, and its client in each Tune actor on that GPU."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from mcbert_ray.config.sweep import MAX_RUNS_PER_GPU
from mcbert_ray.errors import DeviceError
from mcbert_ray.finetune.hyperparameters import FinetuneResult, Hyperparameters
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.training.compile_cache import CompileCache

SERVER_GPU_FRACTION = 0.25
CLIENT_GPU_FRACTION = 0.5 / MAX_RUNS_PER_GPU
EXIT_DELAY_SECONDS = 0.5  # lets the server send its `DeviceError` replies before it exits


class TrialRunner(Protocol):
    """Fine-tunes a checkpoint on a tokenized task. On a GPU, several threads call `run` concurrently."""

    def run_to_completion(
        self,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
        /,
    ) -> FinetuneResult: ...


type TrialRunnerFactory = Callable[[str, bool], TrialRunner]  # takes `device_type` and `use_cuda_graphs`


@dataclass(frozen=True)
class TrialRunnerSpec:
    runner_factory: TrialRunnerFactory
    device_type: str  # CPU or GPU
    use_cuda_graphs: bool
    compile_cache: CompileCache | None  # None if `device_type` is CPU

    def create_runner(self) -> TrialRunner:
        return self.runner_factory(self.device_type, self.use_cuda_graphs)


class GpuEngineServer:
    """A Ray actor. Every call passes the spec, from which a restarted server recreates its runner."""

    def __init__(self) -> None:
        # With expandable segments, CUDA graphs of growing sizes can reuse each other's memory.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        self._lock = threading.Lock()
        self._runner: TrialRunner | None = None
        self._compile_cache: CompileCache | None = None

    def start_runner(self, spec: TrialRunnerSpec) -> int:
        """Create the runner from `spec` if none exists, and return the GPU's memory in bytes."""
        import torch

        with self._lock:
            device_properties = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
            if self._runner is None:
                if device_properties and spec.compile_cache:
                    self._compile_cache = spec.compile_cache
                    self._compile_cache.restore_kernels(device_properties.name)
                self._runner = spec.create_runner()
        return device_properties.total_memory if device_properties else 0

    def run_trial(
        self,
        spec: TrialRunnerSpec,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
    ) -> FinetuneResult:
        self.start_runner(spec)
        assert self._runner is not None
        try:
            finetune_result = self._runner.run_to_completion(
                checkpoint_directory, encoded_directory, hyperparameters
            )
        except DeviceError:  # only a new process can use the GPU again
            threading.Timer(EXIT_DELAY_SECONDS, os._exit, [1]).start()
            raise
        if self._compile_cache:
            self._compile_cache.save_kernels()
        return finetune_result


def launch_engine_server(placement_group: PlacementGroup) -> Any:
    """Start the server on the GPU of `placement_group`, and return its actor handle.

    The server exits when the handle is deleted or `placement_group` is removed.
    """
    actor_options = {
        "name": _get_server_name(placement_group),
        "num_cpus": 0,
        "num_gpus": SERVER_GPU_FRACTION,
        "max_concurrency": 2 * MAX_RUNS_PER_GPU,
        "max_restarts": -1,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(placement_group),
    }
    return ray.remote(GpuEngineServer).options(**actor_options).remote()


class GpuEngineClient:
    """The `TrialRunner` of a Tune actor on a GPU. It needs neither torch nor a CUDA context."""

    def __init__(self, spec: TrialRunnerSpec) -> None:
        placement_group = ray.util.get_current_placement_group()
        assert placement_group is not None
        self._spec = spec
        self._server: Any = ray.get_actor(_get_server_name(placement_group))
        self.gpu_bytes: Any = ray.get(self._server.start_runner.options(max_task_retries=5).remote(spec))

    def run_to_completion(
        self,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
    ) -> FinetuneResult:
        """Run one trial on the server, and return its result or re-raise its error.

        Raise `DeviceError` if the server process died.
        """
        try:
            finetune_result: FinetuneResult = ray.get(
                self._server.run_trial.remote(
                    self._spec, checkpoint_directory, encoded_directory, hyperparameters
                )
            )
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise DeviceError(f"the GPU engine server process died: {error}") from error
        return finetune_result


def _get_server_name(placement_group: PlacementGroup) -> str:
    return f"mcbert-gpu-engine-{placement_group.id.hex()}"
