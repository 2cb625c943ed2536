"""Pre-training with Triton kernels, compilation and CUDA graphs. Without a GPU, kernels are interpreted."""

import pytest
import torch

from mcbert_ray.ops.verification import assert_tensors_agree
from mcbert_ray.planning.benchmark import create_random_batch
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.pretrain.utilization import count_row_flops
from mcbert_ray.training.distributed import DistributedContext
from tests.devices import (
    DEVICE,
    HAS_GPU,
    emulate_graphs_on_cpu,
    requires_gpu,
    requires_triton,
    select_triton_on_cpu,
)
from tests.support import assert_identical_weights, create_small_experiment, prepare_plan, train_without_ray

pytestmark = pytest.mark.gpu
OBJECTIVE_RECIPE_PAIRS = [
    ("mcbert", "paper"),
    ("mcbert", "fast"),
    ("bert", "paper"),
    ("electra-sample", "paper"),
]


def create_plan(directory, objective_name, recipe, *overrides):
    all_overrides = (
        f"pretrain.recipe={recipe}",
        "pretrain.precision=fp16",
        "pretrain.size.width=32",
        *overrides,
    )
    return prepare_plan(create_small_experiment(directory, objective_name), *all_overrides)


def run_train_steps(train_step, step_count):
    """Run `step_count` steps of `train_step`, and return each step's loss sums."""
    batch = create_random_batch(train_step.objective, 7)
    accumulator, step_sums = MetricAccumulator(train_step.context), []
    for step in range(step_count):
        train_step.train_batch(
            batch._replace(ids=batch.ids.clone(), seeds=batch.seeds + step), step, accumulator
        )
        step_sums.append(accumulator.collect_sums().sums)
    return step_sums


@requires_triton
@pytest.mark.parametrize(("objective_name", "recipe"), OBJECTIVE_RECIPE_PAIRS[:3])
def test_triton_gradients_match_cpu_in_fp32(tmp_path, monkeypatch, objective_name, recipe):
    monkeypatch.setattr("mcbert_ray.pretrain.train_step.INITIAL_LOSS_SCALE", 64.0)

    def compute_gradients(device, precision):
        plan = create_plan(
            tmp_path / precision,
            objective_name,
            recipe,
            "pretrain.dropout=0",
            f"pretrain.precision={precision}",
        )
        train_step, gradients = PretrainStep(plan, DistributedContext(device), use_cuda_graphs=False), {}
        train_step.optimizer.apply_gradients = gradients.update
        run_train_steps(train_step, 1)
        flat_gradients = torch.cat([gradient.flatten() for gradient in gradients.values()]).cpu()
        return flat_gradients / train_step.optimizer.get_loss_scale(), train_step.acceleration

    expected_gradients, _ = compute_gradients(torch.device("cpu"), "fp32")
    select_triton_on_cpu(monkeypatch)
    actual_gradients, acceleration = compute_gradients(DEVICE, "fp16")
    assert acceleration.warnings == () and acceleration.backends["sampling"] == "triton"
    assert_tensors_agree([actual_gradients], [expected_gradients], tolerance=0.02)


@pytest.mark.parametrize(("objective_name", "recipe"), OBJECTIVE_RECIPE_PAIRS)
def test_graphs_match_eager_execution_bit_for_bit(tmp_path, monkeypatch, objective_name, recipe):
    emulate_graphs_on_cpu(monkeypatch)
    plan = create_plan(
        tmp_path, objective_name, recipe, "pretrain.dropout=0.1", "pretrain.micro_batch_size=7"
    )
    graph_step, eager_step = (
        PretrainStep(plan, DistributedContext(DEVICE), use_graphs) for use_graphs in (True, False)
    )
    assert run_train_steps(graph_step, 12) == run_train_steps(eager_step, 12)
    torch.testing.assert_close(graph_step.state_dict(), eager_step.state_dict(), rtol=0, atol=0)
    assert graph_step.acceleration.uses_cuda_graphs and graph_step.acceleration.uses_compile == HAS_GPU


def test_fp16_overflow_in_graph_skips_step_and_halves_loss_scale(tmp_path, monkeypatch):
    emulate_graphs_on_cpu(monkeypatch)
    monkeypatch.setattr("mcbert_ray.pretrain.train_step.INITIAL_LOSS_SCALE", 2.0**40)
    plan = create_plan(tmp_path, "roberta", "fast", "pretrain.compile=false")
    train_step = PretrainStep(plan, DistributedContext(DEVICE), use_cuda_graphs=True)
    expected_state = train_step.state_dict() | {"scaler.scale": torch.tensor(2.0**37, dtype=torch.float64)}
    run_train_steps(train_step, 3)
    torch.testing.assert_close(train_step.state_dict(), expected_state, rtol=0, atol=0)


@requires_gpu
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_resumed_gpu_run_ends_with_identical_weights(tmp_path, recipe):
    overrides = "pretrain.dropout=0.1", "pretrain.steps=16"
    uninterrupted_plan, resumed_plan = (
        create_plan(tmp_path / name, "mcbert", recipe, *overrides) for name in ("a", "b")
    )
    status = train_without_ray(uninterrupted_plan, device=DEVICE)[-1]
    assert "CUDA graphs" in status["backend_summary"]
    assert status["train_metrics"]["tflops_per_gpu"] > 0 and status["train_metrics"]["peak_memory_gib"] > 0
    train_without_ray(resumed_plan, stop_step=10, device=DEVICE)
    assert train_without_ray(resumed_plan, device=DEVICE)[0]["step"] == 10
    assert_identical_weights(
        uninterrupted_plan.checkpoints[0].directory, resumed_plan.checkpoints[0].directory
    )


def test_row_flops_are_six_per_weight_and_token_plus_attention(tmp_path):
    plan = create_plan(
        tmp_path, "roberta", "paper", "pretrain.size={layers: 12, width: 256}", "pretrain.precision=fp32"
    )
    objective, architecture = plan.objective.load_class()(plan.setup).to(DEVICE), plan.setup.main
    expected_flops = (
        plan.setup.length
        * architecture.layers
        * (6 * architecture.layer_matrix_parameter_count + 12 * plan.setup.length * architecture.width)
    )
    # The last block's feed-forward layer runs on masked positions only.
    assert (
        0.92 * expected_flops
        < count_row_flops(objective, create_random_batch(objective, 1).to(DEVICE))
        < expected_flops
    )
