"""Measure the regret of the race against the full grid of 16 configurations x 10 seeds.

python -m experiments.benchmarks.race simulate
python -m experiments.benchmarks.race small-grid GLUE_DIRECTORY RUN    # about six core-minutes
python -m experiments.benchmarks.race replay RUN                    # any run swept with `search: grid`
"""

import csv
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from numpy.typing import NDArray

import mcbert_ray
from experiments.benchmarks.simulated_glue import (
    CONFIGURATION_SD_RATIOS,
    SEED_SDS,
    get_divergence_probability,
    run_search,
)
from mcbert_ray.config.stored import read_stored_experiment
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.queries import get_best_configuration, read_experiment_trials
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.sweep.trials import SweepCell, Trial, group_by_cell, group_by_configuration

# BERT-base's dev score and the approximate score of a constant predictor, by task name.
REFERENCE_SCORES = {
    "cola": (56.5, 0),
    "sst2": (92.3, 51),
    "mrpc": (84.1, 75),
    "stsb": (88.5, 0),
    "qqp": (90.7, 32),
    "mnli": (83.9, 35),
    "qnli": (90.7, 51),
    "rte": (65.7, 53),
}

app = typer.Typer(add_completion=False)


def simulate_race(protocol: SweepProtocol, scores: NDArray[np.float64]) -> tuple[int, int]:
    """Return the selected row index of `scores` [configuration_count, seed_count], and the trial count."""
    row_indices = {
        configuration: row_index for row_index, configuration in enumerate(list_grid_configurations(protocol))
    }

    def run_trial(hyperparameters: Hyperparameters) -> Trial:
        score = scores[row_indices[replace(hyperparameters, seed=0)], hyperparameters.seed]
        return Trial(SweepCell("", 0, "", ""), hyperparameters, status="done", scores=(score,))

    trials = run_search(protocol, run_trial)
    return row_indices[get_best_configuration(trials)[0].configuration], len(trials)


@app.command("simulate")
def simulate_regret(repeat_count: Annotated[int, typer.Option("--repeats")] = 300) -> None:
    """Print the regret on the eight-task mean, measured by ten-seed mean scores and by true means."""
    protocol, generator = SweepProtocol(), np.random.default_rng(0)
    divergence_probabilities = np.array(
        [get_divergence_probability(configuration) for configuration in list_grid_configurations(protocol)]
    )
    print(
        f"{'SD ratio':>8}  {'max trials':>10}  {'score regret':>14}  {'true regret':>14}"
        "   (+- standard error)"
    )
    for sd_ratio in CONFIGURATION_SD_RATIOS:
        regrets, max_trial_count = np.zeros((repeat_count, 2)), 0
        for repeat_regrets in regrets:
            for task_name, (mean_score, diverged_score) in REFERENCE_SCORES.items():
                converged_means = generator.normal(
                    mean_score, sd_ratio * SEED_SDS[task_name], len(divergence_probabilities)
                )
                scores = generator.normal(
                    converged_means[:, None],
                    SEED_SDS[task_name],
                    (len(divergence_probabilities), protocol.seeds),
                )
                scores[generator.random(scores.shape) < divergence_probabilities[:, None]] = diverged_score
                sample_and_true_means = np.stack(
                    [
                        scores.mean(axis=1),
                        (1 - divergence_probabilities) * converged_means
                        + divergence_probabilities * diverged_score,
                    ],
                    axis=1,
                )
                selected_index, trial_count = simulate_race(protocol, scores)
                repeat_regrets += (
                    sample_and_true_means[sample_and_true_means[:, 0].argmax()]
                    - sample_and_true_means[selected_index]
                ) / len(REFERENCE_SCORES)
                max_trial_count = max(max_trial_count, trial_count)
        score_regret, true_regret = map(_format_mean_with_standard_error, regrets.T)
        print(f"{sd_ratio:8}  {max_trial_count:10}  {score_regret:>14}  {true_regret:>14}")


@app.command("replay")
def replay_grid(run: str, shuffle_count: Annotated[int, typer.Option("--shuffles")] = 1000) -> None:
    """Print the race's regret on each full grid of `run`, in stored and in shuffled seed order."""
    run_path, generator = StoragePath.parse(run), np.random.default_rng(0)
    experiment = read_stored_experiment(run_path)
    protocol = experiment.sweep.model_copy(update={"search": "race"})
    for cell, trials in group_by_cell(read_experiment_trials(run_path, experiment)).items():
        trials_by_configuration = group_by_configuration(trials)
        if sum(map(len, trials_by_configuration.values())) < protocol.configuration_count * protocol.seeds:
            print(f"{cell.name}: skipped, because the cell's grid is incomplete")
            continue
        scores = np.array(
            [
                [trial.score for trial in trials_by_configuration[configuration]]
                for configuration in list_grid_configurations(protocol)
            ]
        )
        mean_scores, (selected_index, trial_count) = scores.mean(axis=1), simulate_race(protocol, scores)
        shuffled_selection_indices = [
            simulate_race(protocol, generator.permutation(scores, axis=1))[0] for _ in range(shuffle_count)
        ]
        shuffled_regrets = mean_scores.max() - mean_scores[shuffled_selection_indices]
        print(
            f"{cell.name}: means {mean_scores.min():.2f} to {mean_scores.max():.2f}, "
            f"median seed SD {np.median(scores.std(axis=1, ddof=1)):.2f}\n"
            f"  {trial_count} of {scores.size} trials: "
            f"regret {mean_scores.max() - mean_scores[selected_index]:.2f}; "
            f"with shuffled seeds {_format_mean_with_standard_error(shuffled_regrets)}; "
            f"a random configuration {mean_scores.max() - mean_scores.mean():.2f}"
        )


@app.command("small-grid")
def run_small_grid(glue_directory: Path, run: Path, row_count: int = 6000) -> None:
    """Sweep an untrained one-layer BERT on `row_count` SST-2 rows, at 100x the paper's learning rates."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory, "model")
        task_directory = Path(temporary_directory, "SST-2")
        _save_small_bert(model_directory)
        task_directory.mkdir()
        train_frame = pd.read_csv(
            glue_directory / "SST-2/train.tsv", sep="\t", quoting=csv.QUOTE_NONE
        ).sample(row_count, random_state=0)
        train_frame.to_csv(task_directory / "train.tsv", sep="\t", quoting=csv.QUOTE_NONE, index=False)
        shutil.copy(glue_directory / "SST-2/dev.tsv", task_directory)
        learning_rates = [float(f"{multiplier}e-3") for multiplier in range(1, 9)]
        sweep_config = {
            "data": temporary_directory,
            "tasks": ["sst2"],
            "learning_rates": learning_rates,
            "epochs": 1,
            "search": "grid",
        }
        model_configs = {"small-bert": {"pretrained": str(model_directory)}}
        mcbert_ray.run(
            {"name": run.name, "storage": str(run.parent), "models": model_configs, "sweep": sweep_config}
        )


def _save_small_bert(model_directory: Path) -> None:
    from transformers import AutoTokenizer, BertConfig, BertModel, logging, set_seed

    logging.disable_progress_bar()
    set_seed(0)
    config_values = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    BertModel(BertConfig(**config_values)).save_pretrained(model_directory)
    AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").save_pretrained(model_directory)


def _format_mean_with_standard_error(regrets: NDArray[np.float64]) -> str:
    return f"{regrets.mean():.3f} +- {regrets.std(ddof=1) / np.sqrt(len(regrets)):.3f}"


if __name__ == "__main__":
    app()
