"""Unhealthy models and majority-class baselines in the results, on stored runs with simulated scores."""

import re
from dataclasses import replace

import numpy as np
import pytest

from mcbert_ray import load_results
from mcbert_ray.analysis.result_files import write_results
from mcbert_ray.report.page import write_report
from mcbert_ray.sweep.store import write_cell
from mcbert_ray.sweep.trials import SweepCell
from tests.analysis.run_fixtures import (
    PAPER_MODELS,
    PRETRAINED_MODEL,
    create_recorded_run,
    simulate_cell,
    store_task,
    write_curve,
    write_simulated_trials,
)
from tests.report.console_capture import capture_summary

ACCURACY_BY_MODEL = {"roberta": 0.7, "electra": 0.8, "mcbert": 0.9}


def get_accuracy(cell, _):
    return ACCURACY_BY_MODEL[cell.model]


def list_bold_models(run):
    write_report([run])
    lines = (run / "report/by-task.tex").read_bytes().decode().splitlines()
    return [tuple(line.split(" & ")[:2]) for line in lines if r"\textbf" in line]


@pytest.fixture
def run(tmp_path):
    experiment = create_recorded_run(
        tmp_path / "run", tasks=["rte"], pretrain={"seeds": 3}, learning_rates=[1e-5]
    )
    return write_simulated_trials(experiment, get_accuracy, row_count=1000)


def test_model_with_collapsed_replica_never_ranks_first(run):
    write_results(run)
    assert re.search(r"mcbert scores \S+ above electra", capture_summary(run))
    write_curve(run, "mcbert.seed1", health=["mcbert.seed1 has collapsed"])

    assert list_bold_models(run) == [("2.5e19", "electra"), ("5e19", "electra")]
    assert re.search(r"electra scores \S+ above roberta", capture_summary(run))
    assert "mcbert scores" not in capture_summary(run)
    results = load_results(run.path)
    assert list(results.scores["health"]) == ["ok"] * 4 + ["collapsed"] * 2
    assert list(results.comparisons["distinguishable"]) == list(results.comparisons["other"] != "mcbert")
    for suffix in ("tex", "md"):
        table_text = (run / f"report/by-task.{suffix}").read_bytes().decode()
        assert (
            f"{results.scores['score'].iloc[-1]:.2f}!" in table_text and "! = unhealthy model" in table_text
        )
    assert (run / "report/by-task.csv").read_bytes().count(b",RTE\n") == 2


def test_early_checkpoint_on_plateau_does_not_affect_later_checkpoint(run):
    write_curve(run, "mcbert", checkpoint_health={"2.5e19": "plateau", "5e19": "ok"})
    assert list_bold_models(run) == [("2.5e19", "electra"), ("5e19", "mcbert")]
    assert "On the first plateau of pre-training: mcbert at 2.5e19" in capture_summary(run)


def test_pretrained_model_ignores_curve_of_former_model_with_same_name(tmp_path):
    run = write_simulated_trials(create_recorded_run(tmp_path / "run", {"bert": PRETRAINED_MODEL}, ["rte"]))
    write_curve(run, "bert", health=["bert has collapsed"])
    assert list(load_results(run.path).scores["health"]) == ["ok"]


def test_constant_predictor_never_ranks_first_but_task_mean_stays_healthy(tmp_path):
    models = {name: PAPER_MODELS[name] for name in ("roberta", "mcbert")}
    experiment = create_recorded_run(tmp_path / "run", models, ["mrpc", "rte"], ["100%"])
    run = write_simulated_trials(experiment, lambda cell, _: 0.55 if cell.model == "roberta" else 0.9)
    evaluator, cell = store_task(run, "mrpc"), SweepCell("mcbert", 0, "5e19", "mrpc")
    constant_predictions = np.ones((2, evaluator.row_count), np.uint8)
    trials = [trial for trial, _ in simulate_cell(experiment, cell, evaluator)]
    scores = tuple(evaluator.compute_score(constant_predictions))
    write_cell(run, [(replace(trial, scores=scores), constant_predictions) for trial in trials])

    results = load_results(run.path)
    assert results.scores.query("task == 'mrpc'")["score"].is_monotonic_increasing
    write_report([run])
    assert re.search(r"mcbert & [\d.]+! & \\textbf", (run / "report/by-task.tex").read_bytes().decode())
    assert list(results.scores["health"]) == ["ok", "ok", "constant", "ok"]
    assert list(results.means["health"]) == ["ok", "ok"]


def test_summary_shows_majority_baseline_for_every_task_kind(tmp_path):
    tasks = ["mrpc", "rte", "cola", "stsb", "entities", "questions"]
    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", {"mcbert": PAPER_MODELS["mcbert"]}, tasks, ["100%"])
    )
    [line] = [line for line in capture_summary(run).splitlines() if "majority class" in line]
    positive_fraction = store_task(run, "rte").labels.mean()
    accuracy = 100 * max(positive_fraction, 1 - positive_fraction)
    f1 = 200 * positive_fraction / (1 + positive_fraction) * (positive_fraction > 0.5)
    expected_baselines = [(accuracy + f1) / 2, accuracy, 0, 0, 0, 25]
    assert list(map(float, line.split()[3:])) == pytest.approx(
        [*expected_baselines, np.mean(expected_baselines)], abs=0.005
    )
    assert list(load_results(run.path).scores["majority_baseline"]) == pytest.approx(expected_baselines)
