"""Fine-tuning trials as generators, so that one thread can interleave trials on a GPU."""

import functools
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mcbert_ray.config.tasks import PER_TEXT_KINDS
from mcbert_ray.finetune.dataset import TaskData
from mcbert_ray.finetune.hyperparameters import FinetuneResult, Hyperparameters
from mcbert_ray.finetune.initial_weights import InitialWeights, read_initial_weights
from mcbert_ray.finetune.prediction import merge_outputs, split_into_batches
from mcbert_ray.finetune.task_model import TaskModel
from mcbert_ray.finetune.train_step import FinetuneStep
from mcbert_ray.finetune.transformers_model import TransformersTaskModel
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.metrics import Array
from mcbert_ray.training.acceleration import ENCODER_OPERATIONS, Acceleration, select_acceleration
from mcbert_ray.training.lr_schedule import get_lr_multiplier
from mcbert_ray.training.precision import select_dtype
from mcbert_ray.training.streams import StreamContext

MAX_PENDING_BATCHES = 16  # per trial: the GPU stays busy while the host captures a graph or scores an epoch
POLL_INTERVAL_SECONDS = 2e-4


class LoadedTrial(NamedTuple):
    checkpoint_directory: StoragePath
    initial_weights: InitialWeights | None  # None for a model that only Transformers can run
    task_data: TaskData
    hyperparameters: Hyperparameters

    @property
    def architecture(self) -> Architecture | None:
        """The checkpoint's architecture, with the trial's dropout."""
        architecture = self.initial_weights.architecture if self.initial_weights else None
        dropout = self.hyperparameters.dropout
        return architecture if architecture is None or dropout is None else architecture.with_dropout(dropout)


class TrialState(Enum):
    RUNNING = auto()
    BLOCKED = auto()  # until the GPU has completed more of the trial's batches


@dataclass(frozen=True)
class EpochResult:
    model: TaskModel | TransformersTaskModel  # the next epoch mutates `model` and `master_weights`
    master_weights: dict[str, Tensor]
    dev_outputs: Array  # the result of `reduce_logits` on the dev set
    weight_decay_factor: float  # the cumulative decay of an embedding row that no batch has read
    acceleration: Acceleration

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.dev_outputs).all())


@dataclass
class TrialSlot:
    """The stream and model of one running trial. `train_step` is reused while `step_key` stays the same."""

    context: StreamContext
    step_key: Hashable = None
    train_step: FinetuneStep | None = field(default=None, repr=False)

    def release_step(self) -> None:
        if self.train_step:  # a traceback may reference `train_step` until the stream has new graphs
            self.train_step.graph_runner.clear_graphs()
        self.step_key = self.train_step = None


class FineTuner:
    """Runs trials. A trial's result depends only on its checkpoint, task and hyperparameters.

    Only `load_trial` is thread-safe.
    """

    def __init__(
        self, device: torch.device | str, use_cuda_graphs: bool | None = None, use_compile: bool | None = None
    ) -> None:
        """`use_cuda_graphs` and `use_compile` default to whether `device` is a GPU."""
        self.device = torch.device(device)
        is_gpu = self.device.type == "cuda"
        self._use_cuda_graphs = is_gpu if use_cuda_graphs is None else use_cuda_graphs
        self._use_compile = is_gpu if use_compile is None else use_compile
        self._load_lock = threading.Lock()
        self._load_task = functools.lru_cache(maxsize=8)(TaskData)
        self._initial_weights_cache = weakref.WeakValueDictionary[StoragePath, InitialWeights]()
        self.idle_slots: list[TrialSlot] = []

    def load_trial(
        self,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
    ) -> LoadedTrial:
        """Return a trial with the weights in `checkpoint_directory` and the task in `encoded_directory`.

        The weights and the task are cached.
        """
        with self._load_lock:
            initial_weights = self._initial_weights_cache.get(checkpoint_directory) or read_initial_weights(
                checkpoint_directory
            )
            if initial_weights:
                self._initial_weights_cache[checkpoint_directory] = initial_weights
            return LoadedTrial(
                checkpoint_directory, initial_weights, self._load_task(encoded_directory), hyperparameters
            )

    def run_to_completion(
        self,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
    ) -> FinetuneResult:
        """Run one trial with `hyperparameters` to completion, and return its result."""
        trial = self.load_trial(checkpoint_directory, encoded_directory, hyperparameters)
        return next(wait_for_results(self.run_trial(trial)))

    def run_trial(self, trial: LoadedTrial) -> Iterator[TrialState | FinetuneResult]:
        """Yield a `TrialState` after each batch of `trial`, and finally its `FinetuneResult`.

        A trial has diverged if it ends with logits that are not finite, or with constant predictions.
        """
        start_time = time.perf_counter()
        task_data, predictions = trial.task_data, []
        for event in self.run_epochs(trial):
            if isinstance(event, EpochResult):
                last_epoch_result = event
                predictions.append(task_data.decode_predictions(event.dev_outputs))
            else:
                yield event
        is_constant = task_data.kind in PER_TEXT_KINDS and not np.ptp(predictions[-1])
        skipped_epoch_count = trial.hyperparameters.epochs - len(predictions)
        stacked_predictions = np.stack(predictions + predictions[-1:] * skipped_epoch_count)
        yield FinetuneResult(
            task_data.evaluator.compute_score(stacked_predictions).tolist(),
            stacked_predictions,
            diverged=is_constant or not last_epoch_result.is_finite,
            elapsed_seconds=time.perf_counter() - start_time,
            backend_summary=last_epoch_result.acceleration.format_summary(),
            warnings=last_epoch_result.acceleration.warnings,
        )

    def run_epochs(self, trial: LoadedTrial) -> Iterator[TrialState | EpochResult]:
        """Yield a `TrialState` after each batch of `trial`, and an `EpochResult` after each epoch.

        Training stops after the first epoch with nonfinite outputs.
        """
        dtype = select_dtype(trial.hyperparameters.precision, self.device)
        step_key = (trial.architecture, trial.task_data, dtype) if trial.initial_weights else object()
        slot = self._acquire_slot(step_key)
        try:
            train_step = slot.train_step = slot.train_step or self._build_step(trial, dtype, slot.context)
            yield from _train_epochs(train_step, trial)
        except Exception:
            slot.release_step()  # the step's state may be inconsistent
            raise
        finally:
            self.idle_slots.append(slot)

    def release_idle_steps(self) -> None:
        """Free the models and graphs of the idle slots."""
        for slot in self.idle_slots:
            slot.release_step()

    def select_acceleration(self, architecture: Architecture | None, dtype: torch.dtype) -> Acceleration:
        """Return the backends for `architecture`. None is a Transformers model, which must run eagerly.

        A Transformers model's forward pass synchronizes with the host, which rules out CUDA graphs.
        """
        if architecture is None:
            return select_acceleration([], ["adamw"], dtype, self.device, False, False)
        acceleration_flags = self._use_compile, self._use_cuda_graphs
        return select_acceleration(
            [architecture], ENCODER_OPERATIONS, dtype, self.device, *acceleration_flags
        )

    def _acquire_slot(self, step_key: Hashable) -> TrialSlot:
        """Return a slot for `step_key`. Checkpoints of one architecture share a task's `FinetuneStep`."""
        slot = next((slot for slot in self.idle_slots if slot.step_key == step_key), None)
        if slot is None:
            self.release_idle_steps()
            slot = self.idle_slots[0] if self.idle_slots else TrialSlot(StreamContext(self.device))
        self.idle_slots = [idle_slot for idle_slot in self.idle_slots if idle_slot is not slot]
        slot.step_key = step_key
        return slot

    def _build_step(self, trial: LoadedTrial, dtype: torch.dtype, context: StreamContext) -> FinetuneStep:
        architecture, task_data = trial.architecture, trial.task_data

        def build_model() -> TaskModel | TransformersTaskModel:
            if architecture is None:
                torch.manual_seed(trial.hyperparameters.seed)
                return TransformersTaskModel(
                    trial.checkpoint_directory,
                    task_data.kind,
                    task_data.logit_count,
                    dtype,
                    trial.hyperparameters.dropout,
                )
            with self.device:  # a CPU would take a second to sample weights that are then overwritten
                return TaskModel(
                    architecture, task_data.kind, task_data.logit_count, task_data.used_token_ids
                )

        return FinetuneStep(build_model, dtype, self.select_acceleration(architecture, dtype), context)


def wait_for_results[T](events: Iterator[TrialState | T]) -> Iterator[T]:
    """Yield the results among one trial's `events`, sleeping while the trial is blocked."""
    for event in events:
        if not isinstance(event, TrialState):
            yield event
        elif event is TrialState.BLOCKED:
            time.sleep(POLL_INTERVAL_SECONDS)


def _train_epochs(train_step: FinetuneStep, trial: LoadedTrial) -> Iterator[TrialState | EpochResult]:
    task_data, hyperparameters = trial.task_data, trial.hyperparameters
    train_step.reset_state(trial.initial_weights, hyperparameters)
    rng, weight_decay_factor = np.random.default_rng(hyperparameters.seed), 1.0
    embedding_depth = max(train_step.depths_from_head.values())
    embedding_decay = hyperparameters.weight_decay * hyperparameters.layer_decay**embedding_depth
    batch_start_indices = range(
        hyperparameters.batch_size, len(task_data.tokenized_train), hyperparameters.batch_size
    )
    step_count = (len(batch_start_indices) + 1) * hyperparameters.epochs
    learning_rates = _iter_learning_rates(hyperparameters, step_count)
    dev_batches = split_into_batches(
        task_data.kind, train_step.collator, task_data.tokenized_dev, task_data.logit_count
    )
    for _ in range(hyperparameters.epochs):
        for indices in np.split(rng.permutation(len(task_data.tokenized_train)), batch_start_indices):
            learning_rate = next(learning_rates)
            train_step.train_batch(task_data.collate_batch(indices, train_step.collator), learning_rate)
            weight_decay_factor *= 1 - learning_rate * embedding_decay
            yield from _limit_pending_batches(train_step.context, MAX_PENDING_BATCHES)
        batch_outputs = []
        for indices in dev_batches:
            batch_outputs.append(train_step.predict_batch(task_data.tokenized_dev, indices))
            yield from _limit_pending_batches(train_step.context, MAX_PENDING_BATCHES)
        yield from _limit_pending_batches(train_step.context, 0)
        dev_outputs = merge_outputs(task_data.kind, task_data.tokenized_dev, dev_batches, batch_outputs)
        epoch_result = EpochResult(
            train_step.model,
            train_step.optimizer.master_weights,
            dev_outputs,
            weight_decay_factor,
            train_step.acceleration,
        )
        yield epoch_result
        if not epoch_result.is_finite:
            return


def _limit_pending_batches(context: StreamContext, max_pending_count: int) -> Iterator[TrialState]:
    context.record_event()
    yield TrialState.RUNNING
    while context.count_pending_events() > max_pending_count:
        yield TrialState.BLOCKED


def _iter_learning_rates(hyperparameters: Hyperparameters, step_count: int) -> Iterator[float]:
    warmup_step_count = hyperparameters.warmup.to_warmup_steps(step_count)
    return (
        hyperparameters.learning_rate * get_lr_multiplier(step_index, warmup_step_count, step_count)
        for step_index in range(step_count)
    )
