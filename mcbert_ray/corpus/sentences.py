"""Sentence segmentation."""

import re
from itertools import pairwise

from sentencex import segment

NON_ASCII_SPACES = [chr(code_point) for code_point in range(0x80, 0x3001) if chr(code_point).isspace()]

# The line breaks at which the text is split before segmentation. sentencex ignores a line break after a
# quote, so one unmatched quote would join all later sentences, and sentencex drops some blank lines. A line
# that ends in a short capitalized word and a period ("Mrs.") is not split by this pattern.
_SENTENCE_FINAL_NEWLINE_PATTERN = re.compile(
    "\n(?:(?=\n)|(?<=[.!?\"'\u201d\u2019]\n)(?<![A-Z][a-z]\\.\n)(?<![A-Z][a-z]{2}\\.\n))"
)
_CJK_TERMINATORS = "\u3002\uff01\uff1f\u201d\u300d"  # Chinese and Japanese have no space after a sentence
_WINDOW_CHARS = 2048  # on Chinese, or after an unmatched quote, sentencex takes quadratic time


def split_sentences(text: str, language: str) -> list[str]:
    """Return sentences whose concatenation is `text`. Whitespace starts a sentence, as tokenizers expect."""
    normalized_text = text
    for space in NON_ASCII_SPACES:  # sentencex panics if such a space precedes an initial
        normalized_text = normalized_text.replace(space, " ")
    end_offsets, start = [0], 0
    for stop in [
        *(match.end() for match in _SENTENCE_FINAL_NEWLINE_PATTERN.finditer(normalized_text)),
        len(normalized_text),
    ]:
        while stop - start > _WINDOW_CHARS:
            complete_sentences = segment(language, normalized_text[start : start + _WINDOW_CHARS])[:-1]
            end_offsets += _find_sentence_ends(complete_sentences, normalized_text, start)
            # The next window starts with the sentence that this window truncated.
            start = end_offsets[-1] if end_offsets[-1] > start + _WINDOW_CHARS // 2 else start + _WINDOW_CHARS
        end_offsets += _find_sentence_ends(
            segment(language, normalized_text[start:stop]), normalized_text, start
        )
        start = stop
    return [text[start:end] for start, end in pairwise([*end_offsets, len(text)]) if start < end]


def _find_sentence_ends(sentences: list[str], text: str, start: int) -> list[int]:
    """Return the offsets after the last non-space characters of `sentences`, which begin at `text[start]`."""
    end_offsets = []
    for sentence in sentences:
        end = start + len(sentence.rstrip())
        if end > start:
            next_character = text[end : end + 1]
            if next_character.isspace() or (next_character.isalpha() and text[end - 1] in _CJK_TERMINATORS):
                end_offsets.append(end)  # excludes a period inside a word, as in "node.Js"
        start += len(sentence)
    return end_offsets
