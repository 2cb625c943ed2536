"""Splits files into spans that can be read independently, and opens a span."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from mcbert_ray.config.corpus import SourceConfig, SourceFormat
from mcbert_ray.corpus.readers.expansion import BoundedDecompressor
from mcbert_ray.corpus.readers.files import FORMATS_BY_SUFFIX, SourceFile
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.storage.hub import HUB_SCHEME

_DECOMPRESSORS_BY_MAGIC: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
# The patterns after which a span may end, by format or by `document_per`. CSV is never split, since a field
# may contain newlines.
_BOUNDARY_PATTERNS = {
    "wikiextractor": rb"\n</doc>\r?\n",
    "jsonl": rb"\n",
    "line": rb"\n",
    "block": rb"\n[ \t\r]*\n",
    "file": rb"\n[ \t\r]*\n|[.!?]\r?\n",
}
_FORMAT_DETECTION_BYTES = 4096
_BOUNDARY_SEARCH_BYTES = 2**20
_HUB_SPAN_FACTOR = 8  # the Hub limits the request rate, so its spans are larger


@dataclass(frozen=True)
class Span:
    """The range [start, stop) of `file`, in row groups for Parquet and otherwise in bytes.

    If `stop` is None, the span is the entire file.
    """

    file: SourceFile
    byte_count: int
    start: int = 0
    stop: int | None = None


def plan_reads(source: SourceConfig, files: list[SourceFile], read_bytes: int) -> list[list[Span]]:
    """Return the spans of each read job, with `files` split or grouped into jobs of about `read_bytes`."""
    read_jobs: list[list[Span]] = []
    byte_count = 0
    for file in files:
        span_bytes = read_bytes * (_HUB_SPAN_FACTOR if file.storage_path.scheme == HUB_SCHEME else 1)
        for span in _split_file(source, file, span_bytes):
            if not read_jobs or byte_count + span.byte_count > read_bytes:
                read_jobs.append([])
                byte_count = 0
            read_jobs[-1].append(span)
            byte_count += span.byte_count
    return read_jobs


@contextmanager
def open_span(source: SourceConfig, span: Span) -> Iterator[tuple[SourceFormat, IO[bytes]]]:
    """Yield the file's format and the decompressed bytes of `span`. A read error names the file."""
    with _open_file(span.file) as stream:
        file_format = _detect_format(source, span.file, stream)
        if file_format == "parquet":
            yield file_format, stream
        elif span.stop is None:
            yield file_format, _open_decompressed(span.file, stream)
        else:
            yield file_format, io.BufferedReader(_ByteRangeReader(stream, span.start, span.stop), 2**20)


def decompress_prefix(file: SourceFile, byte_count: int) -> None:
    """Decompress and discard about the first `byte_count` bytes of a compressed `file`."""
    with _open_file(file) as stream:
        if _detect_decompressor(stream):
            decompressed_stream = _open_decompressed(file, stream)
            while decompressed_stream.read(2**18) and not byte_count < stream.tell() < file.byte_count:
                pass


@contextmanager
def _open_file(file: SourceFile) -> Iterator[IO[bytes]]:
    with file.open_stream() as stream:
        try:
            yield stream
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
            raise McbertError(
                f"cannot read {file.storage_path}: {get_first_line(error)}; "
                "if the file is corrupted, download it again"
            ) from error


class _ByteRangeReader(io.RawIOBase):
    """Reads the byte range [start, stop) of `stream`, and leaves `stream` open."""

    def __init__(self, stream: IO[bytes], start: int, stop: int) -> None:
        self._stream, self._position, self._stop = stream, start, stop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._position)
        content = self._stream.read(min(len(buffer), self._stop - self._position))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _detect_decompressor(stream: IO[bytes]) -> Callable[[Any], Any] | None:
    stream.seek(0)
    prefix = stream.read(16)
    return next(
        (opener for magic, opener in _DECOMPRESSORS_BY_MAGIC.items() if re.match(magic, prefix)), None
    )


def _open_decompressed(file: SourceFile, stream: IO[bytes]) -> IO[bytes]:
    buffered_stream = io.BufferedReader(_ByteRangeReader(stream, 0, file.byte_count), 2**18)
    if (decompressor := _detect_decompressor(stream)) is None:
        return buffered_stream
    return io.BufferedReader(
        BoundedDecompressor(file.storage_path, stream, decompressor(buffered_stream)), 2**16
    )


def _detect_format(source: SourceConfig, file: SourceFile, stream: IO[bytes]) -> SourceFormat:
    declared_format = source.format or FORMATS_BY_SUFFIX.get(file.suffix)
    if declared_format == "parquet":  # reading the prefix of a file on the Hub would download an entire block
        return declared_format
    prefix = _open_decompressed(file, stream).read(_FORMAT_DETECTION_BYTES)
    if prefix.startswith(b"PAR1\x15"):
        return "parquet"
    if prefix[257:262] == b"ustar" or prefix.startswith((b"PK\x03\x04", b"%PDF-")):
        raise McbertError(
            f"{file.storage_path} is an archive, a PDF or an Office file; extract it or save it as text"
        )
    text = prefix.decode(source.encoding, errors="ignore").lstrip("\ufeff \t\r\n")
    if "\0" in text:
        raise McbertError(
            f"{file.storage_path} has a NUL character in its first {_FORMAT_DETECTION_BYTES:,} bytes, so the "
            f"file is not {source.encoding} text; set the source's encoding, or remove the NUL or the file"
        )
    if not source.format and text.startswith("<doc id="):
        return "wikiextractor"
    return declared_format or ("jsonl" if re.match(r'\{\s*"', text) else "text")


def _split_file(source: SourceConfig, file: SourceFile, span_bytes: int) -> list[Span]:
    file_span = Span(file, file.byte_count)
    if file.byte_count <= span_bytes * 1.5:
        return [file_span]
    with open_span(source, file_span) as (file_format, stream):
        if file_format == "parquet":
            return _split_row_groups(file, pq.read_metadata(stream).num_row_groups, span_bytes)
    with file.open_stream() as stream:
        if file_format == "csv" or source.encoding != "utf-8" or _detect_decompressor(stream):
            return [file_span]
        pattern = re.compile(
            _BOUNDARY_PATTERNS[source.document_per if file_format == "text" else file_format]
        )
        boundaries = {0, file.byte_count}
        for offset in range(span_bytes, file.byte_count - span_bytes // 2, span_bytes):
            stream.seek(offset)
            if match := pattern.search(stream.read(_BOUNDARY_SEARCH_BYTES)):
                boundaries.add(offset + match.end())
    return [Span(file, stop - start, start, stop) for start, stop in pairwise(sorted(boundaries))]


def _split_row_groups(file: SourceFile, group_count: int, span_bytes: int) -> list[Span]:
    span_count = max(1, min(group_count, file.byte_count // span_bytes))
    boundaries = [group_count * index // span_count for index in range(span_count + 1)]
    return [Span(file, file.byte_count // span_count, start, stop) for start, stop in pairwise(boundaries)]
