"""A CUDA stream and random generators for each of several computations that one thread interleaves."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class StreamContext:
    """While this context is active, the default generators and the current stream are private to it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._cuda_generator = torch.Generator(device) if device.type == "cuda" else None
        self._cpu_rng_state = torch.get_rng_state()
        self._pending_events: deque[torch.cuda.Event] = deque()

    @contextmanager
    def activate_stream_and_rng(self) -> Iterator[None]:
        previous_cpu_state = torch.get_rng_state()
        torch.set_rng_state(self._cpu_rng_state)
        try:
            with self._activate_cuda_stream_and_rng():
                yield
        finally:
            self._cpu_rng_state = torch.get_rng_state()
            torch.set_rng_state(previous_cpu_state)

    def record_event(self) -> None:
        """Record a CUDA event after the kernels enqueued on `stream`. Does nothing on a CPU."""
        if self.stream is not None:
            self._pending_events.append(self.stream.record_event())

    def count_pending_events(self) -> int:
        """Return how many recorded events the GPU has not completed, without blocking."""
        while self._pending_events and self._pending_events[0].query():
            self._pending_events.popleft()
        return len(self._pending_events)

    @contextmanager
    def _activate_cuda_stream_and_rng(self) -> Iterator[None]:
        if self.stream is None or self._cuda_generator is None:
            yield
            return
        # A graph stays bound to the generator state of its capture, so states are swapped, not copied.
        default_generator = torch.cuda.default_generators[self.stream.device_index]
        previous_cuda_state = default_generator.graphsafe_get_state()
        default_generator.graphsafe_set_state(self._cuda_generator)
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            default_generator.graphsafe_set_state(previous_cuda_state)
