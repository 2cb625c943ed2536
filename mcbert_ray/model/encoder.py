"""BERT's or ModernBERT's encoder, on packed tokens."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mcbert_ray.model.architecture import Architecture
from mcbert_ray.model.blocks import BertLayer, ModernBertLayer, compute_cos_sin
from mcbert_ray.model.layers import Embedding, LayerNorm, Linear
from mcbert_ray.model.tokens import PackedTokens
from mcbert_ray.ops.dropout import apply_dropout
from mcbert_ray.ops.layer_norm import apply_layer_norm


class EncoderBackbone(nn.Module):
    """An encoder without its token embedding matrix, which two networks may share."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        embedding_size, width, is_modern = (
            architecture.embedding_size,
            architecture.width,
            architecture.is_modern,
        )
        self.architecture = architecture
        self.dtype = torch.float32
        self.run_block: Callable[..., Tensor] = operator.call  # a trainer substitutes a compiled call
        self.positions = None if is_modern else Embedding(architecture.positions, embedding_size)
        self.segments = Embedding(architecture.segments, embedding_size) if architecture.segments else None
        self.norm = LayerNorm(embedding_size, architecture.norm_eps, bias=not is_modern)
        self.project = Linear(embedding_size, width) if embedding_size != width else None
        self.blocks = nn.ModuleList(
            ModernBertLayer(architecture, layer_index) if is_modern else BertLayer(architecture)
            for layer_index in range(architecture.layers)
        )
        self.final_norm = LayerNorm(width, architecture.norm_eps, bias=False) if is_modern else None

    def encode_embeddings(
        self, embeddings: Tensor, tokens: PackedTokens, output_indices: Tensor | None = None
    ) -> Tensor:
        """Return the last hidden states [token_count, width] for `embeddings` [token_count, embedding_size].

        With `output_indices`, the last layer computes and returns only the states at those indices.
        """
        architecture = self.architecture
        head_dim = architecture.width // architecture.heads
        rope_bases = [attention.base for attention in architecture.rotary]
        cos_sin_by_base = {
            rope_base: compute_cos_sin(tokens.positions, head_dim, rope_base, self.dtype)
            for rope_base in set(rope_bases)
        }
        # The lookups are not compiled, since a compiled backward pass uses nondeterministic atomic adds.
        summands = [embeddings]
        if self.positions is not None:
            summands.append(self.positions(tokens.positions))
        if self.segments is not None:
            summands.append(self.segments(tokens.segments.clamp(max=architecture.segments - 1)))
        states = self.combine_embeddings(*summands)
        for layer_index, block in enumerate(self.blocks):
            block_output_indices = output_indices if layer_index == architecture.layers - 1 else None
            rotary_args = [cos_sin_by_base[rope_bases[layer_index]]] if rope_bases else []
            states = self.run_block(block, states, tokens.layout, block_output_indices, *rotary_args)
        return states if self.final_norm is None else apply_layer_norm(states, self.final_norm, self.dtype)

    def combine_embeddings(self, token_embeddings: Tensor, *summands: Tensor) -> Tensor:
        """Return the first layer's input [token_count, width].

        `token_embeddings` and each of `summands` are fp32 [token_count, embedding_size].
        """
        architecture = self.architecture
        # A pre-norm residual stream is not normalized, so its values can exceed fp16's range.
        dtype = torch.float32 if architecture.is_modern and self.dtype == torch.float16 else self.dtype
        states = apply_layer_norm(sum(summands, token_embeddings), self.norm, dtype)
        states = apply_dropout(states, architecture.dropout if self.training else 0.0)
        return states if self.project is None else self.project(states)


class Encoder(EncoderBackbone):
    """A backbone with its token embedding matrix, `words`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.words = Embedding(architecture.vocab_size, architecture.embedding_size)

    def forward(self, tokens: PackedTokens, output_indices: Tensor | None = None) -> Tensor:
        """Return the last hidden states [token_count, width], or only those at `output_indices`."""
        return self.encode_embeddings(self.words(tokens.ids), tokens, output_indices)
