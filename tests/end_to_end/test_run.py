import math

import pytest

import mcbert_ray
from mcbert_ray.config.load import load_experiment
from mcbert_ray.errors import McbertError, StoppedError
from mcbert_ray.pipeline.run import run_pipeline
from mcbert_ray.pretrain.search_results import read_search_trials
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.storage.path import StoragePath
from tests.end_to_end.examples import add_sweep, read_code_blocks
from tests.model.parity import assert_matches_transformers_on_text
from tests.support import create_small_experiment

SCALED_DOWN_OVERRIDES = [
    "corpus.vocab_size=1024",
    "corpus.sequence_length=32",
    "pretrain.size={layers: 1, width: 32}",
    "pretrain.batch_size=16",
    "pretrain.steps=100",
    "sweep.learning_rates=[3e-4]",
    "sweep.batch_sizes=[128]",
    "sweep.seeds=1",
    "sweep.epochs=1",
]


def assert_run_finished(run, cell_count):
    for curve_file in (run / "pretraining").glob("*/curve.json"):
        first_metrics, *_, last_metrics = StoragePath.parse(curve_file).read_record()["validation"]
        assert last_metrics["loss"] < first_metrics["loss"] and last_metrics["mlm"] < first_metrics["mlm"]
    for checkpoint_directory in (run / "checkpoints").glob("*/*"):
        assert_matches_transformers_on_text(checkpoint_directory)
    scores = mcbert_ray.load_results(run).scores
    assert len(scores) == cell_count and scores.score.between(-100, 100).all()
    assert (run / "report.html").exists()


def test_scaled_down_paper_preset_runs_on_real_text_and_all_glue_tasks(
    start_local_ray, real_data_directory, tmp_path
):
    source_settings = [
        {"path": f"{real_data_directory}/corpus/{name}", "max_files": 1} for name in ("wikipedia", "novels")
    ]
    data_overrides = [
        f"storage={tmp_path}",
        f"corpus.sources={source_settings}",
        f"sweep.data={real_data_directory}/glue",
    ]
    model_overrides = [
        "models={mcbert: {objective: mcbert}}",
        "pretrain.checkpoints=[100%]",
        "pretrain.workers=2",
    ]
    results = mcbert_ray.run("paper", *SCALED_DOWN_OVERRIDES, *data_overrides, *model_overrides)
    assert results.trials.task.nunique() == 8
    assert_run_finished(tmp_path / "paper", cell_count=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "cell_count"), [("paper", 18), ("figure2", 12), ("figure4", 24), ("bert", 2), ("small", 7)]
)
def test_scaled_down_preset_trains_and_sweeps(
    start_local_ray, real_data_directory, tmp_path, preset, cell_count
):
    sources_override = f"corpus.sources=[{{path: {real_data_directory}/corpus/wikipedia, max_files: 2}}]"
    data_overrides = [
        f"storage={tmp_path}",
        sources_override,
        f"sweep.data={real_data_directory}/glue",
        "sweep.tasks=[rte]",
    ]
    mcbert_ray.run(preset, *SCALED_DOWN_OVERRIDES, *data_overrides)
    assert_run_finished(tmp_path / preset, cell_count)


def test_documented_custom_objective_is_searched_and_trained_on_ray(start_local_ray, tmp_path):
    (tmp_path / "shuffled.py").write_text(read_code_blocks("architecture.md", "python")[0])
    settings = create_small_experiment(tmp_path, str(tmp_path / "shuffled.py"))
    settings["pretrain"] |= {
        "steps": 100,
        "search": {"ranges": {"learning_rate": [1e-6, 3e-2]}, "trials": 5, "length": "100%"},
    }
    experiment = load_experiment(settings)
    run_pipeline(experiment)
    trials, [plan] = read_search_trials(experiment, "model"), create_expected_plans(experiment)
    best_trial = min((trial for trial in trials if trial.percent == 100), key=lambda trial: trial.loss)
    assert len(trials) == 5 and any(trial.percent < 100 for trial in trials)
    quartile_indices = {int(4 * math.log(trial.point["learning_rate"] / 1e-6, 3e4)) for trial in trials}
    assert quartile_indices >= {0, 1, 2, 3}
    assert plan.peak_learning_rate == pytest.approx(best_trial.point["learning_rate"], rel=0.005)
    assert (plan.directory / "curve.json").read_record()["validation"][-1]["loss"] == pytest.approx(
        best_trial.loss, rel=1e-3
    )
    assert_matches_transformers_on_text(plan.checkpoints[0].directory.path)


@pytest.mark.slow
def test_search_on_task_keeps_trials_when_trial_count_grows(start_local_ray, tmp_path):
    settings = add_sweep(create_small_experiment(tmp_path), tmp_path)
    settings["pretrain"]["search"] = {
        "choices": {"candidates": [2, 5]},
        "trials": 2,
        "length": "100%",
        "task": "half",
    }
    run_pipeline(experiment := load_experiment(settings), ("prepare", "search"))
    initial_trials = read_search_trials(experiment, "model")
    assert all(-100 <= trial.loss < 0 for trial in initial_trials)
    run_pipeline(load_experiment(settings, ["pretrain.search.trials=3"]), ("prepare", "search"))
    assert read_search_trials(experiment, "model")[:-1] == initial_trials


@pytest.mark.slow
def test_max_gpu_hours_stops_run_with_report_and_higher_limit_resumes(start_local_ray, tmp_path):
    settings = add_sweep(create_small_experiment(tmp_path), tmp_path)
    with pytest.raises(StoppedError, match="raise max_gpu_hours"):
        mcbert_ray.run(settings, "max_gpu_hours=1e-4")
    assert (tmp_path / "small" / "report.html").exists()
    assert len(mcbert_ray.run(settings, "max_gpu_hours=1").trials) == 2


def test_corpus_smaller_than_batch_raises(start_local_ray, tmp_path):
    with pytest.raises(McbertError, match=r"batch size is 5000, but corpus\.sources has less than"):
        mcbert_ray.run(create_small_experiment(tmp_path), "pretrain.batch_size=5000")
