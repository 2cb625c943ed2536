"""A tokenized task in memory: builds training batches, and decodes dev outputs to predictions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mcbert_ray.finetune.collator import BatchCollator
from mcbert_ray.model.tokens import PackedTokens
from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks import question_answering, store, tagging
from mcbert_ray.tasks.metrics import Array

CONSTANT_TOLERANCE = 1e-5  # relative to the labels' scale; a smaller range is rounding noise


class FinetuneBatch(NamedTuple):
    tokens: PackedTokens
    targets: Tensor
    max_length: int  # the training set's maximum token count, so that no shape depends on the batch


class TaskData:
    """The train and dev sets in `encoded_directory`, with the task's record and evaluator."""

    def __init__(self, encoded_directory: StoragePath) -> None:
        run, task_name = store.get_run_and_task_name(encoded_directory)
        self.record = store.read_task_record(run, task_name)
        self.kind = self.record.kind
        self.evaluator = store.read_evaluator(run, task_name)
        self.dev_examples = store.read_examples(run, task_name, "dev")
        self.tokenized_train, self.tokenized_dev = (
            store.read_tokenized_examples(encoded_directory, split) for split in store.SPLIT_NAMES
        )
        self._max_length = int(self.tokenized_train.lengths.max())
        self.logit_count = {"regression": 1, "qa": 2}.get(self.kind, len(self.evaluator.classes))
        self.used_token_ids = torch.from_numpy(
            np.flatnonzero(np.bincount(np.r_[self.tokenized_train.ids, self.tokenized_dev.ids]))
        )

    def collate_batch(self, indices: Array, collator: BatchCollator) -> FinetuneBatch:
        """Return the training examples at `indices` as CPU tensors."""
        tokens = collator.collate_tokens(self.tokenized_train, indices)
        if self.kind == "tagging":
            targets = self.tokenized_train.targets[self.tokenized_train.get_token_indices(indices)]
            targets = np.pad(targets, (0, len(tokens.ids) - len(targets)), constant_values=IGNORE_INDEX)
        elif self.kind == "regression":
            targets = (
                (self.tokenized_train.targets[indices] - self.record.offset) / self.record.scale
            ).astype("f4")
        else:
            targets = self.tokenized_train.targets[indices]
        return FinetuneBatch(tokens, torch.from_numpy(targets), self._max_length)

    def decode_predictions(self, dev_outputs: Array) -> Array:
        """Return the predictions for `TaskEvaluator.compute_score`. `dev_outputs` is from `reduce_logits`."""
        if not np.isfinite(dev_outputs).all():
            dev_outputs = np.zeros_like(dev_outputs)
        if self.kind == "qa":
            return question_answering.score_answers(dev_outputs, self.tokenized_dev, self.dev_examples)
        if self.kind == "regression":
            is_constant = np.ptp(dev_outputs) <= CONSTANT_TOLERANCE
            standardized_predictions = (
                np.full(len(dev_outputs), dev_outputs[0, 0]) if is_constant else dev_outputs[:, 0]
            )
            predictions: Array = standardized_predictions * self.record.scale + self.record.offset
            return predictions
        class_indices = dev_outputs[:, 1].astype(np.min_scalar_type(self.logit_count))
        if self.kind == "tagging":
            return tagging.count_entities(
                class_indices, self.tokenized_dev, self.dev_examples, self.evaluator.classes
            )
        return class_indices
