"""The sort key by which every search, report and export ranks configurations."""

from collections.abc import Collection
from statistics import fmean

from mcbert_ray.sweep.trials import Trial


def get_rank_key(trials: Collection[Trial]) -> tuple[float, float]:
    """Return a sort key: the mean score of `trials`, then the negated fraction that diverged."""
    return fmean(trial.score for trial in trials), -fmean(trial.diverged for trial in trials)
