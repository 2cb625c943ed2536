"""On a fuzzed file, the task readers return a usable task or raise a single-line error."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.config.tasks import PER_TEXT_KINDS, TaskConfig
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.question_answering import score_answers
from mcbert_ray.tasks.readers.custom import read_custom_task
from mcbert_ray.tasks.readers.glue import GLUE_TASK_SPECS, read_glue_task
from mcbert_ray.tasks.tokenization import load_tokenizer, tokenize_examples
from tests.finetune.tiny_models import MAX_LENGTH, build_tokenizer
from tests.fuzzing import (
    TEXT_ENCODINGS,
    allow_one_line_error,
    fuzz_settings,
    generate_parquet,
    mutate_bytes,
    mutate_value,
)

TOKENIZER_JSON = build_tokenizer("bert").to_str().encode()
CSV_CONTENT = b'text,label\n"a, b",0\nc,1\nd,0\ne,1\nf,0\ng,1\n'
JSON_RECORDS = [{"text": text, "text2": "x", "label": index % 2} for index, text in enumerate("abcd")]
SQUAD_ANSWERS = [{"text": "b", "answer_start": 2}, {"text": "b c", "answer_start": 2}]
SQUAD_PARAGRAPHS = [
    {"context": f"{letter} b c", "qas": [{"question": "a?", "answers": answers}]}
    for letter, answers in zip("xyz", [SQUAD_ANSWERS, SQUAD_ANSWERS, []], strict=True)
]
SQUAD_DOCUMENT = {"data": [{"paragraphs": SQUAD_PARAGRAPHS}]}


def mutate_json(value):
    json_strategy = mutate_value(value).map(lambda mutated_value: json.dumps(mutated_value).encode())
    return json_strategy | mutate_bytes(json.dumps(value).encode())


TABLE_SETTINGS = [{}, {"kind": "classification"}, {"kind": "regression"}, {"metric": "f1"}]
JSON_LINES = "".join(f"{json.dumps(record)}\n" for record in JSON_RECORDS).encode()
FILE_FORMATS = {
    "classes.csv": (mutate_bytes(CSV_CONTENT), TABLE_SETTINGS),
    "numbers.csv": (mutate_bytes(b"text;label\na;1,5\nb;2\nc;-3\nd;4e1\ne;5\nf;0\n"), TABLE_SETTINGS),
    "classes.tsv": (mutate_bytes(CSV_CONTENT.replace(b",", b"\t")), TABLE_SETTINGS),
    "lines.jsonl": (mutate_json(JSON_RECORDS[0]).map(JSON_LINES.__add__), TABLE_SETTINGS),
    "array.json": (mutate_json(JSON_RECORDS), TABLE_SETTINGS),
    "table.parquet": (generate_parquet(["text", "label"]), TABLE_SETTINGS),
    "tags.conll": (mutate_bytes(b"# id = 1\na N B-X\nb N I-X\n\nc N B-X\nd V O\n\ne V O\n"), [{}]),
    "squad.json": (mutate_json(SQUAD_DOCUMENT), [{"kind": "qa"}]),
}
GLUE_CONTENTS = {
    "cola": b"a\t0\t*\tb c\nd\t1\t\te\n",
    "stsb": b"index\tsentence1\tsentence2\tscore\n0\ta\tb\t1.5\n1\tc\td\t4\n",
    "rte": b"index\tsentence1\tsentence2\tlabel\n0\ta\tb\tentailment\n1\tc\td\tnot_entailment\n",
}


def assert_task_is_usable(task):
    json.dumps([vars(task.train), vars(task.dev), task.evaluator.to_record()], ensure_ascii=False).encode()
    assert np.isfinite(task.label_offset) and 0 < task.label_scale < np.inf
    for examples in (task.train, task.dev):
        tokenized_examples, _ = tokenize_examples(
            examples, task.evaluator.kind, load_tokenizer(TOKENIZER_JSON), MAX_LENGTH
        )
        assert set(tokenized_examples.rows) == set(range(len(examples)))
    if task.evaluator.kind == "qa":
        assert np.isfinite(
            score_answers(np.zeros((len(tokenized_examples.ids), 2)), tokenized_examples, task.dev)
        ).all()
    if task.evaluator.kind in PER_TEXT_KINDS:
        assert 0 <= task.evaluator.compute_score(task.evaluator.labels) <= 100


@pytest.mark.parametrize("name", FILE_FORMATS)
@fuzz_settings
@given(data=st.data(), encoding=TEXT_ENCODINGS, has_dev_file=st.booleans())
def test_reader_on_fuzzed_file_returns_usable_task_or_raises_single_line_error(
    tmp_path, name, data, encoding, has_dev_file
):
    content_strategy, settings_choices = FILE_FORMATS[name]
    (file := tmp_path / name).write_bytes(data.draw(content_strategy))
    paths = {"train": str(file), "dev": str(file) if has_dev_file else None}
    config = TaskConfig(
        name="task", encoding=encoding, **paths, **data.draw(st.sampled_from(settings_choices))
    )
    with allow_one_line_error():
        assert_task_is_usable(read_custom_task(config))


@pytest.mark.parametrize("name", GLUE_CONTENTS)
@fuzz_settings
@given(data=st.data())
def test_reader_on_fuzzed_glue_file_returns_task_or_raises_single_line_error(tmp_path, name, data):
    (directory := tmp_path / GLUE_TASK_SPECS[name].directory_name).mkdir(exist_ok=True)
    (directory / "train.tsv").write_bytes(GLUE_CONTENTS[name])
    (directory / "dev.tsv").write_bytes(data.draw(mutate_bytes(GLUE_CONTENTS[name])))
    with allow_one_line_error():
        assert_task_is_usable(read_glue_task(StoragePath.parse(tmp_path), name))
