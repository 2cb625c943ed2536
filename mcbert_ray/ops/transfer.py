"""Nested tuples of tensors, and their transfer to a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_tensors[T](function: Callable[[Tensor], Tensor], tree: T) -> T:
    """Return `tree` with `function` applied to each tensor. Tuple types and other leaves are preserved."""
    mapped_tree: Any = tree
    if isinstance(tree, Tensor):
        mapped_tree = function(tree)
    elif isinstance(tree, tuple):
        mapped_tree = getattr(tree, "_make", tuple)([map_tensors(function, subtree) for subtree in tree])
    return mapped_tree  # type: ignore[no-any-return]


def list_leaves(tree: object) -> list[object]:
    """Return the non-tuple elements of the nested tuple `tree`, depth first."""
    return [leaf for subtree in tree for leaf in list_leaves(subtree)] if isinstance(tree, tuple) else [tree]


def move_to_device[T](tree: T, device: torch.device) -> T:
    """Return `tree` with its CPU tensors on `device`. CUDA copies are non-blocking, from pinned memory."""
    if device.type == "cuda":
        return map_tensors(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), tree)
    return map_tensors(lambda tensor: tensor.to(device), tree)
