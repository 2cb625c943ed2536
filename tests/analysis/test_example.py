import runpy
import shutil
import sys
from pathlib import Path

from mcbert_ray import load_results
from tests.analysis.run_fixtures import create_recorded_run, write_simulated_trials

EXAMPLE_SCRIPT = Path(__file__).parents[2] / "experiments/examples/analyse.py"


def test_example_script_on_moved_run_shows_frames_result_grid_and_study(tmp_path, monkeypatch, capsys):
    run = write_simulated_trials(create_recorded_run(tmp_path / "run", tasks=["rte"]))
    moved_directory = shutil.move(run.path, tmp_path / "moved")
    monkeypatch.setattr(sys, "argv", [EXAMPLE_SCRIPT.name, str(moved_directory)])
    script_globals = runpy.run_path(str(EXAMPLE_SCRIPT))
    stdout, results = capsys.readouterr().out, load_results(moved_directory)
    trials, study = results.trials.query("model == 'roberta' and budget == '5e19'"), script_globals["study"]
    assert all(f"{score:.2f}" in stdout for score in results.scores["score"])
    assert script_globals["best_result"].metrics["score"] == study.best_value == trials["score"].max()
    assert set(trials.query("winner")["learning_rate"]) == {study.user_attrs["winner"]["learning_rate"]}
    assert len(results.result_grids) == len(results.studies) == len(results.scores)
