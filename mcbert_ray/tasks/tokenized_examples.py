"""The token sequences of one split, concatenated without padding."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mcbert_ray.tasks.metrics import Array


@dataclass(frozen=True, eq=False)
class TokenizedExamples:
    """An example is one sequence, or for qa one sequence per window. Field names are stored tensor names."""

    lengths: Array  # [sequence_count]
    rows: Array  # [sequence_count]: the index of each sequence's example
    targets: Array  # [sequence_count]; [sequence_count, 2] for qa; [token_count] for tagging
    ids: Array  # [token_count]
    segments: Array  # [token_count]: the token type ids
    # Word indices [token_count] for tagging, or character offsets into the passage [token_count, 2] for qa,
    # with -1 for a token outside the words or the passage. Empty for classification and regression.
    sources: Array

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def start_indices(self) -> Array:
        """The index of each sequence's first token: [sequence_count]."""
        start_indices: Array = np.cumsum(self.lengths) - self.lengths
        return start_indices

    def get_token_indices(self, sequence_indices: Array) -> Array:
        """Return the indices of all tokens of the sequences `sequence_indices`, in that order."""
        lengths = self.lengths[sequence_indices]
        index_offsets = self.start_indices[sequence_indices] - (np.cumsum(lengths) - lengths)
        token_indices: Array = np.repeat(index_offsets, lengths) + np.arange(lengths.sum())
        return token_indices
