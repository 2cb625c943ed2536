"""Selects each step's rows as a function of the corpus, the seed and the step. Does not import torch.

The corpus is an infinite stream of rows, reshuffled every epoch, and divided into windows of several steps.
Within a window, each index of the global batch is assigned a contiguous range of the stream, and takes one
row of that range per step. A worker's batch indices are consecutive, so the worker reads one contiguous
range, and the global batch is the same for any world size.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import fs

from mcbert_ray.corpus.manifest import Manifest, Shard
from mcbert_ray.corpus.rows import pad_rows
from mcbert_ray.errors import get_first_line
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.storage.recovery import get_recovery_instructions

UNIGRAM_SAMPLE_TOKEN_COUNT = 2**22
MAX_ROWS_PER_WINDOW = 32768


def get_batch_indices(rank: int, world_size: int, batch_size: int) -> range:
    """Return the indices of the global batch that belong to `rank`."""
    return range(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)


@dataclass(frozen=True)
class DistributedRowSampler:
    """Reads the training rows at one worker's `batch_indices` of each global batch."""

    corpus_directory: StoragePath
    manifest: Manifest
    seed: int
    batch_size: int
    batch_indices: range

    @functools.cached_property
    def rows_per_epoch(self) -> int:
        return sum(shard.rows for shard in self.manifest.train)

    @property
    def steps_per_window(self) -> int:
        return max(1, min(self.rows_per_epoch, MAX_ROWS_PER_WINDOW) // self.batch_size)

    @property
    def rows_per_window(self) -> int:
        """The worker's training rows per window, plus 1: each row's successor is its random row."""
        return len(self.batch_indices) * self.steps_per_window + 1

    def get_window_indices(self, steps: range) -> range:
        """Return the indices of the windows that cover `steps`."""
        return range(steps.start // self.steps_per_window, -(-steps.stop // self.steps_per_window))

    def read_window(self, window_index: int) -> pa.Table:
        """Return this worker's `rows_per_window` padded rows of the window at `window_index`."""
        start_index = (window_index * self.batch_size + self.batch_indices.start) * self.steps_per_window
        return pa.concat_tables(self._read_range(start_index, start_index + self.rows_per_window))

    def get_row_indices(self, step: int) -> NDArray[np.int64]:
        """Return the indices of the rows of `step` in the table of its window."""
        return np.arange(len(self.batch_indices)) * self.steps_per_window + step % self.steps_per_window

    def _read_range(self, start_index: int, stop_index: int) -> Iterator[pa.Table]:
        """Yield the stream's rows from `start_index` to `stop_index`, as one table per shard."""
        for epoch_index in itertools.count(start_index // self.rows_per_epoch):
            shard_offset = epoch_index * self.rows_per_epoch
            for shard_index in np.random.default_rng([self.seed, epoch_index]).permutation(
                len(self.manifest.train)
            ):
                shard = self.manifest.train[shard_index]
                if shard_offset >= stop_index:
                    return
                if shard_offset + shard.rows > start_index:
                    row_slice = slice(max(start_index - shard_offset, 0), stop_index - shard_offset)
                    yield self._read_shuffled_rows(
                        shard, [self.seed, epoch_index, int(shard_index)], row_slice
                    )
                shard_offset += shard.rows

    def _read_shuffled_rows(self, shard: Shard, seed: list[int], row_slice: slice) -> pa.Table:
        """Return `row_slice` of `shard`, shuffled by group and within groups, so few row groups are read."""
        generator, group_size = np.random.default_rng([*seed, 1]), self.manifest.rows_per_group
        row_group_indices = np.arange(shard.rows) // group_size
        group_ranks = generator.permutation(row_group_indices[-1] + 1)
        row_indices = np.argsort(group_ranks[row_group_indices] + generator.random(shard.rows))[row_slice]
        group_indices, inverse_indices = np.unique(row_indices // group_size, return_inverse=True)
        table = read_row_groups(self.corpus_directory / shard.file, group_indices.tolist())
        return _take_padded_rows(
            table, inverse_indices * group_size + row_indices % group_size, self.manifest
        )


def read_validation_rows(corpus_directory: StoragePath, manifest: Manifest, max_row_count: int) -> pa.Table:
    """Return the first `max_row_count` validation rows, padded."""
    tables: list[pa.Table] = []
    for shard in manifest.validation:
        row_count = min(shard.rows, max_row_count - sum(map(len, tables)))
        if row_count > 0:
            table = _read_leading_groups(corpus_directory, manifest, shard, row_count)
            tables.append(_take_padded_rows(table, np.arange(row_count), manifest))
    return pa.concat_tables(tables)


def count_tokens(corpus_directory: StoragePath, manifest: Manifest, vocab_size: int) -> NDArray[np.int64]:
    """Return [vocab_size] token counts of the first training shard's leading rows, which are shuffled."""
    shard = manifest.train[0]
    row_count = min(shard.rows, UNIGRAM_SAMPLE_TOKEN_COUNT // manifest.sequence_length)
    table = _read_leading_groups(corpus_directory, manifest, shard, row_count)
    return np.bincount(table["input_ids"].combine_chunks().flatten().to_numpy(), minlength=vocab_size)


def read_row_groups(file: StoragePath, group_indices: list[int]) -> pa.Table:
    """Return the row groups at `group_indices` of the Parquet `file`, after verifying their checksums."""

    def read_table(filesystem: fs.FileSystem) -> pa.Table:
        with filesystem.open_input_file(file.path) as stream:
            parquet_file = pq.ParquetFile(
                stream, page_checksum_verification=True, pre_buffer=not file.is_local
            )
            return parquet_file.read_row_groups(group_indices, use_threads=False)

    try:
        return file.call_with_retry("read", read_table)
    except (pa.ArrowException, StorageError) as error:
        reason = get_first_line(error.__cause__ or error)
        raise StorageError(
            f"cannot read the shard {file} ({reason}). {get_recovery_instructions(file.path)}"
        ) from None


def _read_leading_groups(
    corpus_directory: StoragePath, manifest: Manifest, shard: Shard, row_count: int
) -> pa.Table:
    """Return the row groups that hold the first `row_count` rows of `shard`."""
    group_count = -(-row_count // manifest.rows_per_group)
    return read_row_groups(corpus_directory / shard.file, list(range(group_count)))


def _take_padded_rows(table: pa.Table, row_indices: NDArray[np.int64], manifest: Manifest) -> pa.Table:
    return pad_rows(table, row_indices, manifest.sequence_length, manifest.vocabulary.pad)
