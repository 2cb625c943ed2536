"""This package's encoder with a task head."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcbert_ray.checkpoints.conversion import Weights
from mcbert_ray.config.tasks import PER_TEXT_KINDS, TaskKind
from mcbert_ray.finetune.first_token_layer import FirstTokenBertLayer
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.model.encoder import Encoder
from mcbert_ray.model.heads import TokenHead
from mcbert_ray.model.layers import Linear
from mcbert_ray.model.tokens import PackedTokens
from mcbert_ray.ops.dropout import apply_dropout

EMBEDDING_MATRIX_NAME = "encoder.words.weight"


class TaskModel(nn.Module):
    """Maps tokens to logits [row_count, logit_count]: a row per example or, for tagging and qa, per token.

    The head matches the Transformers head for `architecture`, so that the model can be exported. The
    embedding matrix has only the rows of `used_token_ids`. The outputs are unchanged, since only those rows
    are read, and the optimizer updates a much smaller matrix.
    """

    token_id_to_row: Tensor
    used_token_ids: Tensor

    def __init__(
        self, architecture: Architecture, kind: TaskKind, logit_count: int, used_token_ids: Tensor
    ) -> None:
        super().__init__()
        self.architecture, self.kind = architecture, kind
        width, is_modern = architecture.width, architecture.is_modern
        self.encoder = Encoder(replace(architecture, vocab_size=len(used_token_ids)))
        if kind in PER_TEXT_KINDS and not is_modern:
            self.encoder.blocks[-1] = FirstTokenBertLayer(architecture)
        self.token_head = TokenHead(architecture) if is_modern else None
        self.pooler = Linear(width, width) if kind in PER_TEXT_KINDS and not is_modern else None
        self.head = Linear(width, logit_count)
        token_id_to_row = torch.zeros(architecture.vocab_size, dtype=torch.int64)
        token_id_to_row[used_token_ids] = torch.arange(len(used_token_ids))
        self.register_buffer("token_id_to_row", token_id_to_row, persistent=False)
        self.register_buffer("used_token_ids", used_token_ids, persistent=False)

    @property
    def family(self) -> str:
        """The prefix of the Transformers class name. Only ELECTRA allows `embedding_size` != `width`."""
        if self.architecture.is_modern:
            return "ModernBert"
        return "Bert" if self.architecture.embedding_size == self.architecture.width else "Electra"

    def initialize_weights(self, checkpoint_weights: Weights, master_weights: Weights) -> None:
        """Sample a new head from torch's generator, and copy `checkpoint_weights` to `master_weights`."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.LayerNorm) and not name.startswith("encoder."):
                module.reset_parameters()
        for name, master_weight in master_weights.items():
            if name.startswith("encoder.") or name in checkpoint_weights:
                master_weight.copy_(
                    checkpoint_weights[name].index_select(0, self.used_token_ids)
                    if name == EMBEDDING_MATRIX_NAME
                    else checkpoint_weights[name]
                )

    def build_full_model(self, master_weights: Weights, embedding_matrix: Tensor) -> "TaskModel":
        """Return an fp32 model with `master_weights` and the full vocabulary.

        `embedding_matrix` [vocab_size, embedding_size] supplies the rows outside `used_token_ids`.
        """
        model = TaskModel(
            self.architecture, self.kind, self.head.out_features, torch.arange(len(embedding_matrix))
        )
        full_embedding_matrix = embedding_matrix.index_copy(
            0, self.used_token_ids, master_weights[EMBEDDING_MATRIX_NAME]
        )
        model.load_state_dict(master_weights | {EMBEDDING_MATRIX_NAME: full_embedding_matrix})
        return model.to(self.used_token_ids.device)

    def forward(self, tokens: PackedTokens) -> Tensor:
        tokens = tokens._replace(ids=self.token_id_to_row[tokens.ids])
        states = self.encoder(
            tokens, tokens.first_token_indices if self.kind in PER_TEXT_KINDS else None
        ).float()
        if self.token_head is not None:
            states = self.token_head(states)
        if self.pooler is not None:
            states = (F.gelu if self.family == "Electra" else torch.tanh)(self.pooler(states))
        dropout_probability = self.architecture.dropout if self.training and self.kind != "qa" else 0.0
        logits: Tensor = self.head(apply_dropout(states, dropout_probability))
        return logits
