"""Objectives in which the controller (ELECTRA's generator) corrupts the main encoder's input."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mcbert_ray.model.architecture import INIT_STD
from mcbert_ray.model.encoder import EncoderBackbone
from mcbert_ray.model.heads import TokenHead
from mcbert_ray.model.layers import Linear
from mcbert_ray.objectives.base import Objective
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.objectives.setup import Setup
from mcbert_ray.ops import sampling
from mcbert_ray.ops.linear import compute_vocabulary_logits

MAX_SHARPNESS_WARMUP_STEPS = 10_000


class Corruption(NamedTuple):
    mlm: Tensor  # the sum of the controller's masked-token loss
    ids: Tensor  # [row_count, length], with the controller's samples at the chosen positions
    replaced: Tensor  # [row_count, length]: True where `ids` differs from the original
    vectors: Tensor  # [position_count, controller_width]: the controller's output times sharpness, detached
    embedding_matrix: Tensor  # [vocab_size, controller_width], detached


class Controlled(Objective):
    """A subclass names the main encoder's loss in `main_loss`. The default loss mask is `batch.real`."""

    main_loss: str
    prior: Tensor  # [vocab_size], added to the controller's logits
    _sharpness_tensor: Tensor
    has_controller = True
    default_weight = 50.0
    compile_targets: tuple[str, ...] = (
        *Objective.compile_targets,
        "build_sampling_logits",
        "collect_metric_sums",
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.weights = {"mlm": 1.0, self.main_loss: setup.loss_weight or self.default_weight}
        self.bias = nn.Parameter(torch.zeros(setup.main.vocab_size))
        has_prior = setup.controller.is_modern or setup.random_token_fraction > 0
        # The prior is separate from the bias, which the main encoder shares and would have to cancel.
        self.register_buffer("prior", torch.zeros_like(self.bias), persistent=has_prior)
        self.controller = EncoderBackbone(setup.controller)
        self.to_controller = Linear(setup.main.embedding_size, setup.controller.width, bias=False)
        self.controller_head = TokenHead(setup.controller)
        self.register_buffer("_sharpness_tensor", torch.ones(()), persistent=False)
        self.sharpness = 1.0

    @property
    def sharpness(self) -> float:
        """The factor on the contextual part of the sampling logits. At 0, samples ignore the context."""
        return self._sharpness

    @sharpness.setter
    def sharpness(self, sharpness: float) -> None:
        # Compiled code and CUDA graphs read the tensor, so a new value needs no recompilation or recapture.
        self._sharpness, self.is_tempered = sharpness, sharpness < 1
        self._sharpness_tensor.fill_(sharpness)

    @property
    def graph_key(self) -> bool:
        return self.is_tempered

    @property
    def detection_loss_name(self) -> str:
        return self.main_loss

    @property
    def controller_bias(self) -> Tensor:
        return self.bias + self.prior

    def set_step(self, step: int, step_count: int) -> None:
        """Set `sharpness` for `step` of `step_count`.

        A warmup helps because an untrained main encoder learns little from hard negatives.
        """
        if self.setup.uses_sharpness_warmup:
            self.sharpness = min(1.0, (step + 1) / min(step_count, MAX_SHARPNESS_WARMUP_STEPS)) ** 3
        else:
            self.sharpness = 1.0

    @torch.no_grad()
    def initialize_from_corpus(self, token_counts: Tensor) -> None:
        """Set the unigram prior, and scale the projection so that the controller's loss decreases earlier.

        The projection's standard deviation becomes `projection_gain / sqrt(embedding_size)`. The scale
        is for random embeddings only: with pretrained embeddings, the larger logits would dominate the prior.
        """
        if self.setup.random_token_fraction:
            self.initialize_unigram_prior(token_counts)
        if gain := self.setup.projection_gain:
            self.to_controller.weight.mul_(gain / math.sqrt(self.setup.main.embedding_size) / INIT_STD)

    @torch.no_grad()
    def initialize_unigram_prior(self, token_counts: Tensor) -> None:
        """Initialize the controller's logits to the log of `token_counts` [vocab_size].

        Otherwise only masked positions get high-frequency candidates early in training, so MC-BERT's main
        encoder can detect a replacement from the candidates, without the context.
        """
        log_counts = token_counts.to(self.bias).masked_fill(self.is_special, 0).log1p()
        self.prior.copy_(log_counts - log_counts.mean())

    def counts(self, batch: PretrainBatch) -> dict[str, Tensor]:
        return {"mlm": batch.chosen.sum(), self.main_loss: batch.real.sum()}

    def corrupt(self, batch: PretrainBatch, every_position: bool = False) -> Corruption:
        """Return the `Corruption` that replaces the chosen tokens of `batch` with the controller's samples.

        The returned `vectors` cover `batch.masked_indices`, or all positions with `every_position`.
        """
        dtype, masked_indices = self.controller.dtype, batch.masked_indices
        masked_tokens = batch.tokens(self.mask_inputs(batch))
        embeddings = self.to_controller(self.encoder.words(masked_tokens.ids).to(dtype))
        vectors = self.controller_head(
            self.controller.encode_embeddings(
                embeddings, masked_tokens, None if every_position else masked_indices
            )
        )
        embedding_matrix = self.to_controller(self.encoder.words.weight.to(dtype))
        masked_vectors = vectors.index_select(0, masked_indices) if every_position else vectors
        bias = self.controller_bias
        logits = compute_vocabulary_logits(masked_vectors, embedding_matrix, bias)
        vectors = vectors.detach() * self._sharpness_tensor if self.is_tempered else vectors.detach()
        sampling_logits = self.build_sampling_logits(logits.detach(), bias.detach())
        noise = batch.noise(sampling.UNIFORMS_PER_SAMPLE).flatten(0, 1)[masked_indices]
        sampled_ids = self.sample_tokens(sampling_logits, noise).view_as(batch.masked_positions)
        ids = batch.ids.scatter(1, batch.masked_positions, sampled_ids).where(batch.chosen, batch.ids)
        mlm_loss = self.vocabulary_loss(logits, batch.mlm_targets)
        return Corruption(mlm_loss, ids, ids != batch.ids, vectors, embedding_matrix.detach())

    def build_sampling_logits(self, logits: Tensor, bias: Tensor) -> Tensor:
        """Return `logits` tempered toward `bias`, with special tokens masked, and padded to blocks."""
        if self.is_tempered:
            logits = bias.to(logits.dtype).lerp(logits, self._sharpness_tensor.to(logits.dtype))
        return sampling.pad_to_blocks(logits.masked_fill(self.is_special, -torch.inf), -torch.inf)

    def mask_inputs(self, batch: PretrainBatch) -> Tensor:
        """Return the controller's input ids [row_count, length]."""
        return batch.ids.masked_fill(batch.chosen, self.setup.vocabulary.mask)

    def sample_tokens(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Return distinct ids for each row of `logits`, one per `UNIFORMS_PER_SAMPLE` columns of `noise`."""
        return sampling.sample_without_replacement(logits, noise).clamp_(max=self.setup.main.vocab_size - 1)

    def collect_metric_sums(
        self, batch: PretrainBatch, corruption: Corruption, loss: Tensor, predicted_replaced: Tensor
    ) -> dict[str, Tensor]:
        """Return the output of `forward`, given the summed main `loss` and per-token `predicted_replaced`."""
        predicted_replaced = predicted_replaced.view_as(batch.real) & batch.real
        return {
            "mlm": corruption.mlm,
            self.main_loss: loss,
            "real_tokens": batch.real.sum(),
            "replaced_tokens": corruption.replaced.sum(),
            "predicted_positives": predicted_replaced.sum(),
            "true_positives": (predicted_replaced & corruption.replaced).sum(),
        }

    def compute_metrics(self, sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
        replaced_fraction = sums["replaced_tokens"] / max(counts[self.main_loss], 1)
        return super().compute_metrics(sums, counts) | {
            "precision": sums["true_positives"] / max(sums["predicted_positives"], 1),
            "recall": sums["true_positives"] / max(sums["replaced_tokens"], 1),
            "replaced_share": sums["replaced_tokens"] / max(sums["real_tokens"], 1),
            "sharpness": self.sharpness,
            "blind_loss": self.compute_baseline_loss(replaced_fraction) if 0 < replaced_fraction < 1 else 0.0,
        }

    def compute_baseline_loss(self, replaced_fraction: float) -> float:
        """Return the main loss of a model that predicts from `replaced_fraction`, without the context."""
        original_fraction = 1 - replaced_fraction
        return -replaced_fraction * math.log(replaced_fraction) - original_fraction * math.log(
            original_fraction
        )
