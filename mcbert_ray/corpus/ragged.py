"""Ragged arrays: lists of unequal length, stored as flat values and offsets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.integer[Any]]


def compute_offsets(lengths: IntArray) -> IntArray:
    """Return 0 followed by the cumulative sums of `lengths` [list_count]: [list_count + 1]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_ranges(starts: IntArray, lengths: IntArray) -> IntArray:
    """Return the concatenated indices of the ranges given by `starts` and `lengths`: [sum(lengths)]."""
    offsets = compute_offsets(lengths)
    indices = np.repeat((starts - offsets[:-1]).astype(np.int32), lengths)
    indices += np.arange(offsets[-1], dtype=np.int32)
    return indices
