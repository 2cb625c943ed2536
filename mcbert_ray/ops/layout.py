"""The offsets of the sequences in a packed [token_count, ...] tensor."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type IntegerArray = NDArray[np.integer[Any]]

_MIN_SEQUENCES_PER_GROUP = 8
_MAX_UNGROUPED_LENGTH = 32


class PaddingConfig(NamedTuple):
    """How packed sequences are copied into padded batches, which every attention backend but Triton needs."""

    max_group_count: int = 1  # sequences of similar length share a padded batch
    length_multiple: int = 8  # limits the distinct shapes, since a CPU builds one kernel per shape


class SequenceLayout(NamedTuple):
    # int32 [token_count, 2]: start and end of the token's sequence; padding is a sequence
    sequence_bounds: Tensor
    max_seqlen: int = 0  # `from_lengths` sets the remaining fields only if `padding` is passed
    padded_masks: tuple[Tensor, ...] = ()  # each [sequence_count, length], true at real tokens
    to_padded_indices: Tensor | None = None  # None if the tokens already form one padded batch
    from_padded_indices: Tensor | None = None

    @classmethod
    def from_mask(cls, attention_mask: Tensor) -> "SequenceLayout":
        """Return the layout of the flattened, right-padded `attention_mask` [row_count, length]."""
        row_count, length = attention_mask.shape
        starts = torch.arange(0, row_count * length, length, device=attention_mask.device)[:, None]
        ends = starts + attention_mask.sum(1, keepdim=True)
        bounds = [starts.where(attention_mask, ends), ends.where(attention_mask, starts + length)]
        return cls(torch.stack(bounds, 2).flatten(0, 1).int(), length, (attention_mask,))

    @classmethod
    def from_lengths(
        cls, lengths: IntegerArray, token_multiple: int = 1, padding: PaddingConfig | None = None
    ) -> "SequenceLayout":
        """Return the layout of packed sequences of `lengths`, padded to a multiple of `token_multiple`."""
        padded_lengths = np.append(lengths, -lengths.sum() % token_multiple)
        ends = np.cumsum(padded_lengths)
        starts = ends - padded_lengths
        bounds = torch.from_numpy(np.stack([starts, ends], 1).astype(np.int32).repeat(padded_lengths, 0))
        if padding is None:
            return cls(bounds)
        masks, source_indices = [], []
        for sequence_indices in _group_by_length(lengths, padding.max_group_count):
            length = lengths[sequence_indices].max()
            positions = np.arange(length + -length % padding.length_multiple)
            masks.append(positions < lengths[sequence_indices, None])
            source_indices.append((starts[sequence_indices, None] + positions * masks[-1]).ravel())
        to_padded_indices, is_real = (
            np.concatenate(source_indices),
            np.concatenate([mask.ravel() for mask in masks]),
        )
        from_padded_indices = np.zeros(len(bounds), np.int64)
        from_padded_indices[to_padded_indices[is_real]] = np.flatnonzero(is_real)
        return cls(
            bounds,
            max(token_multiple, *(mask.shape[1] for mask in masks)),
            tuple(map(torch.from_numpy, masks)),
            torch.from_numpy(to_padded_indices),
            torch.from_numpy(from_padded_indices),
        )


def pad_sequences(
    token_values: Tensor, starts: Tensor, layout: SequenceLayout, length: int
) -> tuple[Tensor, Tensor]:
    """Return `token_values` [token_count, width] as [sequence_count, length, width], and the attention mask.

    `starts` [sequence_count] holds the index of each sequence's first token.
    """
    positions = torch.arange(length, device=token_values.device)
    is_real = starts[:, None] + positions < layout.sequence_bounds[starts, 1:]
    token_indices = starts[:, None] + positions * is_real
    return token_values.index_select(0, token_indices.flatten()).unflatten(0, is_real.shape), is_real


def _group_by_length(lengths: IntegerArray, max_group_count: int) -> list[IntegerArray]:
    """Return the sequence indices of at most `max_group_count` groups with similar `lengths`."""
    if max_group_count == 1:  # a Transformers model returns its outputs in the padded batch's order
        return [np.arange(len(lengths))]
    group_count = min(max_group_count, -(-len(lengths) // _MIN_SEQUENCES_PER_GROUP))
    sorted_indices = np.argsort(lengths, kind="stable")
    return np.array_split(sorted_indices, group_count if lengths.max() > _MAX_UNGROUPED_LENGTH else 1)
