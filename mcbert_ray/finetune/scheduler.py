"""Runs the trials of several callers concurrently on one device, from one thread."""

import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch

from mcbert_ray.errors import DeviceError, get_first_line, is_out_of_memory
from mcbert_ray.finetune.hyperparameters import FinetuneResult, Hyperparameters
from mcbert_ray.finetune.trainer import POLL_INTERVAL_SECONDS, FineTuner, LoadedTrial, TrialState
from mcbert_ray.storage.path import StoragePath

MAX_CONCURRENT_TRIALS = 24  # PyTorch has 32 distinct streams per device


class TrialRequest(NamedTuple):
    loaded_trial: LoadedTrial
    future: Future[FinetuneResult]

    @property
    def memory_key(self) -> Hashable:
        """The checkpoint, task and batch size. Trials with the same key need about the same memory."""
        loaded_trial = self.loaded_trial
        return (
            loaded_trial.checkpoint_directory,
            loaded_trial.task_data.record.name,
            loaded_trial.hyperparameters.batch_size,
        )


class TrialScheduler:
    """Advances trials round-robin. A trial that runs out of memory restarts at a lower concurrency."""

    def __init__(self, fine_tuner: FineTuner) -> None:
        self._fine_tuner = fine_tuner
        self._requests: queue.SimpleQueue[TrialRequest | None] = queue.SimpleQueue()
        self._queued_requests: deque[TrialRequest] = deque()
        self._running_requests: dict[Iterator[TrialState | FinetuneResult], TrialRequest] = {}
        self._concurrency_limits: dict[Hashable, int] = {}  # by memory key
        self._thread = threading.Thread(target=self._run_trials, daemon=True)
        self._thread.start()

    def submit_trial(
        self,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
    ) -> Future[FinetuneResult]:
        """Enqueue a trial with `hyperparameters`, and return the future of its result.

        The calling thread reads `checkpoint_directory` and `encoded_directory`, so that the running trials
        are not blocked.
        """
        request = TrialRequest(
            self._fine_tuner.load_trial(checkpoint_directory, encoded_directory, hyperparameters), Future()
        )
        self._requests.put(request)
        return request.future

    def run_to_completion(
        self,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
    ) -> FinetuneResult:
        """Call `submit_trial`, block until the trial completes, and return the trial's result."""
        return self.submit_trial(checkpoint_directory, encoded_directory, hyperparameters).result()

    def close(self) -> None:
        """Stop the scheduler thread. Unfinished trials never complete."""
        self._requests.put(None)
        self._thread.join()

    def _run_trials(self) -> None:
        while self._receive_requests():
            while self._queued_requests and self._can_start_trial(self._queued_requests[0]):
                request = self._queued_requests.popleft()
                self._running_requests[self._fine_tuner.run_trial(request.loaded_trial)] = request
            states = [self._advance_trial(events) for events in list(self._running_requests)]
            if all(state is TrialState.BLOCKED for state in states):
                time.sleep(POLL_INTERVAL_SECONDS)

    def _can_start_trial(self, new_request: TrialRequest) -> bool:
        memory_keys = (request.memory_key for request in (new_request, *self._running_requests.values()))
        concurrency_limit = min(
            self._concurrency_limits.get(key, MAX_CONCURRENT_TRIALS) for key in memory_keys
        )
        return len(self._running_requests) < concurrency_limit

    def _receive_requests(self) -> bool:
        """Dequeue new requests, blocking if there is no other work. Return False after `close`."""
        while not (self._requests.empty() and (self._running_requests or self._queued_requests)):
            if (request := self._requests.get()) is None:
                return False
            self._queued_requests.append(request)
        return True

    def _advance_trial(self, events: Iterator[TrialState | FinetuneResult]) -> TrialState | None:
        try:
            event = next(events)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # frees the trial's tensors and graphs now
            self._handle_failure(self._running_requests.pop(events), error)
            return None
        if isinstance(event, TrialState):
            return event
        self._running_requests.pop(events).future.set_result(event)
        return None

    def _handle_failure(self, request: TrialRequest, error: Exception) -> None:
        if is_out_of_memory(error) and not isinstance(error, DeviceError):
            self._fine_tuner.release_idle_steps()
            if self._concurrency_limits.get(request.memory_key) != 1:
                self._concurrency_limits[request.memory_key] = max(1, len(self._running_requests))
                self._queued_requests.appendleft(request)
                return
        request.future.set_exception(
            error if self._is_device_usable() else DeviceError(get_first_line(error))
        )

    def _is_device_usable(self) -> bool:
        try:
            if self._fine_tuner.device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True
