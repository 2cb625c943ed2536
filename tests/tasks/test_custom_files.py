import csv
import io
import json
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from mcbert_ray.config.tasks import TaskConfig
from mcbert_ray.errors import McbertError
from mcbert_ray.tasks.readers.custom import read_custom_task

PLAIN_CSV = 'text,label\ngood café,pos\n"bad, sadly",neg\n"two\nlines",pos\nNA,neg\n'
EXPECTED_TEXTS, EXPECTED_LABELS = ["good café", "bad, sadly", "two\nlines", "NA"], [1, 0, 1, 0]
LABEL_NAMES = ["pos", "neg", "pos", "neg"]
CONLL_CONTENT = "Ann NNP B-PER\nLee NNP I-PER\nleft VBD O\n\nRome NNP B-LOC\n# SYM O\n"


def write_and_read_task(directory, train_content, dev_content=None, suffix="csv", **settings):
    """Write the files into `directory`, and return their task.

    `dev_content` defaults to `train_content`, and False means no dev file.
    """
    paths = {}
    for split, content in {
        "train": train_content,
        "dev": train_content if dev_content is None else dev_content,
    }.items():
        if content is not False:
            paths[split] = str(file := Path(directory) / f"{split}.{suffix}")
            file.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_custom_task(TaskConfig(name="custom", **paths, **settings))


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def serialize_parquet(class_names=None, **columns):
    features, buffer = {"info": {"features": {"label": {"names": class_names}}}}, io.BytesIO()
    metadata = class_names and {"huggingface": json.dumps(features)}
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), buffer)
    return buffer.getvalue()


def format_squad(*questions, context="Ann left Rome."):
    question_records = [
        {"question": question, "answers": [{"text": text, "answer_start": start} for text, start in answers]}
        for question, answers in questions
    ]
    return json.dumps(
        {"version": "2", "data": [{"paragraphs": [{"context": context, "qas": question_records}]}]}, indent=1
    )


TABLE_ROWS = [("text", "label"), *zip(EXPECTED_TEXTS, LABEL_NAMES, strict=True)]
JSON_RECORDS = [dict(zip(TABLE_ROWS[0], row, strict=True)) for row in TABLE_ROWS[1:]]
FILE_VARIANTS = {
    "plain": (PLAIN_CSV, {}),
    "bom": ("\ufeff" + PLAIN_CSV, {}),
    "crlf": (PLAIN_CSV.replace("\n", "\r\n"), {}),
    "cr": (PLAIN_CSV.replace("\n", "\r"), {}),
    "no final newline": (PLAIN_CSV.rstrip(), {}),
    "blank rows": ("\n" + PLAIN_CSV.replace("neg\n", "neg\n\n,\n  \n"), {}),
    "title": ("Reviews, spring\n,\n" + PLAIN_CSV, {}),
    "semicolons": ("sep=;\n" + format_csv(TABLE_ROWS, delimiter=";"), {}),
    "pipes": (format_csv(TABLE_ROWS, delimiter="|"), {}),
    "tabs": (format_csv(TABLE_ROWS, delimiter="\t"), {"suffix": "tsv"}),
    "all quoted": (format_csv(TABLE_ROWS, quoting=csv.QUOTE_ALL), {}),
    "header case and spaces": (PLAIN_CSV.replace("text,label", " Text , LABEL "), {}),
    "label case and spaces": (PLAIN_CSV.replace(",pos", ", POS ", 1).replace(",neg", ",Neg", 1), {}),
    "fullwidth label and trailing period": (
        PLAIN_CSV.replace('s",pos', 's",\uff50os').replace("NA,neg", "NA,neg."),
        {},
    ),
    "spaces around texts": (PLAIN_CSV.replace("good café", " good café "), {}),
    "extra columns": (format_csv([("", row[1], "x", row[0], "") for row in TABLE_ROWS]), {}),
    "custom column names": (
        PLAIN_CSV.replace("text,label", "Review,Mood"),
        {"text": "review", "label": "mood"},
    ),
    "cp1252": (PLAIN_CSV.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (PLAIN_CSV.encode("utf-16"), {"encoding": "UTF-16"}),
    "json lines": ("\ufeff" + "\r\n\r\n".join(map(json.dumps, JSON_RECORDS)), {"suffix": "jsonl"}),
    "json array": (json.dumps(JSON_RECORDS, indent=1), {"suffix": "json"}),
    "parquet": (serialize_parquet(text=EXPECTED_TEXTS, label=LABEL_NAMES), {"suffix": "parquet"}),
    "parquet with class names": (
        serialize_parquet(["pos", "neg"], text=EXPECTED_TEXTS, label=[0, 1, 0, 1]),
        {"suffix": "parquet"},
    ),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_yields_same_examples_as_plain_csv(tmp_path, variant):
    content, settings = FILE_VARIANTS[variant]
    task = write_and_read_task(tmp_path, content, **settings)
    assert (task.train.texts, task.train.labels) == (EXPECTED_TEXTS, EXPECTED_LABELS)
    assert [name.lower() for name in task.evaluator.classes] == ["neg", "pos"]


@pytest.mark.parametrize(
    "content",
    [
        "text,label\na,1.5\nb,-0.25\nc,3\nd,1.125\n",
        "text;label\na;1,5\nb;-0,25\nc;3\nd;1,125\n",
        'text,label\na,"1,5"\nb,"\N{MINUS SIGN}0,25"\nc,"3,0"\nd,"1,125"\n',
        "text,label\na,+1.5\nb,-2.5E-1\nc, 3 \nd,1.125\n",
    ],
)
def test_fractional_labels_in_any_notation_yield_regression_task(tmp_path, content):
    task = write_and_read_task(tmp_path, content)
    assert (task.evaluator.kind, task.train.labels) == ("regression", [1.5, -0.25, 3, 1.125])


def test_integer_labels_are_classes_unless_kind_or_metric_is_regression(tmp_path):
    content = "text,label\na,10\nb,2.0\nc,2\n"
    assert write_and_read_task(tmp_path, content).evaluator.classes == ("2", "10")
    assert write_and_read_task(tmp_path, content, metric="spearman").train.labels == [10, 2, 2]
    assert write_and_read_task(tmp_path, content, kind="regression").train.labels == [10, 2, 2]


def test_unmatched_quote_in_tsv_merges_no_rows(tmp_path):
    task = write_and_read_task(tmp_path, 'text\tlabel\n"opens\ta\nplain\tb\ncloses"\ta\n', suffix="tsv")
    assert task.train.texts == ['"opens', "plain", 'closes"']


def test_wildcard_reads_files_in_name_order(tmp_path):
    for index in (2, 1):
        (tmp_path / f"[a]{index}.csv").write_text(f"text,text2,label\nx{index},y,p\nz,w,q\n")
    task = read_custom_task(
        TaskConfig(name="custom", train=f"{tmp_path}/[a]*.csv", dev=f"{tmp_path}/[a]*.csv")
    )
    assert task.train.tokenizer_inputs == [("x1", "y"), ("z", "w"), ("x2", "y"), ("z", "w")]
    assert task.overlap_count == 4


PARQUET_SETTINGS, QA_SETTINGS = {"suffix": "parquet"}, {"kind": "qa", "suffix": "json"}
INVALID_FILES = [
    (
        PLAIN_CSV,
        PLAIN_CSV + "so so,mixed\n",
        {},
        r"dev.csv, line 7: the label 'mixed' is not among the training labels",
    ),
    (PLAIN_CSV + "lonely\n", None, {}, r"train.csv, line 7: the row has 1 fields, but the header has 2"),
    (PLAIN_CSV + "one, two,pos\n", None, {}, r"train.csv, line 7: the row has 3 fields, .* quote texts"),
    (PLAIN_CSV + "unmarked,\n", None, {}, r"train.csv, line 7: the label is empty"),
    (PLAIN_CSV + '"never closed,pos\nnext,neg\n', None, {}, r"train.csv, line 7: cannot read this row"),
    (PLAIN_CSV, "text,label\na,-1\nb,-1\n", {}, r"dev.csv, line 2: every label is -1"),
    (PLAIN_CSV.encode("cp1252"), None, {}, r"train.csv, line 2: these bytes are not valid utf-8"),
    (PLAIN_CSV.encode() + b"\xc3", None, {}, r"train.csv, line 7: these bytes are not valid utf-8"),
    (PLAIN_CSV.partition("\n")[2], None, {}, r"train.csv, line 1: expected the columns 'text' and 'label'"),
    ("text,label,Label\na,b,c\n", None, {}, r"train.csv, line 1: two columns are named 'label'"),
    ("text;label\na;1,250\nb;2,500\n", None, {}, r"train.csv, line 2: .* decimal or a thousands separator"),
    ("text,label\na,1.5\nb,2.5\nc,n/a\n", None, {}, r"train.csv, line 4: the label 'n/a' is not a number"),
    (
        "text,label\na,1.5\nb,2.5\nTotal,4\n",
        None,
        {},
        r"train.csv, line 4: the label is the sum of all previous labels",
    ),
    ("text,label\n,x\n,y\n", None, {}, r"train.csv, line 2: the text is empty in every row"),
    ("", None, {}, r"train.csv is empty"),
    ("text,label\n", None, {}, r"train.csv has no rows"),
    ("text,label\na,x\nb,x\n", None, {}, r"1 distinct labels in 2 rows"),
    (PLAIN_CSV, "text,text2,label\na,b,pos\n", {}, r"only one of .* has a text2 column"),
    ("text,label\na,x\nb,y\n", None, {"metric": "f1"}, r"set positive"),
    (PLAIN_CSV, None, {"suffix": "xlsx"}, r"save it as CSV"),
    ('{"text": "a", "label": 1}\n{"text": "b"', None, {"suffix": "jsonl"}, r"line 2: the JSON is invalid"),
    ('{"text": null, "label": 1}', None, {"suffix": "jsonl"}, r"line 1: the text is not a string"),
    (
        serialize_parquet(text=EXPECTED_TEXTS, label=[1, 0, float("nan"), 1]),
        None,
        PARQUET_SETTINGS,
        r"row 3: the label is not a string",
    ),
    (
        serialize_parquet(["a", "b"], text=EXPECTED_TEXTS, label=[0, 1, -1, 0]),
        None,
        PARQUET_SETTINGS,
        r"row 3: -1 marks a row with no",
    ),
    (
        serialize_parquet(text=EXPECTED_TEXTS, label=LABEL_NAMES)[:-20],
        None,
        PARQUET_SETTINGS,
        r"train.parquet is not valid Parquet",
    ),
    (
        CONLL_CONTENT + "alone\n",
        None,
        {"suffix": "conll"},
        r"train.conll, line 7: expected a word and, .* a tag",
    ),
    (
        CONLL_CONTENT + "short O\n",
        None,
        {"suffix": "conll"},
        r"train.conll, line 7: .* 2 fields, but earlier lines have 3",
    ),
    (
        CONLL_CONTENT,
        "IBM NNP B-ORG\n",
        {"suffix": "conll"},
        r"dev.conll, line 1: the label 'B-ORG' is not among",
    ),
    (format_squad(("Who?", [("Ann", 2)])), None, QA_SETTINGS, r"'Ann' to 'Who\?' is not at character 2"),
    (format_squad(("Who?", [("Ann", 0)])), None, {"suffix": "json"}, r"set the task's kind to qa"),
    (format_squad(("Who?", [("Ann", -14)])), None, QA_SETTINGS, r"is not at character -14"),
    (format_squad(("Who?", [("Ann", 0), (None, 0)])), None, QA_SETTINGS, r"context and text must be strings"),
    ("text,label\na,1e-320\nb,0.0\n", None, {"kind": "regression"}, r"labels with nonzero variance"),
    (b"text,label\n+2AA-,a\nb,b\n", None, {"encoding": "utf-7"}, r"line 2: these bytes are not valid utf-7"),
    (
        serialize_parquet(7, text=EXPECTED_TEXTS, label=EXPECTED_LABELS),
        None,
        PARQUET_SETTINGS,
        r"malformed Hugging Face metadata",
    ),
    ('{"data": [{}]}', None, QA_SETTINGS, r"question 1 is not in SQuAD's format"),
]


@pytest.mark.parametrize(
    ("train_content", "dev_content", "settings", "message"), INVALID_FILES, ids=range(len(INVALID_FILES))
)
def test_invalid_file_raises_single_line_error_with_source_location(
    tmp_path, train_content, dev_content, settings, message
):
    with pytest.raises(McbertError, match=message) as error_info:
        write_and_read_task(tmp_path, train_content, dev_content, **settings)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    "content",
    [
        CONLL_CONTENT,
        "\ufeff-DOCSTART- -X- O\r\n\r\n" + CONLL_CONTENT.replace("\n", " \r\n"),
        "# sent_id = 1\n"
        + CONLL_CONTENT.replace(" ", "\t").replace("\n\n", "\n\t\n\n").replace("I-PER", "i-per"),
    ],
)
def test_conll_variant_yields_same_sentences_and_tags(tmp_path, content):
    task = write_and_read_task(tmp_path, content, suffix="conll")
    assert task.train.texts == ["Ann Lee left", "Rome #"]
    tags = [[task.evaluator.classes[tag] for tag in sentence] for sentence in task.train.labels]
    assert tags == [["B-PER", "I-PER", "O"], ["B-LOC", "O"]]


def test_squad_reader_keeps_all_references_and_unanswerable_questions(tmp_path):
    content = format_squad(("Where? ", [("Rome", 9), ("left Rome", 4)]), ("Why?", []))
    examples = write_and_read_task(tmp_path, "\ufeff" + content, **QA_SETTINGS).dev
    assert examples.tokenizer_inputs == [("Where?", "Ann left Rome."), ("Why?", "Ann left Rome.")]
    assert examples.labels == [{"texts": ["Rome", "left Rome"], "start": 9}, {"texts": [], "start": 0}]


FIELD_TEXT_STRATEGY = st.text(st.sampled_from("ab é,;|\"'\\\n\u2028\x0c#"), min_size=1).map(
    lambda text: f"x{text}."
)


@given(
    texts=st.lists(FIELD_TEXT_STRATEGY, min_size=2, max_size=8),
    delimiter_or_format=st.sampled_from([",", ";", "|", "\t", "jsonl"]),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
)
def test_rows_round_trip_through_csv_and_json_writers(
    texts, delimiter_or_format, line_terminator, byte_order_mark
):
    rows = [(text, index % 2) for index, text in enumerate(texts)]
    if delimiter_or_format == "jsonl":
        lines = (json.dumps({"text": text, "label": label}, ensure_ascii=False) for text, label in rows)
        content, suffix = line_terminator.join(lines), "jsonl"
    else:
        dialect = {"delimiter": delimiter_or_format, "lineterminator": line_terminator}
        content, suffix = format_csv([("text", "label"), *rows], **dialect), "csv"
    with tempfile.TemporaryDirectory() as directory:
        examples = write_and_read_task(directory, byte_order_mark + content, suffix=suffix).train
    assert list(zip(examples.texts, examples.labels, strict=True)) == rows


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.sampled_from([0.1, 0.25]))
def test_split_without_dev_file_is_stratified_and_keeps_every_row(class_sizes, dev_share):
    rows = [
        (f"{label} {row_index}", label)
        for label, class_size in enumerate([20, *class_sizes])
        for row_index in range(class_size)
    ]
    with tempfile.TemporaryDirectory() as directory:
        task, reread_task = (
            write_and_read_task(directory, format_csv([TABLE_ROWS[0], *rows]), False, dev_share=dev_share)
            for _ in range(2)
        )
    assert task.dev == reread_task.dev
    assert sorted(task.train.texts + task.dev.texts) == sorted(text for text, _ in rows)
    dev_counts = Counter(task.dev.labels)
    for label, class_size in enumerate([20, *class_sizes]):
        assert dev_counts[label] < class_size
        assert abs(dev_counts[label] - dev_share * class_size) < 1


@pytest.mark.parametrize(
    ("raw_value", "message"),
    [
        ("mrcp", "did you mean 'mrpc'"),
        ({"name": "rte", "train": "a.csv"}, "choose another name for a custom task"),
        ({"name": "rte", "metric": "f1"}, "remove metric"),
        ({"name": "custom", "train": "a.csv", "metric": "acuracy"}, "did you mean 'accuracy'"),
        ({"name": "custom", "train": "a.csv", "encoding": "hex"}, "unknown encoding"),
    ],
)
def test_invalid_task_config_raises_with_suggestion(raw_value, message):
    with pytest.raises(ValidationError, match=message):
        TaskConfig.model_validate(raw_value)
