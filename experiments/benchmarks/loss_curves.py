"""Compare the training loss with that of Transformers in fp32, on the same batches.

python experiments/benchmarks/loss_curves.py TEXT_DIRECTORY [KEY=VALUE]...
"""

import argparse
import tempfile

import numpy as np
import torch
from peers import PeerTrainer

from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.build import CorpusBuilder
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.pretrain.data_loader import iter_training_batches
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.sampler import DistributedRowSampler
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.progress import Progress
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.training.distributed import DistributedContext

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WINDOW_STEP_COUNT = 100


def compute_loss_curve(plan: PretrainPlan, manifest: Manifest, use_peer: bool) -> np.ndarray:
    """Return the mean training loss of `plan` per `WINDOW_STEP_COUNT` steps.

    If `use_peer`, train with `PeerTrainer` instead of `PretrainStep`.
    """
    batch_size, steps, losses = plan.settings.batch_size, range(plan.step_count), []
    train_step, accumulator = (
        PretrainStep(plan, DistributedContext(DEVICE)),
        MetricAccumulator(DistributedContext(DEVICE)),
    )
    peer = PeerTrainer(plan, DEVICE, torch.float32, should_compile=False)
    sampler = DistributedRowSampler(
        RunLayout(plan.run).corpus_directory, manifest, plan.seed, batch_size, range(batch_size)
    )
    batches = iter_training_batches(
        train_step.objective, sampler, steps, map(sampler.read_window, sampler.get_window_indices(steps))
    )
    for step, batch in enumerate(batches):
        if not use_peer:
            train_step.train_batch(batch, step, accumulator)
            losses.append(train_step.objective.compute_metrics(*accumulator.collect_sums()[:2])["loss"])
        else:
            losses.append(float(peer.train_batch(batch, step, batch_size)))
    return np.reshape(losses, (-1, WINDOW_STEP_COUNT)).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_directory")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as storage_directory:
        config = {
            "name": "curves",
            "storage": storage_directory,
            "corpus": {"sources": arguments.text_directory, "vocab_size": 1024, "sequence_length": 32},
            "pretrain": {"size": {"layers": 2, "width": 64}, "steps": 500, "batch_size": 16, "seeds": 4},
            "models": {"model": {"objective": "roberta"}},
        }
        experiment = load_experiment(config, arguments.overrides)
        manifest = CorpusBuilder(experiment.corpus, experiment.run, Progress()).build_corpus()
        peer_curves, mcbert_curves = (
            np.array(
                [compute_loss_curve(plan, manifest, use_peer) for plan in create_expected_plans(experiment)]
            )
            for use_peer in (True, False)
        )
    for window_number, (peer_losses, mcbert_losses) in enumerate(
        zip(peer_curves.T, mcbert_curves.T, strict=True), 1
    ):
        range_label = (
            "within" if peer_losses.min() <= mcbert_losses.mean() <= peer_losses.max() else "OUTSIDE"
        )
        print(
            f"to step {WINDOW_STEP_COUNT * window_number}: "
            f"Transformers {peer_losses.min():.3f} to {peer_losses.max():.3f}, "
            f"mcbert-ray {mcbert_losses.mean():.3f}: {range_label}"
        )


if __name__ == "__main__":
    main()
