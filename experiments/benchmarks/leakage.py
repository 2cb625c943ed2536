"""Measure whether MC-BERT's candidates identify the replaced tokens without their context.

    python -m experiments.benchmarks.leakage TEXT_DIRECTORY [KEY=VALUE ...]

The script pre-trains one model without Ray. At each quarter of the run, it prints two AUCs for the label
"replaced" on 16,384 tokens. Without leakage, both AUCs are 0.5.
"""

import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.build import CorpusBuilder
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.objectives.mcbert import McBert
from mcbert_ray.ops.candidate_scores import score_candidates
from mcbert_ray.pipeline.preflight import get_pending_stages
from mcbert_ray.pretrain import data_loader, resume, trainer
from mcbert_ray.pretrain.callback import TrainerCallback, TrainerControl
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.sampler import DistributedRowSampler, count_tokens
from mcbert_ray.pretrain.store import prepare_unfinished_plans
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.progress import Progress
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.training.distributed import DistributedContext

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BASE_CONFIG = {
    "name": "leakage",
    "pretrain": {
        "size": "tiny",
        "steps": 400,
        "batch_size": 16,
        "checkpoints": ["25%", "50%", "75%", "100%"],
    },
    "models": {"model": {"objective": "mcbert"}},
}


class LeakageMetrics(NamedTuple):
    negative_frequency_auc: float  # the AUC of the negative candidates' mean log frequency in the corpus
    mismatched_text_auc: float  # the main encoder's AUC, given row i's candidates and row i - 1's text


def compute_auc(scores: Tensor, labels: Tensor) -> float:
    """Return the AUC of `scores` [token_count] for the boolean `labels`, or 1 - AUC if that is higher."""
    positive_scores, negative_scores = scores[labels].cpu().numpy(), scores[~labels].cpu().numpy()
    auc = mannwhitneyu(positive_scores, negative_scores).statistic / (
        len(positive_scores) * len(negative_scores)
    )
    return float(max(auc, 1 - auc))


@torch.no_grad()
def measure_leakage(objective: McBert, batch: PretrainBatch, token_counts: np.ndarray) -> LeakageMetrics:
    """Return the AUCs of `objective` on `batch`. `token_counts` [vocab_size] are corpus frequencies."""
    corruption = objective.eval().corrupt(batch, every_position=True)
    candidates = objective.sample_candidates(batch, corruption)
    log_counts = torch.from_numpy(token_counts).to(candidates.device).log1p()
    mean_log_counts = log_counts[candidates[:, :-1]].mean(1)  # the last candidate may be the original token

    shifted_batch = PretrainBatch(*(tensor.roll(1, 0) for tensor in batch))
    vectors = objective.token_head(objective.encoder(shifted_batch.tokens(corruption.ids.roll(1, 0))))
    scores = (
        score_candidates(vectors, objective.encoder.words.weight, candidates) + objective.bias[candidates]
    )
    replaced_log_odds = scores.logsumexp(1) - objective.score_nota(vectors)

    is_scored = (~objective.is_special[batch.ids] & shifted_batch.real).flatten()
    is_replaced = corruption.replaced.flatten()[is_scored]
    return LeakageMetrics(
        *(
            compute_auc(predictor_scores[is_scored], is_replaced)
            for predictor_scores in (mean_log_counts, replaced_log_odds)
        )
    )


class StopAtStepCallback(TrainerCallback):
    """A trainer callback that stops training at `last_step`."""

    def __init__(self, last_step: int) -> None:
        self._last_step, self._step = last_step, 0

    def get_control(self) -> TrainerControl:
        return TrainerControl(should_stop=self._step + 1 == self._last_step)

    def on_step_end(self, status, should_flush) -> None:
        self._step = status["step"]


def train_and_measure_leakage(
    plan: PretrainPlan, token_count: int = 16384
) -> Iterator[tuple[int, LeakageMetrics]]:
    """Train `plan`, and yield the step of each checkpoint and its leakage on `token_count` tokens."""
    corpus_directory, context = RunLayout(plan.run).corpus_directory, DistributedContext(DEVICE)
    manifest, row_count = Manifest.from_directory(corpus_directory), token_count // plan.setup.length
    sampler = DistributedRowSampler(corpus_directory, manifest, plan.seed + 1, row_count, range(row_count))
    for step in map(plan.get_checkpoint_step, plan.checkpoints):
        trainer.train_replica(plan, DEVICE, StopAtStepCallback(step))
        train_step = PretrainStep(plan, context)
        train_step.load_state_dict(
            resume.read_state(resume.list_state_files(plan.directory / "resume")[step])
        )
        objective = train_step.objective
        objective.set_step(step, plan.step_count)
        batch = next(
            data_loader.iter_training_batches(objective, sampler, range(1), [sampler.read_window(0)])
        ).to(DEVICE)
        yield (
            step,
            measure_leakage(
                objective, batch, count_tokens(corpus_directory, manifest, plan.setup.main.vocab_size)
            ),
        )


def main(text_directory: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as storage_directory:
        corpus_config = {"sources": text_directory, "sequence_length": 64}
        experiment = load_experiment(
            BASE_CONFIG | {"storage": storage_directory, "corpus": corpus_config}, overrides
        )
        CorpusBuilder(experiment.corpus, experiment.run, Progress()).build_corpus()
        get_pending_stages(experiment, ("search", "pretrain"), Progress())
        for step, leakage in train_and_measure_leakage(*prepare_unfinished_plans(experiment)):
            print(
                f"step {step}: negatives' frequency {leakage.negative_frequency_auc:.2f}, "
                f"another row's text {leakage.mismatched_text_auc:.2f}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
