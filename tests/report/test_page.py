import csv
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from mcbert_ray import load_results
from mcbert_ray.errors import McbertError
from mcbert_ray.report.page import write_report
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.sweep.store import write_cell
from mcbert_ray.sweep.trials import SweepCell
from tests.analysis.run_fixtures import (
    ELECTRA_AND_MCBERT,
    PAPER_BUDGETS,
    PAPER_MODELS,
    PRETRAINED_MODEL,
    create_recorded_run,
    simulate_accuracy,
    simulate_cell,
    store_task,
    write_curve,
    write_simulated_trials,
)
from tests.conftest import skip_unless_ci


@pytest.fixture(scope="module")
def browser():
    if not (chromium_executable := shutil.which("chromium")):
        skip_unless_ci("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_executable)


@pytest.fixture
def open_report(browser):
    """Yield a function that opens a report offline. A subresource request or console message is an error."""
    context, errors = browser.new_context(offline=True), []
    context.set_default_timeout(5000)

    def open_page(report_file, width=1280):
        page, page_url = context.new_page(), Path(report_file.path).as_uri()
        page.on("request", lambda request: request.url == page_url or errors.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(page_url)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not {"nan", "None", "inf"} & set(page.locator("main").text_content().split())
        return page

    yield open_page
    context.close()
    assert not errors


@pytest.fixture(scope="module")
def paper_run(tmp_path_factory):
    run = write_simulated_trials(
        create_recorded_run(
            tmp_path_factory.mktemp("runs") / "paper", budgets=PAPER_BUDGETS, seeds=3, epochs=10
        )
    )
    for model in PAPER_MODELS:
        write_curve(run, model)
    write_report([run])
    return run


def run_mcbert(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mcbert_ray", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("width", [1280, 360])
def test_page_starts_with_primary_comparison(paper_run, open_report, width):
    page, results = open_report(RunLayout(paper_run).report_file, width), load_results(paper_run)
    top_two_means = results.means.query("task == 'GLUE mean' and budget == '5e19'").nlargest(2, "score")
    (best_model, second_model), difference = top_two_means["model"], -top_two_means["score"].diff().iloc[1]
    expect(page.locator("h1")).to_contain_text(f"{best_model} scores {difference:.2f} above {second_model}")
    expect(page.locator(".subtitle .significance")).to_be_in_viewport()
    expect(page.locator("header .required-seeds")).to_contain_text("pretrain.seeds=")
    expect(page.locator(".card h3")).to_have_text(["GLUE mean", "semantic mean", "syntactic mean"])
    expect(page.locator(".comparisons .significance")).to_have_count(3 * 6)
    assert all(svg.bounding_box()["width"] > 280 for svg in page.locator("svg").all())


def test_page_has_every_score_plot_and_heatmap(paper_run, open_report):
    page, results = open_report(RunLayout(paper_run).report_file), load_results(paper_run)
    cell_texts = page.locator("#by-task tbody tr:not(.published, .baseline) td.number").all_inner_texts()
    expected_texts = [f"{score:.2f}" for score in (*results.scores["score"], *results.means["score"])]
    assert sorted(text.split()[0] for text in cell_texts) == sorted(expected_texts)
    expect(page.locator("#by-task tr.published")).to_contain_text(["(published)"] * 18)
    expect(page.locator("#tasks svg")).to_have_count(8)
    expect(page.locator("#flops-matching tbody tr")).to_have_count(3 * 6)
    expect(page.locator(".heatmap .best-configuration")).to_have_count(3 * 6 * 8)
    expect(page.locator("#pretraining")).to_contain_text("Recall on replaced tokens")
    expected_cost_cells = ["mcbert", "5e19", "2.0 h of CPU", "432", "1.1 h of CPU"]
    expect(page.locator("#compute tbody tr:last-child td")).to_have_text(expected_cost_cells)
    for link in page.locator("nav a").all():
        expect(page.locator(link.get_attribute("href"))).to_be_visible()


def test_copied_page_embeds_tables_and_plots(paper_run, open_report, tmp_path):
    page = open_report(StoragePath.parse(shutil.copy(RunLayout(paper_run).report_file.path, tmp_path)))
    for file_name, prefix in (("by-task.tex", b"% \\usepackage"), ("score-rte.pdf", b"%PDF")):
        with page.expect_download() as download:
            page.click(f"a[download='{file_name}']")
        content = Path(download.value.path()).read_bytes()
        assert content.startswith(prefix) and content == (paper_run / "report" / file_name).read_bytes()


def test_names_are_escaped_in_every_format(tmp_path, open_report):
    model_names = ["<b>x", "=1+1", "$a_{1}$ & 5% #|", '"><img src=x onerror=alert(1)>', "_模型" + "w" * 80]
    tasks = ["<i>'t\"", "+cmd"]
    run = write_simulated_trials(
        create_recorded_run(
            tmp_path / "<u>run", dict.fromkeys(model_names, ELECTRA_AND_MCBERT["mcbert"]), tasks, seeds=2
        )
    )
    write_curve(run, model_names[0], health=["<b>x has collapsed"])
    page = open_report(write_report([run]), width=360)
    assert not page.locator("img, script, u, .model b, h3 i, .warning b ~ b").count()
    expect(page.locator("#compute .model")).to_have_text(model_names)
    expect(page.locator("#tasks h3")).to_have_text(tasks)
    latex, markdown = ((run / f"report/by-task.{suffix}").read_bytes().decode() for suffix in ("tex", "md"))
    assert r"\textless{}b\textgreater{}x" in latex and r"\$a\_\{1\}\$ \& 5\% \#\textbar{}" in latex
    assert r"\<b\>x" in markdown and r"\$a\_{1}\$ \& 5% \#\|" in markdown
    header, _, formula_row, *_ = csv.reader((run / "report/by-task.csv").read_bytes().decode().splitlines())
    assert (header[3], formula_row[1]) == ("'+cmd", "'=1+1")


def test_incomplete_run_warns_and_compares_available_scores(tmp_path, open_report):
    def omit_pending_trial(trial):
        if trial.cell.budget == "5e19":
            return trial if (trial.cell.model, trial.cell.task) == ("mcbert", "rte") else None
        return trial if trial.settings.seed < 2 else None

    experiment = create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte", "cola"])
    page = open_report(write_report([write_simulated_trials(experiment, transform_trial=omit_pending_trial)]))
    expect(page.locator(".subtitle")).to_contain_text("(incomplete) overall mean, 2.5e19 FLOPs")
    expect(page.locator(".warning")).to_have_text("Incomplete: 1 of 8 scores are final; ? marks the others.")


def test_incomplete_comparison_with_p_value_fits_narrow_viewport(tmp_path, open_report):
    experiment = create_recorded_run(
        tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"], ["100%"], pretrain={"seeds": 2}
    )
    run = write_simulated_trials(
        experiment, transform_trial=lambda trial: trial if trial.settings.seed < 2 else None
    )
    page = open_report(write_report([run]), width=360)
    expect(page.locator(".comparisons")).to_contain_text("not significant (incomplete), p = ")


def test_run_without_trials_shows_curves_and_health(tmp_path, open_report):
    run = create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT).run
    expect(open_report(write_report([run])).locator("h1")).to_have_text("No scores yet")
    write_curve(run, "mcbert", health=["mcbert has collapsed"], point_count=1)
    page = open_report(write_report([run]))
    expect(page.locator(".warning").first).to_have_text("Unhealthy pre-training: mcbert has collapsed.")
    expect(page.locator("#pretraining svg").first).to_be_visible()


def test_heading_never_names_unhealthy_model_as_best(tmp_path, open_report):
    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"], ["100%"]),
        lambda cell, _: 0.9 if cell.model == "mcbert" else 0.7,
    )
    write_curve(run, "mcbert", health=["mcbert has collapsed"])
    page = open_report(write_report([run]))
    expect(page.locator("h1")).to_have_text(re.compile(r"^electra scores [\d.]+$"))
    expect(page.locator("#by-task tr.baseline")).to_contain_text("majority class")
    write_curve(run, "electra", health=["electra has collapsed"])
    expect(open_report(write_report([run])).locator("h1")).to_have_text("No healthy model")


def test_run_with_only_failed_trials_reports_failures(tmp_path, open_report):
    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"]),
        transform_trial=lambda trial: replace(trial, status="failed", scores=()),
    )
    page = open_report(write_report([run]))
    expect(page.locator("header")).to_contain_text("48 trials failed")
    expect(page.locator("#by-task tr:not(.published, .baseline) td.number")).to_have_text(["failed"] * 4)


def test_constant_regression_predictions_score_zero_and_show_as_diverged(tmp_path, open_report):
    experiment = create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["stsb"], ["100%"])
    run, cell = write_simulated_trials(experiment), SweepCell("mcbert", 0, "5e19", "stsb")
    evaluator, constant_predictions = store_task(run, "stsb"), np.full((2, 200), 0.5, np.float16)
    scores = tuple(evaluator.compute_score(constant_predictions))
    trials = [
        replace(trial, scores=scores, diverged=True)
        for trial, _ in simulate_cell(experiment, cell, evaluator)
    ]
    write_cell(run, [(trial, constant_predictions) for trial in trials])
    row = load_results(run).scores.iloc[1]
    assert list(row[["score", "selection_free", "diverged", "health"]]) == [0, 0, 12, "constant"]
    page = open_report(write_report([run]))
    expect(page.locator(".notes")).to_contain_text("12 of 24 trials diverged")
    expect(page.locator(".heatmap td", has_text="†")).to_have_count(3)


def test_custom_tasks_show_data_counts_and_warnings(tmp_path, open_report):
    models, tasks = {"bert": PRETRAINED_MODEL}, ["entities", "questions", "rte"]
    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", models, tasks, synthetic=True),
        is_subset=True,
        overlap_count=9,
        truncated_count=7,
    )
    page = open_report(write_report([run]))
    expect(page.locator("h1")).to_contain_text("bert scores")
    expect(page.locator(".warning")).to_contain_text(["Synthetic data", "Subset", "9 of 200 in entities"])
    expected_cells = ["questions (subset)", "mean of exact_match and f1", "1,000", "200", "9", "7"]
    expect(page.locator("#data tbody tr:nth-child(2) > *")).to_have_text(expected_cells)
    assert all(
        b"synthetic data" in (run / f"report/by-task.{suffix}").read_bytes() for suffix in ("md", "tex")
    )


def test_step_budgets_show_unit_and_note(tmp_path, open_report):
    experiment = create_recorded_run(
        tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"], pretrain={"flops": None, "steps": 40_000}
    )
    page = open_report(write_report([write_simulated_trials(experiment)]))
    expect(page.locator(".subtitle")).to_contain_text("RTE, 40,000 steps")
    expect(page.locator(".notes")).to_contain_text("need not be equal FLOPs")


def test_settings_omit_url_credentials_and_query(tmp_path):
    experiment = create_recorded_run(tmp_path / "run")
    run, experiment_file = experiment.run, experiment.layout.experiment_file
    record = experiment_file.read_record()  # `load_experiment` rejects this URL
    record["experiment"]["sweep"]["data"] = "s3://key:hunter2@bucket/glue?token=hunter3"
    experiment_file.write_record(record)
    html = write_report([run]).read_bytes()
    assert b"s3://bucket/glue" in html and b"hunter" not in html


def test_multiple_runs_are_compared_in_single_report(tmp_path, open_report):
    old_run = write_simulated_trials(
        create_recorded_run(tmp_path / "old", ELECTRA_AND_MCBERT, ["rte", "cola"])
    )
    experiment = create_recorded_run(
        tmp_path / "new", {"mcbert": ELECTRA_AND_MCBERT["mcbert"]}, ["rte", "cola", "qnli"], seeds=3
    )
    new_run = write_simulated_trials(
        experiment, lambda cell, hyperparameters: simulate_accuracy(cell, hyperparameters) + 0.1
    )
    assert run_mcbert("report", old_run, new_run, old_run, "--output", tmp_path / "both").returncode == 0
    page = open_report(StoragePath.parse(tmp_path / "both/report.html"))
    expect(page.locator("#compute .model")).to_have_text(["electra", "old/mcbert", "new/mcbert"])
    expect(page.locator("h1")).to_contain_text(re.compile(r"new/mcbert scores \S+ above old/mcbert"))
    expect(page.locator(".warning b")).to_have_text(["Tasks differ:", "Sweeps differ:"])
    assert not RunLayout(old_run).report_file.exists()


def test_write_report_with_different_task_examples_raises(tmp_path):
    runs = [
        write_simulated_trials(
            create_recorded_run(tmp_path / str(row_count), ELECTRA_AND_MCBERT, ["rte"]), row_count=row_count
        )
        for row_count in (100, 200)
    ]
    with pytest.raises(McbertError, match="rte has different examples"):
        write_report(runs)


def test_write_report_renders_only_after_change_and_deletes_stale_files(tmp_path):
    run = write_simulated_trials(
        create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte", "cola"], ["100%"])
    )
    write_report([run])
    cached_process = run_mcbert("report", run)
    assert cached_process.stdout.endswith(f"Report: {run}/report.html\n") and "CoLA" in cached_process.stdout
    assert not {"matplotlib", "torch", "ray"} & set(cached_process.stderr.split())
    (run / "report/user-file.txt").write_bytes(b"")
    create_recorded_run(tmp_path / "run", ELECTRA_AND_MCBERT, ["rte"], ["100%"])
    assert b"CoLA" not in write_report([run]).read_bytes()
    assert not (run / "report/score-cola.pdf").exists() and (run / "report/user-file.txt").exists()
