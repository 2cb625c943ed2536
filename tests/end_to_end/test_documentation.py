"""Runs scaled-down documentation examples, except those that tests/export and tests/clusters cover."""

import re
import shlex
import shutil

import pytest
import transformers
import yaml

from mcbert_ray.config.load import load_experiment
from mcbert_ray.pipeline.synthetic_data import TOPIC_LABELS
from tests.command import run_mcbert
from tests.end_to_end.examples import DOCS_DIRECTORY, read_code_blocks

SMALL_DEMO_OVERRIDES = [
    *("pretrain.seeds=1", "models.electra=", "models.roberta="),
    *("sweep.seeds=2", "sweep.learning_rates=[1e-3, 3e-3]"),
]


def run_shell_example(page_name, working_directory):
    for line in read_code_blocks(page_name, "sh")[0].splitlines():
        _, command, target, *options = shlex.split(line, comments=True)
        output = run_mcbert(
            command,
            target,
            *options,
            *(SMALL_DEMO_OVERRIDES if target == "demo" else []),
            cwd=working_directory,
        )
        assert not re.search(r"Traceback|pid=|INFO|WARNING|Warning|\x1b", output), output
        assert command != "run" or ("synthetic" in output and "untrained" in output)


def run_python_example(page_name):
    code = read_code_blocks(page_name, "python")[0].replace('("demo", ', '("demo", *SMALL_DEMO_OVERRIDES, ')
    exec(code, namespace := {"SMALL_DEMO_OVERRIDES": SMALL_DEMO_OVERRIDES})
    return namespace


@pytest.mark.slow
def test_documented_commands_and_code_run_without_library_logs(start_local_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_shell_example("running.md", tmp_path)
    assert (
        transformers.pipeline("text-classification", "runs/demo/export/topic")("Baba.")[0]["label"]
        in TOPIC_LABELS
    )
    run_shell_example("sweeps.md", tmp_path)
    namespace = run_python_example("sweeps.md")
    assert len(namespace["grid"]) == len(namespace["study"].trials) == 4
    shutil.copytree("runs/demo", "runs/other")
    run_shell_example("results.md", tmp_path)
    assert (tmp_path / "both" / "report.html").exists()
    assert len(run_python_example("results.md")["results"].scores) == 4
    assert run_python_example("running.md")["results"].trials.seed.max() == 4


@pytest.mark.parametrize(
    "example",
    [
        block
        for page_file in sorted(DOCS_DIRECTORY.glob("*.md"))
        for block in read_code_blocks(page_file.name, "yaml")
    ],
)
def test_documented_yaml_example_loads(example):
    settings = yaml.safe_load(example)
    required_settings = {
        "name": "x",
        "corpus": {"sources": "text"},
        "models": {"model": {"objective": "roberta"}},
    }
    experiment = load_experiment(
        required_settings | settings | {"pretrain": settings.get("pretrain", {})}, ["pretrain.flops=1e19"]
    )
    assert list(experiment.models) == list((required_settings | settings)["models"])
