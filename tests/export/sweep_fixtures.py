from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.sweep.store import write_trial
from mcbert_ray.sweep.trials import SweepCell, Trial


def run_single_trial(prepared_run, model_name, task_name):
    """Run and store the grid's only trial of `model_name` on `task_name`, and return the trial's score."""
    (hyperparameters,) = list_grid_configurations(prepared_run.experiment.sweep)
    finetune_result = FineTuner("cpu").run_to_completion(
        *prepared_run.prepare_inputs(model_name, task_name), hyperparameters
    )
    return write_scores(prepared_run, model_name, task_name, hyperparameters, finetune_result.scores)


def write_scores(prepared_run, model_name, task_name, hyperparameters, scores):
    """Store a completed trial with the per-epoch `scores`, and return the best score."""
    prepared_run.prepare_inputs(model_name, task_name)  # tokenizes the task
    trial = Trial(
        SweepCell(model_name, 0, "published", task_name), hyperparameters, status="done", scores=tuple(scores)
    )
    write_trial(prepared_run.run, trial)
    return trial.score
