"""A corpus never reads a file that contains a task's dev rows."""

import json
from pathlib import Path

import pytest

from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.preflight import is_corpus_prepared, validate_corpus_sources
from mcbert_ray.corpus.readers.files import list_source_files
from mcbert_ray.errors import McbertError
from tests.corpus.corpora import build_corpus, generate_prose, write_jsonl

TASK_CONFIG = {"name": "task", "train": "data/train.jsonl", "dev": "data/dev.jsonl"}


@pytest.fixture(autouse=True)
def write_data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, document_count) in enumerate({"notes": 100, "train": 20, "dev": 7}.items()):
        write_jsonl(Path(f"data/{name}.jsonl"), generate_prose(document_count, seed))


def create_experiment_with_tasks(*tasks, source="data", **sweep_settings):
    corpus_config = {"sources": source, "vocab_size": 100, "sequence_length": 32}
    raw_values = {"name": "run", "corpus": corpus_config, "models": {"model": {"objective": "untrained"}}}
    return load_experiment(
        raw_values | ({"sweep": {"tasks": list(tasks), **sweep_settings}} if tasks else {})
    )


def list_file_names(experiment):
    files = list_source_files(experiment.corpus.sources[0], experiment.run).files
    return [Path(file.storage_path.path).relative_to(Path("data").resolve()).as_posix() for file in files]


def test_dev_file_is_skipped_and_counted():
    summary = build_corpus(experiment := create_experiment_with_tasks(TASK_CONFIG)).summary
    assert (summary["documents"], summary["skipped"]) == (120, {"files with a task's dev rows": 1})
    assert is_corpus_prepared(experiment)


@pytest.mark.parametrize("source", ["data", "data/*.jsonl"])
@pytest.mark.parametrize(
    ("task", "expected_names"),
    [
        (TASK_CONFIG | {"dev": "data/../data/d*.jsonl"}, ["notes.jsonl", "train.jsonl"]),
        # Without a dev file, the dev rows are held out of train.jsonl.
        (TASK_CONFIG | {"dev": None}, ["dev.jsonl", "notes.jsonl"]),
    ],
)
def test_files_with_dev_rows_are_not_listed(source, task, expected_names):
    assert list_file_names(create_experiment_with_tasks(task, source=source)) == expected_names


def test_links_to_dev_file_are_not_listed():
    Path("data/link.jsonl").symlink_to("dev.jsonl")
    write_jsonl(Path("other/dev.jsonl"), ["text"])
    Path("data/linked").symlink_to("../other")
    linked_task = TASK_CONFIG | {"name": "other", "dev": "other/dev.jsonl"}
    assert list_file_names(create_experiment_with_tasks(TASK_CONFIG, linked_task)) == [
        "notes.jsonl",
        "train.jsonl",
    ]


def test_only_train_files_of_swept_glue_tasks_are_listed():
    expected_names = ["CoLA/dev.tsv", "SST-2/train.tsv", "rte/train-0.parquet"]
    for name in [
        *expected_names,
        "SST-2/dev.tsv",
        "SST-2/original/sentences.txt",
        "rte/validation-0.parquet",
    ]:
        write_jsonl(Path("data/glue", name), ["text"])
    names = list_file_names(create_experiment_with_tasks("sst2", "rte", source="data/glue", data="data/glue"))
    assert names == [f"glue/{name}" for name in expected_names]


@pytest.mark.parametrize("source", ["data/dev.jsonl", "data/d*.jsonl"])
def test_source_of_only_dev_files_raises(source):
    with pytest.raises(McbertError, match="has only files with a task's dev rows"):
        validate_corpus_sources(create_experiment_with_tasks(TASK_CONFIG, source=source))


def test_corpus_stays_valid_after_task_is_removed():
    build_corpus(create_experiment_with_tasks(TASK_CONFIG))
    assert is_corpus_prepared(create_experiment_with_tasks())


def test_task_whose_dev_file_is_in_prepared_corpus_raises():
    build_corpus(create_experiment_with_tasks())
    with pytest.raises(McbertError, match=r"dev\.jsonl contains a task's dev rows"):
        is_corpus_prepared(create_experiment_with_tasks(TASK_CONFIG))


@pytest.mark.parametrize("source", ["data", "data/notes.jsonl"])
def test_corpus_that_predates_dev_file_exclusion_stays_valid(source):
    build_corpus(create_experiment_with_tasks(source=source))
    manifest = json.loads((file := Path("runs/run/corpus/manifest.json")).read_text())
    manifest["settings"]["sources"][0].pop("dev_files", None)
    file.write_text(json.dumps(manifest))
    assert is_corpus_prepared(
        create_experiment_with_tasks(TASK_CONFIG | {"dev": "data/notes.jsonl"}, source=source)
    )
