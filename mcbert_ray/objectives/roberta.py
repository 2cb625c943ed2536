"""RoBERTa: masked language modeling with dynamic masking."""

import torch
from torch import Tensor, nn

from mcbert_ray.model.heads import TokenHead
from mcbert_ray.objectives.base import Objective
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.objectives.setup import Setup
from mcbert_ray.ops.linear import compute_vocabulary_logits


class Roberta(Objective):
    model_class = "BertForMaskedLM"
    non_special_ids: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.weights = {"mlm": 1.0}
        self.bias = nn.Parameter(torch.zeros(setup.main.vocab_size))
        self.token_head = TokenHead(setup.main)
        self.register_buffer("non_special_ids", torch.nonzero(~self.is_special).flatten(), persistent=False)

    def counts(self, batch: PretrainBatch) -> dict[str, Tensor]:
        return {"mlm": batch.chosen.sum()}

    def forward(self, batch: PretrainBatch) -> dict[str, Tensor]:
        states = self.encoder(batch.tokens(self.corrupt(batch)), output_indices=batch.masked_indices)
        return {"mlm": self.compute_mlm_loss(states, batch)}

    def corrupt(self, batch: PretrainBatch) -> Tensor:
        """Return `batch.ids` with 80% of the chosen tokens masked, 10% random and 10% unchanged."""
        action_noise, token_noise = batch.noise(2).unbind(2)
        random_ids = self.non_special_ids[(token_noise.double() * len(self.non_special_ids)).long()]
        corrupted_ids = torch.where(action_noise < 0.8, self.setup.vocabulary.mask, random_ids)
        return torch.where(batch.chosen & (action_noise < 0.9), corrupted_ids, batch.ids)

    def compute_mlm_loss(self, states: Tensor, batch: PretrainBatch) -> Tensor:
        """Return the summed cross-entropy, given the `states` at `batch.masked_indices`."""
        logits = compute_vocabulary_logits(self.token_head(states), self.encoder.words.weight, self.bias)
        return self.vocabulary_loss(logits, batch.mlm_targets)
