"""Assertions that a checkpoint has the same hidden states in this package and in Transformers."""

from pathlib import Path

import numpy as np
import torch
import transformers

from mcbert_ray.checkpoints.conversion import read_checkpoint, select_weights_by_prefix
from mcbert_ray.model.encoder import Encoder
from mcbert_ray.model.tokens import PackedTokens


def load_encoder(directory):
    architecture, weights = read_checkpoint(directory)
    encoder = Encoder(architecture)
    encoder.load_state_dict(select_weights_by_prefix("encoder.", weights))
    return encoder


def assert_matches_transformers(directory, ids, attention_mask, segments):
    hf_model, loading_info = transformers.AutoModel.from_pretrained(directory, output_loading_info=True)
    assert [name for name in loading_info["missing_keys"] if "pooler" not in name] == []
    flat_ids, flat_segments = (np.asarray(tensor[attention_mask]) for tensor in (ids, segments))
    tokens = PackedTokens.from_sequences(flat_ids, attention_mask.sum(1).numpy(), flat_segments)
    with torch.no_grad():
        segment_inputs = {} if hf_model.config.model_type == "modernbert" else {"token_type_ids": segments}
        expected_output = hf_model.eval()(input_ids=ids, attention_mask=attention_mask, **segment_inputs)
        actual_states = load_encoder(Path(directory)).eval()(tokens)
    torch.testing.assert_close(
        actual_states, expected_output.last_hidden_state[attention_mask], atol=1e-4, rtol=0
    )


def assert_matches_transformers_on_text(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    batch = tokenizer(
        ["The cat sat on the mat.", "Rain."],
        ["It was warm there.", "We stayed in."],
        padding=True,
        truncation=True,
        return_tensors="pt",
        return_token_type_ids=True,
    )
    assert_matches_transformers(directory, batch.input_ids, batch.attention_mask.bool(), batch.token_type_ids)
