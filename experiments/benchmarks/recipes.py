"""Measure the time that `recipe: fast` needs to reach the paper recipe's validation losses.

    python experiments/benchmarks/recipes.py STORAGE TEXT_DIRECTORY OBJECTIVE STEPS [KEY=VALUE]...

STEPS is the paper recipe's step count. Each recipe runs the same learning-rate search, and then two seeds.
The vocabulary size and sequence length are small, so that the paper recipe leaves its loss plateau.
Running the script again resumes the run.
"""

import argparse
import time
from statistics import fmean

import torch

from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.pipeline import run as pipeline
from mcbert_ray.pretrain import data_loader, resume
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.sampler import DistributedRowSampler, count_tokens
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.training.distributed import DistributedContext

DISTRIBUTED_CONTEXT = DistributedContext(torch.device("cpu"))
VALIDATION_ROW_COUNT = 4096
ROUND_COUNT, STEPS_PER_ROUND = 20, 5
FAST_STEP_FRACTION = 0.22  # fast / paper step count; a step of `recipe: fast` takes longer
SEARCH_STEP_FRACTION = 1 / 6  # a search trial's step count / the paper recipe's step count


def create_config(arguments: argparse.Namespace) -> dict[str, object]:
    search_step_count = round(SEARCH_STEP_FRACTION * arguments.step_count)
    search_config = {
        "ranges": {"learning_rate": [3e-4, 6e-3]},
        "trials": 4,
        "length": search_step_count,
        "measure": "mlm",
    }
    shared_model_config = {"objective": arguments.objective, "seeds": 2}
    return {
        "name": arguments.objective,
        "storage": arguments.storage_directory,
        "corpus": {"sources": arguments.text_directory, "vocab_size": 256, "sequence_length": 16},
        "pretrain": {"size": "tiny", "batch_size": 64, "search": search_config},
        "models": {
            "paper": shared_model_config | {"steps": arguments.step_count},
            "fast": shared_model_config
            | {"steps": round(FAST_STEP_FRACTION * arguments.step_count), "recipe": "fast"},
        },
    }


def load_train_step(plan: PretrainPlan) -> PretrainStep:
    """Return the train step of `plan`, restored from its final resume state."""
    train_step = PretrainStep(plan, DISTRIBUTED_CONTEXT)
    train_step.load_state_dict(resume.read_newest_state(plan.directory / "resume", plan.last_step, print)[1])
    train_step.micro_batch_size = 256
    return train_step


def compute_losses(
    plan: PretrainPlan, batch: PretrainBatch, controller_plans: list[PretrainPlan]
) -> dict[str, float]:
    """Return `plan`'s MLM loss on `batch`, and its question loss with each plan in `controller_plans`."""
    train_step = load_train_step(plan)
    losses = {"masked tokens": train_step.evaluate_batch(batch, plan.step_count)["mlm"]}
    for controller_plan in controller_plans:
        controller_objective = load_train_step(controller_plan).objective.eval()
        train_step.objective.corrupt, train_step.objective.sample_candidates = (
            controller_objective.corrupt,
            controller_objective.sample_candidates,
        )
        losses[f"questions of {controller_plan.name}"] = train_step.evaluate_batch(batch, plan.step_count)[
            "question"
        ]
    return losses


def time_interleaved_steps(plans: list[PretrainPlan], sampler: DistributedRowSampler) -> list[float]:
    """Return the estimated training seconds of each of `plans`. Interleaving cancels CPU speed drift."""
    train_steps, elapsed_seconds = [load_train_step(plan) for plan in plans], [0.0] * len(plans)
    windows = [sampler.read_window(0)]
    batches = [
        next(data_loader.iter_training_batches(train_step.objective, sampler, range(1), windows))
        for train_step in train_steps
    ]
    for round_index in range(-1, ROUND_COUNT):  # round -1 is a warmup
        for plan_index, (train_step, batch) in enumerate(zip(train_steps, batches, strict=True)):
            start_time = time.perf_counter()
            for _ in range(STEPS_PER_ROUND):
                train_step.train_batch(
                    batch,
                    train_step.plan.step_count * max(round_index, 0) // ROUND_COUNT,
                    MetricAccumulator(DISTRIBUTED_CONTEXT),
                )
            elapsed_seconds[plan_index] += (time.perf_counter() - start_time) * (round_index >= 0)
    return [
        plan_seconds * plan.step_count / (ROUND_COUNT * STEPS_PER_ROUND)
        for plan_seconds, plan in zip(elapsed_seconds, plans, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("storage_directory", "text_directory", "objective"):
        parser.add_argument(name)
    parser.add_argument("step_count", type=int)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    experiment = load_experiment(create_config(arguments), arguments.overrides)
    pipeline.run_pipeline(experiment)

    plans, corpus_directory = create_expected_plans(experiment), experiment.layout.corpus_directory
    manifest, objective = Manifest.from_directory(corpus_directory), load_train_step(plans[0]).objective
    sampler = DistributedRowSampler(
        corpus_directory, manifest, 0, batch_size := plans[0].settings.batch_size, range(batch_size)
    )
    batch = data_loader.build_validation_batch(objective, sampler, VALIDATION_ROW_COUNT, DISTRIBUTED_CONTEXT)
    token_counts = torch.from_numpy(count_tokens(corpus_directory, manifest, manifest.vocabulary.size)) + 1
    token_counts[objective.is_special] = 0
    print(
        f"unigram baseline: {-(token_counts / token_counts.sum()).log()[batch.ids[batch.chosen]].mean():.3f}"
    )
    controller_plans = [plan for plan in plans if plan.seed == 0 and arguments.objective == "mcbert"]
    seconds_by_plan = {plan.name: (plan.directory / "curve.json").read_record()["seconds"] for plan in plans}
    for plan in plans:
        formatted_losses = ", ".join(
            f"{name} {loss:.3f}" for name, loss in compute_losses(plan, batch, controller_plans).items()
        )
        print(
            f"{plan.name}: learning rate {plan.peak_learning_rate}, "
            f"{seconds_by_plan[plan.name]:.0f} s; {formatted_losses}"
        )
    fast_seconds, paper_seconds = (
        fmean(seconds_by_plan[plan.name] for plan in plans if plan.model_name == model_name)
        for model_name in ("fast", "paper")
    )
    torch.set_num_threads(1)  # each pre-training run also had one core
    first_seed_plans = [plan for plan in plans if plan.seed == 0]
    paper_interleaved_seconds, fast_interleaved_seconds = time_interleaved_steps(first_seed_plans, sampler)
    print(
        f"duration ratio, fast / paper: {fast_seconds / paper_seconds:.2f} in the runs, "
        f"{fast_interleaved_seconds / paper_interleaved_seconds:.2f} from interleaved steps"
    )


if __name__ == "__main__":
    main()
