"""Packs a task's examples into batches of CPU tensors."""

from typing import NamedTuple

import numpy as np
import torch

from mcbert_ray.model.tokens import PackedTokens
from mcbert_ray.ops.layout import PaddingConfig
from mcbert_ray.tasks.metrics import Array
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples

CPU_TOKEN_MULTIPLE = 32  # a CPU backend compiles a kernel for each tensor shape
MIN_TOKEN_BUCKET = 64
BUCKETS_PER_DOUBLING = 16  # bounds both the number of CUDA graphs and the fraction of padding
MAX_PREDICTION_TOKENS = {"cpu": 2048, "cuda": 16384}  # per batch


class BatchCollator(NamedTuple):
    padding: PaddingConfig | None
    uses_buckets: bool  # if True, token counts are rounded up to buckets, with one CUDA graph per bucket
    max_prediction_tokens: int

    @classmethod
    def from_device(
        cls, device: torch.device, is_transformers: bool, is_packed: bool = False, uses_graphs: bool = False
    ) -> "BatchCollator":
        """Return a collator for `device`, with the padding that the attention backend needs.

        Set `is_packed` for Triton attention, which needs no padding. With `is_transformers`, all sequences
        form one padded batch. `uses_graphs` enables token buckets on a CPU too.
        """
        uses_buckets = device.type == "cuda" or uses_graphs
        if is_transformers:
            padding: PaddingConfig | None = PaddingConfig(length_multiple=1)
        elif is_packed:
            padding = None
        else:
            padding = (
                PaddingConfig(length_multiple=MIN_TOKEN_BUCKET)
                if uses_buckets
                else PaddingConfig(max_group_count=4)
            )
        return cls(padding, uses_buckets, MAX_PREDICTION_TOKENS[device.type])

    def collate_tokens(self, examples: TokenizedExamples, indices: Array) -> PackedTokens:
        """Return the tokens of the `examples` at `indices`, padded to a multiple of the bucket size."""
        token_indices = examples.get_token_indices(indices)
        bucket_size = max(
            MIN_TOKEN_BUCKET, 2 ** (len(token_indices).bit_length() - 1) // BUCKETS_PER_DOUBLING
        )
        token_multiple = bucket_size if self.uses_buckets else CPU_TOKEN_MULTIPLE
        lengths = examples.lengths[indices]
        return PackedTokens.from_sequences(
            examples.ids[token_indices],
            lengths,
            examples.segments[token_indices],
            token_multiple,
            self.padding,
        )

    def split_for_prediction(self, examples: TokenizedExamples) -> list[Array]:
        """Return each batch's indices into `examples`. Batches are sorted by length, to minimize padding."""
        length_order = np.argsort(examples.lengths, kind="stable")
        batch_indices = (np.cumsum(examples.lengths[length_order]) - 1) // self.max_prediction_tokens
        return np.split(length_order, np.flatnonzero(np.diff(batch_indices)) + 1)
