import optuna
import pytest

from mcbert_ray.config.load import load_experiment
from mcbert_ray.search import launch
from mcbert_ray.search.trial import create_trial_plan, run_search_trial
from mcbert_ray.storage.run_layout import CURVE_NAME
from tests.support import create_small_experiment, prepare_plan


@pytest.mark.parametrize(("recipe", "intermediate_metric"), [("paper", "loss"), ("fast", "mlm")])
def test_intermediate_report_uses_metric_that_is_independent_of_sharpness(
    tmp_path, recipe, intermediate_metric
):
    settings = create_small_experiment(tmp_path)
    prepare_plan(settings)
    settings["pretrain"] |= {"recipe": recipe, "search": {"choices": {"batch_size": [4, 7]}, "length": 20}}
    experiment, reports = load_experiment(settings), []
    plan = create_trial_plan(experiment, "model", {"batch_size": 0}, "trial")
    run_search_trial(experiment, plan, "cpu", lambda *report: reports.append(report))
    _, middle_point, last_point = (plan.directory / CURVE_NAME).read_record()["validation"]
    assert [report[:2] for report in reports] == [
        (50, middle_point[intermediate_metric]),
        (100, last_point["loss"]),
    ]
    assert (middle_point["sharpness"] < 1) == (recipe == "fast") and last_point["sharpness"] == 1


def test_searcher_ranks_pruned_trial_behind_longer_trials_and_before_diverged_trial():
    searcher = launch.PlanSearcher(
        {"x": optuna.distributions.FloatDistribution(0, 1)}, metric="loss", mode="min"
    )
    searcher.create_plan = lambda *_: None
    results_by_rank = [(100, 12.0), (100, 15.0), (70, 3.0), (40, 2.0), (100, launch._DIVERGED_LOSS)]
    for trial_id, (percent, loss) in enumerate(results_by_rank):
        searcher.suggest(trial_id)
        searcher.on_trial_complete(trial_id, {"percent": percent, "loss": loss})
    values = [trial.value for trial in searcher._ot_study.trials]
    assert values == sorted(set(values))
