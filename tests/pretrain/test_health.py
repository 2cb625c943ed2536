"""Health checks during pre-training, and their effect on a search."""

import contextlib

import numpy as np
import pytest

from mcbert_ray.config.load import load_experiment
from mcbert_ray.errors import McbertError
from mcbert_ray.pipeline.run import run_pipeline
from mcbert_ray.pretrain.health import HealthCheck
from mcbert_ray.pretrain.search_results import SearchTrial, format_search_summary, write_search_trial
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.search.trial import create_trial_plan, run_search_trial
from mcbert_ray.storage.run_layout import CURVE_NAME
from tests.support import create_small_experiment, prepare_plan, train_without_ray


def create_plan(directory, objective_name, learning_rate, step_count, *overrides):
    base_overrides = f"pretrain.learning_rate={learning_rate}", f"pretrain.steps={step_count}"
    return prepare_plan(create_small_experiment(directory, objective_name), *base_overrides, *overrides)


def read_curve(plan):
    return (plan.directory / CURVE_NAME).read_record()


def test_roberta_at_unigram_loss_is_unhealthy(tmp_path):
    plan = create_plan(tmp_path, "roberta", 0.5, 60)
    with contextlib.suppress(McbertError):  # an early stop depends on the order of the loss spikes
        train_without_ray(plan)
    curve = read_curve(plan)
    assert curve["validation"][-1]["mlm"] < 0.97 * np.log(plan.setup.main.vocab_size)
    assert "and the unigram loss is" in "".join(curve["health"])


@pytest.mark.parametrize("objective_name", ["roberta", "electra", "mcbert"])
def test_collapsed_run_stops_and_rerun_raises_without_training(tmp_path, monkeypatch, objective_name):
    plan = create_plan(tmp_path, objective_name, 5, 100, "pretrain.checkpoints=[20, 100]")
    with pytest.raises(
        McbertError, match=r"model collapsed and was stopped at step [3-5]0 of 100"
    ) as initial_error:
        train_without_ray(plan)
    assert [checkpoint.is_complete() for checkpoint in plan.checkpoints] == [True, False]
    assert read_curve(plan)["latest_health"] == "collapsed"

    monkeypatch.setattr(PretrainStep, "train_batch", None)
    with pytest.raises(McbertError) as rerun_error:
        train_without_ray(plan)
    assert str(rerun_error.value) == str(initial_error.value)


@pytest.mark.parametrize(("objective_name", "learning_rate"), [("roberta", 1e-5), ("electra", 1e-2)])
def test_short_run_on_first_plateau_finishes_with_plateau_health(tmp_path, objective_name, learning_rate):
    plan = create_plan(tmp_path, objective_name, learning_rate, 60)
    train_without_ray(plan)
    assert plan.is_done and "first plateau" in "".join(read_curve(plan)["health"])
    assert read_curve(plan)["checkpoint_health"] == {"step-60": "plateau"}


def test_checkpoint_health_matches_health_at_checkpoint_step(tmp_path):
    plan = create_plan(
        tmp_path,
        "roberta",
        3e-2,
        150,
        "pretrain.recipe=fast",
        "pretrain.batch_size=32",
        "pretrain.checkpoints=[2, 150]",
    )
    train_without_ray(plan)
    assert read_curve(plan)["checkpoint_health"] == {"step-2": "plateau", "step-150": "ok"}
    assert not read_curve(plan)["health"]


def create_metrics(mlm_ratio, detection_ratio, sharpness=1):
    recall = 0.3 if detection_ratio < 0.97 else 0
    detection_metrics = {"recall": recall, "precision": 2 * recall, "replaced_share": 0.1, "blind_loss": 1}
    return {"mlm": mlm_ratio, "replaced": detection_ratio, "sharpness": sharpness} | detection_metrics


@pytest.mark.parametrize(
    ("ratios", "validation_interval", "expected_health", "is_stop_expected"),
    [
        pytest.param([(1.2, 0.6), (1, 1), (1, 1), (1, 1)], 100, "plateau", False, id="untrained controller"),
        pytest.param([(0.9, 0.6, 0.1), (0.8, 1), (0.8, 1), (0.8, 1)], 100, "plateau", False, id="tempered"),
        pytest.param([(0.8, 0.7), (0.8, 1), (0.8, 1), (0.8, 1)], 100, "collapsed", True, id="main regressed"),
        pytest.param([(0.6, 0.7), (1, 1), (1, 1), (1, 1)], 100, "collapsed", True, id="both regressed"),
        pytest.param([(1, 1), (1.5, 1), (1, 1), (1.2, 1)], 100, "collapsed", False, id="separate spikes"),
        pytest.param([(0.8, 0.7), (1.5, 1), (1.2, 1), (0.8, 0.7)], 100, "ok", False, id="recovered"),
        pytest.param([(1, 1)] * 8, 5000, "collapsed", True, id="stalled"),
        pytest.param(
            [(1.4 - 0.04 * index, 1) for index in range(8)], 5000, "plateau", False, id="slowly improving"
        ),
    ],
)
def test_health_check_separates_collapse_from_plateau(
    ratios, validation_interval, expected_health, is_stop_expected
):
    health_check = HealthCheck(
        unigram_loss=1, main_loss_name="replaced", warmup_steps=0, validation_interval=validation_interval
    )
    history = {
        validation_interval * index: create_metrics(*point_ratios)
        for index, point_ratios in enumerate(ratios, 1)
    }
    assert health_check.diagnose_step(history, max(history)).health == expected_health
    assert health_check.should_stop(history, max(history)) == is_stop_expected


def create_search_experiment(directory, learning_rates):
    settings = create_small_experiment(directory, "electra")
    prepare_plan(settings)
    search = {"choices": {"learning_rate": learning_rates}, "trials": len(learning_rates), "length": "100%"}
    settings["pretrain"] |= {"steps": 150, "recipe": "fast", "search": search}
    return load_experiment(settings)


def test_search_trial_that_collapses_reports_no_loss(tmp_path):
    experiment, reports = create_search_experiment(tmp_path, [5, 1e-2]), []
    plan = create_trial_plan(experiment, "model", {"learning_rate": 0}, "trial")
    run_search_trial(experiment, plan, "cpu", lambda *report: reports.append(report))
    assert reports[-1][:2] == (100, None) and read_curve(plan)["validation"][-1]["step"] < 150


def test_search_selects_healthy_trial_over_lower_loss_on_plateau(tmp_path):
    from mcbert_ray.search.launch import compute_objective

    experiment = create_search_experiment(tmp_path, [0.1, 0.01])
    write_search_trial(experiment, "model", 0, SearchTrial("a", {"learning_rate": 0}, 100, 15.0, True))
    write_search_trial(experiment, "model", 1, SearchTrial("b", {"learning_rate": 1}, 100, 20.0, False))
    assert create_expected_plans(experiment)[0].peak_learning_rate == 0.01
    assert compute_objective(20, False) < compute_objective(15, True) < compute_objective(None, False)


def test_search_without_healthy_trial_changes_no_setting(tmp_path):
    experiment = create_search_experiment(tmp_path, [0.1, 0.01])
    for index in range(2):
        trial = SearchTrial(str(index), {"learning_rate": index}, 100, 15.0 + index, is_on_plateau=True)
        write_search_trial(experiment, "model", index, trial)
    assert create_expected_plans(experiment)[0].settings.learning_rate is None
    assert "Raise search.length" in format_search_summary(experiment)[0]


@pytest.mark.slow
def test_pipeline_on_ray_finishes_searched_model_and_stops_collapsed_model(start_local_ray, tmp_path):
    search = {"choices": {"learning_rate": [5, 3e-2]}, "trials": 2, "length": "100%"}
    settings = create_small_experiment(tmp_path)
    settings["pretrain"] |= {"steps": 150, "batch_size": 32}
    settings["models"] = {
        "searched": {"objective": "roberta", "recipe": "fast", "search": search},
        "unstable": {"objective": "electra", "learning_rate": 5, "workers": 2},
    }
    with pytest.raises(McbertError, match=r"^unstable collapsed and was stopped"):
        run_pipeline(experiment := load_experiment(settings))
    searched_plan, unstable_plan = create_expected_plans(experiment)
    assert searched_plan.is_done and searched_plan.peak_learning_rate == 3e-2
    assert not unstable_plan.is_done and unstable_plan.resume_directory.list_files()
