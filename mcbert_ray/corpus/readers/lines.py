"""Decodes a span into lines, and builds errors that name the file and the line."""

import io
from collections.abc import Iterator
from typing import IO

from mcbert_ray.corpus.readers.spans import Span
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.text import format_decode_error

MAX_RECORD_CHARS = 2**24
_BLOCK_BYTES = 2**22


class LineReader:
    def __init__(self, span: Span, stream: IO[bytes], encoding: str) -> None:
        self._span, self._encoding = span, encoding
        self._text_stream = io.TextIOWrapper(stream, encoding)
        self._line_number = 0  # the number of the last yielded line, relative to the span

    def iter_lines(self, max_length: int) -> Iterator[str]:
        """Yield the lines with their newlines. A line longer than `max_length` is yielded in parts."""
        is_at_line_start = True
        try:
            while line := self._text_stream.readline(max_length):
                self._line_number += is_at_line_start
                is_at_line_start = line[-1] == "\n"
                yield line.lstrip("\ufeff")
        except UnicodeError as error:
            line_number = self._line_number + is_at_line_start
            if isinstance(error, UnicodeDecodeError):  # the decoder buffers lines that were not yielded yet
                line_number += error.object[: error.start].count(b"\n")
            raise self.build_error(format_decode_error(self._encoding, "source"), line_number) from None

    def __iter__(self) -> Iterator[str]:
        """Yield complete lines, and raise if a line reaches `MAX_RECORD_CHARS`."""
        for line in self.iter_lines(MAX_RECORD_CHARS + 1):
            if len(line) >= MAX_RECORD_CHARS:
                raise self.build_error(
                    f"a record is limited to {MAX_RECORD_CHARS:,} characters; split this line"
                )
            yield line

    def build_error(self, message: str, line_number: int | None = None) -> McbertError:
        """Return an error with `message` for `line_number` of the span, by default the last yielded line."""
        file_line_number = self._count_lines_before_span() + (line_number or self._line_number)
        return McbertError(f"{self._span.file.storage_path}, line {file_line_number}: {message}")

    def _count_lines_before_span(self) -> int:
        byte_count = self._span.start
        with self._span.file.open_stream() as stream:
            return sum(
                stream.read(min(_BLOCK_BYTES, byte_count - offset)).count(b"\n")
                for offset in range(0, byte_count, _BLOCK_BYTES)
            )
