"""CoNLL files: one word per line with its tag in the last field, and a blank line between sentences."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.readers.files import open_text

_TAG_PATTERN = re.compile(r"O|[BIESLU](-.+)?")


class TaggedWord(NamedTuple):
    text: str
    tag: str
    source_location: str  # the file and the line


def read_sentences(files: list[StoragePath], encoding: str) -> list[list[TaggedWord]]:
    """Return the sentences of `files`, decoded with `encoding`, with their tags in upper case."""
    sentences = [sentence for file in files for sentence in _iter_sentences(file, encoding) if sentence]
    if not sentences:
        raise McbertError(f"{files[0]} has no sentences; use a file that has examples")
    return sentences


def _iter_sentences(file: StoragePath, encoding: str) -> Iterator[list[TaggedWord]]:
    sentence: list[TaggedWord] = []
    field_count = 0  # the field count of the file's first tagged line
    for line_number, line in enumerate(open_text(file, encoding), 1):
        fields, source_location = re.findall(r"[^ \t\n]+", line), f"{file}, line {line_number}"
        if not line.strip() or fields[0] == "-DOCSTART-":
            yield sentence
            sentence = []
            continue
        is_tagged = len(fields) > 1 and _TAG_PATTERN.fullmatch(fields[-1].upper())
        if line.startswith("#") and not sentence and (not is_tagged or "=" in fields[1:]):
            continue
        if not is_tagged:
            raise McbertError(
                f"{source_location}: expected a word and, in the last field, a tag such as O, B-PER or "
                f"I-PER, but found {line.strip()[:40]!r}; correct this line"
            )
        if len(fields) != (field_count := field_count or len(fields)):
            raise McbertError(
                f"{source_location}: the line has {len(fields)} fields, but earlier lines "
                f"have {field_count}; correct this line"
            )
        sentence.append(TaggedWord(fields[0], fields[-1].upper(), source_location))
    yield sentence
