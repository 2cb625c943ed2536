"""A batch of sequences, concatenated along one token dimension."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mcbert_ray.ops.layout import IntegerArray, PaddingConfig, SequenceLayout


class PackedTokens(NamedTuple):
    """An encoder's input."""

    ids: Tensor  # [token_count], as are `positions` and `segments`
    positions: Tensor
    segments: Tensor
    first_token_indices: Tensor  # [sequence_count]: the index of each sequence's first token
    layout: SequenceLayout

    @classmethod
    def from_rows(cls, ids: Tensor, attention_mask: Tensor, segments: Tensor | None = None) -> "PackedTokens":
        """Return the flattened [row_count, sequence_length] inputs. No shape depends on `attention_mask`."""
        row_count, sequence_length = ids.shape
        return cls(
            ids.flatten(),
            torch.arange(sequence_length, device=ids.device).repeat(row_count),
            torch.zeros_like(ids).flatten() if segments is None else segments.flatten(),
            torch.arange(0, row_count * sequence_length, sequence_length, device=ids.device),
            SequenceLayout.from_mask(attention_mask),
        )

    @classmethod
    def from_sequences(
        cls,
        ids: IntegerArray,
        lengths: IntegerArray,
        segments: IntegerArray,
        token_multiple: int = 1,
        padding: PaddingConfig | None = PaddingConfig(),  # noqa: B008 (immutable)
    ) -> "PackedTokens":
        """Return CPU tensors, padded to a multiple of `token_multiple` tokens.

        `ids` and `segments` [token_count] are concatenated sequences of `lengths` [sequence_count].
        """
        layout = SequenceLayout.from_lengths(lengths, token_multiple, padding)
        first_token_indices = np.cumsum(lengths, dtype=np.int64) - lengths
        token_fields = np.zeros((3, len(layout.sequence_bounds)), np.int64)
        token_fields[:, : len(ids)] = (
            ids,
            np.arange(len(ids)) - np.repeat(first_token_indices, lengths),
            segments,
        )
        padded_ids, positions, padded_segments = torch.from_numpy(token_fields)
        return cls(padded_ids, positions, padded_segments, torch.from_numpy(first_token_indices), layout)
