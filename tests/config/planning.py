"""A small experiment with local files, and a helper that runs `mcbert plan` in this process."""

from mcbert_ray.config.load import load_experiment
from mcbert_ray.planning.summary import print_plan

RAW_EXPERIMENT = {
    "name": "run",
    "corpus": {"sources": [{"path": "text/a.jsonl"}], "vocab_size": 64, "sequence_length": 16},
    "pretrain": {"size": {"layers": 1, "width": 16}, "steps": 100, "batch_size": 4},
    "models": {"model": {"objective": "mcbert"}},
    "sweep": {"tasks": [{"name": "task", "train": "task.csv"}]},
}


def run_plan(source, *overrides):
    print_plan(load_experiment(source, overrides), should_measure=False)
