import numpy as np
import torch

from mcbert_ray.finetune.first_token_layer import FirstTokenBertLayer
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.model.blocks import BertLayer
from mcbert_ray.model.tokens import PackedTokens

BERT_ARCHITECTURE = Architecture(
    vocab_size=1, positions=16, layers=1, width=8, ffn=8, heads=2, embedding_size=8
)


def pack_tokens(lengths):
    zeros = np.zeros(sum(lengths), int)
    return PackedTokens.from_sequences(zeros, np.array(lengths), zeros, token_multiple=8)


def create_layers():
    torch.manual_seed(0)
    reference_layer, first_token_layer = BertLayer(BERT_ARCHITECTURE), FirstTokenBertLayer(BERT_ARCHITECTURE)
    for weight in reference_layer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    first_token_layer.load_state_dict(reference_layer.state_dict())
    return reference_layer, first_token_layer


def test_first_token_layer_matches_bert_layer_outputs_and_gradients():
    tokens, outputs_and_gradients = pack_tokens([5, 1, 11, 3]), []
    for layer in create_layers():
        inputs = torch.randn(24, 8, generator=torch.Generator().manual_seed(1), requires_grad=True)
        states = layer.eval()(inputs, tokens.layout, tokens.first_token_indices)
        outputs_and_gradients.append(
            [states, *torch.autograd.grad(states.sin().sum(), [inputs, *layer.parameters()])]
        )
    torch.testing.assert_close(*outputs_and_gradients)


@torch.no_grad()
def test_first_token_layer_dropout_matches_bert_layer_distribution():
    tokens, layers = pack_tokens([2] * 4000), create_layers()
    inputs = torch.randn(2, 8).repeat(4000, 1)
    expected_states, actual_states = (
        layer.apply_attention(inputs, tokens.layout, tokens.first_token_indices)[1] for layer in layers
    )
    torch.testing.assert_close(actual_states.mean(0), expected_states.mean(0), atol=0.05, rtol=0)
    torch.testing.assert_close(actual_states.std(0), expected_states.std(0), atol=0, rtol=0.1)
