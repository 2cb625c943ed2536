"""MC-BERT: at every position, select the original token among k candidates, or "none of the above"."""

import math

import torch
from torch import Tensor, nn

from mcbert_ray.model.architecture import INIT_STD
from mcbert_ray.model.heads import TokenHead
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.objectives.controller import Controlled, Corruption
from mcbert_ray.objectives.setup import Setup
from mcbert_ray.ops import IGNORE_INDEX, sampling
from mcbert_ray.ops.candidate_scores import score_candidates
from mcbert_ray.ops.cross_entropy import sum_cross_entropy
from mcbert_ray.ops.embedding import gather_embeddings
from mcbert_ray.ops.linear import apply_linear

# Logits per chunk of candidate sampling: a CPU chunk fits in the cache, and a GPU chunk saturates the GPU.
_MAX_CPU_LOGIT_COUNT, _MAX_GPU_LOGIT_COUNT = 2**23, 2**29


class McBert(Controlled):
    main_loss = "question"
    default_weight = 20.0
    compile_targets = (*Controlled.compile_targets, "compute_question_loss")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.token_head = TokenHead(setup.main)
        if setup.vocabulary.nota is None:
            self.nota_row = nn.Parameter(torch.randn(setup.main.embedding_size) * INIT_STD)
            self.nota_bias = nn.Parameter(torch.zeros(()))

    def forward(self, batch: PretrainBatch) -> dict[str, Tensor]:
        corruption = self.corrupt(batch, every_position=True)
        candidates = self.sample_candidates(batch, corruption)
        vectors = self.token_head(self.encoder(batch.tokens(corruption.ids)))
        scores = score_candidates(vectors, self.encoder.words.weight, candidates)
        scores = scores + gather_embeddings(self.bias[:, None], candidates).squeeze(-1)
        loss, predicted_replaced = self.compute_question_loss(batch, corruption, vectors, scores)
        return self.collect_metric_sums(batch, corruption, loss, predicted_replaced)

    def compute_question_loss(
        self, batch: PretrainBatch, corruption: Corruption, vectors: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss given `scores` [token_count, k - 1], and the predicted replacements."""
        logits = torch.cat([self.score_nota(vectors)[:, None], scores], 1)
        targets = (corruption.replaced * scores.shape[1]).where(batch.real, IGNORE_INDEX).flatten()
        return sum_cross_entropy(logits, targets), logits.detach().softmax(1)[:, 0] < 0.5

    def mask_inputs(self, batch: PretrainBatch) -> Tensor:
        """Return the controller's input ids for `batch`. In training, unigram samples replace some masks.

        A controller that is trained only at masks samples implausible negatives at unmasked positions, and
        the main encoder learns to detect those negatives. Random tokens train the controller to predict
        from the context alone.
        """
        masked_ids, random_token_fraction = super().mask_inputs(batch), self.setup.random_token_fraction
        if not (self.training and random_token_fraction):
            return masked_ids
        noise_offset = sampling.UNIFORMS_PER_SAMPLE * self.setup.candidates
        selection_noise, token_noise = batch.noise(2, start_index=noise_offset).unbind(2)
        unigram_logits = self.prior.masked_fill(self.is_special, -torch.inf)
        random_ids = sampling.sample_categorical(unigram_logits[None], token_noise.double().reshape(1, -1))
        return random_ids.view_as(masked_ids).where(
            batch.chosen & (selection_noise < random_token_fraction), masked_ids
        )

    @torch.no_grad()
    def sample_candidates(self, batch: PretrainBatch, corruption: Corruption) -> Tensor:
        """Return candidate ids [token_count, k - 1], without [NOTA].

        Where `corruption.replaced` is true, the last candidate is the original token.
        """
        embedding_matrix = sampling.pad_to_blocks(corruption.embedding_matrix, 0, dim=0)
        bias = self.controller_bias.masked_fill(self.is_special, -torch.inf)
        bias = sampling.pad_to_blocks(bias, -torch.inf).to(embedding_matrix.dtype)
        original_ids = batch.ids.view(-1, 1)
        noise_count = sampling.UNIFORMS_PER_SAMPLE * (self.setup.candidates - 1)
        # `corrupt` has used the noise of the first sample.
        noise = batch.noise(noise_count, start_index=sampling.UNIFORMS_PER_SAMPLE).flatten(0, 1)
        max_logit_count = _MAX_CPU_LOGIT_COUNT if embedding_matrix.is_cpu else _MAX_GPU_LOGIT_COUNT
        chunk_size = max(1, max_logit_count // len(embedding_matrix))
        tensor_chunks = (tensor.split(chunk_size) for tensor in (corruption.vectors, original_ids, noise))
        candidates = torch.cat(
            [
                self.sample_tokens(
                    sampling.exclude_ids(apply_linear(vectors, embedding_matrix, bias), ids), chunk_noise
                )
                for vectors, ids, chunk_noise in zip(*tensor_chunks, strict=True)
            ]
        )
        candidates[:, -1:] = original_ids.where(corruption.replaced.view(-1, 1), candidates[:, -1:])
        return candidates

    def score_nota(self, vectors: Tensor) -> Tensor:
        """Return the [NOTA] logits [token_count] of `vectors`, without a per-token embedding lookup."""
        nota_id = self.setup.vocabulary.nota
        if nota_id is None:
            return vectors.float() @ self.nota_row + self.nota_bias
        return vectors.float() @ self.encoder.words.weight[nota_id] + self.bias[nota_id]

    def compute_baseline_loss(self, replaced_fraction: float) -> float:
        candidate_loss = replaced_fraction * math.log(self.setup.candidates - 1)
        return super().compute_baseline_loss(replaced_fraction) + candidate_loss
