"""Run a function as one CUDA graph per shape of its inputs."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mcbert_ray.errors import DeviceError, get_first_line
from mcbert_ray.ops.transfer import list_leaves, move_to_device


class CapturedCall(NamedTuple):
    static_inputs: list[Tensor]
    replay_graph: Callable[[], Any]  # replays the graph and returns its outputs


class CudaGraphRunner:
    """Runs a function eagerly once per input shape to compile its kernels, then captures a CUDA graph.

    All graphs share one memory pool, so a call's outputs are valid only until the next call.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        """`stream` must not be the default stream. Runners on different streams can replay concurrently."""
        self._device, self._stream = device, stream
        self.graphs: dict[Hashable, CapturedCall] = {}
        self._memory_pool: Any = None

    def run_function[I, O](self, function: Callable[[I], O], inputs: I, key: Hashable = None) -> O:
        """Return `function(inputs)`, where `inputs` is a nested tuple of CPU tensors.

        `key` must identify any Python state other than `inputs` that `function` depends on.
        """
        if self._stream is None or (caller_stream := torch.cuda.current_stream()) == self._stream:
            return self._run_on_stream(function, inputs, key)
        self._stream.wait_stream(caller_stream)
        with torch.cuda.stream(self._stream):
            outputs = self._run_on_stream(function, inputs, key)
        caller_stream.wait_stream(self._stream)
        return outputs

    def clear_graphs(self) -> None:
        """Delete every graph. Deleting any single graph frees the stream's shared cuBLAS workspace."""
        self.graphs, self._memory_pool = {}, None

    def _run_on_stream[I, O](self, function: Callable[[I], O], inputs: I, key: Hashable) -> O:
        leaves = list_leaves(inputs)
        key = key, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if captured_call := self.graphs.get(key):
            for static_input, new_input in zip(
                captured_call.static_inputs, _list_tensors(leaves), strict=True
            ):
                static_input.copy_(
                    new_input.pin_memory() if static_input.is_cuda else new_input, non_blocking=True
                )
            outputs: O = captured_call.replay_graph()
            return outputs
        static_inputs = move_to_device(inputs, self._device)
        outputs = function(static_inputs)
        replay_graph = self._capture_graph(lambda: function(static_inputs))
        self.graphs[key] = CapturedCall(_list_tensors(list_leaves(static_inputs)), replay_graph)
        return outputs

    def _capture_graph[O](self, function: Callable[[], O]) -> Callable[[], O]:
        """Capture `function`, and return a callable that replays the graph and returns the outputs.

        `torch.cuda.graph` is not used, because it synchronizes the whole device.
        """
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        if free_bytes < total_bytes / 2:  # the allocator cannot release its cache during a capture
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with _capture_into_graph(graph, self._memory_pool):
            outputs = function()
        self._memory_pool = graph.pool()

        def replay_graph() -> O:
            graph.replay()
            return outputs

        return replay_graph


@contextmanager
def _capture_into_graph(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    was_gc_enabled = gc.isenabled()
    gc.disable()  # garbage-collecting another graph would invalidate the capture
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError as error:  # the generator and the allocator may still be in capture mode
                raise DeviceError(
                    f"CUDA graph capture failed: {get_first_line(error.__context__ or error)}"
                ) from error
    finally:
        if was_gc_enabled:
            gc.enable()


def _list_tensors(leaves: list[object]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
