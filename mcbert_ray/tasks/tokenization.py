"""Tokenizes and truncates a task's examples."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from mcbert_ray.config.tasks import TaskKind
from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.metrics import Array
from mcbert_ray.tasks.question_answering import encode_windows, find_answer_span, get_passage_offsets
from mcbert_ray.tasks.tagging import compute_word_indices
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples

_ENCODE_BATCH_SIZE = 512  # the example count per call, limited because Encoding objects are large
_NO_SOURCES = np.zeros(0, np.int32)


class _EncodedSequence(NamedTuple):
    example_index: int
    encoding: Encoding
    is_truncated: bool
    targets: Any  # this sequence's slice of `TokenizedExamples.targets`
    sources: Array = _NO_SOURCES
    token_indices: Array | slice = slice(None)  # the tokens of `encoding` that remain after truncation


def load_tokenizer(tokenizer_json: bytes) -> Tokenizer:
    """Return the tokenizer that `tokenizer_json` defines, without padding or truncation."""
    definition = json.loads(tokenizer_json) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.encode_special_tokens = True  # "[SEP]" in a text is encoded as ordinary text
    return tokenizer


def tokenize_examples(
    examples: Examples, kind: TaskKind, tokenizer: Tokenizer, max_length: int
) -> tuple[TokenizedExamples, int]:
    """Return `examples` as sequences of at most `max_length` tokens, and the truncated example count."""
    if kind == "qa":
        return _concatenate_sequences(_encode_questions(examples, tokenizer, max_length))
    return _concatenate_sequences(_encode_texts(examples, kind, tokenizer, max_length))


def _encode_texts(
    examples: Examples, kind: TaskKind, tokenizer: Tokenizer, max_length: int
) -> Iterator[_EncodedSequence]:
    inputs = examples.tokenizer_inputs
    encode_batch = tokenizer.encode_batch if kind == "tagging" else tokenizer.encode_batch_fast
    batches = (
        encode_batch(inputs[start_index : start_index + _ENCODE_BATCH_SIZE])
        for start_index in range(0, len(inputs), _ENCODE_BATCH_SIZE)
    )
    for example_index, encoding in enumerate(chain.from_iterable(batches)):
        is_truncated = len(encoding) > max_length
        token_indices = _truncate_longest_first(encoding, max_length) if is_truncated else slice(None)
        if kind == "tagging":
            word_indices = compute_word_indices(examples.texts[example_index], encoding)[token_indices]
            tags = np.array([*examples.labels[example_index], IGNORE_INDEX])[word_indices]
            yield _EncodedSequence(example_index, encoding, is_truncated, tags, word_indices, token_indices)
        else:
            labels = examples.labels[example_index : example_index + 1]
            yield _EncodedSequence(example_index, encoding, is_truncated, labels, token_indices=token_indices)


def _truncate_longest_first(encoding: Encoding, max_length: int) -> Array:
    """Return the indices of the tokens of `encoding` that `longest_first` truncation to `max_length` keeps.

    The tokenizer's truncation also builds the Cartesian product of both texts' overflowing windows, which
    takes gigabytes of memory for two long documents.
    """
    sequence_ids = np.array(encoding.sequence_ids, float)  # a special token's None becomes NaN
    shorter_indices, longer_indices = sorted(
        (np.flatnonzero(sequence_ids == sequence_id) for sequence_id in (0, 1)), key=len
    )
    capacity = max_length - int(np.isnan(sequence_ids).sum())
    shorter_length = min(len(shorter_indices), capacity // 2)
    removed_indices = np.r_[shorter_indices[shorter_length:], longer_indices[capacity - shorter_length :]]
    return np.delete(np.arange(len(sequence_ids)), removed_indices)


def _encode_questions(
    examples: Examples, tokenizer: Tokenizer, max_length: int
) -> Iterator[_EncodedSequence]:
    for example_index, (question, passage) in enumerate(
        zip(examples.texts, examples.pairs or [], strict=True)
    ):
        windows, is_truncated = encode_windows(tokenizer, question, passage, max_length)
        for window in windows:
            offsets = get_passage_offsets(window)
            answer_span = find_answer_span(offsets, examples.labels[example_index])
            yield _EncodedSequence(example_index, window, is_truncated, [answer_span], offsets)


def _concatenate_sequences(sequences: Iterable[_EncodedSequence]) -> tuple[TokenizedExamples, int]:
    example_indices, targets, ids, type_ids, sources, truncated_indices = [], [], [], [], [], set()
    for sequence in sequences:
        example_indices.append(sequence.example_index)
        targets.append(sequence.targets)
        ids.append(np.array(sequence.encoding.ids, np.int32)[sequence.token_indices])
        type_ids.append(np.array(sequence.encoding.type_ids, np.uint8)[sequence.token_indices])
        sources.append(sequence.sources)
        if sequence.is_truncated:
            truncated_indices.add(sequence.example_index)
    lengths = np.array([len(token_ids) for token_ids in ids])
    arrays = map(np.concatenate, (targets, ids, type_ids, sources))
    return TokenizedExamples(lengths, np.array(example_indices), *arrays), len(truncated_indices)
