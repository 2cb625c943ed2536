"""Select the accelerated backends that work on a device, by comparing each with the reference at start-up."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mcbert_ray.errors import get_first_line, is_out_of_memory
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.ops.backend import Backend
from mcbert_ray.ops.verification import (
    OPERATIONS,
    REFERENCE_BACKENDS,
    RELATIVE_TOLERANCES,
    KernelShape,
    assert_tensors_agree,
    verify_backend,
)
from mcbert_ray.training.compilation import compile_function
from mcbert_ray.training.cuda_graph import CudaGraphRunner
from mcbert_ray.training.streams import StreamContext

OBJECTIVE_OPERATIONS = ("cross_entropy", "candidate_scores", "sampling", "noise")
ENCODER_OPERATIONS = tuple(name for name in OPERATIONS if name not in OBJECTIVE_OPERATIONS)
_MAX_CHECKED_CPU_VOCAB_SIZE = 1000  # only Triton kernels are specialized on the vocabulary size


@dataclass(frozen=True)
class Acceleration:
    backends: dict[str, Backend]  # the selected backend of each operation
    uses_compile: bool
    uses_cuda_graphs: bool
    warnings: tuple[str, ...] = ()  # one warning per requested feature that failed verification

    def format_summary(self) -> str:
        """Return the enabled features, such as `triton: attention, adamw; torch.compile; CUDA graphs`."""
        parts = [
            f"{backend}: {', '.join(operations)}"
            for backend in ("triton", "cpu")
            if (operations := [name for name in self.backends if self.backends[name] == backend])
        ]
        parts += ["torch.compile"] * self.uses_compile + ["CUDA graphs"] * self.uses_cuda_graphs
        return "; ".join(parts) or "reference"


def select_acceleration(
    architectures: Sequence[Architecture],
    operations: Collection[str],
    dtype: torch.dtype,
    device: torch.device,
    use_compile: bool,
    use_cuda_graphs: bool,
) -> Acceleration:
    """Return the backends and features that pass verification on `device`, and a warning per failure.

    Each of `operations` is verified in `dtype` at the shapes of `architectures`. `torch.compile` is verified
    only if `use_compile`, and CUDA graph capture only if `use_cuda_graphs`.
    """
    backend, warnings = get_fast_backend(device), []

    def verify_feature(feature: str, verify: Callable[..., None], *arguments: object) -> bool:
        if error_message := _run_verification(verify, device, *arguments):
            warnings.append(f"{feature} is not used on this device, so training is slower: {error_message}")
        return not error_message

    backends, shapes = dict(REFERENCE_BACKENDS), _list_kernel_shapes(architectures, device)
    for operation in operations:
        # Tensor cores, which the attention kernel is written for, have no exact fp32 matmul.
        is_fp32_attention = (operation, backend, dtype) == ("attention", "triton", torch.float32)
        is_implemented = backend in OPERATIONS[operation].backends and not is_fp32_attention
        feature = f"the {backend} backend of {operation}"
        if is_implemented and all(
            verify_feature(feature, verify_backend, operation, backend, shape, dtype) for shape in shapes
        ):
            backends[operation] = backend
    return Acceleration(
        backends,
        use_compile and verify_feature("torch.compile", _verify_compiler),
        use_cuda_graphs and verify_feature("CUDA graph capture", _verify_cuda_graphs),
        tuple(warnings),
    )


def get_fast_backend(device: torch.device) -> Backend:
    return "triton" if device.type == "cuda" else "cpu"


def _list_kernel_shapes(architectures: Sequence[Architecture], device: torch.device) -> list[KernelShape]:
    is_cuda = device.type == "cuda"
    shapes = (
        KernelShape(
            architecture.width,
            architecture.ffn,
            architecture.heads,
            architecture.vocab_size if is_cuda else min(architecture.vocab_size, _MAX_CHECKED_CPU_VOCAB_SIZE),
            window_radius,
            has_dropout=bool(architecture.dropout or architecture.attention_dropout),
            has_bias=not architecture.is_modern,
        )
        for architecture in architectures
        for window_radius in [layer.window_radius for layer in architecture.rotary] or [None]
    )
    return list(dict.fromkeys(shapes)) or [KernelShape(1, 1, 1, 1)]  # the optimizer needs no architecture


@functools.cache
def _run_verification(verify: Callable[..., None], device: torch.device, *arguments: object) -> str | None:
    """Call `verify(*arguments, device)` and return its error message, or None. Preserves the RNG state."""
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            verify(*arguments, device)
    except Exception as error:
        if is_out_of_memory(error):  # transient, so it must not be cached as a backend failure
            raise
        return f"{type(error).__name__}: {get_first_line(error)}"
    return None


def _compute_probe_outputs(inputs: Tensor) -> Tensor:
    return (inputs @ inputs.T).softmax(1) + inputs.sin().sum()


def _sample_probe_inputs(seed: int) -> Tensor:
    return torch.randn(32, 32, generator=torch.Generator().manual_seed(seed)) / 4


def _verify_compiler(device: torch.device) -> None:
    inputs = _sample_probe_inputs(0).to(device)
    actual_outputs = compile_function(_compute_probe_outputs)(inputs)
    assert_tensors_agree(
        [actual_outputs], [_compute_probe_outputs(inputs)], RELATIVE_TOLERANCES[torch.float32]
    )


def _verify_cuda_graphs(device: torch.device) -> None:
    context = StreamContext(device)  # a failed capture then corrupts only this context's generator
    runner = CudaGraphRunner(device, context.stream)
    with context.activate_stream_and_rng():
        for inputs in map(_sample_probe_inputs, range(2)):
            actual_outputs = runner.run_function(_compute_probe_outputs, inputs)
            assert_tensors_agree(
                [actual_outputs],
                [_compute_probe_outputs(inputs.to(device))],
                RELATIVE_TOLERANCES[torch.float32],
            )
