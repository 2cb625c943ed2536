"""The Ray Train worker's entry point. It imports torch lazily, since Ray's controller loads this module."""

import re
import tempfile
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import pyarrow as pa
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero

from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.pretrain.callback import TrainerCallback, TrainerControl, TrainingStatus
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.ray_train.coordinator import CoordinatorHandle, WorkerFailure
from mcbert_ray.pretrain.sampler import DistributedRowSampler
from mcbert_ray.training.compile_cache import CompileCache

if TYPE_CHECKING:
    import torch

STATUS_INTERVAL_SECONDS = 0.5
_CONNECTION_ERROR_PATTERN = re.compile("gloo|nccl|connection", re.IGNORECASE)


class WorkerConfig(TypedDict):
    plan: PretrainPlan
    coordinator: CoordinatorHandle
    is_local_cluster: bool
    compile_cache: CompileCache | None
    thread_count: int | None  # None on a GPU


class _LocalBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class LocalBackendConfig(BackendConfig):
    """Skips Ray's process group initialization, since torch's `TCPStore` listens on all interfaces."""

    backend: str | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _LocalBackend


class _CoordinatorCallback(TrainerCallback):
    """Reads through Ray Data, and exchanges requests and status with the coordinator."""

    def __init__(self, config: WorkerConfig) -> None:
        self._coordinator, self._replica_name = config["coordinator"], config["plan"].name
        self._is_preemptible, self._is_main_process = not config["is_local_cluster"], _get_rank() == 0
        self.has_trained = False
        self._last_status_time = 0.0
        self._last_preemption_info: object = None

    def read_windows(self, sampler: DistributedRowSampler, window_indices: range) -> Iterable[pa.Table]:
        from mcbert_ray.pretrain.ray_train.datasource import read_windows

        return read_windows(sampler, window_indices)

    def get_control(self) -> TrainerControl:
        self.has_trained = True
        preemption_info = ray.train.get_preemption_info() if self._is_preemptible else None
        is_new_preemption = preemption_info is not None and preemption_info != self._last_preemption_info
        self._last_preemption_info = preemption_info
        if not self._is_main_process:
            return TrainerControl()
        control = ray.get(self._coordinator.pop_control.remote(self._replica_name))
        return TrainerControl(control.should_save or is_new_preemption, control.should_stop)

    def on_step_end(self, status: TrainingStatus, should_flush: bool) -> None:
        if should_flush or time.monotonic() - self._last_status_time > STATUS_INTERVAL_SECONDS:
            self._last_status_time = time.monotonic()
            result_ref = self._coordinator.set_status.remote(self._replica_name, status)
            if should_flush:  # the driver must see the last status before the worker exits
                ray.get(result_ref)


def train_loop_per_worker(config: WorkerConfig) -> None:
    """Train `config["plan"]`, and report any exception to the coordinator before re-raising it."""
    plan, coordinator = config["plan"], config["coordinator"]
    if not broadcast_from_rank_zero(ray.get(coordinator.should_start.remote(plan.name))):
        return
    from mcbert_ray.pretrain.trainer import train_replica

    callback = _CoordinatorCallback(config)
    try:
        device = _set_up_device(config["thread_count"])
        if config["is_local_cluster"]:
            _init_process_group("nccl" if device.type == "cuda" else "gloo")
        train_replica(plan, device, callback, config["compile_cache"])
    except Exception as error:
        ray.get(coordinator.record_failure.remote(plan.name, _classify_failure(error, callback.has_trained)))
        raise


def write_untrained_checkpoints(plan: PretrainPlan) -> None:
    """Write the checkpoints of step 0 in this process: untrained weights need no data and no trainer."""
    import torch

    from mcbert_ray.pretrain.checkpointer import AsyncCheckpointer
    from mcbert_ray.pretrain.train_step import PretrainStep
    from mcbert_ray.training.distributed import DistributedContext

    checkpointer = AsyncCheckpointer(PretrainStep(plan, DistributedContext(torch.device("cpu"))))
    checkpointer.save_state(0, plan.checkpoints)
    checkpointer.wait_for_writes()


def _set_up_device(thread_count: int | None) -> "torch.device":
    import torch
    from ray.train.torch import get_device

    if thread_count:
        torch.set_num_threads(thread_count)
        return torch.device("cpu")
    torch.cuda.set_device(get_device())
    return get_device()


def _init_process_group(backend: str) -> None:
    """Initialize the `backend` process group with a `FileStore`: a local cluster has a single node."""
    import torch.distributed as dist

    rank, world_size = _get_rank(), ray.train.get_context().get_world_size()
    if world_size > 1:
        store_file = broadcast_from_rank_zero(Path(tempfile.gettempdir(), f"mcbert-{uuid.uuid4().hex}"))
        store = dist.FileStore(str(store_file), world_size)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        dist.barrier()


def _classify_failure(error: Exception, has_trained: bool) -> WorkerFailure:
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    is_fatal = isinstance(cause, McbertError)
    message = get_first_line(cause) if is_fatal else f"{type(cause).__name__}: {get_first_line(cause)}"
    is_connection_error = isinstance(cause, ray.exceptions.RayError) or bool(
        _CONNECTION_ERROR_PATTERN.search(message)
    )
    return WorkerFailure(_get_rank(), message, is_fatal, is_connection_error, has_trained)


def _get_rank() -> int:
    return int(ray.train.get_context().get_world_rank())
