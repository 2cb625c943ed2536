"""A model's outputs for a set of examples: its logits, reduced to at most two columns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mcbert_ray.config.tasks import PER_TEXT_KINDS, TaskKind
from mcbert_ray.finetune.collator import BatchCollator
from mcbert_ray.finetune.task_model import TaskModel
from mcbert_ray.finetune.transformers_model import TransformersTaskModel
from mcbert_ray.ops.transfer import move_to_device
from mcbert_ray.tasks.metrics import Array
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples

MAX_LOGITS_PER_BATCH = 2**25


def predict_outputs(
    model: TaskModel | TransformersTaskModel, examples: TokenizedExamples, logit_count: int
) -> Array:
    """Return the outputs [row_count, 1 or 2] of `model` on `examples`.

    There is a row per example or, for tagging and qa, per token.
    """
    collator = BatchCollator.from_device(
        next(model.parameters()).device, isinstance(model, TransformersTaskModel)
    )
    batches = split_into_batches(model.kind, collator, examples, logit_count)
    batch_outputs = [predict_batch(model, collator, examples, indices).cpu() for indices in batches]
    return merge_outputs(model.kind, examples, batches, batch_outputs)


def split_into_batches(
    kind: TaskKind, collator: BatchCollator, examples: TokenizedExamples, logit_count: int
) -> list[Array]:
    """Return each batch's indices into `examples`. A larger `logit_count` yields smaller batches."""
    min_tokens_per_row = max(1, int(examples.lengths.min())) if kind in PER_TEXT_KINDS else 1
    max_token_count = min(
        collator.max_prediction_tokens, MAX_LOGITS_PER_BATCH // logit_count * min_tokens_per_row
    )
    return collator._replace(max_prediction_tokens=max_token_count).split_for_prediction(examples)


@torch.no_grad()
def predict_batch(
    model: TaskModel | TransformersTaskModel,
    collator: BatchCollator,
    examples: TokenizedExamples,
    indices: Array,
) -> Tensor:
    """Return the outputs [row_count, 1 or 2] of `examples` at `indices`, unpadded, on the model's device."""
    tokens = move_to_device(collator.collate_tokens(examples, indices), next(model.parameters()).device)
    logits: Tensor = model.eval()(tokens)
    row_count = len(indices) if model.kind in PER_TEXT_KINDS else examples.lengths[indices].sum()
    return reduce_logits(model.kind, logits[:row_count])


def reduce_logits(kind: TaskKind, logits: Tensor) -> Tensor:
    """Return the outputs for fp32 `logits` [row_count, logit_count], without synchronizing with the host.

    For regression and qa, return `logits`. Otherwise return [row_count, 2]: the maximum logit, or NaN if any
    logit is not finite, and the argmax class index, which fp32 represents exactly.
    """
    if kind in ("regression", "qa"):
        return logits
    max_logits, class_indices = logits.max(-1)
    is_finite = max_logits.isfinite() & logits.amin(-1).isfinite()
    return torch.stack([max_logits.masked_fill(~is_finite, torch.nan), class_indices.float()], -1)


def merge_outputs(
    kind: TaskKind, examples: TokenizedExamples, batches: Sequence[Array], batch_outputs: list[Tensor]
) -> Array:
    """Return the CPU `batch_outputs` of `batches`, concatenated in the order of `examples`."""
    example_indices = np.concatenate(batches)
    merged_outputs: Array = torch.cat(batch_outputs).numpy()[
        np.argsort(example_indices if kind in PER_TEXT_KINDS else examples.get_token_indices(example_indices))
    ]
    return merged_outputs
