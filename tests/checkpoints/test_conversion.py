import pytest
import torch
import transformers

from mcbert_ray.checkpoints.conversion import build_checkpoint_files, read_checkpoint
from mcbert_ray.errors import McbertError
from tests.model.parity import assert_matches_transformers, assert_matches_transformers_on_text

MODEL_CONFIG = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
MODERNBERT_CONFIG = MODEL_CONFIG | {"local_attention": 4, "pad_token_id": 0}


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"]
)
def test_hub_model_loaded_into_encoder_matches_transformers(find_hub_model_directory, name):
    assert_matches_transformers_on_text(find_hub_model_directory(name))


@pytest.mark.parametrize(
    ("create_model", "model_class"),
    [
        (
            lambda: transformers.ElectraForPreTraining(
                transformers.ElectraConfig(**MODEL_CONFIG, embedding_size=8)
            ),
            "ElectraForPreTraining",
        ),
        (
            lambda: transformers.RobertaForMaskedLM(
                transformers.RobertaConfig(**MODEL_CONFIG, type_vocab_size=1)
            ),
            "BertForMaskedLM",
        ),
        (
            lambda: transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**MODERNBERT_CONFIG)),
            "ModernBertForMaskedLM",
        ),
        (
            lambda: transformers.BertForPreTraining(transformers.BertConfig(**MODEL_CONFIG)),
            "BertForPreTraining",
        ),
    ],
)
def test_checkpoint_round_trip_preserves_logits(tmp_path, create_model, model_class):
    original_model = create_model().eval()
    for parameter in original_model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    original_model.save_pretrained(tmp_path / "original")
    input_ids = torch.randint(2, 40, (2, 9))
    assert_matches_transformers(tmp_path / "original", input_ids, input_ids > 0, torch.zeros_like(input_ids))
    files = build_checkpoint_files(*read_checkpoint(tmp_path / "original"), model_class, {"pad_token_id": 0})
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    converted_model = getattr(transformers, model_class).from_pretrained(tmp_path).eval()
    torch.testing.assert_close(converted_model(input_ids).to_tuple(), original_model(input_ids).to_tuple())


def test_truncated_weights_raise_with_file_name(tmp_path):
    transformers.BertModel(transformers.BertConfig(**MODEL_CONFIG)).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(McbertError, match=r"model\.safetensors is corrupted"):
        read_checkpoint(tmp_path)
