import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.corpus.packing import PADDING_VALUE, SENTENCE_START_FLAG, TokenizedSentences, pack_sentences
from mcbert_ray.corpus.ragged import compute_offsets

CLS_ID, SEP_ID = 2**20, 2**20 + 1


def create_sentences(lengths, document_indices):
    """Return sentences with `lengths` and `document_indices`, whose token ids are 0, 1, 2 and so on."""
    offsets = compute_offsets(np.array(lengths, int))
    ids = np.arange(offsets[-1], dtype=np.int32)
    return TokenizedSentences(ids, offsets[:-1], np.diff(offsets), np.array(document_indices))


def split_and_pack_sentences(sentences, sequence_length):
    return pack_sentences(sentences.split_long_sentences(sequence_length), sequence_length, CLS_ID, SEP_ID)


@given(
    sentence_specs=st.lists(
        st.tuples(st.integers(0, 20) | st.integers(0, 700), st.booleans()), min_size=1, max_size=200
    ),
    sequence_length=st.sampled_from([8, 9, 32, 128, 512]),
)
def test_packing_stores_every_token_once_in_consecutive_sentences(sentence_specs, sequence_length):
    lengths, starts_document = zip(*sentence_specs, strict=True)
    sentences = create_sentences(lengths, np.cumsum(starts_document))
    sentence_indices = np.repeat(np.arange(len(sentences)), lengths)
    stored_ids, row_indices_by_sentence = [], {}
    for row_index, padded_row in enumerate(split_and_pack_sentences(sentences, sequence_length)):
        row = padded_row[: np.count_nonzero(padded_row != PADDING_VALUE)] & ~SENTENCE_START_FLAG
        assert (row[0], row[-1]) == (CLS_ID, SEP_ID)
        for segment in np.split(row[1:], np.flatnonzero(row[1:-1] == SEP_ID) + 1):
            ids = segment[:-1]
            assert (np.diff(ids) == 1).all()
            assert len(set(sentences.document_indices[sentence_indices[ids]])) == 1
            stored_ids += ids.tolist()
            for sentence_index in set(sentence_indices[ids]):
                row_indices_by_sentence.setdefault(sentence_index, set()).add(row_index)
    assert sorted(stored_ids) == list(range(sum(lengths)))
    for sentence_index, row_indices in row_indices_by_sentence.items():
        assert len(row_indices) == 1 or lengths[sentence_index] > min(128, sequence_length - 2)


def test_packing_flags_first_token_of_each_sentence():
    [row] = pack_sentences(create_sentences([2, 1, 2], [0, 0, 1]), 10, CLS_ID, SEP_ID)
    assert (row & ~SENTENCE_START_FLAG)[:8].tolist() == [CLS_ID, 0, 1, 2, SEP_ID, 3, 4, SEP_ID]
    assert np.flatnonzero(row >= SENTENCE_START_FLAG).tolist() == [1, 3, 5]


@pytest.mark.parametrize(("min_length", "max_length"), [(3, 60), (20, 128), (280, 320), (1, 2000)])
def test_packing_efficiency_at_length_512_is_at_least_95_percent(min_length, max_length):
    generator = np.random.default_rng(0)
    lengths = generator.integers(min_length, max_length, 1500)
    sentences = create_sentences(lengths, np.cumsum(generator.random(1500) < 0.1))
    assert (split_and_pack_sentences(sentences, 512) != PADDING_VALUE).mean() >= 0.95
