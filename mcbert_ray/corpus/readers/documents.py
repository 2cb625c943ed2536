"""Reads the documents in a span of any format."""

from collections.abc import Iterable, Iterator

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.corpus.readers.lines import LineReader
from mcbert_ray.corpus.readers.records import iter_csv_texts, iter_json_texts, iter_parquet_texts
from mcbert_ray.corpus.readers.spans import Span, open_span

MAX_PART_CHARS = 2**21
_PART_SEPARATORS = ("\n\n", ".\n", "\n", ". ", "。", " ")  # in order of preference

# A substring of a document, and whether that substring ends the document.
Fragment = tuple[str, bool]


def read_documents(source: SourceConfig, span: Span) -> Iterator[tuple[str, bool]]:
    """Yield (text, is_continuation) for each document in `span` of `source`.

    A document of more than `MAX_PART_CHARS` characters is yielded in several parts. `is_continuation` is
    True for every part except the first.
    """
    with open_span(source, span) as (file_format, stream):
        if file_format == "parquet":
            yield from _join_fragments(_split_records(iter_parquet_texts(source, span, stream)))
            return
        reader = LineReader(span, stream, source.encoding)
        if file_format == "jsonl":
            yield from _join_fragments(_split_records(iter_json_texts(source, reader)))
        elif file_format == "csv":
            yield from _join_fragments(_split_records(iter_csv_texts(source, reader)))
        elif file_format == "wikiextractor":
            yield from _join_fragments(_split_at_doc_tags(reader.iter_lines(MAX_PART_CHARS)))
        elif source.document_per == "file":
            fragments = ((line, False) for line in reader.iter_lines(MAX_PART_CHARS))
            yield from _join_fragments(fragments, is_continuation=span.start > 0, keep_empty=span.start == 0)
        else:
            split_lines = _split_at_newlines if source.document_per == "line" else _split_at_blank_lines
            yield from _join_fragments(split_lines(reader.iter_lines(MAX_PART_CHARS)))


def _split_records(texts: Iterable[str]) -> Iterator[Fragment]:
    for text in texts:
        text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
        for start in range(0, len(text) or 1, MAX_PART_CHARS):
            yield text[start : start + MAX_PART_CHARS], start + MAX_PART_CHARS >= len(text)


def _split_at_newlines(lines: Iterable[str]) -> Iterator[Fragment]:
    is_in_document = False
    for line in lines:
        if is_in_document or line.strip():
            is_in_document = not line.endswith("\n")
            yield line, not is_in_document


def _split_at_blank_lines(lines: Iterable[str]) -> Iterator[Fragment]:
    is_in_document = False
    for line in lines:
        has_text = bool(line.strip())
        if is_in_document or has_text:
            is_in_document = has_text
            yield line, not is_in_document


def _split_at_doc_tags(lines: Iterable[str]) -> Iterator[Fragment]:
    is_in_document = False
    for line in lines:
        is_opening_tag = line.startswith("<doc id=")
        if is_opening_tag or (line.startswith("</doc>") and line.rstrip() == "</doc>"):
            if is_in_document:
                yield "", True
            is_in_document = is_opening_tag
        elif is_in_document or line.strip():
            is_in_document = True
            yield line, False


def _join_fragments(
    fragments: Iterable[Fragment], is_continuation: bool = False, keep_empty: bool = False
) -> Iterator[tuple[str, bool]]:
    """Join `fragments` into texts, and yield (text, is_continuation) for each text.

    `is_continuation` is the flag of the first text. With `keep_empty`, an empty `fragments` yields one empty
    document.
    """
    buffer, buffer_length = [""] * keep_empty, 0
    for fragment, is_last in fragments:
        buffer.append(fragment)
        buffer_length += len(fragment)
        while buffer_length > MAX_PART_CHARS:
            text = "".join(buffer)
            part_end = _find_part_end(text)
            yield text[:part_end].strip(), is_continuation
            buffer, buffer_length, is_continuation = [text[part_end:]], buffer_length - part_end, True
        if is_last:
            yield "".join(buffer).strip(), is_continuation
            buffer, buffer_length, is_continuation = [], 0, False
    if buffer:
        yield "".join(buffer).strip(), is_continuation


def _find_part_end(text: str) -> int:
    offsets = (text.rfind(separator, MAX_PART_CHARS // 2, MAX_PART_CHARS) for separator in _PART_SEPARATORS)
    return next((offset + 1 for offset in offsets if offset > 0), MAX_PART_CHARS)
