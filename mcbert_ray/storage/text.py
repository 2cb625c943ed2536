"""Decoding errors, CSV headers and CSV rows, shared by the corpus readers and the task readers."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

MAX_HEADER_LINE_NUMBER = 30  # the lines above a header are a title
_MAX_LISTED_COLUMN_COUNT = 12
_MAX_LISTED_NAME_LENGTH = 30


class CsvHeader(NamedTuple):
    """A line read as a header. `line_number` counts from 1, and is 0 for a header that the file lacks."""

    line_number: int
    delimiter: str
    column_names: list[str]


class CsvRowError(Exception):
    """The row that starts at `line_number` is malformed. The reader adds the file name and the fix."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(message)
        self.line_number = line_number


class CsvFieldCountError(CsvRowError):
    """A row has too few or too many fields for its header."""

    def __init__(self, line_number: int, field_count: int, expected_field_count: int) -> None:
        suggestion = (
            "complete or remove this row"
            if field_count < expected_field_count
            else "quote texts with a delimiter"
        )
        super().__init__(
            line_number,
            f"the row has {field_count} fields, but the header has {expected_field_count}; {suggestion}",
        )


def format_decode_error(encoding: str, section: str) -> str:
    """Return the message for bytes that are invalid in `encoding`. `section` is "source" or "task"."""
    return (
        f"these bytes are not valid {encoding}; "
        f"set the {section}'s encoding (such as cp1252 or utf-16), or save the file as UTF-8"
    )


def format_column_names(names: Iterable[str]) -> str:
    """Return up to `_MAX_LISTED_COLUMN_COUNT` of `names`, quoted and truncated, for an error message."""
    listed_names = (repr(name[:_MAX_LISTED_NAME_LENGTH]) for name in islice(names, _MAX_LISTED_COLUMN_COUNT))
    return ", ".join(listed_names) or "no column"


def split_csv_line(line: str, delimiter: str) -> list[str]:
    """Return the fields of one `line`. Invalid quoting is tolerated, since the line may be a title."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def iter_header_candidates(lines: Iterable[str], delimiters: Sequence[str]) -> Iterator[CsvHeader]:
    """Yield each of the first `MAX_HEADER_LINE_NUMBER` of `lines`, split by each of `delimiters`."""
    for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE_NUMBER), 1):
        for delimiter in delimiters:
            yield CsvHeader(line_number, delimiter, split_csv_line(line, delimiter))


def iter_csv_rows(
    lines: Iterable[str], header: CsvHeader, is_quoted: bool, skip_initial_space: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the fields of each non-blank row under `header`, or raise CsvRowError.

    `lines` start at the top of the file. Unless `is_quoted`, quotes are ordinary characters. A row may omit
    the header's trailing unnamed columns, and may have additional blank fields.
    """
    expected_field_count = max(
        column_number for column_number, name in enumerate(header.column_names, 1) if name.strip()
    )
    column_count = len(header.column_names)
    reader = csv.reader(
        islice(lines, header.line_number, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=skip_initial_space,
        strict=True,
    )
    line_number = first_line_number = header.line_number + 1
    try:
        for fields in reader:
            if "".join(fields).strip():
                if len(fields) < expected_field_count or "".join(fields[column_count:]).strip():
                    raise CsvFieldCountError(line_number, len(fields), expected_field_count)
                yield line_number, fields
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise CsvRowError(line_number, str(error)) from None
