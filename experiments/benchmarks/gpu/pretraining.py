"""Time one pre-training step on random tokens, in mcbert-ray and in Transformers."""

import itertools
from collections.abc import Sequence

from experiments.benchmarks.gpu.timing import DEVICE, Measurement, profile_kernels, time_steps
from mcbert_ray.config.load import load_experiment
from mcbert_ray.planning.benchmark import create_random_batch
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.pretrain.utilization import measure_gpu_utilization
from mcbert_ray.training.distributed import DistributedContext
from mcbert_ray.training.precision import select_dtype

MICRO_BATCH_TOKEN_COUNT = 65536
PEER_MICRO_BATCH_TOKEN_COUNT = 32768  # the peer stores the logits of every position


def create_plan(objective_name: str, overrides: Sequence[str], is_warmup: bool) -> PretrainPlan:
    """Return the plan for `objective_name` with `overrides`.

    If `is_warmup`, the model has at most three layers, which cover every layer type.
    """
    config = {"name": "unused", "corpus": {"sources": "unused"}, "pretrain": {"steps": 100_000}}
    config["models"] = {"model": {"objective": objective_name}}
    experiment = load_experiment(config, overrides)
    size_config = experiment.trained_models["model"].size.model_dump()
    size_config["layers"] = min(size_config["layers"], 3) if is_warmup else size_config["layers"]
    micro_batch_size = MICRO_BATCH_TOKEN_COUNT // experiment.corpus.sequence_length
    derived_overrides = f"pretrain.size={size_config}", f"pretrain.micro_batch_size={micro_batch_size}"
    [plan] = create_expected_plans(load_experiment(config, [*overrides, *derived_overrides]))
    return plan


def measure_mcbert_ray(objective_name: str, overrides: Sequence[str], duration_seconds: float) -> Measurement:
    """Return the tokens per second of `PretrainStep`. If `duration_seconds` is 0, only compile."""
    plan, step_counter = (
        create_plan(objective_name, overrides, is_warmup=not duration_seconds),
        itertools.count(),
    )
    train_step = PretrainStep(plan, DistributedContext(DEVICE), None if duration_seconds else False)
    batch, accumulator = (
        create_random_batch(train_step.objective, plan.settings.batch_size),
        MetricAccumulator(train_step.context),
    )

    def run_step() -> None:
        train_step.train_batch(batch, next(step_counter), accumulator)

    if not duration_seconds:
        run_step()
        return Measurement(0)
    step_seconds, acceleration = time_steps(run_step, duration_seconds), train_step.acceleration
    if nonfinite_count := accumulator.collect_sums().nonfinite_count:
        raise RuntimeError(f"{nonfinite_count} steps had a non-finite loss")
    notes = ["CUDA graph"] * acceleration.uses_cuda_graphs + list(acceleration.warnings)
    if DEVICE.type == "cuda":
        flops_per_second = train_step.row_flops * plan.settings.batch_size / step_seconds
        metrics = measure_gpu_utilization(DEVICE, train_step.dtype, flops_per_second)
        notes += [f"{name} {value:.3g}" for name, value in metrics.items()]
    return Measurement(plan.tokens_per_step / step_seconds, ", ".join(notes), profile_kernels(run_step))


def measure_transformers(
    objective_name: str, overrides: Sequence[str], duration_seconds: float
) -> Measurement:
    """Return the tokens per second of `PeerTrainer`. If `duration_seconds` is 0, only compile."""
    from experiments.benchmarks.peers import PeerTrainer

    plan = create_plan(objective_name, overrides, is_warmup=not duration_seconds)
    batch = create_random_batch(
        plan.objective.load_class()(create_plan(objective_name, overrides, True).setup),
        plan.settings.batch_size,
    )
    peer = PeerTrainer(
        plan, DEVICE, select_dtype(plan.settings.precision, DEVICE), should_compile=DEVICE.type == "cuda"
    )

    def run_step() -> None:
        peer.train_batch(batch, 0, PEER_MICRO_BATCH_TOKEN_COUNT // plan.setup.length)

    if not duration_seconds:
        run_step()
        return Measurement(0)
    return Measurement(
        plan.tokens_per_step / time_steps(run_step, duration_seconds), "", profile_kernels(run_step)
    )
