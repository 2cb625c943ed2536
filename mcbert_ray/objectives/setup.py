"""The parameters of an objective and of its FLOP count. Does not import torch."""

from dataclasses import dataclass

from mcbert_ray.corpus.manifest import Vocabulary
from mcbert_ray.model.architecture import Architecture

MASK_RATE = 0.15  # the paper's mask rate, which validation always uses


@dataclass(frozen=True)
class Setup:
    main: Architecture
    controller: Architecture
    vocabulary: Vocabulary
    length: int  # tokens per row
    candidates: int = 10  # MC-BERT's candidate count k, including [NOTA]
    loss_weight: float | None = None  # None selects the objective's `default_weight`
    mask_rate: float = MASK_RATE
    # The fraction of masked positions at which MC-BERT's controller gets a random token instead of [MASK].
    # If it is positive, the controller of any objective is initialized with the unigram prior.
    random_token_fraction: float = 0.0
    uses_sharpness_warmup: bool = False
    projection_gain: float | None = None  # see `Controlled.initialize_from_corpus`
