"""Prediction and scoring need memory and time linear in the row count, for any class count."""

import json
import time
import tracemalloc

import numpy as np
import pytest
import torch

from mcbert_ray.finetune import prediction
from mcbert_ray.finetune.collator import BatchCollator
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.tasks.metrics import TaskEvaluator
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples
from tests.finetune import tiny_models

CLASS_COUNT = 100_000
BASE_HYPERPARAMETERS = Hyperparameters(learning_rate=1e-3, batch_size=500, seed=0, epochs=1, precision="fp32")


@pytest.mark.parametrize("metric", ["macro_f1", "matthews"])
def test_metric_of_100000_classes_takes_under_a_second(metric):
    labels = np.arange(CLASS_COUNT)
    predictions = np.where(labels % 2, labels, (labels + 2) % CLASS_COUNT).astype(np.uint32)
    evaluator = TaskEvaluator("classification", (metric,), labels, tuple(map(str, labels)))
    start_time = time.process_time()
    scores = (
        evaluator.compute_score(predictions),
        *evaluator.compute_score(predictions, np.full((2, CLASS_COUNT), 2)),
    )
    assert time.process_time() - start_time < 1
    expected_score = {"macro_f1": 50, "matthews": 100 * (CLASS_COUNT / 2 - 1) / (CLASS_COUNT - 1)}[metric]
    assert scores == pytest.approx([expected_score] * 3)


def test_trial_with_many_classes_allocates_no_row_by_class_array(tmp_path):
    row_count = 2000
    rows = (
        json.dumps({"text": tiny_models.NEUTRAL_WORDS[row_index % 5], "label": row_index})
        for row_index in range(row_count)
    )
    (file := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {"name": "task", "train": str(file), "dev": str(file), "kind": "classification"}
    prepared_run = tiny_models.PreparedRun(
        tmp_path, {"bert": tiny_models.write_model(tmp_path / "bert", "bert")}, tasks=[task]
    )
    inputs, fine_tuner = prepared_run.prepare_inputs("bert", "task"), FineTuner("cpu")
    fine_tuner.run_to_completion(*inputs, BASE_HYPERPARAMETERS)  # imports and caches are not measured
    tracemalloc.start()  # also traces NumPy's allocations
    try:
        finetune_result = fine_tuner.run_to_completion(*inputs, BASE_HYPERPARAMETERS)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert finetune_result.predictions.shape == (1, row_count)
    assert peak_bytes < row_count**2 * 4 / 10


@pytest.mark.parametrize("kind", ["classification", "tagging"])
def test_batches_have_bounded_logits_and_cover_every_text(kind):
    lengths = np.random.default_rng(0).integers(3, 10, 10_000)
    examples = TokenizedExamples(lengths, *[np.zeros(0)] * 5)
    collator = BatchCollator.from_device(torch.device("cuda"), is_transformers=False)
    batches = prediction.split_into_batches(kind, collator, examples, CLASS_COUNT)
    row_counts = [lengths[batch].sum() if kind == "tagging" else len(batch) for batch in batches]
    assert (max(row_counts) - lengths.max()) * CLASS_COUNT <= prediction.MAX_LOGITS_PER_BATCH
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))


def test_reduced_logits_have_first_argmax_class_and_mark_nonfinite_rows():
    logits = torch.zeros(5, CLASS_COUNT)
    logits[1, -1], logits[2, 7], logits[3, 7], logits[4, 7] = 2, torch.nan, torch.inf, -torch.inf
    outputs = prediction.reduce_logits("classification", logits)
    assert outputs[:2].tolist() == [[0, 0], [2, CLASS_COUNT - 1]]
    assert outputs[2:, 0].isnan().all()


def test_reduce_logits_does_not_synchronize_with_host():
    """A meta tensor has no values, so any operation that would synchronize with a GPU raises."""
    assert prediction.reduce_logits("tagging", torch.empty(5, CLASS_COUNT, device="meta")).shape == (5, 2)
