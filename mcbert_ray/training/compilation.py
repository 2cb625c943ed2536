"""`torch.compile`, with results that depend neither on timing nor on earlier compilations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mcbert_ray.model.blocks import TransformerLayer
from mcbert_ray.ops.layout import SequenceLayout

# By default, autotuning chooses the reduction tiling and the matmul padding, which changes the rounding.
_INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True, "shape_padding": False}
# Each architecture, block type and static shape is one compilation. Above the limit, code runs eagerly.
_RECOMPILE_LIMIT = 256
# Inductor splits reductions for this token count. Without a hint, the split depends on the first batch.
_TOKEN_COUNT_HINT = 1280


def compile_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function` compiled for static shapes, except in dimensions that the caller marks dynamic."""
    _configure_dynamo()
    return torch.compile(function, dynamic=False, options=_INDUCTOR_OPTIONS)


def run_static_block(block: TransformerLayer, *inputs: Any) -> Tensor:
    """Return `block(*inputs)` from a compiled forward pass, which all blocks of equal shape share."""
    _configure_dynamo()
    return _compile_forward(type(block).forward)(block, *inputs)


def run_dynamic_block(
    block: TransformerLayer,
    states: Tensor,
    layout: SequenceLayout,
    output_indices: Tensor | None,
    *cos_sin: Any,
) -> Tensor:
    """Return `block`'s output for `states` [token_count, width], compiled with a dynamic `token_count`.

    Requires Triton attention, which needs no padded batches. In evaluation mode or with `output_indices`,
    `block` runs eagerly, since compilation would not save time.
    """
    if output_indices is None and block.training:
        for tensor in (states, layout.sequence_bounds, *(cos_sin[0] if cos_sin else ())):
            # `mark_dynamic` has no public equivalent.
            torch._dynamo.mark_dynamic(tensor, 0, hint_override=_TOKEN_COUNT_HINT)  # noqa: SLF001
        return run_static_block(block, states, layout, None, *cos_sin)
    outputs: Tensor = block(states, layout, output_indices, *cos_sin)
    return outputs


def _configure_dynamo() -> None:
    """Configure Dynamo for the calling thread: its settings are thread-local."""
    torch.compiler.config.recompile_limit = _RECOMPILE_LIMIT
    # DDPOptimizer splits graphs to overlap all-reduce with backward, which per-block graphs already do.
    torch._dynamo.config.optimize_ddp = False  # noqa: SLF001 (no public equivalent)


@functools.cache
def _compile_forward(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return compile_function(forward)
