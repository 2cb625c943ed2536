"""A batch with per-row seeds, so that the gradient is independent of the split into micro-batches."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mcbert_ray.corpus.manifest import Vocabulary
from mcbert_ray.model.tokens import PackedTokens
from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.ops.noise import generate_uniform_noise
from mcbert_ray.ops.transfer import move_to_device


class InputRows(NamedTuple):
    """An objective's inputs before masking, on the host. Rows are padded on the right."""

    ids: NDArray[np.int64]  # [row_count, length]
    lengths: NDArray[np.int64]  # [row_count]
    segments: NDArray[np.int64]  # [row_count, length]
    labels: NDArray[np.int64]  # [row_count]


class PretrainBatch(NamedTuple):
    """A batch whose shapes depend only on the row count and padded length, to avoid recompilation."""

    ids: Tensor  # [row_count, length]
    real: Tensor  # [row_count, length]: False for padding
    segments: Tensor  # [row_count, length]
    labels: Tensor  # [row_count]
    chosen: Tensor  # [row_count, length]: True at the positions to mask
    masked_positions: Tensor  # [row_count, max_masked_count]: chosen positions, padded with unchosen ones
    seeds: Tensor  # [row_count], for `noise`

    def to(self, device: torch.device) -> "PretrainBatch":
        return move_to_device(self, device)

    def take_rows(self, row_count: int) -> "PretrainBatch":
        """Return the first `row_count` rows."""
        return PretrainBatch(*(tensor[:row_count] for tensor in self))

    def split_rows(self, max_row_count: int) -> list["PretrainBatch"]:
        """Return micro-batches of at most `max_row_count` rows, whose sizes differ by at most 1."""
        micro_batch_count = math.ceil(len(self.ids) / max_row_count)
        return [
            PretrainBatch(*tensors)
            for tensors in zip(*(tensor.tensor_split(micro_batch_count) for tensor in self), strict=True)
        ]

    def tokens(self, ids: Tensor) -> PackedTokens:
        """Return an encoder's input for `ids` [row_count, length], with this batch's padding and segments."""
        return PackedTokens.from_rows(ids, self.real, self.segments)

    def noise(self, count: int, start_index: int = 0) -> Tensor:
        """Return noise [row_count, length, count], uniform on [0, 1).

        Each position has one random stream, of which this method reads `count` values from `start_index`.
        """
        return generate_uniform_noise(self.seeds, self.ids.shape[1], count, start_index)

    @property
    def masked_indices(self) -> Tensor:
        """`masked_positions` as indices into an encoder's flat output."""
        row_count, length = self.ids.shape
        row_offsets = length * torch.arange(row_count, device=self.ids.device)
        return (self.masked_positions + row_offsets[:, None]).flatten()

    @property
    def mlm_targets(self) -> Tensor:
        """The original token at each of `masked_indices`, or `IGNORE_INDEX` where `chosen` is False."""
        return self.ids.where(self.chosen, IGNORE_INDEX).gather(1, self.masked_positions).flatten()


def generate_random_bits(
    seed: tuple[int, ...], first_row_index: int, row_count: int, column_count: int
) -> NDArray[np.uint64]:
    """Return random bits [row_count, column_count] of the global batch with `seed`.

    The rows start at `first_row_index`, and have the same values on any worker.
    """
    return np.random.PCG64(seed).advance(first_row_index * column_count).random_raw((row_count, column_count))


def sample_masked_positions(
    inputs: InputRows,
    vocabulary: Vocabulary,
    mask_rate: float,
    sort_keys: NDArray[np.uint64],
    rounding_noise: NDArray[np.float64],
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.int64]]:
    """Return a batch's `real`, `chosen` and `masked_positions`.

    In each row, the non-special tokens with the lowest `sort_keys` [row_count, length] are chosen. They are
    the fraction `mask_rate` of the non-special tokens, rounded stochastically with `rounding_noise`
    [row_count].
    """
    length = inputs.ids.shape[1]
    is_real = np.arange(length) < inputs.lengths[:, None]
    is_maskable_id = np.ones(vocabulary.size, bool)
    is_maskable_id[list(vocabulary.special)] = False
    is_maskable = is_real & is_maskable_id.take(inputs.ids)
    masked_counts = np.floor(mask_rate * is_maskable.sum(1) + rounding_noise)
    # Sorting keys that hold their position in the low 16 bits is several times faster than argsort.
    packed_keys = sort_keys >> 32 << 16 | np.arange(length, dtype=np.uint64)
    packed_keys |= (~is_maskable).astype(np.uint64) << 48
    packed_keys.sort(axis=1)
    positions = (packed_keys[:, : math.ceil(mask_rate * length)] & 0xFFFF).astype(np.int64)
    is_chosen = np.zeros_like(is_real)
    np.put_along_axis(is_chosen, positions, np.arange(positions.shape[1]) < masked_counts[:, None], axis=1)
    return is_real, is_chosen, positions
