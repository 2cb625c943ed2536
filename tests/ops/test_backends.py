"""Compare every backend with the reference. Without a GPU, Triton's interpreter runs the kernels."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from mcbert_ray.ops.attention import compute_attention
from mcbert_ray.ops.backend import use_backends
from mcbert_ray.ops.embedding import gather_without_atomics
from mcbert_ray.ops.layer_norm import apply_linear_add_norm
from mcbert_ray.ops.layout import SequenceLayout
from mcbert_ray.ops.sampling import pad_to_blocks, sample_without_replacement
from mcbert_ray.ops.transfer import move_to_device
from mcbert_ray.ops.verification import (
    OPERATIONS,
    RELATIVE_TOLERANCES,
    CaseInputs,
    KernelShape,
    assert_tensors_agree,
    verify_backend,
)
from tests.devices import DEVICE, HAS_GPU, requires_gpu, requires_triton

pytestmark = pytest.mark.gpu
KERNEL_SHAPES = {
    "bert": KernelShape(128, 512, head_count=2, vocab_size=1300, has_dropout=True),
    "windowed": KernelShape(72, 100, head_count=3, vocab_size=50, window_radius=8, has_bias=False),
}


def iter_backend_cases():
    for name, operation in OPERATIONS.items():
        for backend, dtype in itertools.product(operation.backends, RELATIVE_TOLERANCES):
            marks = [requires_triton] * (backend == "triton")
            marks += [requires_gpu] * ((backend, dtype) == ("triton", torch.bfloat16))  # NumPy has no bf16
            if (name, backend, dtype) != ("attention", "triton", torch.float32):
                yield pytest.param(name, backend, dtype, marks=marks, id=f"{name}-{backend}-{dtype}")


@pytest.mark.parametrize("shape_name", KERNEL_SHAPES)
@pytest.mark.parametrize(("operation", "backend", "dtype"), list(iter_backend_cases()))
def test_backend_matches_reference_in_outputs_and_gradients(operation, backend, dtype, shape_name):
    verify_backend(
        operation,
        backend,
        KERNEL_SHAPES[shape_name],
        dtype,
        DEVICE if backend == "triton" else torch.device("cpu"),
    )


@pytest.mark.parametrize("row_count", [2, 100])
def test_gather_without_atomics_matches_indexing_and_is_deterministic(row_count):
    inputs = CaseInputs(KERNEL_SHAPES["bert"], torch.float32, DEVICE, is_reference=False)
    embedding_matrix, ids = inputs.sample_parameter(row_count, 64), inputs.sample_ids(row_count, 40, 500)
    lookups = [
        gather_without_atomics(embedding_matrix, ids),
        gather_without_atomics(embedding_matrix, ids),
        embedding_matrix[ids],
    ]
    first_tensors, second_tensors, expected_tensors = (
        [
            embeddings,
            *torch.autograd.grad(embeddings.mul(ids.cumsum(1)[..., None]).sin().sum(), embedding_matrix),
        ]
        for embeddings in lookups
    )
    torch.testing.assert_close(first_tensors, second_tensors, rtol=0, atol=0)
    assert_tensors_agree(first_tensors, expected_tensors, RELATIVE_TOLERANCES[torch.float32])


def compute_keep_mask(key_shape, probability, split_keys):
    """Return the keep mask that the next Triton dropout call with `probability` applies."""
    from mcbert_ray.ops.triton.dropout import get_dropout_constants, sample_dropout_keys

    torch.manual_seed(0)
    row_keys, column_keys = split_keys(sample_dropout_keys(key_shape, probability, DEVICE))
    torch.manual_seed(0)
    return row_keys[..., :, None] * column_keys[..., None, :] >= get_dropout_constants(probability)[0]


@requires_triton
@pytest.mark.parametrize(
    ("lengths", "probability", "window_radius"),
    [
        ([200, 115, 5], 0.1, None),
        ([1, 70, 33, 9, 2, 2, 11], 0.6, None),
        ([150, 10], 0.1, 8),
        ([7, 30], 0.1, None),
    ],
)
def test_triton_attention_with_dropout_matches_dense_formula(lengths, probability, window_radius):
    token_count, inputs = (
        sum(lengths),
        CaseInputs(KERNEL_SHAPES["bert"], torch.float16, DEVICE, is_reference=False),
    )
    qkv, grad_output = inputs.sample_activations(token_count, 384), inputs.sample_normal(token_count, 128)
    layout = move_to_device(SequenceLayout.from_lengths(np.array(lengths)), DEVICE)
    keep_mask = compute_keep_mask((2, 2, token_count), probability, torch.unbind)
    with use_backends({"attention": "triton"}):
        actual_output = compute_attention(qkv, layout, 2, probability, window_radius)

    query, key, value = qkv.double().view(token_count, 3, 2, 64).permute(1, 2, 0, 3)
    sequence_indices = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))
    positions = torch.arange(token_count, device=DEVICE)
    is_in_window = (positions[:, None] - positions).abs() <= (window_radius or token_count)
    scores = (query @ key.mT / 8).where(
        (sequence_indices[:, None] == sequence_indices) & is_in_window, -torch.inf
    )
    expected_output = (scores.softmax(-1) * keep_mask / (1 - probability) @ value).transpose(0, 1).flatten(1)
    outputs_and_gradients = (
        [output, *torch.autograd.grad(output, qkv, grad_output.to(output))]
        for output in (actual_output, expected_output)
    )
    assert_tensors_agree(*outputs_and_gradients, RELATIVE_TOLERANCES[torch.float16])


@requires_triton
def test_triton_add_norm_with_dropout_matches_formula():
    inputs = CaseInputs(KERNEL_SHAPES["bert"], torch.float32, DEVICE, is_reference=False)
    rows, residual = (inputs.sample_activations(90, 128) for _ in range(2))
    linear, norm = inputs.sample_linear(128), inputs.sample_norm()
    keep_mask = compute_keep_mask((128 + 90,), 0.3, lambda keys: (keys[128:], keys[:128]))
    with use_backends({"linear_add_norm": "triton"}):
        actual_output = apply_linear_add_norm(rows, linear, residual, norm, 0.3)
    expected_output = norm(residual + linear(rows) * keep_mask / 0.7)
    outputs_and_gradients = (
        [output, *torch.autograd.grad(output.sin().sum(), inputs.leaf_tensors)]
        for output in (actual_output, expected_output)
    )
    assert_tensors_agree(*outputs_and_gradients, RELATIVE_TOLERANCES[torch.float32])


@requires_triton
@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_triton_dropout_mask_elements_are_independent_in_2x2_tiles(probability):
    is_kept = compute_keep_mask((2, 50_000, 2), probability, torch.unbind).flatten(1).cpu().numpy()
    kept_counts = np.array([pattern.bit_count() for pattern in range(16)])
    expected_counts = 50_000 * (1 - probability) ** kept_counts * probability ** (4 - kept_counts)
    assert chisquare(np.bincount(is_kept @ [1, 2, 4, 8], minlength=16), expected_counts).pvalue > 0.001


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_triton_sampling_pair_frequencies_match_exact_probabilities(dtype):
    ids, logits = [3, 100, 127, 128, 290], torch.full((300,), -torch.inf, dtype=dtype, device=DEVICE)
    logits[ids] = torch.tensor([1.0, 0.5, -0.5, 0.0, 1.5], dtype=dtype, device=DEVICE)
    torch.manual_seed(0)
    with use_backends({"sampling": "triton"}):
        batch_logits = pad_to_blocks(logits, -torch.inf).repeat(200_000, 1)
        samples = sample_without_replacement(batch_logits, torch.rand(200_000, 10, device=DEVICE))
    assert (samples.sort(1).values == torch.tensor(ids, device=DEVICE)).all()
    probabilities, pairs = logits.double().softmax(0).tolist(), list(itertools.permutations(ids, 2))
    pair_counts = torch.bincount(300 * samples[:, 0] + samples[:, 1], minlength=300**2).view(300, 300).cpu()
    expected_counts = [
        200_000 * probabilities[first_id] * probabilities[second_id] / (1 - probabilities[first_id])
        for first_id, second_id in pairs
    ]
    assert chisquare([int(pair_counts[pair]) for pair in pairs], expected_counts).pvalue > 0.001


@requires_triton
@pytest.mark.skipif(HAS_GPU, reason="with a GPU, the backend tests compile the kernels")
@pytest.mark.parametrize("compute_capability", [80, 90])
def test_triton_kernels_compile_on_host_without_gpu(compute_capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(compute_capability)]
    compiled_operations = {
        line.split()[0] for line in subprocess.check_output(command, env=environment, text=True).splitlines()
    }
    assert compiled_operations == {name for name in OPERATIONS if "triton" in OPERATIONS[name].backends}
