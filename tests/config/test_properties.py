"""Any experiment file or override produces a plan or a one-line error."""

import json
from pathlib import Path

import yaml
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.config import corpus, experiment, pretrain, search, sweep, tasks
from mcbert_ray.config.load import load_experiment
from mcbert_ray.planning.summary import print_plan
from tests.config.planning import RAW_EXPERIMENT
from tests.fuzzing import (
    BYTE_FRAGMENTS,
    JSON_VALUES,
    SCALAR_VALUES,
    allow_one_line_error,
    fuzz_settings,
    mutate_bytes,
)

SECTIONS_BY_KEY_PATH = {
    (): experiment.Experiment,
    ("corpus",): corpus.CorpusConfig,
    ("corpus", "sources", 0): corpus.SourceConfig,
    ("pretrain",): pretrain.PretrainConfig,
    ("pretrain", "size"): pretrain.SizeConfig,
    ("pretrain", "search"): search.SearchConfig,
    ("models", "model"): pretrain.TrainedModelConfig,
    ("sweep",): sweep.SweepConfig,
    ("sweep", "tpe"): sweep.TpeConfig,
    ("sweep", "tasks", 0): tasks.TaskConfig,
}
KEY_PATHS = [
    (*parents, key) for parents, section in SECTIONS_BY_KEY_PATH.items() for key in section.model_fields
]
KEY_PATHS.append(("models", "model", "pretrained"))
SEARCH_KEYS = [*pretrain.TrainedModelConfig.model_fields, "size.width", "size.heads", "size.", "a"]
KEYWORD_VALUES = [
    "auto",
    "fast",
    "tiny",
    "bert",
    "untrained",
    "tpe",
    "grid",
    "qa",
    "f1",
    "rte",
    "task",
    "utf-16",
]
DURATION_VALUES = [
    "0%",
    "5%",
    "100%",
    "1e999",
    "1e25 flops",
    "0 steps",
    "1__0",
    "nan",
    "inf",
    "-inf",
    "\u0663",
]
NUMERIC_VALUES = st.sampled_from([0, 1, 2, 3, 8, 1000, 10**15, 1e-30, 0.5, 1e30])
SIMPLE_VALUES = SCALAR_VALUES | NUMERIC_VALUES | st.sampled_from(KEYWORD_VALUES + DURATION_VALUES)
VALUE_PAIRS = st.lists(SIMPLE_VALUES, min_size=2, max_size=2) | st.lists(
    NUMERIC_VALUES, min_size=2, max_size=2
).map(sorted)
RAW_VALUES = st.one_of(NUMERIC_VALUES, SIMPLE_VALUES, VALUE_PAIRS, JSON_VALUES)
YAML_FRAGMENTS = [
    *(
        f"!!{tag} ".encode()
        for tag in ["bool", "int", "float", "set", "omap", "pairs", "binary", "timestamp", "map"]
    ),
    *(
        b"&a ",
        b"*a",
        b"<<: ",
        b"? ",
        b"- ",
        b"---\n",
        b"%YAML ",
        b"2027-01-06",
        b"0x",
        b"1:1",
        b"=",
        b"~",
        b"._",
    ),
    b'"\\U99999999"',
]


def set_nested_value(root, key_path, value):
    *parent_keys, key = key_path
    section = root
    for parent_key in parent_keys:
        section = section[parent_key] if parent_key == 0 else section.setdefault(parent_key, {})
    section[key] = value


def assert_plan_or_one_line_error(source, *overrides):
    """Load and plan `source`. Skip the plan if it needs the Hub or a path outside the working directory."""
    with allow_one_line_error():
        loaded_experiment = load_experiment(source, overrides)
        paths = [
            loaded_experiment.storage,
            *(
                source.path
                for source in (loaded_experiment.corpus.sources if loaded_experiment.corpus else ())
            ),
        ]
        for task in loaded_experiment.sweep.tasks if loaded_experiment.sweep else ():
            paths += [task.train or loaded_experiment.sweep.data, task.dev or loaded_experiment.storage]
        uses_hub = (
            loaded_experiment.trained_models != loaded_experiment.models
            or any(model.init_from for model in loaded_experiment.trained_models.values())
            or not loaded_experiment.corpus.trains_tokenizer
        )
        if not uses_hub and all(Path(path).is_relative_to(Path.cwd()) for path in paths):
            print_plan(loaded_experiment, should_measure=False)


@fuzz_settings
@given(st.data())
def test_plan_with_fuzzed_key_value_succeeds_or_raises_single_line_error(experiment_file, data):
    for key_path in data.draw(st.lists(st.sampled_from(KEY_PATHS), min_size=5, max_size=5)):
        raw_values = json.loads(json.dumps(RAW_EXPERIMENT))
        set_nested_value(raw_values, key_path, data.draw(RAW_VALUES))
        assert_plan_or_one_line_error(raw_values)


@fuzz_settings
@given(
    kind=st.sampled_from(["ranges", "choices"]),
    search_space=st.dictionaries(st.sampled_from(SEARCH_KEYS), VALUE_PAIRS, min_size=1, max_size=2),
    length=st.just("10%") | SIMPLE_VALUES,
)
def test_plan_with_fuzzed_search_succeeds_or_raises_single_line_error(
    experiment_file, kind, search_space, length
):
    pretrain_config = RAW_EXPERIMENT["pretrain"] | {
        "search": {kind: search_space, "length": length, "task": "task"}
    }
    assert_plan_or_one_line_error(RAW_EXPERIMENT | {"pretrain": pretrain_config})


@fuzz_settings
@given(st.data(), st.booleans())
def test_plan_with_fuzzed_file_succeeds_or_raises_single_line_error(experiment_file, data, uses_flow_style):
    content = yaml.safe_dump(RAW_EXPERIMENT, default_flow_style=uses_flow_style).encode()
    experiment_file.write_bytes(data.draw(mutate_bytes(content, BYTE_FRAGMENTS + YAML_FRAGMENTS)))
    assert_plan_or_one_line_error(experiment_file)


@fuzz_settings
@given(
    key=st.sampled_from(KEY_PATHS).map(lambda path: ".".join(map(str, path)))
    | st.text("a.=\n size", max_size=6),
    fragments=st.lists(st.sampled_from(YAML_FRAGMENTS) | st.sampled_from(BYTE_FRAGMENTS), max_size=3),
)
def test_plan_with_fuzzed_override_succeeds_or_raises_single_line_error(experiment_file, key, fragments):
    value = b"".join(fragments).decode(errors="surrogateescape")  # as in `sys.argv`
    assert_plan_or_one_line_error(experiment_file, f"{key}={value}")
