"""No text is in both the training set and a dev set that `DevSplitter` holds out."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.config.load import load_experiment
from mcbert_ray.config.tasks import TaskConfig
from mcbert_ray.errors import McbertError
from mcbert_ray.tasks.readers.custom import read_custom_task
from mcbert_ray.tasks.store import ensure_task_stored

DUPLICATED_ROWS = [(f"text {index}", index % 2) for index in range(40)] * 5
# A task.json without `is_disjoint`, as earlier versions stored it for `DUPLICATED_ROWS`.
LEGACY_RECORD = {
    "name": "task",
    "kind": "classification",
    "metrics": ["accuracy"],
    "fingerprint": "681865eaa03f15a7",
    "train_rows": 180,
    "dev_rows": 20,
    "subset": False,
    "overlap": 20,
    "max_length": None,
    "offset": 0.0,
    "scale": 1.0,
    "origin": "830774ee13d72ecc",
}


def write_csv(file, rows, header=("text", "label")):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    return str(file)


def read_task(file, **settings):
    return read_custom_task(TaskConfig(name="task", train=str(file), **settings))


@pytest.mark.parametrize("kind", ["classification", "regression"])
def test_duplicated_rows_stay_in_same_split(tmp_path, kind):
    rows = [(f"text {index}", index % 20) for index in range(200)] * 6
    task = read_task(write_csv(tmp_path / "rows.csv", rows), kind=kind)
    assert (len(task.train), len(task.dev), task.overlap_count) == (1080, 120, 0)


@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.sampled_from(["a b", "A B", "a  b", "\uff41 b"]), st.booleans())
    )
)
def test_texts_that_differ_in_case_spacing_or_label_stay_in_same_split(tmp_path_factory, duplicates):
    rows = [(f"a b {index}", index % 2) for index in range(31)]
    rows += [(f"{prefix} {index}", int(label)) for index, prefix, label in duplicates]
    task = read_task(write_csv(tmp_path_factory.getbasetemp() / "rows.csv", rows), dev_share=0.3)
    train_ids, dev_ids = ({text.split()[-1] for text in split.texts} for split in (task.train, task.dev))
    assert (len(dev_ids), train_ids & dev_ids) == (9, set())
    assert sorted(task.train.texts + task.dev.texts) == sorted(text for text, _ in rows)


def test_pair_and_reversed_pair_stay_in_same_split(tmp_path):
    rows = [(*pair, index % 2) for index in range(40) for pair in [("a", f"b{index}"), (f"b{index}", "a")]]
    task = read_task(write_csv(tmp_path / "rows.csv", rows, ("text", "text2", "label")))
    assert len(task.dev) == 8
    assert {pair[::-1] for pair in task.dev.tokenizer_inputs} == set(task.dev.tokenizer_inputs)


def test_duplicated_sentences_stay_in_same_split(tmp_path):
    (file := tmp_path / "tags.conll").write_text("".join(f"w{index} B-X\n\n" for index in range(20)) * 5)
    task = read_task(file)
    assert (len(task.dev), task.overlap_count) == (10, 0)


def test_questions_about_same_passage_stay_in_same_split(tmp_path):
    questions = [{"question": word, "answers": [{"text": "a", "answer_start": 0}]} for word in "vwxyz"]
    paragraphs = [{"context": f"a {index}", "qas": questions} for index in range(20)]
    (file := tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    task = read_task(file, kind="qa")
    assert (len(task.dev), set(task.dev.pairs) & set(task.train.pairs)) == (10, set())


def test_single_distinct_text_per_class_raises(tmp_path):
    with pytest.raises(McbertError, match="2 distinct texts in 20 rows"):
        read_task(write_csv(tmp_path / "rows.csv", [("a", 0), ("b", 1)] * 10))


def test_distinct_texts_are_split_as_in_earlier_runs(tmp_path):
    task = read_task(write_csv(tmp_path / "rows.csv", DUPLICATED_ROWS[:40]))
    assert task.dev.texts == ["text 15", "text 20", "text 22", "text 25"]


@pytest.mark.parametrize(("train_pattern", "dev_pattern"), [("*.csv", "dev.csv"), ("train.csv", "*.csv")])
def test_overlapping_train_and_dev_patterns_yield_disjoint_files(tmp_path, train_pattern, dev_pattern):
    write_csv(tmp_path / "train.csv", [("a", 0), ("b", 1)])
    write_csv(tmp_path / "dev.csv", [("c", 0)])
    task = read_task(tmp_path / train_pattern, dev=str(tmp_path / dev_pattern))
    assert (task.train.texts, task.dev.texts) == (["a", "b"], ["c"])


def test_stored_task_keeps_overlapping_split_and_detects_changes(tmp_path):
    file = write_csv(tmp_path / "rows.csv", DUPLICATED_ROWS)
    sweep = {"tasks": [{"name": "task", "train": file}]}
    models = {"model": {"pretrained": str(tmp_path)}}
    experiment = load_experiment({"name": "run", "storage": str(tmp_path), "models": models, "sweep": sweep})
    (experiment.layout.get_task_directory("task") / "task.json").write_record(LEGACY_RECORD)
    for _ in range(2):  # the first call stores the record again, since the file has moved
        record = ensure_task_stored(experiment, "task")
        assert (record.fingerprint, record.overlap) == (LEGACY_RECORD["fingerprint"], 20)
    write_csv(tmp_path / "rows.csv", DUPLICATED_ROWS[1:])
    with pytest.raises(McbertError, match=r"the examples of task .* differ"):
        ensure_task_stored(experiment, "task")
