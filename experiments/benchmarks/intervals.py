"""Measure the bias and coverage of the report's estimates, on simulated sweeps with known true means.

    python -m experiments.benchmarks.intervals [--experiments 150] [--search race grid]

An experiment sweeps a baseline, an identical model and a better model over the paper's 16 x 10 grid, with
mcbert-ray's search and statistics. Its eight tasks have GLUE's dev sizes and seed SDs, and new dev rows.
Every task is scored as an accuracy. At the two highest learning rates, 5% of trials predict one class.
The models are compared as fixed checkpoints, per pair and task, and therefore without Holm's correction;
identical_models.py adds pre-training variance and the correction.

Most of the noise in "selection-free bias" comes from the count of diverged scored trials. "Bias given
divergence" conditions on that count, and so has a far smaller standard error.
"""

import argparse
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean

import numpy as np

from experiments.benchmarks.simulated_glue import (
    CONFIGURATION_SD_RATIOS,
    SEED_SDS,
    get_divergence_probability,
    run_search,
)
from mcbert_ray.analysis.aggregation import (
    GLUE_MEAN,
    ModelResult,
    ResultKey,
    aggregate_trials,
    compute_task_means,
)
from mcbert_ray.analysis.comparisons import compare_results
from mcbert_ray.analysis.estimates import ScoreEstimate
from mcbert_ray.analysis.selection import DevSet, DivergenceRateEstimator, select_configuration
from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.sweep.trials import SweepCell, Trial
from mcbert_ray.tasks.metrics import Array, TaskEvaluator

# By task: the dev row count, and an accuracy that is several seed SDs below 100.
TASK_STATISTICS = {
    "cola": (1043, 68),
    "sst2": (872, 92),
    "mrpc": (408, 84),
    "stsb": (1500, 88),
    "qqp": (40430, 90),
    "mnli": (19647, 84),
    "qnli": (5463, 91),
    "rte": (277, 66),
}
MODEL_OFFSETS = {"first": 0, "identical": 0, "better": 2}  # in seed SDs
CELL_BUDGET, EPOCH_COUNT = "5e19", 3


@cache
def create_dev_set(task_name: str) -> DevSet:
    return DevSet.from_evaluator(
        task_name,
        TaskEvaluator("classification", ("accuracy",), np.arange(TASK_STATISTICS[task_name][0]) % 2),
    )


class SimulatedTask:
    """A task whose rows are ordered by difficulty.

    A trial predicts a prefix of the rows correctly, and the following band of rows at random.
    The band, resampled each epoch, contributes 25% of the variance over seeds, and the prefix length 75%.
    """

    def __init__(
        self,
        task_name: str,
        protocol: SweepProtocol,
        sd_ratio: float,
        generator: np.random.Generator,
        pretrain_offsets: Sequence[float] = (0,),
    ) -> None:
        """`sd_ratio` is the SD of the configurations' true means, in seed SDs.

        `pretrain_offsets` holds the offset that each pre-training seed adds to every score.
        """
        self._pretrain_offsets = pretrain_offsets
        (self.row_count, accuracy), self._seed_sd = TASK_STATISTICS[task_name], SEED_SDS[task_name]
        self.dev_sampling_error = (
            100 * generator.binomial(self.row_count, accuracy / 100) / self.row_count - accuracy
        )
        self._true_accuracies = {
            (learning_rate, batch_size): accuracy + sd_ratio * self._seed_sd * generator.normal()
            for learning_rate in protocol.learning_rates
            for batch_size in protocol.batch_sizes
        }
        self._labels = create_dev_set(task_name).evaluator.labels.astype(np.uint8)
        self._constant_score = 100 * float((self._labels == 0).mean())
        self._band_size = 2 * round((self._seed_sd * self.row_count / 100) ** 2 / 2)
        self._first_row_index, self._generator = generator.integers(self.row_count), generator
        self._sampled_trials: dict[tuple[SweepCell, Hyperparameters], tuple[int, Array, int]] = {}

    def _get_true_accuracy(self, cell: SweepCell, hyperparameters: Hyperparameters) -> float:
        offset = MODEL_OFFSETS[cell.model] * self._seed_sd + self._pretrain_offsets[cell.pretrain_seed]
        return self._true_accuracies[hyperparameters.learning_rate, hyperparameters.batch_size] + offset

    def get_true_mean(self, trial: Trial) -> float:
        """Return the mean score of `trial`'s configuration over all seeds and all dev sets."""
        divergence_probability = get_divergence_probability(trial.settings)
        true_accuracy = self._get_true_accuracy(trial.cell, trial.settings)
        return (1 - divergence_probability) * true_accuracy + divergence_probability * self._constant_score

    def get_expected_score(self, trial: Trial) -> float:
        """Return the expected score of one epoch on these dev rows, conditional on `trial.diverged`."""
        if trial.diverged:
            return self._constant_score
        return self._get_true_accuracy(trial.cell, trial.settings) + self.dev_sampling_error

    def run_trial(self, cell: SweepCell, hyperparameters: Hyperparameters) -> Trial:
        divergence_probability = get_divergence_probability(hyperparameters)
        if divergence_probability and self._generator.random() < divergence_probability:
            return Trial(
                cell,
                hyperparameters,
                status="done",
                scores=(self._constant_score,) * EPOCH_COUNT,
                diverged=True,
            )
        true_accuracy = (
            self._get_true_accuracy(cell, hyperparameters)
            + self.dev_sampling_error
            + self._generator.normal(0, self._seed_sd * 0.75**0.5)
        )
        prefix_length = min(
            round(true_accuracy * self.row_count / 100) - self._band_size // 2,
            self.row_count - self._band_size,
        )
        correct_counts = self._generator.binomial(self._band_size, 0.5, EPOCH_COUNT)
        self._sampled_trials[cell, hyperparameters] = (
            prefix_length,
            correct_counts,
            int(self._generator.integers(2**32)),
        )
        return Trial(
            cell,
            hyperparameters,
            status="done",
            scores=tuple((100 * (prefix_length + correct_counts) / self.row_count).tolist()),
        )

    def get_predictions(self, trial: Trial) -> Array:
        """Return the predictions [epoch_count, row_count] of `trial`, generated lazily since few are read."""
        if trial.diverged:
            return np.zeros((EPOCH_COUNT, self.row_count), np.uint8)
        prefix_length, correct_counts, seed = self._sampled_trials[trial.cell, trial.settings]
        error_mask = np.ones((EPOCH_COUNT, self.row_count), np.uint8)
        error_mask[:, :prefix_length] = 0
        band_error_mask = np.arange(self._band_size) >= correct_counts[:, None]
        error_mask[:, prefix_length : prefix_length + self._band_size] = np.random.default_rng(seed).permuted(
            band_error_mask, axis=1
        )
        return self._labels ^ np.roll(error_mask, self._first_row_index, axis=1)


def is_in_interval(estimate: ScoreEstimate, true_value: float) -> bool:
    lower_bound, upper_bound = estimate.selection_free_interval
    return lower_bound <= true_value <= upper_bound


def iter_cell_observations(model_result: ModelResult, task: SimulatedTask) -> Iterator[tuple[str, float]]:
    """Yield (name, value) observations of `model_result` on `task`.

    Each bias excludes the dev set's sampling error, whose mean is zero.
    """
    [cell_score], estimate = model_result.cell_scores, model_result.estimate
    selected_true_mean, best_true_mean = (
        task.get_true_mean(trials[0]) for trials in (cell_score.selected_trials, cell_score.best_trials)
    )
    yield "paper's bias", estimate.score.value - task.dev_sampling_error - best_true_mean
    yield (
        "selection-free bias",
        estimate.selection_free_estimate.value - task.dev_sampling_error - selected_true_mean,
    )
    trials, selection_seed_count = select_configuration(model_result.trials)
    yield (
        "bias given divergence",
        estimate.selection_free_estimate.value
        - fmean(map(task.get_expected_score, trials[selection_seed_count:])),
    )
    yield "covers", is_in_interval(estimate, selected_true_mean)
    yield (
        "covers, single cell",
        is_in_interval(
            cell_score.to_score_estimate(DivergenceRateEstimator(model_result.trials)), selected_true_mean
        ),
    )


def iter_experiment_observations(
    protocol: SweepProtocol, sd_ratio: float, generator: np.random.Generator
) -> Iterator[tuple[str, float]]:
    """Simulate one experiment, and yield its (name, value) observations."""
    tasks = {
        task_name: SimulatedTask(task_name, protocol, sd_ratio, generator) for task_name in TASK_STATISTICS
    }

    def read_predictions(trials: Collection[Trial]) -> list[Array]:
        return [tasks[trial.cell.task].get_predictions(trial) for trial in trials]

    results_by_model, dev_sets = {}, {task_name: create_dev_set(task_name) for task_name in TASK_STATISTICS}
    # Each model is aggregated separately, so that its divergence rate is estimated from only its trials.
    for model_name in MODEL_OFFSETS:
        cells = [SweepCell(model_name, 0, CELL_BUDGET, task_name) for task_name in TASK_STATISTICS]
        trials = [
            trial
            for cell in cells
            for trial in run_search(protocol, partial(tasks[cell.task].run_trial, cell))
        ]
        model_results = aggregate_trials(trials, cells, protocol, dev_sets, read_predictions)
        [mean_result] = (
            model_result
            for key, model_result in compute_task_means(model_results, list(TASK_STATISTICS)).items()
            if key.task == GLUE_MEAN
        )
        results_by_model[model_name] = {
            key.task: model_result for key, model_result in model_results.items()
        } | {GLUE_MEAN: mean_result}
        for key, model_result in model_results.items():
            yield from iter_cell_observations(model_result, tasks[key.task])
        true_means = [
            tasks[key.task].get_true_mean(model_result.cell_scores[0].selected_trials[0])
            for key, model_result in model_results.items()
        ]
        yield "covers, mean", is_in_interval(mean_result.estimate, np.mean(true_means))
    for compared_model_name in ("identical", "better"):
        for task_name in results_by_model[compared_model_name]:
            pair_results = {
                ResultKey(model_name, PUBLISHED_BUDGET, task_name): results_by_model[model_name][task_name]
                for model_name in (compared_model_name, "first")
            }
            [comparison] = compare_results(pair_results)
            yield (
                f"{compared_model_name} differs{', mean' * (task_name == GLUE_MEAN)}",
                comparison.distinguishable,
            )


@dataclass(frozen=True)
class MeanEstimate:
    value: float
    standard_error: float


def simulate_experiments(strategy: str, sd_ratio: float, experiment_count: int) -> dict[str, MeanEstimate]:
    """Return the mean of each named observation over `experiment_count` experiments."""
    protocol, generator = (
        SweepProtocol(search=strategy, epochs=EPOCH_COUNT),
        np.random.default_rng(round(100 * sd_ratio)),
    )
    observations = defaultdict(list)
    for _ in range(experiment_count):
        for name, observation in iter_experiment_observations(protocol, sd_ratio, generator):
            observations[name].append(observation)
    return {
        name: MeanEstimate(np.mean(samples), np.std(samples) / len(samples) ** 0.5)
        for name, samples in observations.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--experiments", dest="experiment_count", type=int, default=150)
    parser.add_argument(
        "--search", dest="strategies", nargs="+", choices=("race", "grid"), default=["race", "grid"]
    )
    parser.add_argument("--sd-ratios", nargs="+", type=float, default=CONFIGURATION_SD_RATIOS)
    arguments = parser.parse_args()
    for strategy in arguments.strategies:
        for sd_ratio in arguments.sd_ratios:
            print(f"{strategy}, SD of the true means: {sd_ratio:g} seed SDs")
            for name, estimate in simulate_experiments(
                strategy, sd_ratio, arguments.experiment_count
            ).items():
                formatted_bias = f"{estimate.value:+.3f} ± {estimate.standard_error:.3f} points"
                print(
                    f"  {name:22} {formatted_bias if 'bias' in name else f'{estimate.value:.1%}'}", flush=True
                )


if __name__ == "__main__":
    main()
