"""Selection of the backend that runs each operation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

type Backend = Literal["reference", "cpu", "triton"]

_CPU_CACHE_ELEMENT_COUNT = 2**18  # per thread
_selected_backends: dict[str, Backend] = {}


def get_backend(operation: str, tensor: Tensor) -> Backend:
    """Return the backend that runs `operation` on `tensor`. Triton runs only where `use_backends` selects it.

    The CPU backends are for eager execution: `torch.compile` generates better code from the reference.
    """
    backend = _selected_backends.get(operation, "cpu")
    if backend == "cpu" and (not tensor.is_cpu or torch.compiler.is_compiling()):
        return "reference"
    return backend


@contextmanager
def use_backends(backends: Mapping[str, Backend]) -> Iterator[None]:
    """Select `backends`, by operation name, process-wide until the `with` block exits."""
    previous_backends = dict(_selected_backends)
    _selected_backends.update(backends)
    try:
        yield
    finally:
        _selected_backends.clear()
        _selected_backends.update(previous_backends)


def get_chunk_size(inputs: Tensor) -> int:
    """Return how many rows of `inputs` [row_count, ...] fit in the CPU cache."""
    return max(1, _CPU_CACHE_ELEMENT_COUNT * torch.get_num_threads() // inputs[0].numel())
