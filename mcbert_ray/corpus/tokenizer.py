"""The corpus's tokenizer in its stored form, and the loading of a pretrained tokenizer."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tokenizers import BertWordPieceTokenizer, Tokenizer, models

from mcbert_ray.corpus.manifest import Vocabulary
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.storage.hub import download_snapshot
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import TOKENIZER_CONFIG_NAME, TOKENIZER_NAME

NOTA_TOKEN = "[NOTA]"
# BERT's and RoBERTa's special tokens, by their attribute names in Transformers.
DEFAULT_SPECIAL_TOKENS = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
_VOCAB_NAME, _SPECIAL_TOKENS_MAP_NAME = "vocab.txt", "special_tokens_map.json"
_TOKENIZER_FILE_NAMES = (TOKENIZER_NAME, _VOCAB_NAME, TOKENIZER_CONFIG_NAME, _SPECIAL_TOKENS_MAP_NAME)


@dataclass(frozen=True)
class StoredTokenizer:
    json: str  # the content of tokenizer.json
    roles: dict[str, str]  # the special tokens, by their attribute names in Transformers

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, tokenizer_config: dict[str, Any] | None = None) -> Self:
        """Return the stored form of `tokenizer`. Special tokens not in `tokenizer_config` have defaults."""
        roles = {}
        for role, default_tokens in DEFAULT_SPECIAL_TOKENS.items():
            raw_value = (tokenizer_config or {}).get(role)
            candidates = [raw_value["content"] if isinstance(raw_value, dict) else raw_value, *default_tokens]
            if tokens := [
                token for token in candidates if token and tokenizer.token_to_id(token) is not None
            ]:
                roles[role] = tokens[0]
        return cls(tokenizer.to_str(), roles)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = Tokenizer.from_str(self.json)
        ids_by_role = {role: tokenizer.token_to_id(token) for role, token in self.roles.items()}
        added_tokens = tokenizer.get_added_tokens_decoder()
        special_tokens = {
            token_id: token.content for token_id, token in added_tokens.items() if token.special
        }
        return Vocabulary(
            size=max(tokenizer.get_vocab().values()) + 1,
            pad=ids_by_role["pad_token"],
            cls=ids_by_role["cls_token"],
            sep=ids_by_role["sep_token"],
            mask=ids_by_role["mask_token"],
            unknown=ids_by_role.get("unk_token"),
            nota=tokenizer.token_to_id(NOTA_TOKEN) if NOTA_TOKEN in special_tokens.values() else None,
            special=tuple(sorted({*special_tokens, *ids_by_role.values()})),
        )

    def write_files(self, directory: StoragePath, max_length: int) -> None:
        """Write the `AutoTokenizer` files into `directory`, with `max_length` as `model_max_length`."""
        tokenizer_config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": max_length,
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
            **self.roles,
        }
        (directory / TOKENIZER_NAME).write_bytes(self.json.encode())
        (directory / TOKENIZER_CONFIG_NAME).write_bytes(json.dumps(tokenizer_config, indent=1).encode())


def is_hub_id(source: str) -> bool:
    """Return whether `source` is neither a URI nor an absolute path."""
    return "://" not in source and not source.startswith("/")


def fetch_tokenizer(source: str) -> StoredTokenizer:
    """Return the tokenizer at `source` (a directory, a tokenizer.json or a Hub id), with unchanged ids."""
    try:
        path = _download_tokenizer(source) if is_hub_id(source) else StoragePath.parse(source)
        tokenizer_config = json.loads(_read_optional_file(path, _SPECIAL_TOKENS_MAP_NAME) or "{}")
        tokenizer_config |= json.loads(_read_optional_file(path, TOKENIZER_CONFIG_NAME) or "{}")
        tokenizer = _load_tokenizer(source, path, tokenizer_config)
    except McbertError:
        raise
    except Exception as error:  # `tokenizers` raises `Exception`, and the Hub client raises many types
        raise McbertError(
            f"corpus.tokenizer: cannot load {source}: {get_first_line(error)}; "
            "set corpus.tokenizer to bpe, wordpiece, a tokenizer directory or a reachable Hub id"
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    stored_tokenizer = StoredTokenizer.from_tokenizer(tokenizer, tokenizer_config)
    for role in DEFAULT_SPECIAL_TOKENS:
        if role not in stored_tokenizer.roles and role != "unk_token":
            raise McbertError(
                f"corpus.tokenizer: {source} has no {role}; use the tokenizer of an encoder, such as BERT"
            )
    return stored_tokenizer


def _load_tokenizer(source: str, path: StoragePath, tokenizer_config: dict[str, Any]) -> Tokenizer:
    if tokenizer_json := _read_optional_file(path, TOKENIZER_NAME):
        return Tokenizer.from_str(tokenizer_json)
    vocab_text = _read_optional_file(path, _VOCAB_NAME)
    class_name = tokenizer_config.get("tokenizer_class", "BertTokenizer")
    if not vocab_text or class_name.removesuffix("Fast") != "BertTokenizer":
        raise McbertError(
            f"corpus.tokenizer: {source} has no tokenizer.json; "
            "create that file with Transformers' save_pretrained"
        )
    lines = vocab_text.removesuffix("\n").split("\n")
    wordpiece_tokenizer = BertWordPieceTokenizer(
        {line.removesuffix("\r"): token_id for token_id, line in enumerate(lines)},
        lowercase=tokenizer_config.get("do_lower_case", True),
        strip_accents=tokenizer_config.get("strip_accents"),
    )
    return Tokenizer.from_str(wordpiece_tokenizer.to_str())


def _read_optional_file(path: StoragePath, file_name: str) -> str | None:
    """Return the text of `file_name`, or None if it is missing. `path` is a directory or a tokenizer.json."""
    if path.get_file_info().is_file:
        file = path if file_name == TOKENIZER_NAME else path.parent / file_name
    else:
        file = path / file_name
    return file.read_bytes().decode("utf-8-sig") if file.exists() else None


def _download_tokenizer(repository: str) -> StoragePath:
    """Return the cache directory of `repository`. A cached revision is reused and never updated.

    Reusing the revision keeps the tokenizer identical in all steps of a build.
    """
    import huggingface_hub

    if isinstance(cached_file := huggingface_hub.try_to_load_from_cache(repository, TOKENIZER_NAME), str):
        return StoragePath.parse(cached_file).parent
    return StoragePath.parse(download_snapshot(repository, _TOKENIZER_FILE_NAMES))
