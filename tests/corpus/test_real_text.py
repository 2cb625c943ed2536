import pytest

from mcbert_ray.corpus.build import PartitionSizes
from tests.corpus.corpora import PreparedCorpus, read_source_texts


def test_real_corpora_yield_expected_document_counts(real_data_directory):
    corpus_directory = real_data_directory / "corpus"
    articles = read_source_texts(corpus_directory / "wikipedia")
    assert len(articles) == sum(
        file.read_bytes().count(b"</doc>") for file in corpus_directory.glob("wikipedia/*/*")
    )
    assert not any("<doc id=" in article or "</doc>" in article for article in articles)
    lines = (corpus_directory / "wikipedia-json/AA/wiki_00").read_bytes().splitlines()
    assert len(read_source_texts(corpus_directory / "wikipedia-json")) == len(lines)
    novels = read_source_texts(corpus_directory / "novels")
    assert len(novels) == 28
    assert not any("\r" in novel or novel.startswith("\ufeff") for novel in novels)
    assert len(read_source_texts(corpus_directory / "sentence-per-line", document_per="block")) == 5


@pytest.mark.parametrize(
    ("path", "tokenizer"),
    [
        ("wikipedia/AA/wiki_00", "bpe"),
        ("wikipedia-json", "google-bert/bert-base-uncased"),
        ("novels/Doyle_Hound_1902.txt", "FacebookAI/roberta-base"),
        pytest.param("sentence-per-line", "wordpiece", marks=pytest.mark.slow),
    ],
)
def test_real_text_packs_densely_and_matches_reference_ids(
    tmp_path, real_data_directory, find_hub_model_directory, path, tokenizer
):
    source_path = real_data_directory / "corpus" / path
    tokenizer = str(find_hub_model_directory(tokenizer)) if "/" in tokenizer else tokenizer
    corpus = PreparedCorpus(
        tmp_path,
        str(source_path),
        PartitionSizes(),
        tokenizer=tokenizer,
        vocab_size=4000,
        sequence_length=512,
    )
    assert corpus.manifest.packing_efficiency >= 0.95
    assert corpus.summary["unknown_rate"] < 0.001
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(read_source_texts(source_path))
