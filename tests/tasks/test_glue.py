import functools
from collections import Counter

import pytest

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.readers.glue import (
    read_glue_task,
    read_labeled_examples,
    read_unlabeled_examples,
    resolve_split_files,
)

read_cached_glue = functools.cache(read_glue_task)


@pytest.fixture
def data_directory(real_data_directory):
    return StoragePath.parse(real_data_directory)


@pytest.mark.parametrize(
    ("name", "train_row_count", "dev_row_count", "is_subset", "metrics"),
    [
        ("cola", 8551, 1043, False, ["matthews"]),
        ("sst2", 67349, 872, False, ["accuracy"]),
        ("mrpc", 3668, 408, False, ["accuracy", "f1"]),
        ("stsb", 5749, 1500, False, ["pearson", "spearman"]),
        ("qqp", 23496, 40430, True, ["accuracy", "f1"]),
        ("mnli", 9999, 9815 + 9832, True, ["matched accuracy", "mismatched accuracy"]),
        ("qnli", 9999, 5463, True, ["accuracy"]),
        ("rte", 2490, 277, False, ["accuracy"]),
    ],
)
def test_glue_task_has_expected_row_counts_and_metrics(
    data_directory, name, train_row_count, dev_row_count, is_subset, metrics
):
    task = read_cached_glue(data_directory / "glue", name)
    assert (len(task.train), len(task.dev), task.is_subset) == (train_row_count, dev_row_count, is_subset)
    assert (task.train.pairs is None) == (name in ("cola", "sst2"))
    assert task.evaluator.compute_metric_scores(task.evaluator.labels) == pytest.approx(
        dict.fromkeys(metrics, 100)
    )


def test_f1_positive_class_is_paraphrase_or_duplicate(data_directory):
    for name, positive_count in (("mrpc", 279), ("qqp", 14885)):
        evaluator = read_cached_glue(data_directory / "glue", name).evaluator
        assert (evaluator.labels == evaluator.positive).sum() == positive_count


@pytest.mark.parametrize("name", ["cola", "mrpc", "stsb", "rte"])
def test_tsv_and_parquet_layouts_yield_same_examples(data_directory, name):
    tsv_task, parquet_task = (
        read_cached_glue(data_directory / "glue", name),
        read_cached_glue(data_directory / "glue-parquet", name),
    )
    assert (tsv_task.train, tsv_task.dev) == (parquet_task.train, parquet_task.dev)
    test_sets = [
        read_unlabeled_examples(name, resolve_split_files(data_directory / layout, name, "test"))
        for layout in ("glue", "glue-parquet")
    ]
    assert test_sets[0] == test_sets[1]


def test_tsv_and_parquet_layouts_yield_same_mnli_dev_set(data_directory):
    files = [
        resolve_split_files(data_directory / layout, "mnli", "dev_matched")
        for layout in ("glue", "glue-parquet")
    ]
    assert read_labeled_examples("mnli", files[0]) == read_labeled_examples("mnli", files[1])


@pytest.mark.parametrize(
    ("name", "file", "row_count"),
    [
        ("cola", "CoLA/test.tsv", 1063),
        ("sst2", "SST-2/test.tsv", 1821),
        ("mrpc", "MRPC/test.tsv", 1725),
        ("stsb", "STS-B/test.tsv", 1379),
        ("mnli", "MNLI/test_matched.tsv", 9796),
        ("mnli", "MNLI/test_mismatched.tsv", 9847),
        ("mnli", "diagnostic/diagnostic.tsv", 1104),
        ("qnli", "QNLI/test.tsv", 5463),
        ("rte", "RTE/test.tsv", 3000),
    ],
)
def test_unlabeled_split_has_expected_row_count(data_directory, name, file, row_count):
    assert len(read_unlabeled_examples(name, [data_directory / "glue" / file])) == row_count


@pytest.mark.parametrize(
    ("name", "task_directory", "column_indices", "row_count"),
    [("mnli", "MNLI", (8, 9), 48), ("qnli", "QNLI", (1, 2), 32), ("qqp", "QQP", (3, 4), 32)],
)
def test_file_with_all_columns_yields_text_and_label_columns(
    data_directory, name, task_directory, column_indices, row_count
):
    for file in (data_directory / "glue-all-columns" / task_directory).list_files():
        rows = [line.split("\t") for line in file.read_bytes().decode().splitlines()[1:]]
        examples = read_labeled_examples(name, [file])
        assert len(examples) == row_count
        assert examples.tokenizer_inputs == [
            tuple(row[index].strip() for index in column_indices) for row in rows
        ]
        assert sorted(Counter(examples.labels).values()) == sorted(Counter(row[-1] for row in rows).values())


def test_tsv_quotes_and_null_markers_are_read_as_text(tmp_path):
    texts = ['"it opens', "NA", "null", "None", 'it closes"', '"both"']
    (tmp_path / "train.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read_labeled_examples("sst2", [StoragePath.parse(tmp_path / "train.tsv")]).texts == texts


def test_comma_delimited_glue_file_is_read_with_quoting(tmp_path):
    (tmp_path / "train.tsv").write_text('sentence,label\r\n"so, ""good""",1\r\n')
    assert read_labeled_examples("sst2", [StoragePath.parse(tmp_path / "train.tsv")]).texts == ['so, "good"']


def test_withheld_labels_raise_with_source_location(data_directory):
    with pytest.raises(McbertError, match=r"test-00000-of-00001.parquet, row 1: every label is -1"):
        read_labeled_examples("rte", resolve_split_files(data_directory / "glue-parquet", "rte", "test"))


def test_missing_task_error_names_both_layouts(tmp_path):
    with pytest.raises(McbertError, match=r"SST-2/train.tsv, or sst2/train-\*.parquet"):
        read_glue_task(StoragePath.parse(tmp_path), "sst2")
