import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.corpus.sentences import split_sentences

TEXT_FRAGMENTS = [*'aBé.!?"“”(。好। \n\t\u00a0\u2009\u3000', ". ", "\n\n", "Mr.", "word " * 300]


@given(
    st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=40).map("".join),
    st.sampled_from(["en", "zh", "de", "xx"]),
)
def test_concatenated_sentences_equal_text(text, language):
    assert "".join(split_sentences(text, language)) == text


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mrs.\nBennet uses node.Js at 3.5 mph.", " Why?"],
        ["A line that is\nwrapped ends here.", "\nAnother."],
        ['He said "stop.', "\nNobody did.", " So it went."],
        ["By\u00a0J.\u00a0K. Rowling and é\u00a0B. Smith.", "\u00a0The end."],
        ["今天下雨。", "我们不出门。"],
        ["यह एक है।", " वह दो है।"],
    ],
)
def test_split_sentences_finds_expected_boundaries(sentences):
    assert split_sentences("".join(sentences), "en") == sentences


@pytest.mark.parametrize("sentence", ["我们今天不出门。", " The mill stands by the river."])
def test_long_paragraph_is_split_at_every_boundary(sentence):
    assert split_sentences(sentence * 5000, "en") == [sentence] * 5000


def test_long_text_without_boundary_is_not_split():
    assert split_sentences(" word" * 2000, "en") == [" word" * 2000]
