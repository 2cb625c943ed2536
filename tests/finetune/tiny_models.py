"""Tiny random checkpoints of each family, learnable tasks, and runs that contain both."""

import json
from random import Random

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from mcbert_ray.checkpoints.index import list_expected_checkpoints
from mcbert_ray.checkpoints.pretrained import cache_pretrained_model
from mcbert_ray.config.load import load_experiment
from mcbert_ray.finetune.trainer import wait_for_results
from mcbert_ray.tasks import store

MAX_LENGTH = 32
ALPHABET_CHARACTERS = "abcdefghijklmnopqrstuvwxyz?[]"
SPECIAL_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
NEUTRAL_WORDS = ["ab", "cd", "efg", "h", "ij"]
TASK_KINDS = ("classification", "regression", "tagging", "qa")
_SIZE_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
MODEL_FAMILIES = {
    "bert": _SIZE_CONFIG,
    "roberta": _SIZE_CONFIG | {"type_vocab_size": 1, "max_position_embeddings": MAX_LENGTH + 2},
    "electra": _SIZE_CONFIG | {"embedding_size": 16},
    "modernbert": _SIZE_CONFIG
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
}


def build_tokenizer(family):
    """Return a tokenizer for `family` with one token per letter.

    RoBERTa's tokenizer is byte-level, and merges a leading space.
    """
    if family == "roberta":
        tokens = [
            *SPECIAL_TOKENS,
            *ALPHABET_CHARACTERS,
            "Ġ",
            *(f"Ġ{letter}" for letter in ALPHABET_CHARACTERS),
        ]
        vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
        tokenizer = Tokenizer(
            models.BPE(vocabulary, [("Ġ", letter) for letter in ALPHABET_CHARACTERS], unk_token="[UNK]")
        )
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = processors.RobertaProcessing(
            ("[SEP]", 2), ("[CLS]", 0), add_prefix_space=False
        )
    else:
        tokens = [*SPECIAL_TOKENS, *ALPHABET_CHARACTERS, *(f"##{letter}" for letter in ALPHABET_CHARACTERS)]
        tokenizer = Tokenizer(models.WordPiece({token: token_id for token_id, token in enumerate(tokens)}))
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            normalizers.Lowercase(),
            pre_tokenizers.BertPreTokenizer(),
        )
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_model(directory, family, **config_overrides):
    tokenizer = build_tokenizer(family)
    default_config = {
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": MAX_LENGTH,
        "initializer_range": 0.1,
    }
    config = transformers.AutoConfig.for_model(
        family, pad_token_id=1, **default_config | MODEL_FAMILIES[family] | config_overrides
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def write_task(directory, kind):
    """Write a task of `kind` to `directory`, and return its `sweep.tasks` entry.

    The labels depend on the words `xy` and `z`. Some texts exceed `MAX_LENGTH` tokens.
    """
    rng, suffix = Random(0), {"tagging": "conll", "qa": "json"}.get(kind, "jsonl")
    directory.mkdir(parents=True)
    for split, row_count in (("train", 60), ("dev", 24)):
        sentences = []
        for row_index in range(row_count):
            words = rng.choices(NEUTRAL_WORDS, k=20 if row_index % 12 == 0 else rng.randint(1, 6))
            words += ["xy"] * (row_index % 3) + ["z"] * (row_index % 2)
            sentences.append(rng.sample(words, len(words)))
        (directory / f"{split}.{suffix}").write_text(_FORMATTERS_BY_KIND[kind](sentences))
    return {"name": kind, "kind": kind} | {
        split: f"{directory}/{split}.{suffix}" for split in ("train", "dev")
    }


def _format_classification(sentences):
    positive_row, negative_row = (
        {"text2": "xy xy xy [SEP]", "label": "<b>some"},
        {"text2": "ab cd", "label": "none"},
    )
    rows = (
        {"text": " ".join(words)} | (positive_row if "xy" in words else negative_row) for words in sentences
    )
    return "\n".join(map(json.dumps, rows))


def _format_regression(sentences):
    rows = ({"text": " ".join(words), "label": 100.5 + 20 * words.count("xy")} for words in sentences)
    return "\n".join(map(json.dumps, rows))


def _format_tagging(sentences):
    tags = {"xy": "B-PER", "z": "B-LOC"}
    return "\n".join("".join(f"{word} {tags.get(word, 'O')}\n" for word in words) for words in sentences)


def _format_qa(sentences):
    paragraphs = []
    for passage in map(" ".join, sentences):
        answers = [{"text": "xy", "answer_start": passage.index("xy")}] if "xy" in passage else []
        paragraphs.append({"context": passage, "qas": [{"question": "ab?", "answers": answers}]})
    return json.dumps({"data": [{"paragraphs": paragraphs}]})


_FORMATTERS_BY_KIND = dict(
    zip(TASK_KINDS, (_format_classification, _format_regression, _format_tagging, _format_qa), strict=True)
)


class PreparedRun:
    """A run with tasks and with the models in `model_sources` as checkpoints, but with no trials."""

    def __init__(self, directory, model_sources, **sweep_overrides):
        sweep_overrides["tasks"] = sweep_overrides.get("tasks") or [
            write_task(directory / kind, kind) for kind in TASK_KINDS
        ]
        raw_experiment = {"name": "run", "storage": str(directory), "device": "cpu", "sweep": sweep_overrides}
        raw_experiment["models"] = {
            name: {"pretrained": str(source)} for name, source in model_sources.items()
        }
        self.experiment = load_experiment(raw_experiment)
        self.run = self.experiment.run
        self.checkpoints = {
            checkpoint.model_name: checkpoint for checkpoint in list_expected_checkpoints(self.experiment)
        }
        for name, source in model_sources.items():
            cache_pretrained_model(str(source), self.checkpoints[name].directory, name, "pretrained")
        self.experiment.layout.experiment_file.write_record(
            {"experiment": self.experiment.model_dump(mode="json")}
        )

    def prepare_inputs(self, model_name, task_name):
        """Tokenize `task_name` for `model_name`, and return the checkpoint and tokenized task directories."""
        checkpoint = self.checkpoints[model_name]
        return checkpoint.directory, store.ensure_task_tokenized(self.experiment, task_name, checkpoint)


def run_epochs(fine_tuner, inputs, hyperparameters):
    return list(wait_for_results(fine_tuner.run_epochs(fine_tuner.load_trial(*inputs, hyperparameters))))


def prepare_all_families(directory, config_overrides=None, **sweep_overrides):
    model_sources = {
        name: write_model(directory / name, name, **(config_overrides or {})) for name in MODEL_FAMILIES
    }
    return PreparedRun(directory, model_sources, **sweep_overrides)
