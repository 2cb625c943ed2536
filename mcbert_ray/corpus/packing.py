"""Packs a chunk's sentences into shuffled training and validation rows.

A row is filled greedily with consecutive sentences. A row that is then less than 95% full continues, after a
separator, with the next sentences of another range of the text.
"""

import functools
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mcbert_ray.corpus.cached_tokenizer import CachedTokenizer
from mcbert_ray.corpus.chunks import VALIDATION_FRACTION, VALIDATION_KEY_THRESHOLD, Chunk
from mcbert_ray.corpus.duplicates import DuplicateIndex
from mcbert_ray.corpus.manifest import Vocabulary
from mcbert_ray.corpus.ragged import IntArray, compute_offsets, expand_ranges
from mcbert_ray.corpus.sentences import split_sentences
from mcbert_ray.storage.path import StoragePath

SPLIT_NAMES = ("train", "validation")
PADDING_VALUE = -1
SENTENCE_START_FLAG = 1 << 30  # set on the id of each sentence's first token
_MAX_CURSOR_COUNT = 16
_MIN_ROWS_PER_CURSOR = 16
_MAX_PADDING_FRACTION = 0.05
_LONG_SENTENCE_LENGTH = 128
_MAX_FRAGMENT_LENGTH = 16
_MIN_HOLDOUT_DOCUMENT_COUNT = 100
_MAX_VALIDATION_FRACTION = 0.05

# A worker process reuses one tokenizer, including the word cache, across chunks.
_get_tokenizer = functools.lru_cache(maxsize=1)(CachedTokenizer)


@dataclass(frozen=True)
class TokenizedSentences:
    """Sentences in reading order, as ranges of `ids` [token_count]. The other fields are [sentence_count]."""

    ids: IntArray
    starts: IntArray
    lengths: IntArray
    document_indices: IntArray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: IntArray | NDArray[np.bool_]) -> "TokenizedSentences":
        return TokenizedSentences(
            self.ids, self.starts[selection], self.lengths[selection], self.document_indices[selection]
        )

    def compute_overlong_mask(self, sequence_length: int) -> NDArray[np.bool_]:
        """Return a mask [sentence_count] of the sentences that must be split into fragments.

        Such a sentence exceeds `sequence_length` - 2, or both `_LONG_SENTENCE_LENGTH` and a quarter of
        `sequence_length`, which would cause excessive padding.
        """
        return self.lengths > min(sequence_length - 2, max(_LONG_SENTENCE_LENGTH, sequence_length // 4))

    def split_long_sentences(self, sequence_length: int) -> "TokenizedSentences":
        """Return the non-empty sentences, with each sentence that is overlong for `sequence_length` split.

        A fragment has at most `_MAX_FRAGMENT_LENGTH` tokens.
        """
        fragment_length = min(sequence_length - 2, _MAX_FRAGMENT_LENGTH)
        max_lengths = np.where(self.compute_overlong_mask(sequence_length), fragment_length, sequence_length)
        fragment_counts = -(-self.lengths // max_lengths)
        parent_sentences = self[np.repeat(np.arange(len(self)), fragment_counts)]
        max_lengths = np.repeat(max_lengths, fragment_counts)
        offsets = expand_ranges(np.zeros_like(fragment_counts), fragment_counts) * max_lengths
        lengths = np.minimum(parent_sentences.lengths - offsets, max_lengths)
        return TokenizedSentences(
            self.ids, parent_sentences.starts + offsets, lengths, parent_sentences.document_indices
        )

    def compute_boundary_mask(self) -> NDArray[np.bool_]:
        """Return a mask of the sentences that are not followed by their document's next sentence."""
        is_boundary = np.ones(len(self), bool)
        is_boundary[:-1] = (np.diff(self.document_indices) != 0) | (np.diff(self.starts) != self.lengths[:-1])
        return is_boundary


def pack_sentences(sentences: TokenizedSentences, sequence_length: int, cls_id: int, sep_id: int) -> IntArray:
    """Return `sentences` packed into rows [row_count, sequence_length], padded with `PADDING_VALUE`.

    No sentence may be longer than `sequence_length` - 2.
    """
    if not len(sentences):
        return np.empty((0, sequence_length), np.int32)
    segment_row_indices, first_sentence_indices, sentence_counts = np.array(
        _plan_segments(sentences, sequence_length)
    ).T
    ordered_sentences = sentences[expand_ranges(first_sentence_indices, sentence_counts)]
    row_indices = np.repeat(segment_row_indices, sentence_counts)
    has_separator = ordered_sentences.compute_boundary_mask()
    has_separator[compute_offsets(sentence_counts)[1:] - 1] = True
    offsets = compute_offsets(ordered_sentences.lengths + has_separator)[:-1]
    starts = row_indices * sequence_length + 1 + offsets - offsets[np.searchsorted(row_indices, row_indices)]
    ids = np.full((segment_row_indices[-1] + 1) * sequence_length, PADDING_VALUE, np.int32)
    ids[expand_ranges(starts, ordered_sentences.lengths)] = ordered_sentences.ids[
        expand_ranges(ordered_sentences.starts, ordered_sentences.lengths)
    ]
    ids[starts] |= SENTENCE_START_FLAG
    ids[(starts + ordered_sentences.lengths)[has_separator]] = sep_id
    ids[::sequence_length] = cls_id
    return ids.reshape(-1, sequence_length)


def _plan_segments(sentences: TokenizedSentences, sequence_length: int) -> list[tuple[int, int, int]]:
    """Return each consecutive segment as (row_index, first_sentence_index, sentence_count).

    Up to `_MAX_CURSOR_COUNT` cursors read disjoint ranges of `sentences` and start rows in round-robin order.
    """
    is_boundary = sentences.compute_boundary_mask()
    offsets = compute_offsets(sentences.lengths + is_boundary)
    # A segment that stops before sentence i ends at `end_offsets[i]`, including its closing separator.
    start_offsets, end_offsets = offsets.tolist(), [0, *(offsets[1:] + ~is_boundary).tolist()]
    cursor_count = min(_MAX_CURSOR_COUNT, 1 + start_offsets[-1] // (sequence_length * _MIN_ROWS_PER_CURSOR))
    range_starts = np.searchsorted(offsets, np.linspace(0, start_offsets[-1], cursor_count + 1)).tolist()
    cursors = [[range_starts[index], range_starts[index + 1]] for index in range(cursor_count)]
    segments, row_index = [], 0
    while cursors := [cursor for cursor in cursors if cursor[0] < cursor[1]]:
        remaining_capacity = sequence_length - 1
        for cursor in cursors:
            start, range_end = cursor
            max_offset = start_offsets[start] + remaining_capacity
            stop = bisect_right(end_offsets, max_offset, start + 1, range_end + 1) - 1
            if stop > start:
                segments.append((row_index, start, stop - start))
                remaining_capacity -= end_offsets[stop] - start_offsets[start]
                cursor[0] = stop
                if remaining_capacity <= sequence_length * _MAX_PADDING_FRACTION:
                    break
        cursors.append(cursors.pop(0))
        row_index += 1
    return segments


def compute_validation_threshold(chunks: list[Chunk]) -> int | None:
    """Return the key below which a document is held out, or None to hold out a segment of each document.

    The result is None if `chunks` have fewer than `_MIN_HOLDOUT_DOCUMENT_COUNT` documents, or if the selected
    documents exceed `_MAX_VALIDATION_FRACTION` of the bytes.
    """
    min_key_chunk = min(chunks, key=lambda chunk: chunk.lowest_key)
    validation_bytes = sum(chunk.held_bytes for chunk in chunks) or min_key_chunk.lowest_key_bytes
    if sum(chunk.parts for chunk in chunks) < _MIN_HOLDOUT_DOCUMENT_COUNT:
        return None
    if validation_bytes > _MAX_VALIDATION_FRACTION * sum(chunk.bytes for chunk in chunks):
        return None
    return max(VALIDATION_KEY_THRESHOLD, min_key_chunk.lowest_key + 1)


@dataclass(frozen=True)
class PackedChunk:
    """The stored record of a packed chunk. Each split has a file of int32 rows from `pack_sentences`."""

    name: str
    source: int  # an index into `corpus.sources`
    rows: dict[str, int]  # the row count of each split
    tokens: int  # the token count, without [CLS] and [SEP]
    train_tokens: int  # the token count of the train split
    unknown: int  # the number of unknown tokens
    duplicates: int  # the number of dropped duplicate texts
    tokenless: int  # the number of documents that have no token
    long_sentences: int  # the number of sentences that were split into fragments

    def get_rows_file(self, work_directory: StoragePath, split: str) -> StoragePath:
        """Return the file in `work_directory` that has this chunk's rows of `split`."""
        return work_directory / f"{self.name}.{split}"


@dataclass(frozen=True)
class ChunkPacker:
    """The job that deduplicates, tokenizes, splits, packs and shuffles one chunk."""

    work_directory: StoragePath
    tokenizer_json: str
    vocabulary: Vocabulary
    sequence_length: int
    source_languages: list[str]
    duplicate_index: DuplicateIndex
    validation_threshold: int | None

    def pack_chunk(self, chunk: Chunk, text_offset: int) -> PackedChunk:
        """Write the rows of `chunk`, and return their record.

        `text_offset` is the number of texts in earlier chunks, and also seeds the shuffle.
        """
        is_unique = ~self.duplicate_index.read_duplicate_mask(text_offset, chunk.parts)
        unsplit_sentences = self._tokenize_texts(
            chunk.read_texts(self.work_directory).filter(is_unique), self.source_languages[chunk.source]
        )
        sentences = unsplit_sentences.split_long_sentences(self.sequence_length)
        keys = chunk.read_hashes(self.work_directory)[is_unique, 0]
        is_validation = self._compute_validation_mask(sentences, keys)
        row_counts = {}
        for split, mask in zip(SPLIT_NAMES, (~is_validation, is_validation), strict=True):
            rows = pack_sentences(
                sentences[mask], self.sequence_length, self.vocabulary.cls, self.vocabulary.sep
            )
            permutation = np.random.default_rng(text_offset).permutation(len(rows))
            (self.work_directory / f"{chunk.name}.{split}").write_bytes(rows[permutation].ravel().data)
            row_counts[split] = len(rows)
        return PackedChunk(
            name=chunk.name,
            source=chunk.source,
            rows=row_counts,
            tokens=len(unsplit_sentences.ids),
            train_tokens=int(sentences.lengths[~is_validation].sum()),
            unknown=int(np.count_nonzero(unsplit_sentences.ids == self.vocabulary.unknown)),
            duplicates=int(np.count_nonzero(~is_unique)),
            tokenless=int(is_unique.sum()) - len(np.unique(sentences.document_indices)),
            long_sentences=int(
                np.count_nonzero(unsplit_sentences.compute_overlong_mask(self.sequence_length))
            ),
        )

    def _tokenize_texts(self, texts: pa.Array, language: str) -> TokenizedSentences:
        sentence_lists = pa.array(
            [split_sentences(text, language) for text in texts.to_pylist()], pa.list_(pa.string())
        )
        reserved_ids = frozenset(self.vocabulary.special) - {self.vocabulary.unknown}
        ids, offsets = _get_tokenizer(self.tokenizer_json, reserved_ids).encode_batch(
            sentence_lists.flatten()
        )
        document_indices = sentence_lists.value_parent_indices().to_numpy()
        return TokenizedSentences(ids, offsets[:-1], np.diff(offsets), document_indices)

    def _compute_validation_mask(
        self, sentences: TokenizedSentences, document_keys: NDArray[np.uint64]
    ) -> NDArray[np.bool_]:
        if self.validation_threshold is not None:
            return document_keys[sentences.document_indices] < self.validation_threshold
        return _select_middle_segments(sentences)


def _select_middle_segments(sentences: TokenizedSentences) -> NDArray[np.bool_]:
    """Return a mask of the `sentences` that start within `VALIDATION_FRACTION` after a document's midpoint.

    If there are at least two sentences and none is in that range, the mask selects the last sentence.
    """
    document_indices = sentences.document_indices
    document_lengths = np.bincount(document_indices, sentences.lengths)[document_indices]
    document_starts = sentences.starts[np.searchsorted(document_indices, document_indices)]
    relative_starts = (sentences.starts - document_starts) / document_lengths
    mask: NDArray[np.bool_] = (relative_starts > 0.5) & (relative_starts <= 0.5 + VALIDATION_FRACTION)
    if len(mask) > 1 and not mask.any():
        mask[-1] = True
    return mask
