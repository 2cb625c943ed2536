"""BERT's last layer, for a head that reads only the first token of each sequence."""

import torch
from torch import Tensor

from mcbert_ray.model.blocks import BertLayer
from mcbert_ray.ops.backend import get_backend
from mcbert_ray.ops.dropout import apply_dropout
from mcbert_ray.ops.layout import SequenceLayout, pad_sequences


class FirstTokenBertLayer(BertLayer):
    """Computes attention for one query per sequence, without projecting every token to a key and a value.

    The query is multiplied by the transposed key projection and then by the hidden states, and only the
    weighted sum of those states is passed through the value projection. The key bias adds the same constant
    to all of a query's scores, so the softmax cancels the bias.
    """

    def apply_attention(
        self, states: Tensor, layout: SequenceLayout, output_indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # A GPU step is bound by kernel launches, and this method launches more kernels.
        if output_indices is None or get_backend("attention", states) != "cpu":
            return super().apply_attention(states, layout, output_indices)
        # Einsum axes: t is the sequence, h the head, d the head dimension and w the hidden width.
        padded_states, attention_mask = pad_sequences(states, output_indices, layout, layout.max_seqlen)
        first_states = states.index_select(0, output_indices)
        query_weight, key_weight, value_weight = self.qkv.weight.to(states.dtype).view(
            3, self.head_count, -1, states.shape[1]
        )
        query_bias, _, value_bias = self.qkv.bias.to(states.dtype).view(3, self.head_count, -1)
        scale = query_weight.shape[1] ** -0.5
        queries = (torch.einsum("tw,hdw->thd", first_states, query_weight) + query_bias) * scale
        attention_scores = torch.einsum("thd,hdw->thw", queries, key_weight) @ padded_states.mT
        attention_weights = attention_scores.masked_fill(~attention_mask[:, None], -torch.inf).softmax(-1)
        attention_weights = apply_dropout(attention_weights, self.get_dropout_probabilities()[1])
        projected_values = torch.einsum("thw,hdw->thd", attention_weights @ padded_states, value_weight)
        return first_states, (
            projected_values + attention_weights.sum(-1, keepdim=True) * value_bias
        ).flatten(1)
