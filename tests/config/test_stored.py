"""`parse_stored_experiment` accepts every recorded experiment, on any machine and under later limits."""

import json
import re
import shutil
from pathlib import Path

import pytest
from pydantic import ValidationError

from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.load import list_presets, load_experiment
from mcbert_ray.config.stored import parse_stored_experiment
from tests.config.planning import RAW_EXPERIMENT


def serialize_experiment(experiment):
    """Return `experiment` as the JSON value that experiment.json stores."""
    return json.loads(json.dumps(experiment.model_dump(mode="json")))


def assert_parses_only_as_stored(raw_values, expected_message):
    with pytest.raises(ValidationError, match=re.escape(expected_message)):
        Experiment.model_validate(raw_values)
    assert serialize_experiment(parse_stored_experiment(raw_values)) == raw_values


@pytest.fixture
def raw_values():
    return serialize_experiment(load_experiment(RAW_EXPERIMENT))


@pytest.mark.parametrize("preset", list_presets())
def test_preset_round_trips(preset):
    experiment = load_experiment(preset)
    parsed_experiment = parse_stored_experiment(serialize_experiment(experiment))
    assert parsed_experiment.model_dump() == experiment.model_dump()
    assert parsed_experiment.layout == experiment.layout
    assert parsed_experiment.trained_models.keys() == experiment.trained_models.keys()
    for name, model in experiment.trained_models.items():
        assert parsed_experiment.trained_models[name].budgets == model.budgets
        assert parsed_experiment.trained_models[name].to_settings_record() == model.to_settings_record()


@pytest.mark.parametrize(
    "override",
    [
        "models.model.objective=inputs/objective.py",
        "models.model.init_from=inputs/model",
        "models.other={pretrained: inputs/model}",
        "corpus.tokenizer=inputs/model",
    ],
)
def test_missing_path_parses_only_as_stored(experiment_file, override):
    Path("inputs/model").mkdir(parents=True)
    Path("inputs/objective.py").touch()
    search_override = "pretrain.search={ranges: {learning_rate: [1e-4, 1e-3]}}"
    raw_values = serialize_experiment(load_experiment(experiment_file, [override, search_override]))
    shutil.rmtree("inputs")
    assert_parses_only_as_stored(raw_values, "does not exist")


def test_stored_path_that_became_symlink_is_not_resolved(experiment_file):
    raw_values = serialize_experiment(load_experiment(experiment_file))
    Path("text").rename("moved")
    Path("text").symlink_to("moved")
    assert serialize_experiment(parse_stored_experiment(raw_values)) == raw_values


@pytest.mark.parametrize(
    ("key", "value", "limit"),
    [
        ("seeds", 1001, "1,000"),
        ("seed", 10**16, "1,000,000,000,000,000"),
        ("learning_rate", 1e39, "1e+30"),
        ("batch_size", 10**7, "1,000,000"),
        ("candidates", 10_001, "10,000"),
        ("workers", [1, 10_001], "10,000"),
        ("checkpoints", [f"{step} steps" for step in range(1, 202)], "200"),
        ("checkpoints", ["1e+31 flops"], "1e+30"),
        ("size", {"layers": 1001, "width": 16, "ffn": 64, "heads": 1, "controller_width": 8}, "1,000"),
        (
            "size",
            {"layers": 1, "width": 16, "ffn": 10**9, "heads": 1, "controller_width": 8},
            "20,000,000,000",
        ),
    ],
)
def test_model_value_above_limit_parses_only_as_stored(raw_values, key, value, limit):
    raw_values["models"]["model"][key] = value
    assert_parses_only_as_stored(raw_values, f"but the limit is {limit};")


def test_choice_count_above_limit_parses_only_as_stored():
    experiment = load_experiment(RAW_EXPERIMENT, ["pretrain.search.choices.batch_size=[1, 2]"])
    raw_values = serialize_experiment(experiment)
    raw_values["models"]["model"]["search"]["choices"]["batch_size"] = [*range(1, 102)]
    assert_parses_only_as_stored(raw_values, "has 101 entries, but the limit is 100")


def test_task_count_above_limit_parses_only_as_stored(raw_values):
    [task] = raw_values["sweep"]["tasks"]
    raw_values["sweep"]["tasks"] = [task | {"name": f"task{index}"} for index in range(1001)]
    assert_parses_only_as_stored(raw_values, "has 1,001 entries, but the limit is 1,000")


@pytest.mark.parametrize(("name", "message"), [("m" * 201, "the limit is 200"), ("MODEL", "only in case")])
def test_invalid_model_name_parses_only_as_stored(raw_values, name, message):
    raw_values["models"][name] = raw_values["models"]["model"]
    assert_parses_only_as_stored(raw_values, message)


def test_stored_sweep_without_dropout_has_format_1_default(raw_values):
    del raw_values["sweep"]["dropout"]
    assert parse_stored_experiment(raw_values).sweep.dropout == "checkpoint"
