"""Extractive question answering: sliding windows over a passage, span decoding and SQuAD's metrics."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import Encoding, Tokenizer

from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.metrics import Array
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples

MAX_QUESTION_TOKEN_COUNT = 64
MAX_ANSWER_TOKEN_COUNT = 30
MAX_WINDOW_OVERLAP = 128
_PUNCTUATION_DELETION_TABLE = str.maketrans("", "", string.punctuation)


def encode_windows(
    tokenizer: Tokenizer, question: str, passage: str, max_length: int
) -> tuple[list[Encoding], bool]:
    """Return the encodings of `question` with each window of `passage`, and whether `question` was truncated.

    The windows overlap, and each encoding has at most `max_length` tokens.
    """
    tokenizer.no_truncation()
    question_encoding = tokenizer.encode(question, add_special_tokens=False)
    max_question_length = min(MAX_QUESTION_TOKEN_COUNT, max_length // 2 - 2)
    if is_truncated := len(question_encoding) > max_question_length:
        question = question[: question_encoding.offsets[max_question_length][0]].rstrip()
    passage_capacity = max_length - max_question_length - tokenizer.num_special_tokens_to_add(is_pair=True)
    stride = min(MAX_WINDOW_OVERLAP, passage_capacity // 2)
    tokenizer.enable_truncation(max_length, stride=stride, strategy="only_second")
    first_window = tokenizer.encode(question, passage)
    return [first_window, *first_window.overflowing], is_truncated


def get_passage_offsets(window: Encoding) -> Array:
    """Return the start and end character offsets [token_count, 2] of `window`; -1 for non-passage tokens."""
    is_in_passage = np.array([sequence_id == 1 for sequence_id in window.sequence_ids])
    return np.where(is_in_passage[:, None], np.array(window.offsets), -1).astype(np.int32)


def find_answer_span(offsets: Array, label: Mapping[str, Any]) -> tuple[int, int]:
    """Return the indices of the first and last token of the first answer in `label`.

    `offsets` [token_count, 2] is from `get_passage_offsets`. The result is (0, 0) unless the window contains
    the entire answer.
    """
    passage_indices = np.flatnonzero(offsets[:, 0] >= 0)
    if not label["texts"] or not len(passage_indices):
        return 0, 0
    answer_text = label["texts"][0]
    answer_start_offset = label["start"] + len(answer_text) - len(answer_text.lstrip())
    answer_end_offset = label["start"] + len(answer_text.rstrip())
    token_start_offsets, token_end_offsets = offsets[passage_indices].T
    answer_indices = passage_indices[
        (token_end_offsets > answer_start_offset) & (token_start_offsets < answer_end_offset)
    ]
    is_contained = (
        len(answer_indices)
        and token_start_offsets[0] <= answer_start_offset
        and answer_end_offset <= token_end_offsets[-1]
    )
    return (int(answer_indices[0]), int(answer_indices[-1])) if is_contained else (0, 0)


def decode_answers(
    logits: Array, windows: TokenizedExamples, passages: Sequence[str], allow_no_answer: bool
) -> list[str]:
    """Return each question's best span of `passages`, given `logits` [token_count, 2] for `windows`.

    With `allow_no_answer`, the text is empty if every window's null score exceeds the best span's score.
    """
    answers = [""] * len(passages)
    best_scores, null_scores = np.full(len(passages), -np.inf), np.full(len(passages), np.inf)
    for token_offset, length, example_index in zip(
        windows.start_indices, windows.lengths, windows.rows, strict=True
    ):
        offsets, window_logits = (
            windows.sources[token_offset : token_offset + length],
            logits[token_offset : token_offset + length],
        )
        start_logits, end_logits = np.where(offsets >= 0, window_logits, -np.inf).T
        end_logits = np.pad(end_logits, (0, MAX_ANSWER_TOKEN_COUNT - 1), constant_values=-np.inf)
        span_scores = start_logits[:, None] + sliding_window_view(end_logits, MAX_ANSWER_TOKEN_COUNT)
        start_index, end_index_offset = divmod(int(span_scores.argmax()), MAX_ANSWER_TOKEN_COUNT)
        end_index = start_index + end_index_offset
        null_scores[example_index] = min(null_scores[example_index], window_logits[0].sum())
        if span_scores[start_index, end_index_offset] > best_scores[example_index]:
            best_scores[example_index] = span_scores[start_index, end_index_offset]
            answers[example_index] = passages[example_index][offsets[start_index, 0] : offsets[end_index, 1]]
    return [
        "" if allow_no_answer and null_scores[example_index] > best_scores[example_index] else answer
        for example_index, answer in enumerate(answers)
    ]


def score_answers(logits: Array, windows: TokenizedExamples, examples: Examples) -> Array:
    """Return each question's exact match and F1 [len(examples), 2].

    `logits` [token_count, 2] has the start and end logits of `windows`. An empty answer is allowed only if
    a question in `examples` is unanswerable.
    """
    references = [label["texts"] for label in examples.labels]
    answers = decode_answers(logits, windows, examples.pairs or [], allow_no_answer=not all(references))
    return np.array([score_answer(*pair) for pair in zip(answers, references, strict=True)], np.float32)


def score_answer(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """Return the exact match and the F1 of `answer`, each for the best of `references`, as SQuAD does."""
    answer_words = _split_normalized_words(answer)
    reference_word_lists = list(filter(None, map(_split_normalized_words, references))) or [[]]
    f1 = max(_compute_word_f1(answer_words, reference_words) for reference_words in reference_word_lists)
    return float(answer_words in reference_word_lists), f1


def _split_normalized_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION_DELETION_TABLE)).split()


def _compute_word_f1(answer_words: list[str], reference_words: list[str]) -> float:
    if not answer_words or not reference_words:
        return float(answer_words == reference_words)
    return (
        2
        * (Counter(answer_words) & Counter(reference_words)).total()
        / (len(answer_words) + len(reference_words))
    )
