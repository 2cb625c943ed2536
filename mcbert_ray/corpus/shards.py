"""The global shuffle: every shard is a permutation of an equal slice of every chunk's shuffled rows."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.corpus.chunks import read_byte_range
from mcbert_ray.corpus.manifest import Shard
from mcbert_ray.corpus.packing import PADDING_VALUE, SENTENCE_START_FLAG, PackedChunk
from mcbert_ray.corpus.ragged import IntArray, compute_offsets
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath

ROWS_PER_GROUP = 256
MAX_REPEAT_FACTOR = 100
SHARD_NAME_PATTERN = r"\d{5,}\.parquet"
_REMOTE_READ_THREAD_COUNT = 16
_LIST_TYPE = pa.list_(pa.field("element", pa.int32(), nullable=False))
_SHARD_SCHEMA = pa.schema(
    [pa.field(name, _LIST_TYPE, nullable=False) for name in ("input_ids", "sentence_starts")]
)


def compute_repeat_factors(sources: list[SourceConfig], chunks: list[PackedChunk]) -> list[float]:
    """Return a repeat factor, at least 1, for each of `sources`.

    The factors make the sources' training token counts in `chunks` proportional to the sources' weights.
    """
    token_counts = [
        sum(chunk.train_tokens for chunk in chunks if chunk.source == index) for index in range(len(sources))
    ]
    tokens_per_weight = [
        token_count / (source.weight or token_count or 1)
        for source, token_count in zip(sources, token_counts, strict=True)
    ]
    factors = [max(tokens_per_weight) / ratio if ratio else 1.0 for ratio in tokens_per_weight]
    if max(factors) > MAX_REPEAT_FACTOR:
        raise McbertError(
            f"corpus.sources: the weight of {sources[factors.index(max(factors))].path} requires a repeat "
            f"factor of {max(factors):,.0f}, but the limit is {MAX_REPEAT_FACTOR}; lower that weight"
        )
    return factors


@dataclass(frozen=True)
class ShardWriter:
    """The job that writes one shard of `split`."""

    split: str
    work_directory: StoragePath
    sequence_length: int
    chunks: list[PackedChunk]
    repeat_factors: list[float]  # by source index
    tokens_per_shard: int

    @property
    def shard_count(self) -> int:
        row_count = sum(map(self._count_repeated_rows, self.chunks))
        return math.ceil(row_count / max(self.tokens_per_shard // self.sequence_length, len(self.chunks)))

    def write_shard(self, shard_index: int, corpus_directory: StoragePath) -> tuple[Shard, str]:
        """Write the shard `shard_index`, and return its record and the SHA-256 digest of its rows."""
        rows = self._gather_rows(shard_index)
        permutation = np.random.default_rng([shard_index, len(rows)]).permutation(len(rows))
        sink, digest, token_count = pa.BufferOutputStream(), hashlib.sha256(), 0
        with pq.ParquetWriter(
            sink, _SHARD_SCHEMA, compression="none", write_page_checksum=True, write_statistics=False
        ) as writer:
            for start in range(0, len(rows), ROWS_PER_GROUP):
                row_group = rows[permutation[start : start + ROWS_PER_GROUP]]
                writer.write_table(_build_unpadded_table(row_group))
                digest.update(row_group.data)
                token_count += int(np.count_nonzero(row_group != PADDING_VALUE))
        content, relative_path = memoryview(sink.getvalue()), f"{self.split}/{shard_index:05}.parquet"
        shard = Shard(file=relative_path, rows=len(rows), tokens=token_count, byte_count=len(content))
        (corpus_directory / shard.file).write_bytes(content)
        return shard, digest.hexdigest()

    def _count_repeated_rows(self, chunk: PackedChunk) -> int:
        return round(chunk.rows[self.split] * self.repeat_factors[chunk.source])

    def _gather_rows(self, shard_index: int) -> IntArray:
        """Return the concatenated slices of all chunks for `shard_index`: [row_count, sequence_length]."""
        row_slices, shard_count, row_offset = [], self.shard_count, 0
        for chunk in self.chunks:
            # Round-robin counts continue across chunks, so that shard sizes differ by at most one row.
            repeated_count, stored_count = self._count_repeated_rows(chunk), chunk.rows[self.split]
            start, stop = (
                _count_round_robin_rows(row_offset + repeated_count, shard_count, stop_shard_index)
                - _count_round_robin_rows(row_offset, shard_count, stop_shard_index)
                for stop_shard_index in (shard_index, shard_index + 1)
            )
            row_offset += repeated_count
            while start < stop:  # the rows of a repeated chunk wrap around
                slice_length = min(stop - start, stored_count - start % stored_count)
                row_slices.append(
                    (chunk.get_rows_file(self.work_directory, self.split), start % stored_count, slice_length)
                )
                start += slice_length
        offsets = compute_offsets(np.array([slice_length for _, _, slice_length in row_slices]))
        rows = np.empty((offsets[-1], self.sequence_length), np.int32)
        row_bytes = self.sequence_length * rows.itemsize

        def read_slice(index: int) -> None:
            file, start, slice_length = row_slices[index]
            content = read_byte_range(file, start * row_bytes, slice_length * row_bytes)
            rows[offsets[index] : offsets[index + 1]] = np.frombuffer(content, np.int32).reshape(
                slice_length, -1
            )

        with ThreadPoolExecutor(1 if self.work_directory.is_local else _REMOTE_READ_THREAD_COUNT) as executor:
            list(executor.map(read_slice, range(len(row_slices))))
        return rows


def _count_round_robin_rows(row_count: int, shard_count: int, stop_shard_index: int) -> int:
    """Return how many of `row_count` rows, assigned round-robin, go to shards below `stop_shard_index`."""
    return row_count // shard_count * stop_shard_index + min(row_count % shard_count, stop_shard_index)


def _build_unpadded_table(rows: IntArray) -> pa.Table:
    is_token, is_sentence_start = rows != PADDING_VALUE, rows >= SENTENCE_START_FLAG
    masks_and_values = (
        (is_token, rows[is_token] & ~SENTENCE_START_FLAG),
        (is_sentence_start, np.nonzero(is_sentence_start)[1].astype(np.int32)),
    )
    columns = [
        pa.ListArray.from_arrays(compute_offsets(mask.sum(axis=1)), flat_values, _LIST_TYPE)
        for mask, flat_values in masks_and_values
    ]
    return pa.Table.from_arrays(columns, schema=_SHARD_SCHEMA)
