import csv
from collections import Counter

import pytest

from mcbert_ray.pipeline.synthetic_data import write_synthetic_data
from mcbert_ray.storage.path import StoragePath
from tests.corpus.corpora import read_source_texts


def collect_words(texts):
    return {word.strip(".") for text in texts for word in text.lower().split()}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    write_synthetic_data(StoragePath.parse(directory))
    return directory


@pytest.mark.parametrize("task_name", ["topic", "mood"])
def test_splits_have_disjoint_words_that_all_occur_in_corpus(data_directory, task_name):
    train_rows, dev_rows = (
        list(csv.DictReader((data_directory / task_name / file_name).read_text().splitlines()))
        for file_name in ("train.csv", "dev.csv")
    )
    train_words, dev_words = (collect_words(row["text"] for row in rows) for rows in (train_rows, dev_rows))
    assert not train_words & dev_words
    assert train_words | dev_words == collect_words(read_source_texts(data_directory / "corpus.jsonl"))
    assert list(Counter(row["label"] for row in dev_rows).values()) == [64] * 4
