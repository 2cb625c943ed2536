"""Chunks: the sources' documents, stored in files of similar size that every worker can read."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import fs

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.corpus.readers.documents import read_documents
from mcbert_ray.corpus.readers.spans import Span
from mcbert_ray.storage.path import StoragePath

VALIDATION_FRACTION = 1 / 200
VALIDATION_KEY_THRESHOLD = int(2**64 * VALIDATION_FRACTION)  # documents with lower keys are held out
_DOCUMENT_OVERHEAD_BYTES = 32  # bounds the number of very short documents in a chunk


@dataclass(frozen=True)
class Chunk:
    """The stored record of a chunk. A text's key is the first half of its 128-bit hash."""

    name: str
    source: int  # an index into `corpus.sources`
    parts: int  # the number of texts: a long document is stored in several parts
    documents: int  # the number of non-empty documents that start in this chunk
    empty: int  # the number of empty documents
    bytes: int  # the total UTF-8 size of the texts
    held_bytes: int  # the byte count of the texts whose key is below VALIDATION_KEY_THRESHOLD
    lowest_key: int
    lowest_key_bytes: int  # the byte count of the texts that have `lowest_key`

    def read_texts(self, work_directory: StoragePath) -> pa.Array:
        """Return the chunk's texts from `work_directory`: [parts]."""
        content = (work_directory / f"{self.name}.text").read_bytes()
        return pa.ipc.open_stream(content).read_next_batch().column(0)

    def read_hashes(self, work_directory: StoragePath) -> NDArray[np.uint64]:
        """Return the 128-bit hash of each text from `work_directory`: [parts, 2]."""
        return np.frombuffer((work_directory / f"{self.name}.keys").read_bytes(), "<u8").reshape(-1, 2)


def read_byte_range(file: StoragePath, offset: int, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes of `file`, starting at `offset`."""

    def read_range(filesystem: fs.FileSystem) -> bytes:
        with filesystem.open_input_file(file.path) as stream:
            return bytes(stream.read_at(byte_count, offset))

    return file.call_with_retry("read", read_range)


def write_chunks(
    source: SourceConfig,
    source_index: int,
    spans: list[Span],
    work_directory: StoragePath,
    name_prefix: str,
    chunk_bytes: int,
) -> list[Chunk]:
    """Store the documents in `spans` of `source` as chunks of about `chunk_bytes`, and return their records.

    The last chunk may have no text, in which case its record only counts empty documents.
    """
    chunks = []
    for index, (texts, document_count, empty_count) in enumerate(_iter_batches(source, spans, chunk_bytes)):
        name = f"{name_prefix}-{index}"
        hashes = b"".join(hashlib.blake2b(text, digest_size=16).digest() for text in texts)
        (work_directory / f"{name}.keys").write_bytes(hashes)
        (work_directory / f"{name}.text").write_bytes(_serialize_texts(texts))
        keys, byte_counts = np.frombuffer(hashes, "<u8")[::2], np.array([*map(len, texts)], np.int64)
        min_key = int(keys.min(initial=2**64 - 1))
        chunk = Chunk(
            name=name,
            source=source_index,
            parts=len(texts),
            documents=document_count,
            empty=empty_count,
            bytes=int(byte_counts.sum()),
            held_bytes=int(byte_counts[keys < VALIDATION_KEY_THRESHOLD].sum()),
            lowest_key=min_key,
            lowest_key_bytes=int(byte_counts[keys == min_key].sum()),
        )
        chunks.append(chunk)
    return chunks


def _iter_batches(
    source: SourceConfig, spans: list[Span], chunk_bytes: int
) -> Iterator[tuple[list[bytes], int, int]]:
    """Yield (texts, document_count, empty_count) for each chunk of about `chunk_bytes` in `spans`."""
    texts: list[bytes] = []
    byte_count = document_count = empty_count = 0
    for span in spans:
        for text, is_continuation in read_documents(source, span):
            # A JSON escape can produce a lone surrogate, which UTF-8 cannot encode.
            if encoded_text := text.encode(errors="ignore"):
                texts.append(encoded_text)
                byte_count += len(encoded_text) + _DOCUMENT_OVERHEAD_BYTES
            document_count += bool(encoded_text) and not is_continuation
            empty_count += not encoded_text and not is_continuation
            if byte_count >= chunk_bytes:
                yield texts, document_count, empty_count
                texts, byte_count, document_count, empty_count = [], 0, 0, 0
    if texts or empty_count:
        yield texts, document_count, empty_count


def _serialize_texts(texts: list[bytes]) -> memoryview:
    batch = pa.record_batch([pa.array(texts, pa.binary()).view(pa.string())], ["text"])
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue())
