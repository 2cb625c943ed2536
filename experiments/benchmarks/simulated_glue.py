"""The assumptions and the search loop that the GLUE simulations share."""

from collections.abc import Callable

from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.sweep.strategies import get_next_round
from mcbert_ray.sweep.trials import Trial

# The standard deviation of BERT-base's dev score over seeds, by task name.
SEED_SDS = {
    "cola": 1.30,
    "sst2": 0.49,
    "mrpc": 0.70,
    "stsb": 0.29,
    "qqp": 0.10,
    "mnli": 0.15,
    "qnli": 0.33,
    "rte": 1.93,
}
CONFIGURATION_SD_RATIOS = (0, 0.25, 1, 3)  # SDs of the configurations' true means, in seed SDs


def get_divergence_probability(hyperparameters: Hyperparameters) -> float:
    """Return 0.05 if `hyperparameters` has one of the paper's two highest learning rates, or else 0."""
    return 0.05 if hyperparameters.learning_rate >= 7e-5 else 0.0


def run_search(protocol: SweepProtocol, run_trial: Callable[[Hyperparameters], Trial]) -> list[Trial]:
    """Call `run_trial` for every trial that `protocol`'s search requests, and return the trials."""
    trials: list[Trial] = []
    while requested_hyperparameters := get_next_round(protocol, trials)[1]:
        trials += map(run_trial, requested_hyperparameters)
    return trials
