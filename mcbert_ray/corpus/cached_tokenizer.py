"""Encodes text to the same ids as `tokenizers`, but tokenizes each distinct word only once."""

import json
import string
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from mcbert_ray.corpus.ragged import IntArray, compute_offsets, expand_ranges
from mcbert_ray.corpus.sentences import NON_ASCII_SPACES

SplitRule = Literal["bert", "byte-level"]  # the pre-tokenizer whose word boundaries `split_words` follows

_MAX_CACHE_BYTES = 2**23
_BATCH_BYTES = 2**14
_CHARACTER_WISE_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
# Lookup tables by byte value. NFC can compose <, = or > with the next character.
_IS_PUNCTUATION = np.isin(np.arange(256), [ord(char) for char in string.punctuation if char not in "<=>"])
_IS_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])


class CachedTokenizer:
    """Caches the ids of words between calls. A special token in the text is encoded as ordinary text."""

    def __init__(self, tokenizer_json: str, reserved_ids: frozenset[int]) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.encode_special_tokens = True
        self._reserved_ids = reserved_ids
        self._split_rule = detect_split_rule(json.loads(tokenizer_json))
        self._cached_words = pa.array([], pa.string())
        self._cached_ids = pa.array([], pa.list_(pa.int32()))

    def encode_batch(self, texts: pa.Array) -> tuple[IntArray, IntArray]:
        """Return the concatenated ids of `texts` [token_count], and their offsets [len(texts) + 1]."""
        if self._split_rule:
            words, text_offsets = split_words(texts, self._split_rule)
        else:
            words, text_offsets = texts, np.arange(len(texts) + 1)
        encoded_words = pc.dictionary_encode(words)
        unique_word_ids = self._get_word_ids(encoded_words.dictionary)
        word_indices = encoded_words.indices.to_numpy()
        unique_word_offsets = unique_word_ids.offsets.to_numpy()
        token_counts = np.diff(unique_word_offsets)[word_indices]
        ids = unique_word_ids.values.to_numpy()[
            expand_ranges(unique_word_offsets[word_indices], token_counts)
        ]
        return ids, compute_offsets(token_counts)[text_offsets]

    def _get_word_ids(self, words: pa.Array) -> pa.Array:
        """Return the token ids of each word in `words`, and cache new words up to `_MAX_CACHE_BYTES`."""
        if self._split_rule == "bert":
            words = pc.ascii_trim(words, " \n")
        cache_indices = pc.fill_null(pc.index_in(words, self._cached_words), -1).to_numpy().copy()
        cache_misses = pc.dictionary_encode(words.filter(cache_indices < 0))
        new_words = cache_misses.dictionary
        cache_indices[cache_indices < 0] = len(self._cached_words) + cache_misses.indices.to_numpy()
        ids = pa.concat_arrays([self._cached_ids, *map(self._tokenize_words, _iter_batches(new_words))])
        if self._split_rule and self._cached_words.nbytes + new_words.nbytes < _MAX_CACHE_BYTES:
            self._cached_words, self._cached_ids = pa.concat_arrays([self._cached_words, new_words]), ids
        return ids.take(cache_indices)

    def _tokenize_words(self, words: list[str]) -> pa.Array:
        id_lists = self._encode_uncached(words)
        if not self._reserved_ids.isdisjoint(chain.from_iterable(id_lists)):
            id_lists = [list(chain.from_iterable(map(self._expand_reserved_id, ids))) for ids in id_lists]
        return pa.array(id_lists, pa.list_(pa.int32()))

    def _expand_reserved_id(self, token_id: int) -> list[int]:
        """Return `[token_id]`, or the ids of the token's characters if `token_id` is reserved.

        Some vocabularies have a special token as an ordinary subword too.
        """
        if token_id not in self._reserved_ids:
            return [token_id]
        characters = list(self._tokenizer.id_to_token(token_id) or "")
        return list(chain.from_iterable(self._encode_uncached(characters)))

    def _encode_uncached(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def split_words(texts: pa.Array, split_rule: SplitRule) -> tuple[pa.Array, IntArray]:
    """Return the words of `texts` without a copy, and the word offset of each text [len(texts) + 1]."""
    _, offset_buffer, data_buffer = texts.buffers()
    text_offsets = np.frombuffer(offset_buffer, np.int32)[texts.offset :][: len(texts) + 1]
    utf8_bytes = np.frombuffer(data_buffer, np.uint8)[: text_offsets[-1]]
    is_boundary = np.zeros(len(utf8_bytes) + 1, bool)
    is_boundary[1:-1] = ((utf8_bytes[1:] == ord(" ")) | (utf8_bytes[1:] == ord("\n"))) & (
        utf8_bytes[:-1] > ord(" ")
    )
    punctuation_indices = np.flatnonzero(_IS_PUNCTUATION[utf8_bytes])
    if split_rule == "bert":
        is_boundary[punctuation_indices] = is_boundary[punctuation_indices + 1] = True
    else:  # consecutive punctuation is one word, and so is an apostrophe with the following letters
        boundaries_after_non_ascii = np.flatnonzero(is_boundary[1:] & (utf8_bytes > 127)) + 1
        is_boundary[_select_boundaries_after_space(utf8_bytes, boundaries_after_non_ascii)] = False
        follows_word, precedes_word = (
            _IS_ALPHANUMERIC[utf8_bytes.take(punctuation_indices + shift, mode="clip")] for shift in (-1, 1)
        )
        is_boundary[punctuation_indices[follows_word]] = True
        is_boundary[
            punctuation_indices[precedes_word & (utf8_bytes[punctuation_indices] != ord("'"))] + 1
        ] = True
    is_boundary[: text_offsets[0]] = False
    is_boundary[text_offsets] = True
    word_offsets = np.flatnonzero(is_boundary).astype(np.int32)
    words = pa.StringArray.from_buffers(len(word_offsets) - 1, pa.py_buffer(word_offsets), data_buffer)
    return words, np.searchsorted(word_offsets, text_offsets)


def detect_split_rule(definition: dict[str, Any]) -> SplitRule | None:
    """Return the rule that splits a text without changing its token ids, or None if no rule is known.

    `definition` is the parsed content of a tokenizer.json.
    """
    if not all(token["special"] for token in definition["added_tokens"]):
        return None
    normalizers = _flatten_component(definition["normalizer"], "normalizers")
    pre_tokenizers = _flatten_component(definition["pre_tokenizer"], "pretokenizers")
    pre_tokenizer = next(iter(pre_tokenizers), {"type": None})
    if pre_tokenizer["type"] == "BertPreTokenizer" and all(map(_is_character_wise, normalizers)):
        return "bert"
    if pre_tokenizer["type"] == "ByteLevel" and not normalizers and not pre_tokenizer["add_prefix_space"]:
        return "byte-level" if pre_tokenizer["use_regex"] else None
    return None


def _flatten_component(component: dict[str, Any] | None, sequence_key: str) -> list[dict[str, Any]]:
    return [] if component is None else component.get(sequence_key, [component])


def _is_character_wise(normalizer: dict[str, Any]) -> bool:
    if normalizer["type"] == "Replace":
        pattern = normalizer["pattern"].get("String", "")
        return len(pattern) == 1 and pattern not in string.whitespace + string.punctuation
    return normalizer["type"] in _CHARACTER_WISE_NORMALIZERS


def _select_boundaries_after_space(utf8_bytes: IntArray, boundaries: IntArray) -> IntArray:
    """Return the `boundaries` in the UTF-8 bytes `utf8_bytes` that follow a non-ASCII space.

    A byte-level tokenizer treats consecutive spaces of any kind as one word.
    """
    preceding_bytes = sum(
        utf8_bytes[np.maximum(boundaries - distance, 0)].astype(np.int32) << 8 * (distance - 1)
        for distance in (1, 2, 3)
    )
    space_codes = [int.from_bytes(space.encode()) for space in NON_ASCII_SPACES]
    return boundaries[np.isin(preceding_bytes, space_codes) | np.isin(preceding_bytes & 0xFFFF, space_codes)]


def _iter_batches(texts: pa.Array) -> Iterator[list[str]]:
    """Yield `texts` in batches of about `_BATCH_BYTES`.

    The batches bound memory, since `tokenizers` allocates about 100 bytes for each input byte.
    """
    batch_indices = np.cumsum(pc.binary_length(texts).to_numpy() + 32) // _BATCH_BYTES
    starts = np.flatnonzero(np.diff(batch_indices, prepend=-1))
    for start, stop in zip(starts, [*starts[1:], len(texts)], strict=False):
        yield texts[start:stop].to_pylist()
