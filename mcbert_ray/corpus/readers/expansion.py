"""Limits the expansion ratio of compressed files, so that a decompression bomb cannot fill the disk."""

import io
from typing import IO, Any

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath

MAX_EXPANSION_RATIO = 100
EXEMPT_BYTES = 2**22  # up to this expanded size, the ratio is not limited


def validate_expansion(file: StoragePath, compressed_bytes: int, expanded_bytes: int) -> None:
    """Raise if `expanded_bytes` exceeds `EXEMPT_BYTES` and `MAX_EXPANSION_RATIO` * `compressed_bytes`."""
    if expanded_bytes > max(EXEMPT_BYTES, MAX_EXPANSION_RATIO * compressed_bytes):
        raise McbertError(
            f"{file} expands more than {MAX_EXPANSION_RATIO}-fold, which is the limit for a compressed file "
            f"({compressed_bytes:,} bytes to at least {expanded_bytes:,}); "
            "remove the file, or decompress it if its repetitive text is intended"
        )


class BoundedDecompressor(io.RawIOBase):
    """Reads `expanded_stream`, which decompresses `compressed_stream`, and validates the ratio per read."""

    def __init__(self, file: StoragePath, compressed_stream: IO[bytes], expanded_stream: IO[bytes]) -> None:
        self._file, self._compressed_stream, self._expanded_stream = file, compressed_stream, expanded_stream
        self._expanded_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._expanded_stream.read(len(buffer))
        self._expanded_bytes += len(content)
        validate_expansion(self._file, self._compressed_stream.tell(), self._expanded_bytes)
        buffer[: len(content)] = content
        return len(content)
