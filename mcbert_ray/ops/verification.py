"""Compare a backend with the reference, in outputs and gradients, on a small input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mcbert_ray.ops import IGNORE_INDEX, sampling
from mcbert_ray.ops.adamw import AdamWState, apply_adamw
from mcbert_ray.ops.attention import compute_attention
from mcbert_ray.ops.backend import Backend, use_backends
from mcbert_ray.ops.candidate_scores import score_candidates
from mcbert_ray.ops.cross_entropy import sum_cross_entropy
from mcbert_ray.ops.dropout import add_dropout, apply_dropout
from mcbert_ray.ops.layer_norm import apply_layer_norm, apply_linear_add_norm
from mcbert_ray.ops.layout import PaddingConfig, SequenceLayout
from mcbert_ray.ops.linear import apply_gated_gelu, apply_linear, apply_linear_gelu
from mcbert_ray.ops.noise import generate_uniform_noise
from mcbert_ray.ops.transfer import move_to_device

# The maximum relative L2 error against the fp32 reference: a few rounding errors of the dtype.
RELATIVE_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
MAX_MISMATCHED_ROW_COUNT = 1  # for sampled ids: rounding can move a CDF boundary past a random number
NEGLIGIBLE_DROPOUT_PROBABILITY = 1e-12  # runs a backend's dropout code but drops no element
SEQUENCE_LENGTHS = (137, 1, 5, 40)
ROW_COUNT = 37


class KernelShape(NamedTuple):
    """The kernels' compile-time constants, so that verification and training run the same binaries."""

    width: int
    ffn_width: int
    head_count: int
    vocab_size: int
    window_radius: int | None = None
    has_dropout: bool = False
    has_bias: bool = True


@dataclass
class CaseInputs:
    """Seeded inputs. The reference gets the same 16-bit values as the backend, converted to fp32."""

    shape: KernelShape
    dtype: torch.dtype
    device: torch.device
    is_reference: bool
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    leaf_tensors: list[Tensor] = field(default_factory=list)

    @property
    def dropout_probability(self) -> float:
        return NEGLIGIBLE_DROPOUT_PROBABILITY if self.shape.has_dropout and not self.is_reference else 0.0

    def sample_normal(self, *size: int, std: float = 1.0) -> Tensor:
        samples = (std * torch.randn(size, generator=self.generator)).to(self.device, self.dtype)
        return samples.float() if self.is_reference else samples

    def sample_ids(self, id_count: int, *size: int) -> Tensor:
        return torch.randint(id_count, size, generator=self.generator).to(self.device)

    def sample_activations(self, *size: int) -> Tensor:
        self.leaf_tensors.append(self.sample_normal(*size).requires_grad_())
        return self.leaf_tensors[-1]

    def sample_parameter(self, *size: int) -> nn.Parameter:
        parameter = nn.Parameter(self.sample_normal(*size, std=size[-1] ** -0.5 if size[1:] else 1).float())
        self.leaf_tensors.append(parameter)
        return parameter

    def sample_norm(self) -> nn.LayerNorm:
        norm = nn.LayerNorm(self.shape.width, bias=self.shape.has_bias)
        for name, _ in list(norm.named_parameters()):
            setattr(norm, name, self.sample_parameter(self.shape.width))
        return norm

    def sample_linear(self, out_features: int) -> nn.Linear:
        linear = nn.Linear(1, 1)
        linear.weight = self.sample_parameter(out_features, self.shape.width)
        linear.bias = self.sample_parameter(out_features)
        return linear

    def sample_rows(self) -> Tensor:
        return self.sample_activations(ROW_COUNT, self.shape.width)

    def compute_output_and_gradients(self, output: Tensor) -> list[Tensor]:
        """Return `output` and its vector-Jacobian product, for a random vector, at each leaf tensor."""
        grad_output = self.sample_normal(*output.shape).to(output.dtype)
        return [output, *torch.autograd.grad((output * grad_output).sum(), self.leaf_tensors)]


def _run_attention(inputs: CaseInputs) -> list[Tensor]:
    shape, lengths = inputs.shape, np.array(SEQUENCE_LENGTHS)
    layout = move_to_device(SequenceLayout.from_lengths(lengths, 16, PaddingConfig()), inputs.device)
    qkv = inputs.sample_activations(len(layout.sequence_bounds), 3 * shape.width)
    output = compute_attention(qkv, layout, shape.head_count, inputs.dropout_probability, shape.window_radius)
    return inputs.compute_output_and_gradients(output[: lengths.sum()])


def _run_dropout(inputs: CaseInputs) -> list[Tensor]:
    residual = apply_dropout(inputs.sample_rows(), inputs.dropout_probability)
    output = add_dropout(residual, inputs.sample_rows(), inputs.dropout_probability)
    return inputs.compute_output_and_gradients(output)


def _run_linear(inputs: CaseInputs) -> list[Tensor]:
    linear = inputs.sample_linear(inputs.shape.width)
    return inputs.compute_output_and_gradients(apply_linear(inputs.sample_rows(), linear.weight, linear.bias))


def _run_linear_gelu(inputs: CaseInputs) -> list[Tensor]:
    linear = inputs.sample_linear(inputs.shape.ffn_width)
    output = apply_linear_gelu(inputs.sample_rows(), linear.weight, linear.bias)
    return inputs.compute_output_and_gradients(output)


def _run_gated_gelu(inputs: CaseInputs) -> list[Tensor]:
    output = apply_gated_gelu(inputs.sample_activations(ROW_COUNT, 2 * inputs.shape.ffn_width))
    return inputs.compute_output_and_gradients(output)


def _run_layer_norm(inputs: CaseInputs) -> list[Tensor]:
    rows = inputs.sample_rows()
    return inputs.compute_output_and_gradients(apply_layer_norm(rows, inputs.sample_norm(), rows.dtype))


def _run_linear_add_norm(inputs: CaseInputs) -> list[Tensor]:
    rows = inputs.sample_rows()
    linear = inputs.sample_linear(inputs.shape.width)
    residual = inputs.sample_rows()
    output = apply_linear_add_norm(rows, linear, residual, inputs.sample_norm(), inputs.dropout_probability)
    return inputs.compute_output_and_gradients(output)


def _run_cross_entropy(inputs: CaseInputs) -> list[Tensor]:
    targets = inputs.sample_ids(inputs.shape.vocab_size, ROW_COUNT)
    targets[::5] = IGNORE_INDEX
    logits = inputs.sample_activations(ROW_COUNT, inputs.shape.vocab_size)
    return inputs.compute_output_and_gradients(sum_cross_entropy(logits, targets))


def _run_candidate_scores(inputs: CaseInputs) -> list[Tensor]:
    embedding_matrix = inputs.sample_parameter(50, inputs.shape.width)
    candidate_ids = inputs.sample_ids(50, ROW_COUNT, 9)
    output = score_candidates(inputs.sample_rows(), embedding_matrix, candidate_ids)
    return inputs.compute_output_and_gradients(output)


def _run_sampling(inputs: CaseInputs) -> list[Tensor]:
    vocab_size = max(inputs.shape.vocab_size, 8)
    logits = sampling.pad_to_blocks(inputs.sample_normal(16, vocab_size, std=3), -torch.inf)
    logits[:, : vocab_size // 2] = -torch.inf
    uniform_noise = inputs.sample_ids(2**24, 16, 3 * sampling.UNIFORMS_PER_SAMPLE) * 2**-24
    return [sampling.sample_without_replacement(logits, uniform_noise)]


def _run_noise(inputs: CaseInputs) -> list[Tensor]:
    seeds = inputs.sample_ids(2**62, 4) * -2
    return [generate_uniform_noise(seeds, length=300, noise_count=5, start_index=2)]


def _run_adamw(inputs: CaseInputs) -> list[Tensor]:
    """Return the weight updates and the state after three AdamW steps. In fp16, step 2 overflows."""
    weights = [inputs.sample_normal(*size).float() for size in ((33, 70), (1024,), (3,), (1500,), (5,))]
    copy_count = 0 if inputs.dtype == torch.float32 else 2
    state = AdamWState(weights, copy_count, inputs.dtype)
    state.set_hyperparameters([(1.0, 0.1), (0.5, 0.0), (1.0, 0.0), (0.25, 0.5), (1.0, 0.1)])
    learning_rate, loss_scale = (torch.tensor(value, device=inputs.device) for value in (0.1, 8.0))
    for step_index in range(3):
        gradients = [inputs.sample_normal(*weight.shape) for weight in weights[:-1]]
        gradients[copy_count:] = [gradient.float() for gradient in gradients[copy_count:]]
        found_inf = torch.tensor(float(step_index == 1), device=inputs.device)
        scaling_arguments = (loss_scale, found_inf) if inputs.dtype == torch.float16 else ()
        apply_adamw(state, [*gradients, None], learning_rate, *scaling_arguments)
    updates = [
        master_weight - weight for master_weight, weight in zip(state.master_weights, weights, strict=True)
    ]
    return [*updates, *state.exp_avgs, *state.exp_avg_sqs, *state.weight_copies, state.step_count]


class OperationSpec(NamedTuple):
    backends: tuple[Backend, ...]  # in addition to the reference
    run_case: Callable[[CaseInputs], list[Tensor]]


OPERATIONS = {
    "attention": OperationSpec(("cpu", "triton"), _run_attention),
    "dropout": OperationSpec(("cpu",), _run_dropout),
    "linear": OperationSpec(("cpu",), _run_linear),
    "linear_gelu": OperationSpec(("triton",), _run_linear_gelu),
    "gated_gelu": OperationSpec(("cpu",), _run_gated_gelu),
    "layer_norm": OperationSpec(("cpu", "triton"), _run_layer_norm),
    "linear_add_norm": OperationSpec(("triton",), _run_linear_add_norm),
    "adamw": OperationSpec(("triton",), _run_adamw),
    "cross_entropy": OperationSpec(("cpu",), _run_cross_entropy),
    "candidate_scores": OperationSpec(("cpu", "triton"), _run_candidate_scores),
    "sampling": OperationSpec(("cpu", "triton"), _run_sampling),
    "noise": OperationSpec(("triton",), _run_noise),
}
REFERENCE_BACKENDS: dict[str, Backend] = dict.fromkeys(OPERATIONS, "reference")


def verify_backend(
    operation: str, backend: Backend, shape: KernelShape, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise if `backend` cannot run `operation` on `device`, or disagrees with the reference."""
    outputs_by_backend = []
    for case_backend in (backend, "reference"):
        with use_backends(REFERENCE_BACKENDS | {operation: case_backend}), torch.enable_grad():
            inputs = CaseInputs(shape, dtype, device, is_reference=case_backend == "reference")
            outputs_by_backend.append(OPERATIONS[operation].run_case(inputs))
    assert_tensors_agree(outputs_by_backend[0], outputs_by_backend[1], RELATIVE_TOLERANCES[dtype])


def assert_tensors_agree(
    actual_tensors: Sequence[Tensor], expected_tensors: Sequence[Tensor], tolerance: float
) -> None:
    """Raise if the relative L2 error of a tensor in `actual_tensors` exceeds `tolerance`.

    Integer tensors may differ from `expected_tensors` in at most `MAX_MISMATCHED_ROW_COUNT` rows.
    """
    for output_index, (actual_tensor, expected_tensor) in enumerate(
        zip(actual_tensors, expected_tensors, strict=True)
    ):
        if expected_tensor.is_floating_point():
            difference = (actual_tensor.double() - expected_tensor.double()).norm()
            error, max_error = (
                (difference / expected_tensor.double().norm().clamp(min=1e-30)).item(),
                tolerance,
            )
        else:
            error, max_error = (
                (actual_tensor != expected_tensor).any(-1).sum().item(),
                MAX_MISMATCHED_ROW_COUNT,
            )
        if not error <= max_error:
            metric_name = (
                "relative L2 error" if expected_tensor.is_floating_point() else "mismatched row count"
            )
            raise AssertionError(
                f"output {output_index} differs from the reference: "
                f"the {metric_name} is {error:.2g}, but must be at most {max_error:g}"
            )
