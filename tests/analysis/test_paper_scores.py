from dataclasses import replace

import pytest

from mcbert_ray.analysis.paper_scores import TABLE_7, get_paper_task_scores
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.config.tasks import GLUE_TASK_NAMES
from mcbert_ray.report.multi_run import MultiRunReport
from tests.analysis.run_fixtures import PAPER_BUDGETS, create_recorded_run, write_simulated_trials

# The averages of the MC-BERT paper's Table 7, by budget. It misprints MC-BERT's first average as 79.89.
PAPER_SEMANTIC_MEANS = {
    "roberta": [76.40, 80.06, 81.83, 82.85, 84.41, 84.65],
    "electra": [79.57, 82.76, 84.22, 85.23, 86.15, 86.52],
    "mcbert": [79.78, 83.23, 84.28, 85.46, 86.63, 86.82],
}
SINGLE_TRIAL_SWEEP = {"learning_rates": [2e-5], "seeds": 1, "epochs": 10}


def test_means_of_paper_scores_match_published_means(tmp_path):
    def assign_paper_score(trial):
        cell = trial.cell
        return replace(trial, scores=(get_paper_task_scores(cell.model, cell.budget)[cell.task],))

    experiment = create_recorded_run(tmp_path / "run", budgets=PAPER_BUDGETS, **SINGLE_TRIAL_SWEEP)
    run = write_simulated_trials(experiment, transform_trial=assign_paper_score)
    report = MultiRunReport([StoredRun.from_directory(run)])
    for frames, suffix in ((report.frames, ""), (report.paper_frames, " (published)")):
        means = frames.means.set_index(["task", "model"]).sort_index(kind="stable")["score"]
        assert len(frames.scores) == len(TABLE_7) * len(GLUE_TASK_NAMES)
        for model, expected_means in PAPER_SEMANTIC_MEANS.items():
            semantic_means = means["semantic mean", model + suffix].to_numpy()
            syntactic_means = means["syntactic mean", model + suffix].to_numpy()
            assert semantic_means == pytest.approx(expected_means, abs=0.01)
            assert list(syntactic_means) == [
                scores[0] for (name, _), scores in TABLE_7.items() if name == model
            ]
            assert means["GLUE mean", model + suffix].to_numpy() == pytest.approx(
                (7 * semantic_means + syntactic_means) / 8
            )


@pytest.mark.parametrize(
    ("model_overrides", "run_options", "task_options", "is_comparable"),
    [
        ({}, {}, {}, True),
        ({"size": "small"}, {}, {}, False),
        ({"candidates": 100}, {}, {}, False),
        ({"loss_weight": 50}, {}, {}, False),
        ({"flops": 2e18}, {}, {}, False),
        ({"objective": "electra-sample"}, {}, {}, False),
        ({"recipe": "fast"}, {}, {}, False),
        ({}, {"epochs": 3}, {}, False),
        ({}, {"sources": ["/nonexistent/patents"]}, {}, False),
        ({}, {"synthetic": True}, {}, False),
        ({}, {}, {"is_subset": True}, False),
    ],
)
def test_paper_score_appears_only_with_paper_setup(
    tmp_path, model_overrides, run_options, task_options, is_comparable
):
    models = {"model": {"objective": "mcbert"} | model_overrides}
    experiment = create_recorded_run(
        tmp_path / "run", models, ["rte"], ["100%"], **SINGLE_TRIAL_SWEEP | run_options
    )
    report = MultiRunReport([StoredRun.from_directory(write_simulated_trials(experiment, **task_options))])
    assert list(report.paper_frames.scores["score"]) == ([74.96] if is_comparable else [])
