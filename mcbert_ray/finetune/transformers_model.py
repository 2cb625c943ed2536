"""A Transformers model with a task head, for architectures that this package's encoder lacks."""

import inspect

import torch
from torch import Tensor, nn

from mcbert_ray.config.tasks import TaskKind
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.model.tokens import PackedTokens
from mcbert_ray.storage.path import StoragePath

AUTO_CLASS_SUFFIXES = {
    "classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
}


class TransformersTaskModel(nn.Module):
    """Has the inputs and outputs of `TaskModel`. `tokens` must be packed as a single padded batch."""

    def __init__(
        self,
        checkpoint_directory: StoragePath,
        kind: TaskKind,
        logit_count: int,
        dtype: torch.dtype,
        dropout_probability: float | None = None,
    ) -> None:
        super().__init__()
        self.kind, self.dtype = kind, dtype
        try:
            import transformers
        except ImportError:
            raise McbertError(
                f"{checkpoint_directory} has an architecture that requires Transformers; "
                "install mcbert-ray[transformers]"
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            with checkpoint_directory.as_directory() as local_directory:
                config = transformers.AutoConfig.from_pretrained(
                    local_directory, num_labels=logit_count, trust_remote_code=False
                )
                if dropout_probability is not None:
                    config.update(
                        {
                            key: dropout_probability
                            for key, value in config.to_dict().items()
                            if _is_dropout_setting(key, value)
                        }
                    )
                self.model = getattr(transformers, f"AutoModel{AUTO_CLASS_SUFFIXES[kind]}").from_pretrained(
                    local_directory,
                    config=config,
                    dtype=torch.float32,
                    use_safetensors=True,
                    trust_remote_code=False,
                    ignore_mismatched_sizes=True,
                )
        except (OSError, ValueError) as error:
            raise McbertError(
                f"Transformers cannot load {checkpoint_directory} for task kind {kind}: "
                f"{get_first_line(error)}"
            ) from None
        accepts_token_type_ids = "token_type_ids" in inspect.signature(self.model.forward).parameters
        self.uses_token_type_ids = (
            accepts_token_type_ids and getattr(self.model.config, "type_vocab_size", 2) > 1
        )

    def forward(self, tokens: PackedTokens) -> Tensor:
        (attention_mask,), token_indices = tokens.layout.padded_masks, tokens.layout.to_padded_indices
        input_ids = (
            tokens.ids[token_indices]
            .view_as(attention_mask)
            .masked_fill(~attention_mask, self.model.config.pad_token_id or 0)
        )
        token_type_inputs = (
            {"token_type_ids": tokens.segments[token_indices].view_as(attention_mask)}
            if self.uses_token_type_ids
            else {}
        )
        with torch.autocast(input_ids.device.type, self.dtype, enabled=self.dtype != torch.float32):
            model_output = self.model(
                input_ids=input_ids, attention_mask=attention_mask.long(), **token_type_inputs
            )
        logits: Tensor = (
            torch.stack([model_output.start_logits, model_output.end_logits], -1)
            if self.kind == "qa"
            else model_output.logits
        )
        return (
            logits if logits.ndim == 2 else logits.flatten(0, 1)[tokens.layout.from_padded_indices]
        ).float()


def _is_dropout_setting(key: str, value: object) -> bool:
    """Return whether `key` and `value` are a dropout probability. Key names differ between models."""
    return ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float)
