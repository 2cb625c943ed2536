import json
from pathlib import Path

import pytest

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.errors import McbertError
from mcbert_ray.export.model import export_models
from mcbert_ray.export.selection import list_best_configurations, select_best_checkpoint, select_best_per_task
from tests.analysis.run_fixtures import create_recorded_run, write_curve, write_simulated_trials
from tests.export.sweep_fixtures import run_single_trial
from tests.finetune import tiny_models


def test_export_rejects_constant_predictions_and_saves_remaining_tasks(tmp_path):
    constant_task = tiny_models.write_task(tmp_path / "constant", "classification") | {"name": "constant"}
    for split in ("train", "dev"):  # the texts carry no information about the labels
        rows = [
            {"text": f"{'ab ' * (row_index // 3 + 1)}{split}", "label": "yes" if row_index % 3 else "no"}
            for row_index in range(24)
        ]
        Path(constant_task[split]).write_text("\n".join(map(json.dumps, rows)))
    tasks = [constant_task, tiny_models.write_task(tmp_path / "learnable", "classification")]
    sweep_overrides = {
        "learning_rates": 5e-3,
        "batch_sizes": 12,
        "seeds": 1,
        "epochs": 4,
        "precision": "fp32",
    }
    prepared_run = tiny_models.PreparedRun(
        tmp_path,
        {"bert": tiny_models.write_model(tmp_path / "model", "bert")},
        tasks=tasks,
        **sweep_overrides,
    )
    for task in ("constant", "classification"):
        run_single_trial(prepared_run, "bert", task)

    with pytest.raises(McbertError, match=r"predictions are constant: .* on constant .* baseline 66\.67"):
        export_models(prepared_run.run)
    assert not (prepared_run.run / "export/constant/model.safetensors").exists()
    assert (prepared_run.run / "export/classification/model.safetensors").exists()


def test_export_and_submission_prefer_healthy_checkpoint(tmp_path):
    accuracies = {"roberta": 0.7, "electra": 0.8, "mcbert": 0.9}
    experiment = create_recorded_run(tmp_path / "run", tasks=["rte"], budgets=["100%"])
    run = write_simulated_trials(experiment, lambda cell, _: accuracies[cell.model])
    write_curve(run, "mcbert", health=["mcbert has collapsed"])
    all_configurations = list_best_configurations(StoredRun.from_directory(run))
    mcbert_configurations = list_best_configurations(StoredRun.from_directory(run), model="mcbert")
    for select_configurations in (select_best_per_task, select_best_checkpoint):
        assert select_configurations(all_configurations)["rte"][0].cell.model == "electra"
        assert select_configurations(mcbert_configurations)["rte"][0].cell.model == "mcbert"
