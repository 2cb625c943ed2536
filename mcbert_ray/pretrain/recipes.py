"""The defaults that `recipe: paper` and `recipe: fast` select. Does not import torch."""

import math
from dataclasses import dataclass, replace

from mcbert_ray.model.architecture import DEFAULT_DROPOUT_PROBABILITY, Architecture, RotaryAttention
from mcbert_ray.objectives.setup import MASK_RATE


@dataclass(frozen=True)
class Recipe:
    is_modern: bool  # ModernBERT's architecture, rather than BERT's
    uses_muon: bool
    uses_sharpness_warmup: bool  # see `Controlled.set_step`
    projection_gain: float | None  # see `Controlled.initialize_from_corpus`
    random_token_fraction: float  # see `McBert.mask_inputs`
    dropout_probability: float
    mlm_mask_rate: float  # for `roberta` only: a higher mask rate did not improve MC-BERT's main encoder
    peak_learning_rates: tuple[tuple[float, float], ...]  # pairs of a maximum width and a learning rate

    def get_peak_learning_rate(self, width: int) -> float:
        """Return the default peak learning rate for a main encoder of `width`."""
        return next(
            learning_rate for max_width, learning_rate in self.peak_learning_rates if width <= max_width
        )

    def create_architecture(
        self,
        vocab_size: int,
        sequence_length: int,
        layer_count: int,
        width: int,
        ffn_width: int,
        head_count: int,
    ) -> Architecture:
        """Return the recipe's architecture. `ffn_width` is the intermediate size without gating."""
        architecture = Architecture(
            vocab_size, sequence_length, layer_count, width, ffn_width, head_count, width
        )
        if not self.is_modern:
            return architecture
        # A gated feed-forward network has 3 weight matrices instead of 2, so 2/3 of `ffn_width`, rounded to a
        # multiple of 32, keeps the parameter count about equal.
        gated_ffn_width = 32 * max(1, round(ffn_width / 48))
        # Sliding-window attention is local from initialization, so the layers need not learn locality.
        sliding_attention = RotaryAttention(window_radius=max(4, width // 32))
        attention_by_layer = tuple(
            sliding_attention if layer_index % 3 and layer_index < layer_count - 1 else RotaryAttention()
            for layer_index in range(layer_count)
        )
        return replace(architecture, ffn=gated_ffn_width, norm_eps=1e-5, rotary=attention_by_layer)


RECIPES = {
    "paper": Recipe(
        is_modern=False,
        uses_muon=False,
        uses_sharpness_warmup=False,
        projection_gain=None,
        random_token_fraction=0.0,
        dropout_probability=DEFAULT_DROPOUT_PROBABILITY,
        mlm_mask_rate=MASK_RATE,
        peak_learning_rates=((128, 1e-3), (256, 5e-4), (512, 2e-4), (math.inf, 1e-4)),
    ),
    "fast": Recipe(
        is_modern=True,
        uses_muon=True,
        uses_sharpness_warmup=True,
        projection_gain=3,
        random_token_fraction=0.2,
        dropout_probability=0.0,
        mlm_mask_rate=0.3,
        peak_learning_rates=((128, 4e-3), (256, 2e-3), (512, 1e-3), (math.inf, 5e-4)),
    ),
}
