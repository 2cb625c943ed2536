"""ELECTRA, and the two ablations of its task's difficulty."""

import math

import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.model.heads import BinaryHead, TokenHead
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.objectives.controller import Controlled
from mcbert_ray.objectives.setup import Setup
from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.ops.linear import compute_vocabulary_logits
from mcbert_ray.ops.sampling import UNIFORMS_PER_SAMPLE


class Electra(Controlled):
    """Replaced token detection at every non-padding position."""

    main_loss = "replaced"
    model_class = "ElectraForPreTraining"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.binary_head = BinaryHead(setup.main.width)

    def get_loss_mask(self, batch: PretrainBatch) -> Tensor:
        """Return a mask [row_count, length]: True at the positions of `batch` that the main loss covers."""
        return batch.real

    def counts(self, batch: PretrainBatch) -> dict[str, Tensor]:
        return super().counts(batch) | {self.main_loss: self.get_loss_mask(batch).sum()}

    def forward(self, batch: PretrainBatch) -> dict[str, Tensor]:
        corruption = self.corrupt(batch)
        logits = self.binary_head(self.encoder(batch.tokens(corruption.ids))).view_as(batch.ids)
        token_losses = F.binary_cross_entropy_with_logits(
            logits, corruption.replaced.float(), reduction="none"
        )
        loss = token_losses.where(self.get_loss_mask(batch), 0).sum()
        return self.collect_metric_sums(batch, corruption, loss, logits > 0)


class ElectraSample(Electra):
    """Replaced token detection at half of the positions: the chosen positions and a random sample."""

    def get_loss_mask(self, batch: PretrainBatch) -> Tensor:
        mask_rate, noise = self.setup.mask_rate, batch.noise(1, start_index=UNIFORMS_PER_SAMPLE)[..., 0]
        return batch.chosen | (batch.real & (noise < (0.5 - mask_rate) / (1 - mask_rate)))


class ElectraComplex(Controlled):
    """Predicts the original token from the whole vocabulary, at every non-padding position."""

    main_loss = "original"
    model_class = "ElectraForMaskedLM"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.token_head = TokenHead(setup.main)

    def forward(self, batch: PretrainBatch) -> dict[str, Tensor]:
        corruption = self.corrupt(batch)
        vectors = self.token_head(self.encoder(batch.tokens(corruption.ids)))
        logits = compute_vocabulary_logits(vectors, self.encoder.words.weight, self.bias)
        loss = self.vocabulary_loss(logits, batch.ids.where(batch.real, IGNORE_INDEX).flatten())
        return self.collect_metric_sums(batch, corruption, loss, logits.argmax(1) != corruption.ids.flatten())

    def compute_baseline_loss(self, replaced_fraction: float) -> float:
        # The unigram entropy is about two thirds of the entropy of a uniform distribution.
        token_loss = replaced_fraction * math.log(self.setup.main.vocab_size) * 2 / 3
        return super().compute_baseline_loss(replaced_fraction) + token_loss
