"""Retrains the best trial of a configuration, since a sweep stores no weights."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch

from mcbert_ray.analysis.baselines import is_constant_prediction, read_majority_predictions
from mcbert_ray.analysis.health import read_unhealthy_cells
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.checkpoints.index import find_replica_name
from mcbert_ray.errors import McbertError
from mcbert_ray.export.selection import ConfigurationTrials
from mcbert_ray.finetune.dataset import TaskData
from mcbert_ray.finetune.initial_weights import InitialWeights
from mcbert_ray.finetune.prediction import predict_outputs
from mcbert_ray.finetune.task_model import EMBEDDING_MATRIX_NAME, TaskModel
from mcbert_ray.finetune.trainer import EpochResult, FineTuner, wait_for_results
from mcbert_ray.finetune.transformers_model import TransformersTaskModel
from mcbert_ray.pretrain.health import Health
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.preflight import validate_trial_inputs
from mcbert_ray.sweep.ranking import get_rank_key
from mcbert_ray.sweep.trials import Trial
from mcbert_ray.tasks import store
from mcbert_ray.tasks.metrics import Array


@dataclass(frozen=True)
class RetrainedTrial:
    trial: Trial  # the highest-ranked trial in `configuration_trials`
    configuration_trials: ConfigurationTrials
    checkpoint_directory: StoragePath
    task_data: TaskData
    max_length: int  # in tokens
    model: TaskModel | TransformersTaskModel  # in fp32, after its best epoch
    best_epoch: int
    majority_predictions: Array
    checkpoint_health: Health

    @cached_property
    def predictions(self) -> Array:
        return self.task_data.decode_predictions(
            predict_outputs(self.model, self.task_data.tokenized_dev, self.task_data.logit_count)
        )

    @property
    def is_constant(self) -> bool:
        return is_constant_prediction(self.task_data.kind, self.predictions, self.majority_predictions)

    @property
    def majority_baseline(self) -> float:
        return float(self.task_data.evaluator.compute_score(self.majority_predictions))

    @cached_property
    def scores(self) -> dict[str, float]:
        """The dev scores by metric name, computed in fp32 as in Transformers. `score` is their mean."""
        return {
            name: float(score)
            for name, score in self.task_data.evaluator.compute_metric_scores(self.predictions).items()
        }

    @property
    def score(self) -> float:
        return sum(self.scores.values()) / len(self.scores)

    def __str__(self) -> str:
        details = [f"majority-class baseline {self.majority_baseline:z.2f}"]
        if self.is_constant:
            details.append("the same prediction for every dev row")
        if self.checkpoint_health is not Health.OK:
            details.append(f"unhealthy checkpoint: {self.checkpoint_health}")
        return f"{self.trial}, epoch {self.best_epoch}: dev score {self.score:z.2f} ({'; '.join(details)})"


def retrain_best_trial(
    stored_run: StoredRun, configuration_trials: ConfigurationTrials, progress: Progress
) -> RetrainedTrial:
    """Retrain the best of `configuration_trials`, and return the model of its best epoch.

    On the sweep's device type, retraining reproduces the trial exactly. On a different device type, the
    result is an independent run with the same hyperparameters.
    """
    trial = max(configuration_trials, key=lambda trial: get_rank_key([trial]))
    cell, hyperparameters = trial.cell, trial.settings
    replica_name = find_replica_name(stored_run.experiment, cell.model, cell.pretrain_seed)
    checkpoint_directory = stored_run.layout.get_checkpoint_directory(replica_name, cell.budget)
    validate_trial_inputs(stored_run.directory, checkpoint_directory, trial)
    encoded_directory = store.tokenize_stored_task(stored_run.directory, cell.task, checkpoint_directory)
    fine_tuner = FineTuner(
        "cuda" if stored_run.experiment.device != "cpu" and torch.cuda.is_available() else "cpu"
    )
    loaded_trial = fine_tuner.load_trial(checkpoint_directory, encoded_directory, hyperparameters)
    task_data, progress_name = loaded_trial.task_data, f"fine-tuning {cell.task}"
    best_model, best_score, best_epoch = None, -math.inf, 0
    progress.update(progress_name, 0, hyperparameters.epochs, "epochs")
    with _use_one_thread():
        for epoch, epoch_result in enumerate(wait_for_results(fine_tuner.run_epochs(loaded_trial)), 1):
            score = float(
                task_data.evaluator.compute_score(task_data.decode_predictions(epoch_result.dev_outputs))
            )
            if epoch_result.is_finite and (best_model is None or score > best_score):
                best_model = _copy_model_in_fp32(epoch_result, loaded_trial.initial_weights)
                best_score, best_epoch = score, epoch
            completed_epoch_count = epoch if epoch_result.is_finite else hyperparameters.epochs
            progress.update(progress_name, completed_epoch_count, hyperparameters.epochs, "epochs")
    if best_model is None:
        raise McbertError(f"{trial} has nonfinite dev logits after epoch 1. Lower sweep.learning_rates.")
    max_length = store.read_encoded_record(encoded_directory).limit
    majority_predictions = read_majority_predictions(stored_run.directory, cell.task, task_data.evaluator)
    health = read_unhealthy_cells(stored_run).get(cell, Health.OK)
    return RetrainedTrial(
        trial,
        configuration_trials,
        checkpoint_directory,
        task_data,
        max_length,
        best_model,
        best_epoch,
        majority_predictions,
        health,
    )


def _copy_model_in_fp32(
    epoch_result: EpochResult, initial_weights: InitialWeights | None
) -> TaskModel | TransformersTaskModel:
    if isinstance(epoch_result.model, TransformersTaskModel):
        model = copy.deepcopy(epoch_result.model)
        model.dtype = torch.float32
        return model
    assert initial_weights is not None
    return epoch_result.model.build_full_model(
        epoch_result.master_weights,
        initial_weights.weights[EMBEDDING_MATRIX_NAME] * epoch_result.weight_decay_factor,
    )


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Use 1 torch thread, as a sweep does: the thread count determines the summation order."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
