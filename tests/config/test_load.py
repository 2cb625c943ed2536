import re
from pathlib import Path

import pytest

from mcbert_ray.config import corpus, experiment, pretrain, search, sweep, tasks
from mcbert_ray.config.load import list_presets, load_experiment
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.store import create_expected_plans

EXPERIMENT_YAML = """\
corpus: {sources: text}
pretrain:
  flops: 5e19
  learning_rate: 1e-5
  checkpoints: [4%, 100%]
models:
  first: {objective: mcbert}
  second: {objective: roberta, steps: 1000, size: tiny}
"""


@pytest.fixture
def yaml_file(tmp_path, monkeypatch):
    """Write `EXPERIMENT_YAML` into the working directory, and return its path."""
    monkeypatch.chdir(tmp_path)
    Path("example.yaml").write_text(EXPERIMENT_YAML)
    return Path("example.yaml")


def test_models_inherit_pretrain_and_scientific_notation_parses_as_float(yaml_file):
    loaded_experiment = load_experiment(yaml_file, ["pretrain.batch_size=8", "models.second.size.layers=5"])
    first_model, second_model = loaded_experiment.trained_models.values()
    assert (first_model.learning_rate, first_model.batch_size) == (1e-5, 8)
    assert list(first_model.budgets) == ["2e18", "5e19"]
    assert (second_model.size.layers, second_model.size.width) == (5, 128)
    assert list(second_model.budgets) == ["step-40", "step-1000"]
    assert str(loaded_experiment.run) == str(Path("runs/example").resolve())


def test_override_of_pretrain_changes_inherited_keys(yaml_file):
    model = load_experiment(load_experiment(yaml_file), ["pretrain.learning_rate=0.5"]).trained_models[
        "first"
    ]
    assert model.learning_rate == 0.5
    overrides = ["pretrain.size=small", "models.first.size.controller_width=64"]
    size = load_experiment(yaml_file, overrides).trained_models["first"].size
    assert (size.width, size.controller_width) == (256, 64)
    assert load_experiment(yaml_file, ["pretrain.size.layers=2"]).trained_models["first"].size.width == 768


@pytest.mark.parametrize(
    "content",
    [
        EXPERIMENT_YAML.encode("utf-8-sig"),
        EXPERIMENT_YAML.encode("utf-16"),
        EXPERIMENT_YAML.replace("\n", "\r\n").encode(),
        EXPERIMENT_YAML.replace("\n", "  \n\n").encode(),
        EXPERIMENT_YAML.replace("1e-5", "'1e-5'").replace("5e19", "5.0E+19").replace("4%", "4 %").encode(),
    ],
)
def test_load_experiment_ignores_file_encoding_and_formatting(yaml_file, content):
    expected_experiment = load_experiment(yaml_file)
    yaml_file.write_bytes(content)
    assert load_experiment(yaml_file) == expected_experiment


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pretrain.learning_rat=1", "unknown key 'learning_rat'; did you mean 'learning_rate'?"),
        ("pretrain.batch_size=many", "pretrain.batch_size: should be a valid integer"),
        ("pretrain.batch_size=0", "pretrain.batch_size: should be greater than 0, not 0"),
        ("pretrain.batch_size=yes", "should be a number, not true"),
        ("pretrain.size=huge", "unknown size 'huge'; choose from tiny, small, base, large"),
        ("pretrain.size={layers: 2, width: 30, heads: 4}", "must be divisible by heads (4)"),
        ("pretrain.checkpoints=[120%]", "must be at most 100%"),
        ("pretrain.checkpoints=[0.5]", "write a percentage such as 6%"),
        ("pretrain.workers=[3, 2]", "write auto, a number of workers, or [min, max]"),
        ("pretrain.flops=", "the training duration is missing"),
        ("pretrain.flops=1e9", "is less than one step"),
        ("pretrain.warmup=5000", "is 5000 steps, but must be less than the 1000 training steps"),
        ("models.first.objective=mcbret", "did you mean 'mcbert'?"),
        ("models.first.objective=custom.py", "custom.py does not exist"),
        ("models.first={objective: bert, recipe: fast}", "bert needs segment embeddings"),
        ("models.first={pretrained: ./nowhere}", "nowhere does not exist"),
        ("models={}", "models: is empty"),
        ("name=a/b", "is used as a directory name"),
        ("corpus=", "needs a corpus; set corpus.sources"),
        ("sweep.tasks=[mrcp]", "did you mean 'mrpc'?"),
        ("pretrain.search={ranges: {dropout: [0, 2]}}", "dropout cannot be 2.0"),
        ("pretrain.search={ranges: {lr: [0.1, 1]}}", "unknown key 'lr'"),
        ("pretrain.search={ranges: {learning_rate: 3}}", "write a range as [min, max]"),
        ("pretrain.search={choices: {workers: [1, 2]}}", "not a searchable hyperparameter"),
        ("pretrain.search={choices: {candidates: [5, 9]}}", "set search.task"),
        ("pretrain.search={choices: {candidates: [5, 9]}, task: rte}", "rte is not in sweep.tasks"),
        ("pretrain.search={choices: {size: [tiny, small]}}", "set search.task"),
        ("pretrain.search={choices: {recipe: [paper, fast]}}", "set search.task"),
        ("name=2024-13-45", "put the value in quotes"),
        ("storage=foo://x", "cannot use foo://x"),
        ("nonsense", "write it as dotted.key=value"),
    ],
)
def test_invalid_override_raises_single_line_error_with_expected_message(yaml_file, override, message):
    with pytest.raises(McbertError, match=re.escape(message)) as error_info:
        create_expected_plans(load_experiment(yaml_file, [override]))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPERIMENT_YAML + "models: {}\n", "line 9: .*'models' is a duplicate key"),
        ("a:\n\tb: 1", "line 2"),
        ("", "is not an experiment"),
    ],
)
def test_malformed_file_raises_with_file_name(yaml_file, text, message):
    yaml_file.write_text(text)
    with pytest.raises(McbertError, match=f"example.yaml.*{message}"):
        load_experiment(yaml_file)


def test_figure2_preset_stops_before_end_of_learning_rate_schedule(yaml_file):
    for plan in create_expected_plans(load_experiment("figure2")):
        checkpoint_steps = [plan.get_checkpoint_step(checkpoint) for checkpoint in plan.checkpoints]
        assert checkpoint_steps == [20_000, 50_000, 100_000, 200_000]
        assert plan.warmup_steps == 10_000
        assert (plan.get_learning_rate(9_999), plan.get_learning_rate(505_000)) == (1e-4, 5e-5)


@pytest.mark.parametrize("preset", list_presets())
def test_preset_at_full_size_has_training_steps(yaml_file, preset):
    assert any(plan.last_step for plan in create_expected_plans(load_experiment(preset)))


SECTIONS_BY_PAGE = {
    "experiment-file.md": [
        experiment.Experiment,
        pretrain.TrainedModelConfig,
        pretrain.SizeConfig,
        pretrain.PretrainedModelConfig,
        search.SearchConfig,
    ],
    "corpora.md": [corpus.CorpusConfig, corpus.SourceConfig],
    "sweeps.md": [sweep.SweepConfig, sweep.TpeConfig],
    "tasks.md": [tasks.TaskConfig],
}


@pytest.mark.parametrize("page", SECTIONS_BY_PAGE)
def test_docs_page_lists_every_key(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    key_column_text = " ".join(re.findall(r"^\| *(`[^|]*)\|", text, re.MULTILINE))
    documented_keys = {name.rpartition(".")[2] for name in re.findall(r"`([\w.]+)`", key_column_text)}
    expected_keys = {key for section in SECTIONS_BY_PAGE[page] for key in section.model_fields}
    assert expected_keys - documented_keys <= {"tpe"}
