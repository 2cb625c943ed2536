import csv
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from mcbert_ray.analysis.dataframes import COLUMNS_BY_TABLE_NAME
from mcbert_ray.analysis.result_files import write_results
from mcbert_ray.analysis.results import load_results
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath
from tests.analysis.run_fixtures import (
    ELECTRA_AND_MCBERT,
    PRETRAINED_MODEL,
    create_recorded_run,
    simulate_accuracy,
    write_simulated_trials,
)
from tests.report.console_capture import capture_summary

BASELINE_MODELS = {"scratch": {"objective": "untrained"}, "bert": PRETRAINED_MODEL}


def read_csv_rows(run, file_name):
    with Path(run.path, file_name).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def glue_run(tmp_path_factory):
    run = write_simulated_trials(
        create_recorded_run(tmp_path_factory.mktemp("runs") / "glue", ELECTRA_AND_MCBERT | BASELINE_MODELS)
    )
    write_results(run)
    return run


def test_csv_files_start_with_documented_columns(glue_run):
    trials, scores = read_csv_rows(glue_run, "trials.csv"), read_csv_rows(glue_run, "scores.csv")
    assert list(trials[0])[:7] == ["model", "flops", "task", "learning_rate", "batch_size", "seed", "score"]
    assert ",".join(list(scores[0])[:8]) == "model,flops,task,score,low,high,learning_rate,batch_size"
    assert (len(trials), len(scores)) == (6 * 8 * 12, 6 * 8)
    baselines = {(row["model"], row["budget"]) for row in scores if float(row["flops"]) == 0}
    assert baselines == {("scratch", "untrained"), ("bert", "published")}


def test_score_is_mean_of_best_configuration_with_t_interval(glue_run):
    results = load_results(glue_run)
    for row in results.scores.itertuples():
        trials = results.trials.query("model == @row.model and budget == @row.budget and task == @row.task")
        means = trials.groupby("learning_rate")["score"].mean()
        best_trials = trials[trials["winner"]]
        assert row.score == pytest.approx(means.max()) == means[row.learning_rate]
        assert set(best_trials["learning_rate"]) == {row.learning_rate}
        if best_trials["score"].nunique() > 1:
            assert (row.seed_low, row.seed_high) == pytest.approx(
                stats.ttest_1samp(best_trials["score"], 0).confidence_interval()
            )
        assert row.low < row.seed_low and row.high > row.seed_high
        assert row.rate_at_edge == (row.learning_rate != 2e-5)


def test_baselines_are_compared_with_every_budget(glue_run):
    comparisons = load_results(glue_run).comparisons.query("task == 'GLUE mean'")
    pairs = set(zip(comparisons["model"], comparisons["budget"], comparisons["other"], strict=True))
    budgets = ("2.5e19", "5e19")
    assert pairs == {
        *(("electra", budget, "mcbert") for budget in budgets),
        *(
            (model, budget, baseline_model)
            for model in ELECTRA_AND_MCBERT
            for budget in budgets
            for baseline_model in BASELINE_MODELS
        ),
        ("scratch", "untrained", "bert"),
    }
    assert (comparisons.query("other == 'scratch'")["difference"] > 0).all()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_console_summary_shows_untruncated_scores_and_significance(glue_run, is_terminal):
    text, results = capture_summary(glue_run, force_terminal=is_terminal), load_results(glue_run)
    assert all(f"{score:.2f}" in text for score in [*results.scores["score"], *results.means["score"]])
    assert all(word in text for word in ("CoLA", "GLUE", "semantic", "syntactic", "One pre-training seed"))
    assert re.search("above scratch: too few seeds to test$", text, re.MULTILINE)


def test_failed_trials_are_reported_and_not_scored(tmp_path):
    def inject_failure(trial):
        should_fail = trial.cell.model == "electra" or trial.settings.learning_rate == 2e-5
        return replace(trial, status="failed", scores=(), error="out of memory") if should_fail else trial

    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"], ["100%"]),
        transform_trial=inject_failure,
    )
    results = load_results(run)
    failed_trials = results.trials.query("status == 'failed'")
    assert len(failed_trials) == 16 and failed_trials["score"].isna().all()
    assert set(failed_trials["error"]) == {"out of memory"}
    electra_row, mcbert_row = results.scores.itertuples()
    assert pd.isna(electra_row.score) and (electra_row.runs, electra_row.failed) == (0, 12)
    assert mcbert_row.learning_rate != 2e-5
    assert (mcbert_row.runs, mcbert_row.failed, mcbert_row.complete) == (8, 4, False)
    assert results.comparisons.empty
    assert re.search("electra +failed", capture_summary(run)) and "16 trials failed" in capture_summary(run)


def test_single_seed_yields_no_interval_and_no_significance_test(tmp_path):
    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT | BASELINE_MODELS, ["rte", "cola"], seeds=1)
    )
    results = load_results(run)
    for frame in (results.scores, results.means, results.comparisons):
        assert frame[["low", "high"]].isna().all(axis=None)
    assert results.scores["selection_free"].isna().all() and not results.comparisons["distinguishable"].any()
    assert "too few seeds to test" in capture_summary(run)


def test_outlier_pretraining_seed_is_not_distinguishable(tmp_path):
    def simulate_outlier_accuracy(cell, hyperparameters):
        offset = 0.08 * (cell.model == "mcbert" and cell.pretrain_seed == 0)
        return simulate_accuracy(replace(cell, model="same"), hyperparameters) + offset

    def compare_overall_means(seed_count):
        experiment = create_recorded_run(
            tmp_path / str(seed_count),
            ELECTRA_AND_MCBERT,
            ["rte", "qnli"],
            ["100%"],
            pretrain={"seeds": seed_count},
        )
        run = write_simulated_trials(experiment, simulate_outlier_accuracy, row_count=1000)
        assert ("One pre-training seed" in capture_summary(run)) == (seed_count == 1)
        return load_results(run).comparisons.query("task == 'overall mean'").iloc[0]

    assert not compare_overall_means(1)["distinguishable"]
    assert not compare_overall_means(3)["distinguishable"]


def test_csv_escapes_formula_names_and_load_results_unescapes_names(tmp_path):
    model_names = ["=1+1", "'quoted", "@a", "-1", "NA", "007", ' +x,"y"', "[bold]x", "模型"]
    run = write_simulated_trials(
        create_recorded_run(
            tmp_path / "run", dict.fromkeys(model_names, ELECTRA_AND_MCBERT["mcbert"]), ["=2", "None"]
        )
    )
    write_results(run)
    for file_name in ("trials.csv", "scores.csv", "means.csv", "comparisons.csv"):
        texts = [
            row.get(column, "x")
            for row in read_csv_rows(run, file_name)
            for column in ("model", "other", "task")
        ]
        assert not [text for text in texts if text.lstrip()[0] in "=+-@"]
    scores = load_results(run).scores
    assert list(scores["model"].unique()) == model_names and list(scores["task"].unique()) == ["=2", "None"]
    assert all(name in capture_summary(run) for name in model_names)


def test_write_results_rewrites_only_after_trials_or_files_change(tmp_path):
    experiment = create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"])
    run = write_simulated_trials(
        experiment, transform_trial=lambda trial: trial if trial.settings.seed < 2 else None
    )
    scores_file = tmp_path / "run/scores.csv"
    write_results(run)
    expected_content, mtime_ns = scores_file.read_bytes(), scores_file.stat().st_mtime_ns
    write_results(run)
    assert scores_file.stat().st_mtime_ns == mtime_ns and "Incomplete" in capture_summary(run)
    scores_file.write_text("saved;by;a;spreadsheet")
    assert list(load_results(run).scores["seeds"]) == [2] * 4
    write_results(run)
    assert scores_file.read_bytes() == expected_content
    write_simulated_trials(experiment)
    assert list(load_results(run).scores["seeds"]) == [4] * 4


def test_load_results_on_copied_run_does_not_import_torch_ray_matplotlib_or_jinja(glue_run, tmp_path):
    copied_run = shutil.copytree(glue_run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("*.csv"))
    script = (
        "import sys; from mcbert_ray.analysis.results import load_results;"
        "score_count = len(load_results(sys.argv[1]).scores);"
        "print(score_count, {'torch', 'ray', 'matplotlib', 'jinja2'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, copied_run], text=True).strip() == "48 set()"
    )


def test_baselines_without_trained_model_are_compared_in_any_order(tmp_path):
    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", dict(reversed(BASELINE_MODELS.items())), ["rte"])
    )
    assert re.search(r"bert scores \S+ above scratch", capture_summary(run))


def test_added_learning_rate_makes_scores_incomplete(tmp_path):
    run = write_simulated_trials(create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"]))
    assert load_results(run).scores["complete"].all()
    create_recorded_run(
        tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"], learning_rates=[1e-5, 2e-5, 3e-5, 4e-5]
    )
    assert not load_results(run).scores["complete"].any()


def test_run_without_trials_has_empty_tables(tmp_path):
    run = create_recorded_run(tmp_path / "run").run
    write_results(run)
    assert load_results(run).scores.empty and "score" in load_results(run).scores
    assert "No trial" in capture_summary(run)


def test_write_results_without_experiment_file_raises(tmp_path):
    with pytest.raises(McbertError, match=r"has no experiment\.json"):
        write_results(StoragePath.parse(tmp_path))


def test_documentation_names_every_column():
    documentation = (Path(__file__).parents[2] / "docs/results.md").read_text()
    columns = " ".join(COLUMNS_BY_TABLE_NAME.values()).split()
    assert not [column for column in columns if f"`{column}`" not in documentation]
