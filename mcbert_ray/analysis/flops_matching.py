"""The FLOPs that one model needs to match the final score of a target model."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations
from typing import Literal

BoundKind = Literal["at most", "about", "more than"]
ScoreCurve = Sequence[tuple[float, float]]  # (FLOPs, score), by ascending FLOPs


@dataclass(frozen=True)
class FlopsMatch:
    """The `flops` at which `model` reaches `target_score`, the score of `target_model` at `target_flops`."""

    model: str
    target_model: str
    target_flops: float  # 0 for a published model
    target_score: float
    bound_kind: BoundKind  # whether `flops` is an upper bound, an interpolation or a lower bound
    flops: float


def interpolate_flops(curve: ScoreCurve, target_score: float) -> tuple[BoundKind, float]:
    """Return the FLOPs at which `curve` first reaches `target_score`, linearly interpolated in log FLOPs.

    Nothing is extrapolated: outside the curve, the result is a bound at its first or last point.
    """
    if curve[0][1] >= target_score:
        return "at most", curve[0][0]
    for (flops, score), (next_flops, next_score) in pairwise(curve):
        if next_score >= target_score:
            fraction = (target_score - score) / (next_score - score)
            return "about", flops * math.pow(next_flops / flops, fraction)
    return "more than", curve[-1][0]


def list_flops_matches(
    curves: Mapping[str, ScoreCurve], untrained_models: Collection[str]
) -> list[FlopsMatch]:
    """Return a match for each model with several budgets in `curves` and each different target model.

    The target score is the last point of the target's curve. `untrained_models` are never targets.
    """
    matches = []
    for target_model, model in permutations(curves, 2):
        if len(curves[model]) > 1 and target_model not in untrained_models:
            target_flops, target_score = curves[target_model][-1]
            bound_kind, flops = interpolate_flops(curves[model], target_score)
            matches.append(FlopsMatch(model, target_model, target_flops, target_score, bound_kind, flops))
    return matches
