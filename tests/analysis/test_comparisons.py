"""Significance tests on stored runs with simulated scores."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from experiments.benchmarks.intervals import EPOCH_COUNT
from mcbert_ray import load_results
from mcbert_ray.analysis.comparisons import ReplicaSample, adjust_p_values, count_required_seeds
from mcbert_ray.analysis.estimates import RESAMPLE_COUNT, ScoreEstimate, estimate_seed_mean
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.report.page import write_report
from mcbert_ray.sweep.queries import list_cells
from mcbert_ray.sweep.store import write_cell
from tests.analysis.run_fixtures import (
    PRETRAINED_MODEL,
    create_recorded_run,
    simulate_cell,
    store_task,
    write_simulated_trials,
)
from tests.report.console_capture import capture_summary

ROBERTA_MODEL = {"objective": "roberta"}


def store_run(directory, accuracies, model_overrides=None, row_count=4000):
    """Store one task's trials under `directory`, and return the run directory.

    `accuracies` maps each model to an accuracy per pre-training seed.
    """
    models = {
        name: ROBERTA_MODEL | {"seeds": len(seed_accuracies)} for name, seed_accuracies in accuracies.items()
    }
    models |= model_overrides or {}
    experiment = create_recorded_run(directory / "run", models, ["rte"], ["100%"], learning_rates=[1e-5])

    def get_accuracy(cell, _):
        return accuracies[cell.model][cell.pretrain_seed - models[cell.model].get("seed", 0)]

    return write_simulated_trials(experiment, get_accuracy, row_count=row_count)


def read_comparisons(run):
    return load_results(run.path).comparisons.set_index(["model", "other"])


def test_models_that_differ_only_in_seed_are_not_distinguishable(tmp_path):
    accuracies = {"a": [0.55], "b": [0.885], "c": [0.7], "d": [0.8]}
    model_overrides = {name: ROBERTA_MODEL | {"seed": seed} for seed, name in enumerate(accuracies)}
    run = store_run(tmp_path, accuracies, model_overrides)
    comparisons = read_comparisons(run)
    assert len(comparisons) == 6 and not comparisons["distinguishable"].any()
    assert comparisons[["low", "high", "p_value"]].isna().all(axis=None)
    seed_count = comparisons.loc["b", "d"]["required_pretrain_seeds"]
    assert f"at least pretrain.seeds={seed_count:.0f}" in capture_summary(run)


@pytest.mark.parametrize(
    ("first_model", "second_model", "is_distinguishable"),
    [
        (PRETRAINED_MODEL, PRETRAINED_MODEL, True),
        (ROBERTA_MODEL, PRETRAINED_MODEL, False),
        (ROBERTA_MODEL | {"seeds": 3}, PRETRAINED_MODEL, True),
        (ROBERTA_MODEL | {"seeds": 3}, ROBERTA_MODEL, True),
        (ROBERTA_MODEL | {"seeds": 3}, {"objective": "untrained"}, False),
        (ROBERTA_MODEL, {"objective": "untrained", "seeds": 3}, False),
        (ROBERTA_MODEL | {"seeds": 3}, {"objective": "untrained", "seeds": 3}, True),
    ],
)
def test_large_difference_is_distinguishable_only_with_known_variance(
    tmp_path, first_model, second_model, is_distinguishable
):
    run = store_run(
        tmp_path, {"a": [0.9, 0.91, 0.89], "b": [0.6, 0.61, 0.59]}, {"a": first_model, "b": second_model}
    )
    assert list(read_comparisons(run)["distinguishable"]) == [is_distinguishable]


def test_stable_third_model_does_not_reduce_pretraining_variance(tmp_path):
    run = store_run(tmp_path, {"a": [0.8, 0.9], "b": [0.6, 0.7], "single": [0.6], "stable": [0.75] * 8})
    comparisons = read_comparisons(run)
    assert comparisons.loc["a", "b"]["unadjusted_p_value"] > 0.05
    assert comparisons.loc["a", "single"]["unadjusted_p_value"] > 0.05


def test_p_value_matches_student_test_where_pretraining_variance_dominates(tmp_path):
    run = store_run(tmp_path, {"a": [0.9, 0.8, 0.72], "b": [0.5, 0.62, 0.7]}, row_count=20_000)
    results = load_results(run.path)
    scores = results.trials.groupby(["model", "pretrain_seed"])["score"].mean()
    t_test = stats.ttest_ind(scores["a"], scores["b"])
    [row] = results.comparisons.itertuples()
    assert row.p_value == pytest.approx(t_test.pvalue, rel=0.01)
    assert (row.low, row.high) == pytest.approx(t_test.confidence_interval(), abs=0.05)


def test_holm_correction_makes_marginal_difference_not_significant(tmp_path):
    accuracies = {"a": [0.8, 0.82, 0.84], "b": [0.74, 0.76, 0.78]}
    assert read_comparisons(store_run(tmp_path / "pair", accuracies))["distinguishable"].all()
    extra_accuracies = {"c": [0.75, 0.79, 0.83], "d": [0.76, 0.78, 0.82]}
    comparisons = read_comparisons(store_run(tmp_path / "four", accuracies | extra_accuracies))
    assert comparisons.loc["a", "b"]["high"] > comparisons.loc["a", "b"]["low"] > 0
    assert not comparisons["distinguishable"].any()
    assert comparisons["p_value"].min() == pytest.approx(6 * comparisons["unadjusted_p_value"].min())


def test_adjust_p_values_steps_down_and_skips_nan():
    adjusted_p_values = adjust_p_values([0.04, np.nan, 0.01, 0.03, 0.6])
    assert adjusted_p_values == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True)


def test_required_seed_count_matches_power_analysis():
    def create_sample(score):
        estimate = estimate_seed_mean(np.array([score, score]), np.zeros((2, RESAMPLE_COUNT)))
        return ReplicaSample("5e19", ScoreEstimate(estimate, None, 0), replica_count=1, is_healthy=True)

    def compute_power(seed_count):
        critical_value = stats.t.ppf(0.975, 2 * seed_count - 2)
        return stats.nct.sf(critical_value, 2 * seed_count - 2, 0.3 / 0.57 * np.sqrt(seed_count / 2))

    seed_count = count_required_seeds(create_sample(80.3), create_sample(80.0), alpha=0.05)
    assert compute_power(seed_count - 1) < 0.8 <= compute_power(seed_count)


@pytest.mark.parametrize("correct_count", [58, 90])
def test_tied_seeds_have_interval_over_dev_rows(tmp_path, correct_count):
    experiment = create_recorded_run(
        tmp_path / "run", {"a": PRETRAINED_MODEL, "b": PRETRAINED_MODEL}, ["rte"]
    )
    evaluator = store_task(experiment.run, "rte", row_count=90)
    predictions = np.stack([evaluator.labels ^ (np.arange(90) >= correct_count)] * 2)
    scores = tuple(evaluator.compute_score(predictions))
    for cell in list_cells(experiment):
        trials = [replace(trial, scores=scores) for trial, _ in simulate_cell(experiment, cell, evaluator)]
        write_cell(experiment.run, [(trial, predictions) for trial in trials])
    html = write_report([experiment.run]).read_bytes().decode()
    assert "±0.00" not in html and "-0.00" not in html
    expected_interval = stats.binomtest(correct_count, 90).proportion_ci(method="wilson")
    for row in load_results(experiment.run.path).scores.itertuples():
        assert (row.low, row.high) == pytest.approx(
            (100 * expected_interval.low, 100 * expected_interval.high), abs=1.5
        )


def test_negative_score_that_rounds_to_zero_has_no_sign(tmp_path):
    experiment = create_recorded_run(
        tmp_path / "run", {"a": PRETRAINED_MODEL, "b": PRETRAINED_MODEL}, ["cola"]
    )
    run = write_simulated_trials(
        experiment, transform_trial=lambda trial: replace(trial, scores=(-1e-3, -1e-3))
    )
    write_report([run])
    table_files = [Path(run.path, "report", f"by-task.{suffix}") for suffix in ("md", "tex", "csv")]
    page_text = re.sub(r"<[^>]*>", " ", Path(run.path, "report.html").read_text())
    for text in (capture_summary(run), page_text, *(file.read_text() for file in table_files)):
        assert "0.0" in text and not re.search(r"-0\.0+\b", text)


@pytest.mark.parametrize(("model_count", "seed_count"), [(2, 1), (2, 2), (2, 3), (3, 3)])
def test_identical_methods_false_positive_rate_is_at_most_five_percent(
    simulated_pool, model_count, seed_count
):
    from experiments.benchmarks.identical_models import measure_false_positive_rate

    assert measure_false_positive_rate([simulated_pool], model_count, seed_count, 200) <= 0.05


@pytest.fixture(scope="module")
def simulated_pool():
    from experiments.benchmarks.identical_models import simulate_pool

    return simulate_pool(20, SweepProtocol(epochs=EPOCH_COUNT), np.random.default_rng(0))
