"""Layers that compute in their input's dtype, whatever the dtype of their parameters."""

from torch import Tensor, nn

from mcbert_ray.model.architecture import INIT_STD
from mcbert_ray.ops.embedding import gather_embeddings
from mcbert_ray.ops.layer_norm import apply_layer_norm
from mcbert_ray.ops.linear import apply_linear


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def forward(self, input: Tensor) -> Tensor:
        return gather_embeddings(self.weight, input)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return apply_layer_norm(input, self, input.dtype)
