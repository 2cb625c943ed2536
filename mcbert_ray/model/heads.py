"""The pre-training heads."""

from torch import Tensor, nn

from mcbert_ray.model.architecture import Architecture
from mcbert_ray.model.layers import LayerNorm, Linear
from mcbert_ray.ops.linear import apply_linear_gelu


class TokenHead(nn.Module):
    """Maps states [token_count, width] to vectors whose dot products with token embeddings are logits."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        has_bias = not architecture.is_modern
        self.dense = Linear(architecture.width, architecture.embedding_size, has_bias)
        self.norm = LayerNorm(architecture.embedding_size, architecture.norm_eps, bias=has_bias)

    def forward(self, states: Tensor) -> Tensor:
        vectors: Tensor = self.norm(apply_linear_gelu(states, self.dense.weight, self.dense.bias))
        return vectors


class BinaryHead(nn.Module):
    """Maps states [token_count, width] to fp32 logits [token_count]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = Linear(width, width)
        self.score = Linear(width, 1)

    def forward(self, states: Tensor) -> Tensor:
        logits: Tensor = self.score(apply_linear_gelu(states, self.dense.weight, self.dense.bias))
        return logits.squeeze(-1).float()
