import csv
import re
import shlex
from pathlib import Path
from random import Random

from typer.testing import CliRunner

from mcbert_ray.cli import app

DOCS_FILE = Path(__file__).parents[2] / "docs" / "tasks.md"
SMALL_MODEL_OVERRIDES = (
    "device=cpu pretrain.size.layers=1 pretrain.size.width=64 pretrain.size.ffn=64 pretrain.size.heads=1 "
    "pretrain.steps=4 pretrain.batch_size=8 pretrain.workers=1 corpus.vocab_size=200 "
    "sweep.learning_rates=3e-3 sweep.batch_sizes=16 sweep.seeds=1 sweep.epochs=5"
)
WORDS_BY_LABEL = {"billing": ["invoice", "price", "refund"], "repairs": ["screen", "cable", "battery"]}


def test_docs_walkthrough_exports_classifier_from_text_and_csv(start_local_ray, tmp_path, monkeypatch):
    experiment_yaml, commands, code = re.findall(r"```\w+\n(.*?)```", DOCS_FILE.read_text(), re.DOTALL)[:3]
    monkeypatch.chdir(tmp_path)
    rng = Random(0)
    rows = [
        (f"The {rng.choice(words)} is {rng.choice(['wrong', 'late', 'odd'])}.", label)
        for label, words in list(WORDS_BY_LABEL.items()) * 100
    ]
    with Path("tickets.csv").open("w") as file:
        csv.writer(file).writerows([("message", "team"), *rows])
    Path("notes").mkdir()
    for file_index in range(20):
        Path(f"notes/{file_index}.txt").write_text(" ".join(text for text, _ in rng.sample(rows, 100)))
    Path("tickets.yaml").write_text(experiment_yaml)

    run_command, export_command = commands.splitlines()
    for command in (f"{run_command} {SMALL_MODEL_OVERRIDES}", export_command):
        assert CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).exit_code == 0
    exec(code, namespace := {})
    assert namespace["answers"][0]["label"] == "billing"
