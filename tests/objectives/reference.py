"""A reference implementation of the losses, one row and one position at a time.

The module shares no code with `mcbert_ray`: its inputs are an objective's parameters and sampled tokens.
"""

import math

import torch

from tests.objectives.examples import MASK_ID


class ReferenceObjective:
    def __init__(self, objective):
        self.parameters = dict(objective.named_parameters())
        self.setup = objective.setup
        self.embedding_matrix, self.bias = self.parameters["encoder.words.weight"], self.parameters["bias"]

    def apply_linear(self, module_name, inputs):
        return inputs @ self.parameters[f"{module_name}.weight"].T + self.parameters[f"{module_name}.bias"]

    def apply_layer_norm(self, module_name, inputs):
        centered_inputs = inputs - inputs.mean(-1, keepdim=True)
        normalized_inputs = centered_inputs / (centered_inputs.square().mean(-1, keepdim=True) + 1e-12).sqrt()
        return (
            normalized_inputs * self.parameters[f"{module_name}.weight"]
            + self.parameters[f"{module_name}.bias"]
        )

    def apply_token_head(self, module_name, states):
        return self.apply_layer_norm(
            f"{module_name}.norm", apply_gelu(self.apply_linear(f"{module_name}.dense", states))
        )

    def apply_attention(self, block_name, head_count, states):
        qkv = [
            tensor.chunk(head_count, 1)
            for tensor in self.apply_linear(f"{block_name}.qkv", states).chunk(3, 1)
        ]
        head_outputs = [
            (query @ key.T / math.sqrt(query.shape[1])).softmax(1) @ value
            for query, key, value in zip(*qkv, strict=True)
        ]
        return self.apply_linear(f"{block_name}.mix", torch.cat(head_outputs, 1))

    def run_backbone(self, module_name, architecture, embeddings):
        position_embeddings = self.parameters[f"{module_name}.positions.weight"][: len(embeddings)]
        states = self.apply_layer_norm(f"{module_name}.norm", embeddings + position_embeddings)
        for layer_index in range(architecture.layers):
            block_name = f"{module_name}.blocks.{layer_index}"
            attention_output = self.apply_attention(block_name, architecture.heads, states)
            states = self.apply_layer_norm(f"{block_name}.attention_norm", states + attention_output)
            ffn_output = self.apply_linear(
                f"{block_name}.down", apply_gelu(self.apply_linear(f"{block_name}.up", states))
            )
            states = self.apply_layer_norm(f"{block_name}.output_norm", states + ffn_output)
        return states

    def run_main_encoder(self, ids, segments=None):
        segment_embeddings = 0 if segments is None else self.parameters["encoder.segments.weight"][segments]
        return self.run_backbone("encoder", self.setup.main, self.embedding_matrix[ids] + segment_embeddings)

    def compute_controller_logits(self, ids, is_chosen):
        projected_matrix = self.embedding_matrix @ self.parameters["to_controller.weight"].T
        embeddings = projected_matrix[ids.masked_fill(is_chosen, MASK_ID)]
        states = self.run_backbone("controller", self.setup.controller, embeddings)
        return self.apply_token_head("controller_head", states) @ projected_matrix.T + self.bias

    def compute_vocabulary_logits(self, states):
        return self.apply_token_head("token_head", states) @ self.embedding_matrix.T + self.bias

    def compute_mlm_loss(self, batch, corrupted_ids, has_next_sentence_loss):
        mlm_losses, next_sentence_losses = [], []
        rows = iter_unpadded_rows(batch, corrupted_ids, batch.chosen, batch.segments)
        for label, (ids, input_ids, is_chosen, segments) in zip(batch.labels, rows, strict=True):
            states = self.run_main_encoder(input_ids, segments if has_next_sentence_loss else None)
            logits = self.compute_vocabulary_logits(states)
            mlm_losses += map(compute_nll, logits[is_chosen], ids[is_chosen])
            if has_next_sentence_loss:
                pooled_state = self.apply_linear("pooler", states[0]).tanh()
                next_sentence_losses.append(
                    compute_nll(self.apply_linear("next_sentence", pooled_state), label)
                )
        return compute_mean(mlm_losses) + (
            compute_mean(next_sentence_losses) if has_next_sentence_loss else 0
        )

    def compute_controller_loss(self, batch):
        losses = []
        for ids, is_chosen in iter_unpadded_rows(batch, batch.chosen):
            logits = self.compute_controller_logits(ids, is_chosen)
            losses += map(compute_nll, logits[is_chosen], ids[is_chosen])
        return compute_mean(losses)

    def compute_electra_loss(self, batch, corrupted_ids, loss_mask):
        losses = []
        for ids, input_ids, has_loss in iter_unpadded_rows(batch, corrupted_ids, loss_mask):
            hidden_states = apply_gelu(
                self.apply_linear("binary_head.dense", self.run_main_encoder(input_ids))
            )
            probabilities = self.apply_linear("binary_head.score", hidden_states).sigmoid()[:, 0]
            losses += [
                -(probability if input_ids[position] != ids[position] else 1 - probability).log()
                for position, probability in enumerate(probabilities)
                if has_loss[position]
            ]
        return self.compute_controller_loss(batch) + 50 * compute_mean(losses)

    def compute_electra_complex_loss(self, batch, corrupted_ids):
        losses = []
        for ids, input_ids in iter_unpadded_rows(batch, corrupted_ids):
            losses += map(compute_nll, self.compute_vocabulary_logits(self.run_main_encoder(input_ids)), ids)
        return self.compute_controller_loss(batch) + 50 * compute_mean(losses)

    def compute_mcbert_loss(self, batch, corrupted_ids, sampled_ids, loss_weight):
        nota_id, candidate_count, losses = self.setup.vocabulary.nota, self.setup.candidates, []
        if nota_id is None:
            nota_row, nota_bias = self.parameters["nota_row"], self.parameters["nota_bias"]
        else:
            nota_row, nota_bias = self.embedding_matrix[nota_id], self.bias[nota_id]
        sampled_ids = sampled_ids.view(*batch.ids.shape, -1)
        for ids, input_ids, row_negatives in iter_unpadded_rows(batch, corrupted_ids, sampled_ids):
            vectors = self.apply_token_head("token_head", self.run_main_encoder(input_ids))
            for original_id, input_id, negatives, vector in zip(
                ids, input_ids, row_negatives, vectors, strict=True
            ):
                if input_id == original_id:
                    candidates, target = negatives[: candidate_count - 1], 0
                else:
                    candidates, target = [original_id, *negatives[: candidate_count - 2]], 1
                logits = [vector @ nota_row + nota_bias]
                logits += [
                    vector @ self.embedding_matrix[token_id] + self.bias[token_id] for token_id in candidates
                ]
                assert len(logits) == candidate_count
                losses.append(compute_nll(torch.stack(logits), target))
        return self.compute_controller_loss(batch) + loss_weight * compute_mean(losses)


def iter_unpadded_rows(batch, *tensors):
    """Yield each row of `batch.ids` and of `tensors`, without its padding."""
    for row_index, is_real in enumerate(batch.real):
        yield [tensor[row_index][is_real] for tensor in (batch.ids, *tensors)]


def apply_gelu(inputs):
    return inputs * (1 + torch.erf(inputs / math.sqrt(2))) / 2


def compute_nll(logits, target):
    return -logits.softmax(0)[target].log()


def compute_mean(losses):
    return sum(losses) / len(losses)
