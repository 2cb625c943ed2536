"""One worker's rows as a Ray Dataset, which a process on the worker's node prefetches."""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from mcbert_ray.pretrain.ray_train.coordinator import NODE_ID_LABEL
from mcbert_ray.pretrain.sampler import MAX_ROWS_PER_WINDOW, DistributedRowSampler

PREFETCH_BYTES = 64 * 2**20


class _WindowDatasource(ray.data.Datasource):
    def __init__(self, sampler: DistributedRowSampler, window_indices: range) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sampler, self._window_indices = sampler, window_indices

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        sampler, window_indices = self._sampler, self._window_indices
        windows_per_task = max(1, MAX_ROWS_PER_WINDOW // (sampler.steps_per_window * sampler.batch_size))
        # A long run has thousands of tasks, and the sampler's manifest has hundreds of shards.
        sampler_ref = ray.put(sampler)
        empty_metadata = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ray.data.ReadTask(
                functools.partial(
                    _run_read_task, sampler_ref, window_indices[start_index : start_index + windows_per_task]
                ),
                empty_metadata,
            )
            for start_index in range(0, len(window_indices), windows_per_task)
        ]


def _run_read_task(
    sampler_ref: "ray.ObjectRef[DistributedRowSampler]", window_indices: range
) -> Iterator[pa.Table]:
    return map(ray.get(sampler_ref).read_window, window_indices)


def read_windows(sampler: DistributedRowSampler, window_indices: range) -> Iterator[pa.Table]:
    """Yield `sampler.read_window` of each of `window_indices`, in order."""
    if not window_indices:
        return
    data_context = ray.data.DataContext.get_current().copy()
    data_context.enable_progress_bars = False
    data_context.execution_options.preserve_order = True
    data_context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=PREFETCH_BYTES
    )
    with ray.data.DataContext.current(data_context):
        # A read task that requested a CPU would never be scheduled while training holds all CPUs.
        dataset = ray.data.read_datasource(
            _WindowDatasource(sampler, window_indices),
            override_num_blocks=1,
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=1),
            label_selector={NODE_ID_LABEL: ray.get_runtime_context().get_node_id()},
        )
    yield from dataset.iter_batches(
        batch_size=sampler.rows_per_window, batch_format="pyarrow", prefetch_batches=0
    )
