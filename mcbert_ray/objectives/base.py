"""The base class of objectives: a module that returns the sums of its losses over a batch."""

from collections.abc import Hashable, Mapping
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mcbert_ray.corpus.rows import PaddedRows
from mcbert_ray.model.encoder import Encoder
from mcbert_ray.objectives.batch import (
    InputRows,
    PretrainBatch,
    generate_random_bits,
    sample_masked_positions,
)
from mcbert_ray.objectives.setup import Setup
from mcbert_ray.ops.cross_entropy import sum_cross_entropy


class Objective(nn.Module):
    """A subclass sets `weights`, and implements `counts` and `forward`."""

    weights: dict[str, float]  # the weight of each loss's mean in the total loss
    model_class = "BertModel"  # the Transformers class of a checkpoint
    compile_targets: tuple[str, ...] = ("vocabulary_loss",)  # attributes to compile besides the layers
    has_controller: ClassVar[bool] = False
    is_special: Tensor  # [vocab_size]

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.vocabulary_loss = sum_cross_entropy
        self.encoder = Encoder(setup.main)
        # A pretrained model's embedding matrix may have rows for ids that its tokenizer never produces.
        is_special = torch.arange(setup.main.vocab_size) >= setup.vocabulary.size
        is_special[list(setup.vocabulary.special)] = True
        self.register_buffer("is_special", is_special, persistent=False)

    def counts(self, batch: PretrainBatch) -> dict[str, Tensor]:
        """Return each loss's term count in `batch`.

        Means are over the global batch, so the trainer calls this method before `forward`.
        """
        raise NotImplementedError

    def forward(self, batch: PretrainBatch) -> dict[str, Tensor]:
        """Return the sum of each loss over `batch`, and the additional sums that `compute_metrics` reads."""
        raise NotImplementedError

    def initialize_from_corpus(self, token_counts: Tensor) -> None:
        """Adjust the initial weights, given corpus `token_counts` [vocab_size]. Not called on resume."""

    def set_step(self, step: int, step_count: int) -> None:
        """Set the scheduled values for training or validation after `step` of `step_count` updates."""

    @property
    def graph_key(self) -> Hashable:
        """The Python state that `forward` branches on. Each value gets a separate CUDA graph."""
        return None

    @property
    def detection_loss_name(self) -> str | None:
        """The name of the main encoder's loss on a controller's replacements, for the health check."""
        return None

    def build_inputs(
        self, rows: PaddedRows, random_rows: PaddedRows, noise: NDArray[np.float64]
    ) -> InputRows:
        """Return the unmasked inputs for `rows`, given `random_rows` and uniform `noise` [row_count, 2]."""
        return InputRows(
            rows.ids, rows.lengths, np.zeros(rows.ids.shape, np.int64), np.zeros_like(rows.lengths)
        )

    def make_batch(
        self,
        rows: PaddedRows,
        random_rows: PaddedRows,
        seed: tuple[int, ...],
        first_row_index: int,
        mask_rate: float,
    ) -> PretrainBatch:
        """Return the batch of `rows`, which start at `first_row_index` in the global batch with `seed`."""
        random_bits = generate_random_bits(seed, first_row_index, len(rows.ids), 4 + rows.ids.shape[1])
        seeds, noise, sort_keys = (
            random_bits[:, 0].astype(np.int64),
            (random_bits[:, 1:4] >> 11) * 2.0**-53,
            random_bits[:, 4:],
        )
        inputs = self.build_inputs(rows, random_rows, noise[:, 1:])
        is_real, is_chosen, masked_positions = sample_masked_positions(
            inputs, self.setup.vocabulary, mask_rate, sort_keys, noise[:, 0]
        )
        arrays = inputs.ids, is_real, inputs.segments, inputs.labels, is_chosen, masked_positions, seeds
        return PretrainBatch(*map(torch.from_numpy, arrays))

    def run_unweighted_backward(self, batch: PretrainBatch) -> None:
        """Run a forward and a backward pass on `batch` for profiling. The gradients ignore `weights`."""
        sums = self(batch)
        torch.stack([sums[name] for name in self.weights]).sum().backward()

    def compute_metrics(self, sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
        """Return the total loss and each loss's mean, from the outputs of `forward` and `counts`."""
        mean_losses = {name: sums[name] / max(counts[name], 1) for name in self.weights}
        return {
            "loss": sum(weight * mean_losses[name] for name, weight in self.weights.items()),
            **mean_losses,
        }
