"""BERT's and ModernBERT's layers. With `output_indices`, a layer returns only the states at those indices."""

import torch
from torch import Tensor, nn

from mcbert_ray.model.architecture import Architecture
from mcbert_ray.model.layers import LayerNorm, Linear
from mcbert_ray.ops.attention import compute_attention
from mcbert_ray.ops.dropout import add_dropout, apply_dropout
from mcbert_ray.ops.layer_norm import apply_layer_norm, apply_linear_add_norm
from mcbert_ray.ops.layout import SequenceLayout
from mcbert_ray.ops.linear import apply_gated_gelu, apply_linear_gelu

type CosSin = tuple[Tensor, Tensor]


class TransformerLayer(nn.Module):
    """The parameters and dropout probabilities common to `BertLayer` and `ModernBertLayer`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, has_bias = architecture.width, not architecture.is_modern
        self.head_count = architecture.heads
        self._dropout_probabilities = (architecture.dropout, architecture.attention_dropout)
        self.qkv = Linear(width, 3 * width, has_bias)
        self.mix = Linear(width, width, has_bias)
        self.attention_norm = LayerNorm(width, architecture.norm_eps, bias=has_bias)
        self.up = Linear(width, architecture.ffn * (2 if architecture.is_modern else 1), has_bias)
        self.down = Linear(architecture.ffn, width, has_bias)
        self.output_norm = LayerNorm(width, architecture.norm_eps, bias=has_bias)

    def get_dropout_probabilities(self) -> tuple[float, float]:
        """Return the hidden and the attention dropout probability. Both are 0 in evaluation mode."""
        return self._dropout_probabilities if self.training else (0.0, 0.0)


class BertLayer(TransformerLayer):
    """BERT's post-norm layer."""

    def forward(self, states: Tensor, layout: SequenceLayout, output_indices: Tensor | None) -> Tensor:
        hidden_dropout_probability, _ = self.get_dropout_probabilities()
        states, attention_output = self.apply_attention(states, layout, output_indices)
        states = apply_linear_add_norm(
            attention_output, self.mix, states, self.attention_norm, hidden_dropout_probability
        )
        intermediate_states = apply_linear_gelu(states, self.up.weight, self.up.bias)
        return apply_linear_add_norm(
            intermediate_states, self.down, states, self.output_norm, hidden_dropout_probability
        )

    def apply_attention(
        self, states: Tensor, layout: SequenceLayout, output_indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return `states` [token_count, width] and the attention output, both at `output_indices`."""
        _, attention_dropout_probability = self.get_dropout_probabilities()
        attention_output = compute_attention(
            self.qkv(states), layout, self.head_count, attention_dropout_probability
        )
        return _select_rows(output_indices, states, attention_output)


class ModernBertLayer(TransformerLayer):
    """ModernBERT's pre-norm layer. The dtype of `states` may be wider than the compute dtype."""

    def __init__(self, architecture: Architecture, layer_index: int) -> None:
        super().__init__(architecture)
        self.window_radius = architecture.rotary[layer_index].window_radius
        self.is_first = layer_index == 0
        if self.is_first:
            del self.attention_norm  # the embeddings have just been normalized

    def forward(
        self, states: Tensor, layout: SequenceLayout, output_indices: Tensor | None, cos_sin: CosSin
    ) -> Tensor:
        (hidden_dropout_probability, attention_dropout_probability), dtype = (
            self.get_dropout_probabilities(),
            cos_sin[0].dtype,
        )
        normalized_states = (
            states.to(dtype) if self.is_first else apply_layer_norm(states, self.attention_norm, dtype)
        )
        qkv = apply_rotary_embedding(self.qkv(normalized_states), cos_sin)
        attention_output = compute_attention(
            qkv, layout, self.head_count, attention_dropout_probability, self.window_radius
        )
        states, attention_output = _select_rows(output_indices, states, attention_output)
        states = add_dropout(states, self.mix(attention_output), attention_dropout_probability)
        intermediate_states = apply_gated_gelu(self.up(apply_layer_norm(states, self.output_norm, dtype)))
        return states.add(self.down(apply_dropout(intermediate_states, hidden_dropout_probability)))


def compute_cos_sin(positions: Tensor, head_dim: int, base: float, dtype: torch.dtype) -> CosSin:
    """Return the rotary cosines and signed sines of `positions` [token_count], for the RoPE `base`.

    Both tensors broadcast to [token_count, head_count, 2, head_dim / 2].
    """
    inv_freq = 1.0 / base ** (torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, None, None] * inv_freq
    cosines, sines = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.stack([cosines, cosines], 2), torch.stack([-sines, sines], 2)


def apply_rotary_embedding(qkv: Tensor, cos_sin: CosSin) -> Tensor:
    """Return `qkv` [token_count, 3 * width] with its queries and keys rotated by `cos_sin`."""
    cosines, sines = cos_sin
    queries_and_keys, values = qkv.tensor_split([qkv.shape[1] * 2 // 3], dim=1)
    halves = queries_and_keys.unflatten(1, (-1, *sines.shape[2:]))
    return torch.cat([torch.addcmul(halves * cosines, halves.flip(2), sines).flatten(1), values], 1)


def _select_rows(indices: Tensor | None, states: Tensor, attention_output: Tensor) -> tuple[Tensor, Tensor]:
    if indices is None:
        return states, attention_output
    return states.index_select(0, indices), attention_output.index_select(0, indices)
