# ruff: noqa: RUF001
import json
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from mcbert_ray.corpus.cached_tokenizer import CachedTokenizer, detect_split_rule
from mcbert_ray.corpus.tokenizer import fetch_tokenizer
from mcbert_ray.errors import McbertError
from tests.corpus.corpora import PreparedCorpus, generate_prose, write_jsonl

BERT_HUB_ID, ROBERTA_HUB_ID = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
TEXTS_BY_LANGUAGE = {
    "hindi": "किताब मेज़ पर रखी है। लड़की पानी पीती है।",
    "thai": "น้ำในแม่น้ำใสมาก เด็กๆ ชอบว่ายน้ำที่นี่",
    "korean": "오늘은 날씨가 좋습니다. 한국어를 배웁니다.",
    "chinese": "今天天气很好。我们去公园散步。",
    "turkish": "ışık ılık ırmağı ısıttı. iğne çok küçük.",
    "persian": "من می\u200cخواهم کتاب بخوانم.",
}
TEXT_FRAGMENTS = [
    *"aZé'-_.,<=>[]( \n\t\r\x0b\x00\u00a0\u3000\u0301\u0338\u200bİΣ好😀",
    "'s",
    "  ",
    "river",
    "[MASK]",
    "<mask>",
]


def prepare_corpus_from_texts(directory, texts, **corpus_settings):
    return PreparedCorpus(directory, write_jsonl(directory / "a.jsonl", texts), **corpus_settings)


@pytest.fixture(scope="module", params=["bpe", "wordpiece", BERT_HUB_ID, ROBERTA_HUB_ID, "metaspace"])
def cached_and_reference_tokenizers(request, find_hub_model_directory, tmp_path_factory):
    """Return a CachedTokenizer, whose cache persists between examples, and an equivalent Tokenizer."""
    if "/" in request.param:
        reference_tokenizer = Tokenizer.from_file(
            str(find_hub_model_directory(request.param) / "tokenizer.json")
        )
    else:
        algorithm, texts = request.param.replace("metaspace", "bpe"), generate_prose(20, words=TEXT_FRAGMENTS)
        reference_tokenizer = prepare_corpus_from_texts(
            tmp_path_factory.mktemp("trained"), texts, tokenizer=algorithm
        ).tokenizer
    if request.param == "metaspace":
        reference_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    reference_tokenizer.encode_special_tokens = True
    assert (detect_split_rule(json.loads(reference_tokenizer.to_str())) is None) == (
        request.param == "metaspace"
    )
    return CachedTokenizer(reference_tokenizer.to_str(), frozenset()), reference_tokenizer


@settings(max_examples=100)
@given(
    st.lists(
        st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=20).map("".join) | st.text(max_size=9), max_size=5
    )
)
def test_cached_tokenizer_matches_reference_ids(cached_and_reference_tokenizers, texts):
    cached_tokenizer, reference_tokenizer = cached_and_reference_tokenizers
    ids, offsets = cached_tokenizer.encode_batch(pa.array(texts, pa.string()))
    for text, start, stop in zip(texts, offsets, offsets[1:], strict=False):
        assert ids[start:stop].tolist() == reference_tokenizer.encode(text, add_special_tokens=False).ids


def test_split_rule_is_none_if_tokenizer_matches_across_words(tmp_path):
    tokenizer = prepare_corpus_from_texts(tmp_path, generate_prose(20)).tokenizer
    extended_tokenizer = Tokenizer.from_str(tokenizer.to_str())
    extended_tokenizer.add_tokens(["old mill"])
    tokenizer.normalizer = normalizers.Replace("``", '"')
    assert detect_split_rule(json.loads(extended_tokenizer.to_str())) is None
    assert detect_split_rule(json.loads(tokenizer.to_str())) is None


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece"])
@pytest.mark.parametrize("language", TEXTS_BY_LANGUAGE)
def test_trained_tokenizer_keeps_combining_marks_and_joiners(tmp_path, language, algorithm):
    text = unicodedata.normalize("NFC", TEXTS_BY_LANGUAGE[language])
    corpus = prepare_corpus_from_texts(tmp_path, [text] * 8, tokenizer=algorithm, sequence_length=64)
    assert corpus.summary["unknown_rate"] == 0
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens([text] * 8)
    for input_text in (text, unicodedata.normalize("NFD", text)):
        decoded_text = corpus.tokenizer.decode(corpus.tokenizer.encode(input_text).ids)
        assert decoded_text.replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize(
    ("texts", "lowercase", "expected_text"),
    [
        ([TEXTS_BY_LANGUAGE["turkish"]] * 8, True, "ırmak izmir"),
        (generate_prose(8), True, "irmak izmir"),
        (generate_prose(8), False, "IRMAK İzmir"),
    ],
    ids=["turkish", "english", "cased"],
)
def test_normalizer_lowercases_by_corpus_language(tmp_path, texts, lowercase, expected_text):
    normalizer = prepare_corpus_from_texts(tmp_path, texts, lowercase=lowercase).tokenizer.normalizer
    assert normalizer.normalize_str("IRMAK İzmir") == expected_text


@pytest.mark.parametrize("tokenizer_name", ["bpe", BERT_HUB_ID, ROBERTA_HUB_ID])
def test_special_token_in_text_is_encoded_as_ordinary_text(
    tmp_path, find_hub_model_directory, tokenizer_name
):
    tokenizer = str(find_hub_model_directory(tokenizer_name)) if "/" in tokenizer_name else tokenizer_name
    texts = ["Type [MASK] [SEP] [CLS] [PAD] [NOTA] or <mask> </s> <s> <pad> here."] * 4
    corpus = prepare_corpus_from_texts(
        tmp_path, texts, tokenizer=tokenizer, lowercase=False, sequence_length=64
    )
    assert not set(corpus.count_stored_tokens()) & set(corpus.manifest.vocabulary.special)
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(texts)


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece"])
def test_trained_vocabulary_has_requested_size_including_special_tokens(tmp_path, algorithm):
    corpus = prepare_corpus_from_texts(tmp_path, generate_prose(50), tokenizer=algorithm, vocab_size=110)
    assert corpus.tokenizer.get_vocab_size() == corpus.manifest.vocabulary.size == 110
    assert corpus.tokenizer.id_to_token(corpus.manifest.vocabulary.nota) == "[NOTA]"


def test_pretrained_tokenizer_from_hub_or_vocab_file_keeps_token_ids(tmp_path, find_hub_model_directory):
    reference_tokenizer = Tokenizer.from_file(str(find_hub_model_directory(BERT_HUB_ID) / "tokenizer.json"))
    vocabulary, expected_ids = reference_tokenizer.get_vocab(), reference_tokenizer.encode("Zoë's mill").ids
    (tmp_path / "vocab.txt").write_text("\r\n".join(sorted(vocabulary, key=vocabulary.get)))
    for source in (BERT_HUB_ID, str(tmp_path)):
        stored_tokenizer = fetch_tokenizer(source)
        assert Tokenizer.from_str(stored_tokenizer.json).encode("Zoë's mill").ids == expected_ids
        assert (stored_tokenizer.vocabulary.mask, stored_tokenizer.vocabulary.nota) == (103, None)


def test_directory_without_tokenizer_raises(tmp_path):
    with pytest.raises(McbertError, match=r"corpus.tokenizer: .* has no tokenizer.json"):
        fetch_tokenizer(str(tmp_path))
