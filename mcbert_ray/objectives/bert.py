"""BERT: masked language modeling on pairs of segments, and next sentence prediction."""

import dataclasses

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mcbert_ray.corpus.rows import PaddedRows
from mcbert_ray.model.layers import Linear
from mcbert_ray.objectives.batch import InputRows, PretrainBatch
from mcbert_ray.objectives.roberta import Roberta
from mcbert_ray.objectives.setup import Setup
from mcbert_ray.ops.cross_entropy import sum_cross_entropy

IS_NEXT, NOT_NEXT = 0, 1  # Transformers' values of `next_sentence_label`


class Bert(Roberta):
    model_class = "BertForPreTraining"

    def __init__(self, setup: Setup) -> None:
        super().__init__(dataclasses.replace(setup, main=dataclasses.replace(setup.main, segments=2)))
        self.weights = {"mlm": 1.0, "next_sentence": 1.0}
        self.pooler = Linear(setup.main.width, setup.main.width)
        self.next_sentence = Linear(setup.main.width, 2)

    def counts(self, batch: PretrainBatch) -> dict[str, Tensor]:
        return super().counts(batch) | {"next_sentence": torch.ones_like(batch.labels).sum()}

    def forward(self, batch: PretrainBatch) -> dict[str, Tensor]:
        tokens, row_count = batch.tokens(self.corrupt(batch)), len(batch.ids)
        states = self.encoder(
            tokens, output_indices=torch.cat([tokens.first_token_indices, batch.masked_indices])
        )
        next_sentence_logits = self.next_sentence(self.pooler(states[:row_count]).tanh())
        return {
            "mlm": self.compute_mlm_loss(states[row_count:], batch),
            "next_sentence": sum_cross_entropy(next_sentence_logits, batch.labels),
        }

    def build_inputs(
        self, rows: PaddedRows, random_rows: PaddedRows, noise: NDArray[np.float64]
    ) -> InputRows:
        """Return `[CLS] A [SEP] B [SEP]`. B continues A (`IS_NEXT`), or is from `random_rows`."""
        vocabulary, max_token_count = self.setup.vocabulary, rows.ids.shape[1] - 3
        labels = np.where(noise[:, 0] < 0.5, IS_NEXT, NOT_NEXT)
        spans = _split_longest_spans(rows, vocabulary.sep, noise[:, 1])
        random_spans = _split_longest_spans(random_rows, vocabulary.sep, noise[:, 1])
        a_starts, a_ends, _ = spans
        _, b_starts, b_ends = np.where(labels == IS_NEXT, spans, random_spans)
        # The longer segment is truncated first, at the end that is farther from the boundary.
        max_a_lengths = np.maximum(max_token_count - (b_ends - b_starts), max_token_count // 2)
        a_lengths = np.minimum(a_ends - a_starts, max_a_lengths)
        b_lengths = np.minimum(b_ends - b_starts, max_token_count - a_lengths)

        ids, b_ids_by_label = (
            np.full_like(rows.ids, vocabulary.pad),
            {IS_NEXT: rows.ids, NOT_NEXT: random_rows.ids},
        )
        pair_spans = np.stack([labels, a_ends, a_lengths, b_starts, b_lengths], 1).tolist()
        for row_index, (label, a_end, a_length, b_start, b_length) in enumerate(pair_spans):
            b_offset = a_length + 2
            ids[row_index, 1 : a_length + 1] = rows.ids[row_index, a_end - a_length : a_end]
            ids[row_index, b_offset : b_offset + b_length] = b_ids_by_label[label][
                row_index, b_start : b_start + b_length
            ]
        lengths, row_indices, positions = (
            a_lengths + b_lengths + 3,
            np.arange(len(ids)),
            np.arange(ids.shape[1]),
        )
        ids[:, 0] = vocabulary.cls
        ids[row_indices, a_lengths + 1] = ids[row_indices, lengths - 1] = vocabulary.sep
        segments = (positions >= a_lengths[:, None] + 2) & (positions < lengths[:, None])
        return InputRows(ids, lengths, segments.astype(np.int64), labels)


def _split_longest_spans(
    rows: PaddedRows, separator_id: int, noise: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Return [3, row_count]: the start, split position and end of each row's longest single-document span.

    Uniform `noise` [row_count] selects a sentence boundary to split at. A span without a
    sentence boundary is split in half.
    """
    row_count, length = rows.ids.shape
    span_row_indices, span_ends = np.divmod(np.flatnonzero(rows.ids == separator_id), length)
    previous_ends = np.where(np.diff(span_row_indices, prepend=-1), 0, np.roll(span_ends, 1))
    span_order = np.lexsort((previous_ends - span_ends, span_row_indices))
    longest_span_indices = span_order[np.searchsorted(span_row_indices, np.arange(row_count))]
    start_positions, end_positions = previous_ends[longest_span_indices] + 1, span_ends[longest_span_indices]

    boundary_row_indices, boundaries = rows.sentence_starts
    is_in_span = (start_positions[boundary_row_indices] < boundaries) & (
        boundaries < end_positions[boundary_row_indices]
    )
    boundary_counts = np.bincount(boundary_row_indices[is_in_span], minlength=row_count)
    sampled_indices = boundary_counts.cumsum() - boundary_counts + (noise * boundary_counts).astype(np.int64)
    split_positions = (start_positions + end_positions + 1) // 2
    split_positions[boundary_counts > 0] = boundaries[is_in_span][sampled_indices[boundary_counts > 0]]
    return np.stack([start_positions, split_positions, end_positions])
