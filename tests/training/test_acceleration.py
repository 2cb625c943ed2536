"""The start-up comparison of each fast backend with the reference."""

import functools

import pytest
import torch

from mcbert_ray.model.architecture import Architecture
from mcbert_ray.training import acceleration
from mcbert_ray.training.acceleration import select_acceleration
from tests.devices import DEVICE, requires_gpu, requires_triton, select_triton_on_cpu
from tests.support import create_small_experiment, prepare_plan, train_without_ray

pytestmark = [pytest.mark.gpu, requires_triton]
TINY_ARCHITECTURE = Architecture(
    vocab_size=50, positions=16, layers=1, width=32, ffn=48, heads=2, embedding_size=32
)
CHECKED_OPERATIONS = ["linear_gelu", "layer_norm"]


@pytest.fixture(autouse=True)
def isolate_verification_cache(monkeypatch):
    select_triton_on_cpu(monkeypatch)
    monkeypatch.setattr(
        acceleration, "_run_verification", functools.cache(acceleration._run_verification.__wrapped__)
    )


def raise_build_error(*_, **__):
    raise RuntimeError("no C compiler was found")


@pytest.mark.parametrize(
    ("faulty_kernel", "expected_message"),
    [
        (raise_build_error, "RuntimeError: no C compiler was found"),
        (lambda inputs, bias: torch.relu(inputs + bias), "output 0 differs from the reference"),
        (
            lambda inputs, bias: torch.nn.functional.gelu(inputs + bias.detach() + 0 * bias),
            "output 2 differs",
        ),
        (
            lambda inputs, bias: (inputs + bias) * torch.nan,
            "differs from the reference: the relative L2 error is nan",
        ),
    ],
)
def test_faulty_kernel_is_replaced_by_reference_with_warning(monkeypatch, faulty_kernel, expected_message):
    monkeypatch.setattr("mcbert_ray.ops.triton.gelu.apply_bias_gelu", faulty_kernel)
    selected_acceleration = select_acceleration(
        [TINY_ARCHITECTURE], CHECKED_OPERATIONS, torch.float16, DEVICE, False, False
    )
    [warning] = selected_acceleration.warnings
    assert "the triton backend of linear_gelu is not used" in warning and expected_message in warning
    assert selected_acceleration.format_summary() == "triton: layer_norm"


def test_select_acceleration_preserves_rng_state():
    samples = []
    for operations in ([], ["attention", "linear_add_norm"]):
        torch.manual_seed(0)
        select_acceleration([TINY_ARCHITECTURE], operations, torch.float16, DEVICE, False, False)
        samples.append([torch.rand(1).item(), torch.rand(1, device=DEVICE).item()])
    assert samples[0] == samples[1]


def test_pretraining_without_compiler_runs_eagerly_with_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", raise_build_error)
    plan = prepare_plan(
        create_small_experiment(tmp_path, "roberta"), "pretrain.compile=true", "pretrain.steps=2"
    )
    status = train_without_ray(plan, device=DEVICE)[-1]
    assert plan.is_done and "torch.compile" not in status["backend_summary"]
    assert status["warnings"] == [
        "model: torch.compile is not used on this device, so training is slower: "
        "RuntimeError: no C compiler was found"
    ]


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_fast_backend_is_selected_on_gpu(dtype):
    selected_acceleration = select_acceleration(
        [TINY_ARCHITECTURE], acceleration.OPERATIONS, dtype, DEVICE, True, True
    )
    assert selected_acceleration.warnings == ()
    assert selected_acceleration.uses_compile and selected_acceleration.uses_cuda_graphs
