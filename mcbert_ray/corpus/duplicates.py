"""Exact deduplication in bounded memory: each pass handles one partition of the hashes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mcbert_ray.corpus.chunks import Chunk, read_byte_range
from mcbert_ray.storage.path import StoragePath

KEYS_PER_PASS = 2**21


@dataclass(frozen=True)
class DuplicateIndex:
    """One bitmap per pass, with one bit per text. A bit is set if an identical text occurs earlier."""

    work_directory: StoragePath
    pass_count: int

    def write_pass(self, pass_index: int, chunks: list[Chunk]) -> None:
        """Write the bitmap of the duplicates among those hashes of `chunks` that belong to `pass_index`."""
        hashes, text_indices, text_count = [], [], 0
        for chunk in chunks:
            chunk_hashes = chunk.read_hashes(self.work_directory)
            (selected_indices,) = np.nonzero(chunk_hashes[:, 1] % self.pass_count == pass_index)
            hashes.append(chunk_hashes[selected_indices])
            text_indices.append(text_count + selected_indices)
            text_count += chunk.parts
        _, first_occurrence_indices = np.unique(np.concatenate(hashes).view("V16"), return_index=True)
        duplicate_indices = np.delete(np.concatenate(text_indices), first_occurrence_indices)
        bitmap = np.zeros(text_count // 8 + 1, np.uint8)
        np.bitwise_or.at(bitmap, duplicate_indices // 8, (128 >> duplicate_indices % 8).astype(np.uint8))
        self._get_bitmap_file(pass_index).write_bytes(bitmap.data)

    def read_duplicate_mask(self, start_index: int, text_count: int) -> NDArray[np.bool_]:
        """Return the duplicate mask [text_count] of the texts that begin at `start_index`."""
        is_duplicate = np.zeros(text_count, bool)
        for pass_index in range(self.pass_count):
            bitmap = read_byte_range(self._get_bitmap_file(pass_index), start_index // 8, text_count // 8 + 2)
            is_duplicate |= np.unpackbits(np.frombuffer(bitmap, np.uint8))[start_index % 8 :][
                :text_count
            ].astype(bool)
        return is_duplicate

    def _get_bitmap_file(self, pass_index: int) -> StoragePath:
        return self.work_directory / f"duplicates-{pass_index}.bits"
