"""Reads the text column of JSON Lines, CSV and Parquet files."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.corpus.readers.expansion import validate_expansion
from mcbert_ray.corpus.readers.lines import MAX_RECORD_CHARS, LineReader
from mcbert_ray.corpus.readers.spans import Span
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.text import (
    MAX_HEADER_LINE_NUMBER,
    CsvFieldCountError,
    CsvHeader,
    CsvRowError,
    format_column_names,
    iter_csv_rows,
    iter_header_candidates,
    split_csv_line,
)

_CSV_DELIMITERS = ",;\t|"  # in order of precedence
_SINGLE_COLUMN_DELIMITER = "\x1f"  # never occurs in text, so a single-column file needs no quotes


def iter_json_texts(source: SourceConfig, reader: LineReader) -> Iterator[str]:
    """Yield the value of `source.text_column` in each JSON object of `reader`. A null is an empty text."""
    decode_json = json.JSONDecoder(strict=False).decode
    for line in reader:
        if not line.strip():
            continue
        try:
            record = decode_json(line)
        except RecursionError:
            raise reader.build_error(
                "the JSON nesting exceeds the parser's recursion limit; flatten or remove this line"
            ) from None
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise reader.build_error(
                "the line is not a complete JSON object; JSON Lines has one object per line"
            )
        column_names = (
            [source.text_column] if source.text_column in record else _find_text_columns(source, record)
        )
        if len(column_names) != 1:
            raise reader.build_error(_format_column_error(source, record))
        if not isinstance(record[column_names[0]], str | None):
            raise reader.build_error(f"'{column_names[0]}' is not a string; set the source's text_column")
        yield record[column_names[0]] or ""


def iter_parquet_texts(source: SourceConfig, span: Span, stream: IO[bytes]) -> Iterator[str]:
    """Yield the values of `source.text_column` in the row groups of `span`. `stream` is the entire file."""
    parquet_file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    schema, file = parquet_file.schema_arrow, span.file.storage_path
    column_names = _find_text_columns(source, schema.names)
    if len(column_names) != 1:
        raise McbertError(f"{file}: {_format_column_error(source, schema.names)}")
    column_type = schema.field(column_names[0]).type
    if "string" not in str(column_type) or pa.types.is_nested(column_type):
        raise McbertError(
            f"{file}: '{column_names[0]}' has type {column_type}, but must be a string column; "
            "set the source's text_column"
        )
    group_indices = range(span.start, parquet_file.num_row_groups if span.stop is None else span.stop)
    row_groups = map(parquet_file.metadata.row_group, group_indices)
    column_chunks = [group.column(index) for group in row_groups for index in range(group.num_columns)]
    compressed_bytes, expanded_bytes = sum(chunk.total_compressed_size for chunk in column_chunks), 0
    for batch in (
        parquet_file.iter_batches(64, group_indices, column_names, use_threads=False) if group_indices else ()
    ):
        texts = [text or "" for text in batch.column(0).to_pylist()]
        expanded_bytes += sum(map(len, texts))
        validate_expansion(file, compressed_bytes, expanded_bytes)
        yield from texts


def iter_csv_texts(source: SourceConfig, reader: LineReader) -> Iterator[str]:
    """Yield the field `source.text_column` of each non-blank row under the header of `reader`."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = iter(reader)
    first_lines = list(islice(lines, MAX_HEADER_LINE_NUMBER))
    if not "".join(first_lines).strip():
        return
    header = _find_header(source, first_lines, reader)
    column_index = header.column_names.index(_find_text_columns(source, header.column_names)[0])
    try:
        for _, fields in iter_csv_rows(chain(first_lines, lines), header, source.quoted):
            yield fields[column_index]
    except CsvFieldCountError as error:
        raise reader.build_error(str(error), error.line_number) from None
    except CsvRowError as error:
        message = f"a quote is not closed properly ({error}); if quotes are plain text, set quoted: false"
        raise reader.build_error(message, error.line_number) from None


def _find_header(source: SourceConfig, first_lines: list[str], reader: LineReader) -> CsvHeader:
    """Return the header from the first line in `first_lines` that names `source.text_column`, or raise."""
    for header in iter_header_candidates(first_lines, _SINGLE_COLUMN_DELIMITER + _CSV_DELIMITERS):
        column_names = _find_text_columns(source, header.column_names)
        if column_names and not _is_data_row(source, first_lines, header):
            if len(column_names) > 1:
                message = f"two columns are named '{source.text_column}'; rename one column"
                raise reader.build_error(message, header.line_number)
            return header
    line_number, line = next((number, line) for number, line in enumerate(first_lines, 1) if line.strip())
    column_names = line.strip().split(max(_CSV_DELIMITERS, key=line.count))
    raise reader.build_error(_format_column_error(source, column_names), line_number)


def _is_data_row(source: SourceConfig, first_lines: list[str], candidate: CsvHeader) -> bool:
    """Return whether `candidate` is a data row with a field equal to `source.text_column`, not a header.

    For example, a `type` column may have the value "text". Such a row follows a complete row, and either
    contains a number or is not the only row with that value.
    """
    remaining_rows = [split_csv_line(line, candidate.delimiter) for line in first_lines]
    row_index = candidate.line_number - 1
    fields = remaining_rows.pop(row_index)
    if len(fields) < 2 or not any(
        len(row) == len(fields) and all(row[1:]) for row in remaining_rows[:row_index]
    ):
        return False
    has_number = any(field[:1].isdigit() for field in fields)
    return has_number or any(_find_text_columns(source, row) for row in remaining_rows)


def _find_text_columns(source: SourceConfig, column_names: Iterable[str]) -> list[str]:
    expected_name = source.text_column.strip().casefold()
    return [name for name in column_names if name.strip().casefold() == expected_name]


def _format_column_error(source: SourceConfig, column_names: Iterable[str]) -> str:
    return (
        f"found {format_column_names(column_names)}, but expected exactly one column '{source.text_column}'; "
        "set the source's text_column"
    )
