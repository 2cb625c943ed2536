"""Reads named columns of CSV, TSV, JSON and Parquet files as strings, with each row's source location."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.text import (
    CsvFieldCountError,
    CsvHeader,
    CsvRowError,
    format_column_names,
    iter_csv_rows,
    iter_header_candidates,
)
from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.readers.files import open_text, parse_json, read_file_bytes

MAX_FIELD_LENGTH = 10_000_000
_FIELD_DELIMITERS = ",\t;|"  # in order of precedence

SourceRow = tuple[str, Mapping[str, Any]]  # a row's source location, and its values by role


@dataclass(frozen=True)
class ColumnSpec:
    """For each role ("text", "text2" or "label"), the names that its column may have, by precedence."""

    names_by_role: Mapping[str, Sequence[str]]
    optional_roles: frozenset[str] = frozenset()

    def find_indices(self, column_names: Sequence[str]) -> dict[str, int] | None:
        """Return each role's index in `column_names`, or None if a required column is missing.

        Names are compared after `normalize_name`.
        """
        normalized_names = [normalize_name(name) for name in column_names]
        indices = {
            role: normalized_names.index(normalize_name(name))
            for role, names in self.names_by_role.items()
            for name in reversed(names)
            if normalize_name(name) in normalized_names
        }
        return indices if self.names_by_role.keys() - self.optional_roles <= indices.keys() else None

    def resolve_indices(self, column_names: Sequence[str], source_location: str) -> dict[str, int]:
        """Return each role's index in `column_names`. Raise if a column is missing or occurs twice."""
        indices = self.find_indices(column_names)
        if indices is None:
            required_names = [
                names[0] for role, names in self.names_by_role.items() if role not in self.optional_roles
            ]
            expected_columns = " and ".join(f"'{name}'" for name in required_names)
            raise McbertError(
                f"{source_location}: expected the columns {expected_columns}, "
                f"found {format_column_names(column_names)}; add a header, "
                "set the task's text, text2 and label to the column names, or set the task's kind"
            )
        normalized_names = [normalize_name(name) for name in column_names]
        for index in indices.values():
            if normalized_names.count(normalized_names[index]) > 1:
                raise McbertError(
                    f"{source_location}: two columns are named {column_names[index][:40]!r}; "
                    "rename one column"
                )
        return indices


@dataclass
class ColumnTable:
    """The stripped string values of each role, and each row's file and line for error messages."""

    source_locations: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.source_locations)

    def append_row(self, source_location: str, values_by_role: Mapping[str, Any]) -> None:
        """Append `values_by_role`. Raise if a value is not a scalar, or if earlier rows have other roles."""
        if self.source_locations and values_by_role.keys() != self.columns.keys():
            role = min(values_by_role.keys() ^ self.columns.keys())
            raise McbertError(
                f"{source_location}: only some rows have a {role} field; "
                "add the field to all rows, or remove it"
            )
        self.source_locations.append(source_location)
        for role, value in values_by_role.items():
            if value is None or value != value or isinstance(value, list | dict | bytes):  # NaN != NaN
                raise McbertError(
                    f"{source_location}: the {role} is not a string or a number, but {value!r:.40}; "
                    "correct or remove this row"
                )
            self.columns.setdefault(role, []).append(str(value).strip())

    def to_examples(self, labels: list[Any]) -> Examples:
        """Return the text columns with `labels`, which has one parsed label for each row."""
        return Examples(self.columns["text"], self.columns.get("text2"), labels)


def normalize_name(name: str) -> str:
    """Return `name` in NFKC and case-folded, with collapsed whitespace and no byte order mark."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").split()).casefold()


def read_table(
    files: Iterable[StoragePath],
    column_spec: ColumnSpec,
    encoding: str = "utf-8",
    allow_tsv_quoting: bool = True,
    column_names: Sequence[str] | None = None,
) -> ColumnTable:
    """Return the columns that `column_spec` selects from all rows of `files`.

    Without `allow_tsv_quoting`, quotes in a TSV file are text. `column_names` is for TSV without a header.
    """
    table = ColumnTable()
    for file in files:
        suffix, previous_row_count = file.name.rpartition(".")[2].lower(), len(table)
        if suffix in ("xlsx", "xls", "ods", "gz", "zip"):
            raise McbertError(f"{file} is a .{suffix} file; save it as CSV, TSV, JSON Lines or Parquet")
        if suffix == "parquet":
            rows = _iter_parquet_rows(file, column_spec)
        elif suffix in ("jsonl", "ndjson", "json"):
            rows = _iter_json_rows(file, open_text(file, encoding).read(), column_spec)
        else:
            stream = open_text(file, encoding)
            rows = _iter_delimited_rows(file, stream, column_spec, allow_tsv_quoting, column_names)
        for source_location, values_by_role in rows:
            table.append_row(source_location, values_by_role)
        if len(table) == previous_row_count:
            raise McbertError(f"{file} has no rows; use a file that has examples")
    return table


def _iter_parquet_rows(file: StoragePath, column_spec: ColumnSpec) -> Iterator[SourceRow]:
    try:
        arrow_table = pq.ParquetFile(pa.BufferReader(read_file_bytes(file))).read()
        indices = column_spec.resolve_indices(arrow_table.column_names, str(file))
        raw_columns = [
            (arrow_table.column_names[index], arrow_table.column(index).to_pylist())
            for index in indices.values()
        ]
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise McbertError(
            f"{file} is not valid Parquet ({get_first_line(error)}); download the file again"
        ) from None
    columns = []
    for column_name, column_values in raw_columns:
        class_names = _read_class_names(file, arrow_table.schema, column_name)
        if class_names and -1 in column_values and set(column_values) != {-1}:
            raise McbertError(
                f"{file}, row {column_values.index(-1) + 1}: -1 marks a row with no label; remove such rows"
            )
        columns.append(
            [class_names.get(value, value) for value in column_values] if class_names else column_values
        )
    for row_number, row in enumerate(zip(*columns, strict=True), 1):
        yield f"{file}, row {row_number}", dict(zip(indices, row, strict=True))


def _read_class_names(file: StoragePath, schema: pa.Schema, column_name: str) -> dict[int, Any]:
    """Return the class names of `column_name` by class index, from the Hub's metadata in `schema`."""
    if not pa.types.is_integer(schema.field(column_name).type):
        return {}
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        class_names = metadata.get("info", {}).get("features", {}).get(column_name, {}).get("names") or ()
        json.dumps(class_names, ensure_ascii=False).encode()  # raises for a lone surrogate
        return dict(enumerate(class_names))
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise McbertError(f"{file} has malformed Hugging Face metadata; write the file again") from None


def _iter_json_rows(file: StoragePath, text: str, column_spec: ColumnSpec) -> Iterator[SourceRow]:
    if re.match(r'\s*{\s*"(data|version)"', text) and '"paragraphs"' in text:
        raise McbertError(f"{file} is in SQuAD's format; set the task's kind to qa")
    if text.lstrip().startswith("["):
        records = (
            (f"{file}, item {element_number}", element)
            for element_number, element in enumerate(parse_json(text, file), 1)
        )
    else:
        records = (
            (f"{file}, line {line_number}", parse_json(line, file, line_number))
            for line_number, line in enumerate(text.split("\n"), 1)
            if line.strip()
        )
    for source_location, record in records:
        if not isinstance(record, dict):
            raise McbertError(f'{source_location}: expected an object such as {{"text": ..., "label": ...}}')
        indices, field_values = (
            column_spec.resolve_indices(list(record), source_location),
            list(record.values()),
        )
        yield source_location, {role: field_values[index] for role, index in indices.items()}


def _iter_delimited_rows(
    file: StoragePath,
    stream: TextIO,
    column_spec: ColumnSpec,
    allow_tsv_quoting: bool,
    column_names: Sequence[str] | None,
) -> Iterator[SourceRow]:
    csv.field_size_limit(MAX_FIELD_LENGTH)
    header = (
        CsvHeader(0, "\t", list(column_names)) if column_names else _find_header(file, stream, column_spec)
    )
    indices = column_spec.resolve_indices(header.column_names, f"{file}, line {header.line_number}")
    is_tsv = header.delimiter == "\t"
    is_quoted = not is_tsv or (allow_tsv_quoting and _has_valid_tsv_quoting(stream, header))
    stream.seek(0)
    try:
        for line_number, fields in iter_csv_rows(stream, header, is_quoted, skip_initial_space=not is_tsv):
            if column_names or fields != header.column_names:  # concatenated files repeat their header
                yield f"{file}, line {line_number}", {role: fields[index] for role, index in indices.items()}
    except CsvFieldCountError as error:
        raise McbertError(f"{file}, line {error.line_number}: {error}") from None
    except CsvRowError as error:
        raise McbertError(
            f"{file}, line {error.line_number}: cannot read this row ({error}); "
            'close every quoted field, and escape a quote inside a field as ""'
        ) from None


def _find_header(file: StoragePath, stream: TextIO, column_spec: ColumnSpec) -> CsvHeader:
    """Return the first header in `stream` that matches `column_spec`, or else the widest candidate."""
    candidates = []
    for candidate in iter_header_candidates((line[:MAX_FIELD_LENGTH] for line in stream), _FIELD_DELIMITERS):
        if column_spec.find_indices(candidate.column_names):
            return candidate
        if candidate.line_number <= 3:
            candidates.append(candidate)
    if not candidates:
        raise McbertError(f"{file} is empty; use a file that has examples")
    return max(candidates, key=lambda candidate: len(candidate.column_names))


def _has_valid_tsv_quoting(stream: TextIO, header: CsvHeader) -> bool:
    """Return whether the rows of `stream` after `header` parse with quoting, and no field contains a row.

    Spreadsheets quote the fields of a TSV file, but most datasets do not.
    """
    stream.seek(0)
    try:
        rows = csv.reader(islice(stream, header.line_number, None), delimiter="\t", strict=True)
        return not any("\t" in field_text and "\n" in field_text for row in rows for field_text in row)
    except csv.Error:
        return False
