import shutil

import pytest

from mcbert_ray.corpus.build import run_serially
from mcbert_ray.corpus.preflight import is_corpus_prepared, validate_corpus_sources
from mcbert_ray.corpus.summary import log_summary
from mcbert_ray.errors import McbertError
from tests.corpus.corpora import (
    PreparedCorpus,
    build_corpus,
    create_experiment,
    create_silent_progress,
    generate_prose,
    read_corpus_files,
    write_jsonl,
)

ANIMAL_WORDS = ["fox", "owl", "hare", "deer", "wolf"]  # disjoint from `PROSE_WORDS`


@pytest.fixture(scope="module")
def texts():
    return generate_prose(400)


@pytest.fixture(scope="module")
def source_file(tmp_path_factory, texts):
    return write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", texts)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, source_file):
    return PreparedCorpus(tmp_path_factory.mktemp("runs"), source_file, deduplicate=True)


def get_animal_ids(corpus):
    return [corpus.tokenizer.token_to_id(word) for word in ANIMAL_WORDS]


def test_shards_contain_every_token_once_and_match_manifest_counts(corpus, texts):
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(texts)
    assert corpus.summary["tokens"] == corpus.count_stored_tokens().total()
    assert len(corpus.manifest.train) > 2
    for shard in corpus.manifest.train + corpus.manifest.validation:
        rows = corpus.read_shard(shard)
        assert (len(rows), sum(map(len, rows))) == (shard.rows, shard.tokens)
        assert max(map(len, rows)) <= 32
    assert not (corpus.directory / "unfinished").exists()


def test_validation_split_contains_entire_documents_with_their_duplicates(tmp_path):
    texts = [f"Mill {chr(0x4E00 + index)}. Road {chr(0x4E00 + index)}." for index in range(1000)] * 2
    corpus = PreparedCorpus(tmp_path, write_jsonl(tmp_path / "a.jsonl", texts), vocab_size=2000)
    train_ids, validation_ids = (set(corpus.count_stored_tokens(split)) for split in ("train", "validation"))
    assert set(map(corpus.tokenizer.id_to_token, train_ids & validation_ids)) == {"mill", "road", "."}
    assert 1 <= len(validation_ids - train_ids) <= 15


def test_single_document_corpus_has_validation_rows(tmp_path, texts):
    (tmp_path / "book.txt").write_text("\n".join(texts))
    corpus = PreparedCorpus(tmp_path / "runs", str(tmp_path / "book.txt"))
    assert corpus.summary["documents"] == 1
    assert 0 < corpus.count_stored_tokens("validation").total() < 0.05 * corpus.summary["tokens"]
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(texts)


def test_every_shard_mixes_both_halves_of_corpus(tmp_path):
    texts = generate_prose(200) + generate_prose(200, words=ANIMAL_WORDS)
    corpus = PreparedCorpus(tmp_path, write_jsonl(tmp_path / "a.jsonl", texts))
    animal_ids = get_animal_ids(corpus)
    for shard in corpus.manifest.train:
        is_from_second_half = [row[1] in animal_ids for row in corpus.read_shard(shard)]
        assert 0.35 < sum(is_from_second_half) / len(is_from_second_half) < 0.65
        assert 0.25 < sum(is_from_second_half[:50]) / 50 < 0.75


@pytest.mark.parametrize(("weights", "expected_fraction"), [((1, 1), 0.5), ((0.75, 0.25), 0.25)])
def test_weights_set_token_fractions_and_drop_no_text(
    tmp_path, source_file, texts, weights, expected_fraction
):
    animal_texts = generate_prose(40, words=ANIMAL_WORDS)
    paths = source_file, write_jsonl(tmp_path / "b.jsonl", animal_texts)
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    corpus = PreparedCorpus(tmp_path, sources)
    word_counts = corpus.count_stored_tokens("train")
    del word_counts[corpus.tokenizer.token_to_id(".")]
    animal_count = sum(word_counts[token_id] for token_id in get_animal_ids(corpus))
    assert animal_count / word_counts.total() == pytest.approx(expected_fraction, abs=0.02)
    assert corpus.count_stored_tokens() >= corpus.count_expected_tokens(texts + animal_texts)


@pytest.mark.parametrize("deduplicate", [True, False])
def test_duplicates_across_sources_are_dropped_only_with_deduplicate(
    tmp_path, source_file, texts, deduplicate
):
    extra_texts = [*texts[::3], "A fox.", "A fox.", "a fox."]
    sources = [source_file, write_jsonl(tmp_path / "b.jsonl", extra_texts)]
    corpus = PreparedCorpus(tmp_path, sources, deduplicate=deduplicate)
    expected_texts = [*{*texts, *extra_texts}] if deduplicate else texts + extra_texts
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(expected_texts)
    assert corpus.summary["skipped"] == ({"duplicate documents": len(extra_texts) - 2} if deduplicate else {})


def test_source_of_only_duplicates_adds_no_tokens(tmp_path, source_file, texts):
    corpus = PreparedCorpus(tmp_path, [source_file, source_file], deduplicate=True)
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(texts)


def test_summary_counts_skipped_inputs_by_reason(tmp_path):
    texts = [*generate_prose(20), "", " ", "\u00ad", "mill " * 100]
    write_jsonl(tmp_path / "text" / "a.jsonl", texts)
    (tmp_path / "text" / "cover.png").write_bytes(b"\0")
    corpus, progress = PreparedCorpus(tmp_path, str(tmp_path / "text")), create_silent_progress()
    log_summary(corpus.manifest, corpus.experiment.corpus, progress)
    log_text = progress.console.file.getvalue()
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(texts)
    assert "22 documents" in log_text
    assert f"{corpus.count_stored_tokens().total():,} tokens, 0.000% unknown" in log_text
    assert f"{corpus.manifest.packing_efficiency:.1%} full" in log_text
    assert "skipped: 1 .png files, 2 empty documents, 1 documents that give no tokens" in log_text
    assert "split because of their length: 1 sentences" in log_text


def test_run_inside_source_directory_is_not_read_as_text(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", generate_prose(20))
    assert is_corpus_prepared(PreparedCorpus(tmp_path / "runs", str(tmp_path)).experiment)


class InterruptingRunner:
    """Runs jobs in reverse order, and raises KeyboardInterrupt after `max_job_count` jobs."""

    def __init__(self, max_job_count=None):
        self.max_job_count, self.job_count = max_job_count, 0

    def __call__(self, job, job_indices, on_driver_node):
        for completion in run_serially(job, job_indices[::-1], on_driver_node):
            self.job_count += 1
            if self.job_count == self.max_job_count:
                raise KeyboardInterrupt
            yield completion


def test_interrupted_build_resumes_to_same_files_and_repeats_no_job(tmp_path, source_file, corpus):
    build_corpus(
        create_experiment(tmp_path, source_file, deduplicate=True), full_runner := InterruptingRunner()
    )
    experiment = create_experiment(tmp_path / "interrupted", source_file, deduplicate=True)
    attempt_job_count = full_runner.job_count // 5
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            build_corpus(experiment, InterruptingRunner(attempt_job_count))
        assert not is_corpus_prepared(experiment)
    build_corpus(experiment, final_runner := InterruptingRunner())
    assert 4 * attempt_job_count + final_runner.job_count <= full_runner.job_count
    assert read_corpus_files(experiment) == read_corpus_files(corpus.experiment)


@pytest.mark.parametrize("is_record_deleted", [False, True])
def test_interrupted_build_with_different_settings_is_not_reused(
    tmp_path, source_file, corpus, is_record_deleted
):
    with pytest.raises(KeyboardInterrupt):
        build_corpus(create_experiment(tmp_path, source_file, sequence_length=16), InterruptingRunner(30))
    if is_record_deleted:
        (tmp_path / "run" / "corpus" / "unfinished" / "stamp.json").unlink()
    rebuilt_corpus = PreparedCorpus(tmp_path, source_file, deduplicate=True)
    assert read_corpus_files(rebuilt_corpus.experiment) == read_corpus_files(corpus.experiment)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("vocab_size", 500),
        ("sequence_length", 64),
        ("lowercase", False),
        ("tokenizer", "wordpiece"),
        ("deduplicate", False),
    ],
)
def test_changed_setting_raises_with_key_name(corpus, source_file, key, value):
    with pytest.raises(McbertError, match=rf"corpus\.{key}.* new name"):
        is_corpus_prepared(
            create_experiment(corpus.experiment.storage, source_file, **{"deduplicate": True, key: value})
        )


def test_tokenizer_directory_named_bpe_differs_from_trained_bpe(tmp_path, source_file, corpus):
    shutil.copytree(corpus.directory.path, tmp_path / "bpe")
    assert is_corpus_prepared(
        PreparedCorpus(tmp_path, source_file, tokenizer=str(tmp_path / "bpe")).experiment
    )
    with pytest.raises(McbertError, match="content of bpe differs from the tokenizer recorded"):
        is_corpus_prepared(create_experiment(tmp_path, source_file, tokenizer="bpe"))


def test_moved_source_is_accepted_and_changed_source_raises(tmp_path):
    source_file = write_jsonl(tmp_path / "a.jsonl", ["Old mill.", *generate_prose(20)])
    experiment = PreparedCorpus(tmp_path, source_file).experiment
    moved_file = str(shutil.move(source_file, tmp_path / "b.jsonl"))
    assert is_corpus_prepared(experiment)
    assert is_corpus_prepared(create_experiment(tmp_path, moved_file))
    write_jsonl(tmp_path / "a.jsonl", ["Old road.", *generate_prose(20)])
    with pytest.raises(McbertError, match="differs from the source recorded"):
        is_corpus_prepared(experiment)
    with pytest.raises(McbertError, match=r"corpus\.sources is"):
        is_corpus_prepared(create_experiment(tmp_path, [moved_file, source_file]))
    with pytest.raises(McbertError, match=r"corpus\.sources\.0\.text_column"):
        is_corpus_prepared(create_experiment(tmp_path, {"path": moved_file, "text_column": "body"}))


def test_missing_shard_raises_with_file_name(tmp_path):
    corpus = PreparedCorpus(tmp_path, write_jsonl(tmp_path / "a.jsonl", generate_prose(20)))
    (corpus.directory / corpus.manifest.train[0].file).delete()
    with pytest.raises(McbertError, match=r"00000\.parquet is missing"):
        is_corpus_prepared(corpus.experiment)


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "missing", "missing does not exist"),
        ({}, ".", "has no files; check the path"),
        ({"a.txt": "One."}, "*.md", "has no files; check the path"),
        ({"a.html": "One."}, ".", r"no files except \.html files; set the source's format"),
        ({"a.txt": ""}, ".", "contains no text"),
        ({"a.txt": "\ufeff \n", "b.jsonl": '{"text": ""}', "c.csv": "id,text\n"}, ".", "contains no text"),
        ({"a.csv": "id,body\n1,One.\n"}, ".", "set the source's text_column"),
    ],
)
def test_invalid_source_raises_in_preflight(tmp_path, files, path, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(McbertError, match=message):
        validate_corpus_sources(create_experiment(tmp_path / "runs", str(tmp_path / path)))


@pytest.mark.parametrize("text", ["One.", "\u00ad"])
def test_text_too_short_for_both_splits_raises(tmp_path, text):
    with pytest.raises(McbertError, match="must give at least 1 training row and 1 validation row"):
        PreparedCorpus(tmp_path, write_jsonl(tmp_path / "a.jsonl", [text]))


def test_missing_or_excessive_weight_raises(tmp_path, source_file):
    small_file = write_jsonl(tmp_path / "b.jsonl", generate_prose(2))
    with pytest.raises(McbertError, match=r"b\.jsonl needs a weight too"):
        create_experiment(tmp_path, [{"path": source_file, "weight": 1}, small_file])
    with pytest.raises(McbertError, match=r"b\.jsonl requires a repeat factor of .* the limit is 100"):
        PreparedCorpus(tmp_path, [{"path": source_file, "weight": 1}, {"path": small_file, "weight": 9}])
