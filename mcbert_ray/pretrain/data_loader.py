"""Builds training and validation batches, and prefetches them in a thread."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mcbert_ray.corpus.rows import PaddedRows
from mcbert_ray.objectives.base import Objective
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.objectives.setup import MASK_RATE
from mcbert_ray.pretrain.sampler import DistributedRowSampler, get_batch_indices, read_validation_rows
from mcbert_ray.training.distributed import DistributedContext

PREFETCH_BATCH_COUNT = 4
_TRAINING_SEED_PREFIX, _VALIDATION_SEED_PREFIX = 0, 1


def iter_training_batches(
    objective: Objective, sampler: DistributedRowSampler, steps: range, windows: Iterable[pa.Table]
) -> Iterator[PretrainBatch]:
    """Yield this worker's batch for each of `steps`. `windows` are the row tables that cover `steps`."""
    steps_per_window, mask_rate = sampler.steps_per_window, objective.setup.mask_rate
    for window_index, window in zip(sampler.get_window_indices(steps), windows, strict=False):
        window_table, first_step = window.combine_chunks(), window_index * steps_per_window
        for step in range(max(steps.start, first_step), min(steps.stop, first_step + steps_per_window)):
            rows, random_rows = _take_row_pairs(window_table, sampler.get_row_indices(step))
            seed = _TRAINING_SEED_PREFIX, sampler.seed, step
            yield objective.make_batch(rows, random_rows, seed, sampler.batch_indices.start, mask_rate)


def build_validation_batch(
    objective: Objective, sampler: DistributedRowSampler, max_row_count: int, context: DistributedContext
) -> PretrainBatch:
    """Return this worker's batch of the validation rows, with masks that are independent of step and seed."""
    validation_table = read_validation_rows(
        sampler.corpus_directory, sampler.manifest, max_row_count
    ).combine_chunks()
    batch_indices = get_batch_indices(
        context.rank, context.world_size, max(len(validation_table), context.world_size)
    )
    rows, random_rows = _take_row_pairs(validation_table, np.array(batch_indices))
    return objective.make_batch(rows, random_rows, (_VALIDATION_SEED_PREFIX,), batch_indices.start, MASK_RATE)


def _take_row_pairs(table: pa.Table, row_indices: NDArray[np.int64]) -> tuple[PaddedRows, PaddedRows]:
    """Return the rows at `row_indices` and the next rows, which are random since `table` is shuffled."""
    return PaddedRows(table, row_indices % len(table)), PaddedRows(table, (row_indices + 1) % len(table))


class BatchPrefetcher:
    """Runs the iterator `batches` in a thread, and accumulates the consumer's `wait_seconds`."""

    def __init__(self, batches: Iterator[PretrainBatch]) -> None:
        self.wait_seconds, self._is_closed = 0.0, False
        self._queue: queue.Queue[PretrainBatch | Exception] = queue.Queue(PREFETCH_BATCH_COUNT)
        threading.Thread(target=self._fill_queue, args=(batches,), daemon=True).start()

    def __next__(self) -> PretrainBatch:
        start_time = time.perf_counter()
        batch = self._queue.get()
        self.wait_seconds += time.perf_counter() - start_time
        if isinstance(batch, Exception):
            raise batch
        return batch

    def close(self) -> None:
        """Unblock the thread, so that it exits and releases its reference to the model."""
        self._is_closed = True
        while not self._queue.empty():
            self._queue.get()

    def _fill_queue(self, batches: Iterator[PretrainBatch]) -> None:
        try:
            for batch in batches:
                self._queue.put(batch)
                if self._is_closed:
                    return
            raise StopIteration
        except Exception as error:
            self._queue.put(error)
