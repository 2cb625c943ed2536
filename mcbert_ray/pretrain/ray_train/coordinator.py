"""The actor through which the driver, the Ray Train controllers and the workers communicate.

`ray.train.report` is a barrier, so it cannot send progress updates. The actor's process imports only this
module and a few small dependencies, so that the actor starts before the first worker.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import ray
from ray.actor import ActorProxy

from mcbert_ray.pretrain.callback import TrainerControl, TrainingStatus

NODE_ID_LABEL = "ray.io/node-id"
MAX_FAILURE_COUNT = 3
MAX_STARTUP_FAILURE_COUNT = 8  # connection errors before the first step, as when several nodes are lost


class WorkerFailure(NamedTuple):
    rank: int
    message: str
    is_fatal: bool  # an error in the user's input, which no retry can fix
    is_connection_error: bool  # possibly caused by a peer worker's failure
    has_trained: bool  # whether the worker finished a step since it started


class ReplicaUpdate(NamedTuple):
    status: TrainingStatus | None
    retryable_error: str | None  # `pop_update` returns each error once
    fatal_error: str | None


@dataclass
class _ReplicaState:
    status: TrainingStatus | None = None
    is_save_requested: bool = False
    last_save_request_id: int | None = None
    retryable_error: str | None = None
    fatal_error: str | None = None
    failure_counts: Counter[int] = field(default_factory=Counter)  # by rank


class TrainingCoordinator:
    """Holds the state of every replica of one pre-training stage, by replica name."""

    def __init__(self) -> None:
        self._replicas: defaultdict[str, _ReplicaState] = defaultdict(_ReplicaState)
        self._is_stop_requested = False

    @ray.method
    def request_stop(self) -> None:
        """Make every replica save and stop at its next sync step."""
        self._is_stop_requested = True

    @ray.method
    def request_save(self, replica_name: str, request_id: int) -> None:
        """Request one save per `request_id`, so that a caller can repeat the call after an actor restart."""
        replica = self._replicas[replica_name]
        replica.is_save_requested |= request_id != replica.last_save_request_id
        replica.last_save_request_id = request_id

    @ray.method
    def should_start(self, replica_name: str) -> bool:
        """Return whether workers that have just been started or restarted should train."""
        return not (self._is_stop_requested or self._replicas[replica_name].fatal_error)

    @ray.method
    def pop_control(self, replica_name: str) -> TrainerControl:
        """Return the pending save and stop requests of `replica_name`, and clear the save request."""
        replica = self._replicas[replica_name]
        should_save, replica.is_save_requested = replica.is_save_requested, False
        return TrainerControl(should_save, self._is_stop_requested)

    @ray.method
    def set_status(self, replica_name: str, status: TrainingStatus) -> None:
        self._replicas[replica_name].status = status

    @ray.method
    def get_status(self, replica_name: str) -> TrainingStatus | None:
        return self._replicas[replica_name].status

    @ray.method
    def pop_update(self, replica_name: str) -> ReplicaUpdate:
        """Return the replica's status and errors, and clear the retryable error."""
        replica = self._replicas[replica_name]
        retryable_error, replica.retryable_error = replica.retryable_error, None
        return ReplicaUpdate(replica.status, retryable_error, replica.fatal_error)

    @ray.method
    def record_failure(self, replica_name: str, failure: WorkerFailure) -> None:
        """Record `failure` as retryable, or as fatal if it is invalid input or reaches the failure limit."""
        replica = self._replicas[replica_name]
        is_lost_peer = failure.is_connection_error and failure.has_trained
        failure_count = 0 if is_lost_peer else replica.failure_counts[failure.rank] + 1
        replica.failure_counts[failure.rank] = failure_count
        if failure.is_fatal:
            replica.fatal_error = failure.message
        elif failure_count >= (
            MAX_STARTUP_FAILURE_COUNT if failure.is_connection_error else MAX_FAILURE_COUNT
        ):
            replica.fatal_error = (
                f"pre-training {replica_name} failed {failure_count} times; "
                f"the last error was {failure.message}"
            )
        else:
            replica.retryable_error = f"pre-training {replica_name} restarts after {failure.message}"


type CoordinatorHandle = ActorProxy[TrainingCoordinator]


def start_coordinator() -> CoordinatorHandle:
    """Start a coordinator on the driver's node, and return its handle without blocking.

    The actor exits when its last handle is deleted. Ray restarts the actor if its process dies: callers
    repeat their requests, and workers resend their status.
    """
    actor_class = ray.remote(TrainingCoordinator).options(
        num_cpus=0,
        label_selector={NODE_ID_LABEL: ray.get_runtime_context().get_node_id()},
        max_restarts=-1,
        max_task_retries=-1,
    )
    return actor_class.remote()
