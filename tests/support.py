"""Helpers that the tests of several stages use: a small experiment, and pre-training without Ray."""

import json
import random

import safetensors.torch
import torch

from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.build import CorpusBuilder
from mcbert_ray.pipeline.preflight import get_pending_stages
from mcbert_ray.pretrain.callback import TrainerCallback, TrainerControl
from mcbert_ray.pretrain.store import prepare_unfinished_plans
from mcbert_ray.pretrain.trainer import train_replica
from mcbert_ray.progress import Progress

CORPUS_WORDS = ["red", "fox", "runs", "over", "the", "green", "hill", "and", "sleeps", "under", "a", "tree"]


def write_jsonl_corpus(directory, document_count=60):
    """Write a JSON Lines corpus of `document_count` documents in `directory`, and return the file's path.

    Each word determines the next word, so the loss can decrease.
    """
    generator = random.Random(0)

    def generate_sentence():
        start_index = generator.randrange(len(CORPUS_WORDS))
        return (
            " ".join((CORPUS_WORDS * 2)[start_index : start_index + generator.randint(3, 8)]).capitalize()
            + "."
        )

    lines = [
        json.dumps({"text": " ".join(generate_sentence() for _ in range(20))}) for _ in range(document_count)
    ]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "text.jsonl").write_text("\n".join(lines))
    return directory / "text.jsonl"


def create_small_experiment(directory, objective_name="mcbert"):
    return {
        "name": "small",
        "storage": str(directory),
        "corpus": {"sources": str(write_jsonl_corpus(directory)), "vocab_size": 64, "sequence_length": 24},
        "pretrain": {"size": {"layers": 2, "width": 16}, "steps": 12, "batch_size": 7, "precision": "fp32"},
        "models": {"model": {"objective": objective_name}},
    }


def prepare_plan(experiment_source, *overrides):
    """Build the corpus of `experiment_source` if necessary, and return its only unfinished plan."""
    experiment = load_experiment(experiment_source, overrides)
    if not experiment.layout.manifest_file.exists():
        CorpusBuilder(experiment.corpus, experiment.run, Progress()).build_corpus()
    get_pending_stages(experiment, ("search", "pretrain"), Progress())
    [plan] = prepare_unfinished_plans(experiment)
    return plan


class RecordingCallback(TrainerCallback):
    """Records every status, and requests a stop at `stop_step`, which must be a validation step."""

    def __init__(self, stop_step=None):
        self.stop_step, self.statuses = stop_step, []

    def get_control(self):
        return TrainerControl(should_stop=self.statuses[-1]["step"] + 1 == self.stop_step)

    def on_step_end(self, status, should_flush):
        self.statuses.append(status)


def train_without_ray(plan, stop_step=None, device="cpu"):
    """Train `plan` in this process, up to the validation step `stop_step`, and return each step's status."""
    callback = RecordingCallback(stop_step)
    train_replica(plan, torch.device(device), callback)
    return callback.statuses


def read_weights(directory):
    return safetensors.torch.load((directory / "model.safetensors").read_bytes())


def assert_identical_weights(expected_directory, actual_directory):
    torch.testing.assert_close(
        read_weights(expected_directory), read_weights(actual_directory), rtol=0, atol=0
    )
