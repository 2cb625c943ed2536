"""Tests of `TrialScheduler` and `FineTuner`. CUDA streams and graph capture are tested only on a GPU."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mcbert_ray.finetune import trainer
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.finetune.scheduler import TrialScheduler
from mcbert_ray.finetune.train_step import INITIAL_LOSS_SCALE, FinetuneStep
from mcbert_ray.finetune.trainer import FineTuner
from tests.devices import (
    DEVICE,
    HAS_GPU,
    emulate_graphs_on_cpu,
    requires_gpu,
    requires_triton,
    select_triton_on_cpu,
)
from tests.finetune import tiny_models

pytestmark = pytest.mark.gpu
BASE_HYPERPARAMETERS = Hyperparameters(
    learning_rate=2e-3, batch_size=16, seed=0, epochs=2, precision="fp16", layer_decay=0.8
)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(scope="module")
def prepared_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    model_specs = {
        "bert": ("bert", {}),
        "bert-no-dropout": ("bert", NO_DROPOUT),
        "modernbert": ("modernbert", {"local_attention": 8, "mlp_dropout": 0.1, "embedding_dropout": 0.1}),
        "modernbert-no-dropout": ("modernbert", {"local_attention": 8}),
        "distilbert": ("distilbert", {}),
    }
    model_directories = {
        name: tiny_models.write_model(directory / name, family, **overrides)
        for name, (family, overrides) in model_specs.items()
    }
    return tiny_models.PreparedRun(directory, model_directories)


@pytest.fixture(autouse=True)
def emulate_graphs(monkeypatch):
    emulate_graphs_on_cpu(monkeypatch)


@pytest.fixture
def scheduler():
    with closing(TrialScheduler(FineTuner(DEVICE, use_cuda_graphs=True))) as scheduler:
        yield scheduler


@pytest.fixture
def record_logits(monkeypatch):
    """Store the logits in `FinetuneResult.predictions`, so that tests can compare them bitwise."""
    monkeypatch.setattr(trainer.TaskData, "decode_predictions", lambda self, logits: logits)
    monkeypatch.setattr(
        "mcbert_ray.tasks.metrics.TaskEvaluator.compute_score", lambda self, logits: np.zeros(len(logits))
    )


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_concurrent_trial_has_same_logits_as_isolated_trial(
    prepared_run, scheduler, record_logits, precision
):
    hyperparameters = replace(BASE_HYPERPARAMETERS, precision=precision, epochs=4)
    trial_arguments = [
        (*prepared_run.prepare_inputs("bert", "classification"), hyperparameters),
        (*prepared_run.prepare_inputs("bert", "classification"), replace(hyperparameters, seed=1)),
        (
            *prepared_run.prepare_inputs("bert", "classification"),
            replace(hyperparameters, batch_size=7, weight_decay=0.5),
        ),
        (*prepared_run.prepare_inputs("modernbert", "tagging"), hyperparameters),
        (*prepared_run.prepare_inputs("bert", "qa"), hyperparameters),
        (*prepared_run.prepare_inputs("distilbert", "regression"), hyperparameters),
    ]
    isolated_logits = [
        FineTuner(DEVICE, use_cuda_graphs=True).run_to_completion(*arguments).predictions
        for arguments in trial_arguments
    ]
    assert np.isfinite(isolated_logits[0]).all() and not np.array_equal(
        isolated_logits[0], isolated_logits[1]
    )
    for direction in (1, -1):  # the second pass reuses the first pass's graphs and weights
        diverging_future = scheduler.submit_trial(
            *trial_arguments[0][:2], replace(hyperparameters, learning_rate=1e30)
        )
        futures = [scheduler.submit_trial(*arguments) for arguments in trial_arguments[::direction]][
            ::direction
        ]
        for future, expected_logits in zip(futures, isolated_logits, strict=True):
            np.testing.assert_array_equal(future.result().predictions, expected_logits)
        assert diverging_future.result().diverged


def test_scheduler_finishes_short_trial_while_long_trial_runs(prepared_run, scheduler):
    inputs = prepared_run.prepare_inputs("bert", "classification")
    long_future, short_future = (
        scheduler.submit_trial(*inputs, replace(BASE_HYPERPARAMETERS, epochs=epoch_count))
        for epoch_count in (10_000, 1)
    )
    assert len(short_future.result().scores) == 1 and not long_future.done()


@pytest.mark.parametrize("kind", tiny_models.TASK_KINDS)
@pytest.mark.parametrize("model_name", ["bert", "modernbert"])
def test_graphs_match_eager_execution_and_are_reused_by_next_trial(prepared_run, model_name, kind):
    inputs = prepared_run.prepare_inputs(model_name, kind)
    graph_tuner, eager_tuner = fine_tuners = [FineTuner(DEVICE, use_cuda_graphs=True) for _ in range(2)]
    tiny_models.run_epochs(eager_tuner, inputs, replace(BASE_HYPERPARAMETERS, epochs=1))
    eager_step = eager_tuner.idle_slots[0].train_step  # keeps its token buckets, so that rounding is the same
    eager_step.acceleration = replace(eager_step.acceleration, uses_cuda_graphs=False)
    graph_epoch_result, eager_epoch_result = (
        tiny_models.run_epochs(fine_tuner, inputs, BASE_HYPERPARAMETERS)[-1] for fine_tuner in fine_tuners
    )
    np.testing.assert_array_equal(graph_epoch_result.dev_outputs, eager_epoch_result.dev_outputs)
    assert (
        graph_epoch_result.acceleration.warnings == ()
        and graph_epoch_result.acceleration.uses_compile == HAS_GPU
    )

    graphs = dict(graph_tuner.idle_slots[0].train_step.graph_runner.graphs)
    np.testing.assert_array_equal(
        tiny_models.run_epochs(graph_tuner, inputs, BASE_HYPERPARAMETERS)[-1].dev_outputs,
        eager_epoch_result.dev_outputs,
    )
    assert 1 < len(graphs) < 8  # fewer graphs than the 8 steps
    assert all(
        graph_tuner.idle_slots[0].train_step.graph_runner.graphs[key] is graph
        for key, graph in graphs.items()
    )


@requires_triton
@pytest.mark.parametrize(
    ("model_name", "kind"), [("bert-no-dropout", "qa"), ("modernbert-no-dropout", "tagging")]
)
def test_compiled_triton_path_matches_cpu_fp32_training(prepared_run, monkeypatch, model_name, kind):
    initialize_weights = trainer.TaskModel.initialize_weights

    def initialize_same_head(task_model, weights, master_weights):
        initialize_weights(task_model, weights, master_weights)
        for name in sorted(
            name for name in master_weights if "head" in name and master_weights[name].ndim > 1
        ):
            master_weights[name].copy_(0.1 * torch.randn(master_weights[name].shape))

    monkeypatch.setattr(trainer.TaskModel, "initialize_weights", initialize_same_head)
    monkeypatch.setattr("mcbert_ray.finetune.prediction.reduce_logits", lambda kind, logits: logits)
    inputs = prepared_run.prepare_inputs(model_name, kind)
    hyperparameters = replace(BASE_HYPERPARAMETERS, epochs=1, batch_size=20)

    def compute_fp32_logits(learning_rate):
        fp32_hyperparameters = replace(hyperparameters, precision="fp32", learning_rate=learning_rate)
        return tiny_models.run_epochs(FineTuner("cpu"), inputs, fp32_hyperparameters)[-1].dev_outputs

    initial_logits, expected_logits = (
        compute_fp32_logits(0.0),
        compute_fp32_logits(hyperparameters.learning_rate),
    )
    select_triton_on_cpu(monkeypatch)
    fine_tuner = FineTuner(DEVICE, use_cuda_graphs=True, use_compile=True)
    [epoch_result] = tiny_models.run_epochs(fine_tuner, inputs, hyperparameters)
    assert (
        epoch_result.acceleration.warnings == ()
        and epoch_result.acceleration.backends["attention"] == "triton"
    )
    assert np.linalg.norm(epoch_result.dev_outputs - expected_logits) < 0.03 * np.linalg.norm(
        expected_logits - initial_logits
    )
    assert epoch_result.model.encoder.blocks[0].qkv.weight.dtype == torch.float16

    with torch.compiler.set_stance("fail_on_recompile"):  # new token counts and tasks must not recompile
        fine_tuner.run_to_completion(
            *prepared_run.prepare_inputs(model_name, "classification"),
            replace(hyperparameters, batch_size=50),
        )


@requires_gpu
def test_logits_do_not_depend_on_first_compiled_batch(tmp_path):
    """With `hidden_size=256` and `batch_size=400`, reductions are split and can race."""
    model_directory = tiny_models.write_model(
        tmp_path / "model", "bert", hidden_size=256, intermediate_size=512
    )
    task = tiny_models.write_task(tmp_path / "task", "classification")
    (train_file := Path(task["train"])).write_text("\n".join([train_file.read_text()] * 20))
    inputs = tiny_models.PreparedRun(tmp_path, {"bert": model_directory}, tasks=[task]).prepare_inputs(
        "bert", "classification"
    )
    logits = []
    large_batch_hyperparameters = replace(BASE_HYPERPARAMETERS, batch_size=400, learning_rate=1e-4)
    for first_hyperparameters in (replace(BASE_HYPERPARAMETERS, epochs=1), large_batch_hyperparameters):
        torch.compiler.reset()
        with torch.compiler.config.patch(force_disable_caches=True):
            tiny_models.run_epochs(fine_tuner := FineTuner(DEVICE), inputs, first_hyperparameters)
        logits.append(tiny_models.run_epochs(fine_tuner, inputs, large_batch_hyperparameters)[-1].dev_outputs)
    np.testing.assert_array_equal(*logits)


def test_fp16_overflow_skips_steps_until_loss_scale_is_reduced(prepared_run, monkeypatch):
    monkeypatch.setattr("mcbert_ray.finetune.train_step.INITIAL_LOSS_SCALE", INITIAL_LOSS_SCALE * 2**18)
    fine_tuner, inputs = (
        FineTuner(DEVICE, use_cuda_graphs=True),
        prepared_run.prepare_inputs("bert", "classification"),
    )
    epoch_results = tiny_models.run_epochs(
        fine_tuner, inputs, replace(BASE_HYPERPARAMETERS, epochs=15, learning_rate=5e-3, layer_decay=1.0)
    )
    np.testing.assert_array_equal(epoch_results[0].dev_outputs, epoch_results[1].dev_outputs)
    assert fine_tuner.idle_slots[0].train_step.optimizer.get_loss_scale() < 2**22
    task_data = fine_tuner.load_trial(*inputs, BASE_HYPERPARAMETERS).task_data
    assert task_data.evaluator.compute_score(task_data.decode_predictions(epoch_results[-1].dev_outputs)) > 90


@pytest.mark.parametrize(
    ("error_type", "max_running_count"),
    [(ValueError, 0), (torch.OutOfMemoryError, 0), (torch.OutOfMemoryError, 1)],
)
def test_failing_trial_leaves_concurrent_trial_unchanged_and_is_retried_if_memory_suffices(
    prepared_run, record_logits, monkeypatch, error_type, max_running_count
):
    inputs, fine_tuner = (
        prepared_run.prepare_inputs("bert", "regression"),
        FineTuner(DEVICE, use_cuda_graphs=True),
    )
    trial_arguments = [
        (*inputs, replace(BASE_HYPERPARAMETERS, epochs=8, batch_size=batch_size)) for batch_size in (4, 60)
    ]
    expected_logits = [fine_tuner.run_to_completion(*arguments).predictions for arguments in trial_arguments]
    train_batch, injected_errors = FinetuneStep.train_batch, []

    def fail_on_large_batch(train_step, batch, learning_rate):
        if len(batch.targets) == 60 and len(scheduler._running_requests) > max_running_count:
            injected_errors.append(error_type("injected"))
            raise injected_errors[-1]
        train_batch(train_step, batch, learning_rate)

    monkeypatch.setattr(FinetuneStep, "train_batch", fail_on_large_batch)
    with closing(TrialScheduler(fine_tuner)) as scheduler:
        small_future, large_future = (scheduler.submit_trial(*arguments) for arguments in trial_arguments)
        np.testing.assert_array_equal(small_future.result().predictions, expected_logits[0])
        if max_running_count:
            np.testing.assert_array_equal(large_future.result().predictions, expected_logits[1])
        else:
            assert large_future.exception() is injected_errors[-1]
    assert injected_errors
