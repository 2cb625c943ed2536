"""`mcbert plan` raises a one-line error for input above a limit, and accepts input at the limit."""

import bz2
import gzip
import json
import lzma
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mcbert_ray.errors import McbertError
from tests.config.planning import RAW_EXPERIMENT, run_plan
from tests.corpus.corpora import generate_prose, read_source_texts

SEARCH_OVERRIDE = "pretrain.search={ranges: {learning_rate: [1e-4, 1e-3]}}"
REPEATED_TEXT = "The same sentence again.\n" * 400_000


def assert_plan_fails(expected_message, *arguments):
    with pytest.raises(McbertError, match=re.escape(expected_message)) as error_info:
        run_plan(*arguments)
    assert len(str(error_info.value).splitlines()) == 1


def format_task_override(name):
    """Return the override that makes `name` the only task."""
    return f"sweep.tasks=[{{name: {name}, train: task.csv}}]"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["pretrain.seeds=1000000000"], "pretrain.seeds: is 1,000,000,000, but the limit is 1,000"),
        (["pretrain.size.width=1e9"], "pretrain.size.width: is 1,000,000,000, but the limit is 16,384"),
        (["pretrain.size.controller_width=1e9"], "controller_width: is 1,000,000,000, but the limit"),
        (["pretrain.size.layers=1e9"], "pretrain.size.layers: is 1,000,000,000, but the limit is 1,000"),
        (["pretrain.size.ffn=1e9"], "parameters, but the limit is 20,000,000,000"),
        (["pretrain.size={layers: 1000, width: 16384}"], "parameters, but the limit is 20,000,000,000"),
        (["pretrain.search.choices={size.width: [16, 1e9]}"], "size.width cannot be 1000000000.0"),
        ([f"pretrain.seed={'1' * 23}"], "but the limit is 1,000,000,000,000,000"),
        (["pretrain.seed=5000000000", SEARCH_OVERRIDE], "the limit with a search is 4,000,000,000"),
        (["pretrain.learning_rate=1e39"], "learning_rate: is 1e+39, but the limit is 1e+30"),
        (["pretrain.weight_decay=1e39"], "weight_decay: is 1e+39, but the limit is 1e+30"),
        (["pretrain.workers=[1, 1000000000]"], "workers: is 1,000,000,000, but the limit is 10,000"),
        ([f"pretrain.checkpoints={[*range(1, 202)]}"], "checkpoints: has 201 entries, but the limit is 200"),
        (["pretrain.seeds=1000", f"pretrain.checkpoints={[*range(1, 12)]}"], "are 11,000 checkpoints"),
        (["sweep.epochs=1e9"], "sweep.epochs: is 1,000,000,000, but the limit is 10,000"),
        (["sweep.batch_sizes=1e9"], "is 1,000,000,000, but the limit is 1,000,000;"),
        ([format_task_override("t" * 245)], "has 245 bytes, but the limit is 200"),
        ([format_task_override("語" * 80)], "has 240 bytes, but the limit is 200"),
        ([format_task_override("t" * 196)], "have 201 bytes together, but the limit is 200"),
        ([f"models={{{'m' * 245}: {{objective: roberta}}}}"], "has 245 bytes, but the limit is 200"),
        ([f"name={'[' * 5000}{']' * 5000}"], "nested more than 32 levels"),
        ([f"{'a.' * 5000}a=1"], "nested more than 32 levels"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_setting_beyond_limit_fails_plan(experiment_file, overrides, message):
    assert_plan_fails(message, experiment_file, *overrides)


def test_settings_at_their_limits_pass_plan(experiment_file, capsys):
    size_override = "pretrain.size={layers: 6, width: 16384}"
    run_plan(
        experiment_file,
        size_override,
        "pretrain.seed=1e15",
        "sweep.epochs=10000",
        format_task_override("t" * 195),
    )
    assert "1 checkpoints x 1 tasks" in capsys.readouterr().out


def build_alias_chain(first_value, template):
    """Return YAML of 40 anchors, each `template` with `@` replaced by an alias of the previous anchor."""
    lines = (f"a{index + 1}: &a{index + 1} {template.replace('@', f'*a{index}')}" for index in range(40))
    return "\n".join([f"a0: &a0 {first_value}", *lines])


OVERSIZED_YAML_CASES = {
    "flow nesting": ("name: " + "[" * 5000 + "]" * 5000, "nested more than 32 levels"),
    "block nesting": ("name:\n" + "- " * 5000 + "a", "nested more than 32 levels"),
    "recursive alias": ("name: &a [*a]", "nested more than 32 levels"),
    "exponential aliases": (build_alias_chain("[a]", "[@, @, @, @]").partition("a20:")[0], "100,000 values"),
    "exponential merge keys": (
        build_alias_chain("{a: 1}", "{<<: [@, @, @, @]}").partition("a15:")[0],
        "100,000",
    ),
    "long text": (f"name: {'a' * 5000}", "the limit is 4,096"),
    "line break": ('\nname: "a\\nb"', "line 2: a key or value contains the character '\\n'"),
    "large file": ("#" * 4_000_001, "larger than 4,000,000 bytes"),
}


@pytest.mark.parametrize("case", OVERSIZED_YAML_CASES)
def test_yaml_beyond_limit_fails_plan(experiment_file, case):
    text, message = OVERSIZED_YAML_CASES[case]
    experiment_file.write_text(text)
    assert_plan_fails(message, experiment_file)


def test_aliases_and_merge_keys_within_limit_are_expanded(experiment_file, capsys):
    raw_values = {key: value for key, value in RAW_EXPERIMENT.items() if key != "models"}
    models_yaml = "models: {a: &a {objective: roberta, seeds: 2}, b: {<<: *a, seeds: 3}}"
    experiment_file.write_text(f"{json.dumps(raw_values)[:-1]}, {models_yaml}}}")
    run_plan(experiment_file)
    assert "5 checkpoints" in capsys.readouterr().out


def test_recursive_dict_fails_plan():
    raw_values = dict(RAW_EXPERIMENT)
    raw_values["pretrain"] = raw_values
    assert_plan_fails("nested more than 32 levels", raw_values)


@pytest.mark.parametrize("depth", [101, 200_000])
@pytest.mark.parametrize("kind", ["classification", "qa"])
def test_deeply_nested_task_json_fails_plan(experiment_file, kind, depth):
    Path("task.json").write_text("[" * depth + "]" * depth)
    task_override = f"sweep.tasks=[{{name: task, train: task.json, kind: {kind}}}]"
    assert_plan_fails(
        "task.json, from line 1: the JSON is nested more than 100 levels", experiment_file, task_override
    )


def test_class_count_beyond_limit_fails_plan(experiment_file, monkeypatch):
    monkeypatch.setattr("mcbert_ray.tasks.readers.custom.MAX_CLASS_COUNT", 1)
    assert_plan_fails("has 2 classes, but the limit is 1;", experiment_file)


COMPRESSORS_BY_SUFFIX = {
    "gz": gzip.compress,
    "bz2": lambda content: bz2.compress(content[:100_000], 1) * (len(content) // 100_000),
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", [*COMPRESSORS_BY_SUFFIX, "parquet"])
def test_file_that_expands_beyond_limit_fails_plan_and_reading(experiment_file, suffix):
    file = Path(f"text/b.{suffix}")
    if suffix == "parquet":
        pq.write_table(pa.table({"text": [REPEATED_TEXT[:10_000]] * 1000}), file)
    else:
        file.write_bytes(COMPRESSORS_BY_SUFFIX[suffix](REPEATED_TEXT.encode()))
    assert_plan_fails(f"{file} expands more than 100-fold", experiment_file, "corpus.sources=text")
    with pytest.raises(McbertError, match="expands more than 100-fold"):
        read_source_texts(file)


def test_large_file_that_expands_beyond_limit_raises_before_end_of_file(tmp_path):
    """The file expands to 10 GB, and its first gzip member is non-repetitive text."""
    file = tmp_path / "a.txt.gz"
    file.write_bytes(
        gzip.compress(" ".join(generate_prose(2000)).encode()) + gzip.compress(REPEATED_TEXT.encode()) * 1000
    )
    with pytest.raises(McbertError, match="expands more than 100-fold"):
        read_source_texts(file)


def test_large_compressed_prose_and_small_repetitive_file_are_read(tmp_path):
    for text in ("\n".join(generate_prose(3000) * 10), REPEATED_TEXT[:1_000_000]):
        (file := tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode(), 1))
        assert " ".join(read_source_texts(file)).split() == text.split()
