"""A shard's rows as a padded matrix, from which any selection of rows is gathered with one copy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def pad_rows(
    shard_table: pa.Table, indices: NDArray[np.int64], sequence_length: int, pad_id: int
) -> pa.Table:
    """Return a `PaddedRows` table of the rows at `indices` in `shard_table`, padded to `sequence_length`.

    The ids are not gathered with Arrow's `take`, which copies a list's elements individually.
    """
    id_lists = shard_table["input_ids"].combine_chunks()
    flat_ids = np.concatenate(
        [id_lists.values.to_numpy(), np.zeros(sequence_length, np.int32)], dtype=np.int32
    )
    offsets = id_lists.offsets.to_numpy()
    ids = np.lib.stride_tricks.sliding_window_view(flat_ids, sequence_length)[offsets[indices]]
    lengths = np.diff(offsets)[indices]
    np.putmask(ids, np.arange(sequence_length, dtype=np.int32) >= lengths[:, None], pad_id)
    id_matrix = pa.FixedSizeListArray.from_arrays(ids.ravel(), sequence_length)
    return pa.table(
        {"ids": id_matrix, "length": lengths, "starts": shard_table["sentence_starts"].take(indices)}
    )


@dataclass(frozen=True)
class PaddedRows:
    """The rows at `indices` in a single-chunk `table` from `pad_rows`. Columns are copied on first access."""

    table: pa.Table
    indices: NDArray[np.int64]

    @classmethod
    def from_table(cls, shard_table: pa.Table, sequence_length: int, pad_id: int) -> Self:
        """Return all rows of `shard_table`, padded to `sequence_length` with `pad_id`."""
        indices = np.arange(len(shard_table))
        return cls(pad_rows(shard_table, indices, sequence_length, pad_id), indices)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The unpadded lengths: [row_count]."""
        return np.asarray(self.table["length"].to_numpy()[self.indices], np.int64)

    @cached_property
    def ids(self) -> NDArray[np.int64]:
        """The token ids, padded on the right: [row_count, sequence_length]."""
        id_matrix = self.table["ids"].chunk(0).flatten().to_numpy().reshape(len(self.table), -1)
        return np.asarray(id_matrix[self.indices], np.int64)

    @property
    def sentence_starts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The row index and the position of each sentence's first token, both [sentence_count]."""
        starts = self.table["starts"].chunk(0).take(self.indices)
        return starts.value_parent_indices().to_numpy(), starts.flatten().to_numpy()
