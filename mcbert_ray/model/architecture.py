"""An encoder's dimensions, and their mapping to a Transformers `config.json`. Does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

BERT_FAMILIES = ("bert", "roberta", "xlm-roberta", "electra")
INIT_STD = 0.02
DEFAULT_DROPOUT_PROBABILITY = 0.1
_FULL_ATTENTION, _SLIDING_ATTENTION = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class RotaryAttention:
    """The attention settings of one layer with rotary position embeddings."""

    base: float = 10_000.0  # `rope_theta` in Transformers
    window_radius: int | None = None  # tokens attended to on each side; None for full attention


@dataclass(frozen=True)
class Architecture:
    """An encoder's dimensions. `layers`, `width`, `ffn` and `heads` are the keys of `pretrain.size`."""

    vocab_size: int
    positions: int  # the maximum sequence length
    layers: int  # the layer count
    width: int  # the hidden size
    ffn: int  # the feed-forward network's intermediate size
    heads: int  # the attention head count
    embedding_size: int
    segments: int = 0  # the row count of the segment embedding matrix
    dropout: float = DEFAULT_DROPOUT_PROBABILITY
    attention_dropout: float = DEFAULT_DROPOUT_PROBABILITY
    norm_eps: float = 1e-12
    rotary: tuple[RotaryAttention, ...] = ()  # by layer index; empty for BERT's architecture

    @property
    def is_modern(self) -> bool:
        """Whether this is ModernBERT's architecture: pre-norm, rotary positions, gated GELU and no biases."""
        return bool(self.rotary)

    def with_dropout(self, probability: float) -> "Architecture":
        """Return a copy whose hidden and attention dropout are both `probability`."""
        return replace(self, dropout=probability, attention_dropout=probability)

    @classmethod
    def from_transformers(cls, config: Mapping[str, Any]) -> "Architecture | None":
        """Return the architecture in `config`, or None if the model is neither a BERT nor a ModernBERT."""
        model_type = config.get("model_type")
        model_fields = (
            _parse_modernbert_fields(config) if model_type == "modernbert" else _parse_bert_fields(config)
        )
        if model_fields is None:
            return None
        return cls(
            vocab_size=config["vocab_size"],
            positions=config["max_position_embeddings"] - count_unused_positions(config),
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            ffn=config["intermediate_size"],
            heads=config["num_attention_heads"],
            embedding_size=config.get("embedding_size", config["hidden_size"]),
            **model_fields,
        )

    def to_transformers(self, model_type: str) -> dict[str, Any]:
        """Return the `config.json` entries of this architecture for `model_type`."""
        return {
            "model_type": model_type,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.positions,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "initializer_range": INIT_STD,
            **(self._build_modernbert_config() if self.is_modern else self._build_bert_config()),
        } | ({"embedding_size": self.embedding_size} if model_type == "electra" else {})

    @property
    def layer_matrix_parameter_count(self) -> int:
        """The parameter count of one layer's weight matrices."""
        return 4 * self.width**2 + (3 if self.is_modern else 2) * self.width * self.ffn

    @property
    def parameter_count(self) -> int:
        """The encoder's parameter count, without heads."""
        width, embedding_size = self.width, self.embedding_size
        if self.is_modern:
            return (self.vocab_size + 1) * width + self.layers * (
                self.layer_matrix_parameter_count + 2 * width
            )
        embedding_parameter_count = (self.vocab_size + self.positions + self.segments + 2) * embedding_size
        projection_parameter_count = (embedding_size + 1) * width if embedding_size != width else 0
        layer_parameter_count = self.layer_matrix_parameter_count + 9 * width + self.ffn
        return embedding_parameter_count + projection_parameter_count + self.layers * layer_parameter_count

    def _build_bert_config(self) -> dict[str, Any]:
        return {
            # Transformers always has segment embeddings. They are zeros if `segments` is 0.
            "type_vocab_size": self.segments or 2,
            "uses_segments": self.segments > 0,
            "hidden_act": "gelu",
            "hidden_dropout_prob": self.dropout,
            "attention_probs_dropout_prob": self.attention_dropout,
            "layer_norm_eps": self.norm_eps,
        }

    def _build_modernbert_config(self) -> dict[str, Any]:
        layer_types = [
            _FULL_ATTENTION if attention.window_radius is None else _SLIDING_ATTENTION
            for attention in self.rotary
        ]
        attention_by_type = dict.fromkeys((_FULL_ATTENTION, _SLIDING_ATTENTION), RotaryAttention()) | dict(
            zip(layer_types, self.rotary, strict=True)
        )
        return {
            "layer_types": layer_types,
            "rope_parameters": {
                layer_type: {"rope_type": "default", "rope_theta": attention.base}
                for layer_type, attention in attention_by_type.items()
            },
            "local_attention": 2 * (attention_by_type[_SLIDING_ATTENTION].window_radius or self.positions),
            "embedding_dropout": self.dropout,
            "mlp_dropout": self.dropout,
            "attention_dropout": self.attention_dropout,
            "norm_eps": self.norm_eps,
            # The defaults of these keys are ids in the published ModernBERT's vocabulary.
            **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
        }


def count_unused_positions(config: Mapping[str, Any]) -> int:
    """Return the count of unused leading position embeddings of the model in `config`.

    RoBERTa's position ids start at `pad_token_id` + 1.
    """
    return config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0


def _parse_bert_fields(config: Mapping[str, Any]) -> dict[str, Any] | None:
    if (
        config.get("model_type") not in BERT_FAMILIES
        or config.get("hidden_act", "gelu") != "gelu"
        or config.get("position_embedding_type", "absolute") != "absolute"
        or config.get("is_decoder")
    ):
        return None
    return {
        "segments": config.get("type_vocab_size", 2) if config.get("uses_segments", True) else 0,
        "dropout": config.get("hidden_dropout_prob", DEFAULT_DROPOUT_PROBABILITY),
        "attention_dropout": config.get("attention_probs_dropout_prob", DEFAULT_DROPOUT_PROBABILITY),
        "norm_eps": config.get("layer_norm_eps", 1e-12),
    }


def _parse_modernbert_fields(config: Mapping[str, Any]) -> dict[str, Any] | None:
    rope_parameters = config.get("rope_parameters") or {  # the keys of Transformers 4
        _FULL_ATTENTION: {"rope_theta": config.get("global_rope_theta", 160_000.0)},
        _SLIDING_ATTENTION: {"rope_theta": config.get("local_rope_theta", 10_000.0)},
    }
    full_attention_interval = config.get("global_attn_every_n_layers", 3)
    layer_types = config.get("layer_types") or [
        _SLIDING_ATTENTION if layer_index % full_attention_interval else _FULL_ATTENTION
        for layer_index in range(config["num_hidden_layers"])
    ]
    if (
        any(config.get(key) for key in ("attention_bias", "mlp_bias", "norm_bias", "rope_scaling"))
        or config.get("hidden_activation", "gelu") != "gelu"
        or config.get("embedding_dropout", 0.0) != config.get("mlp_dropout", 0.0)
        or any(
            rope_config.get("rope_type", "default") != "default" or not rope_config["rope_theta"]
            for rope_config in rope_parameters.values()
        )
    ):
        return None
    window_radii = {_FULL_ATTENTION: None, _SLIDING_ATTENTION: config.get("local_attention", 128) // 2}
    return {
        "rotary": tuple(
            RotaryAttention(rope_parameters[layer_type]["rope_theta"], window_radii[layer_type])
            for layer_type in layer_types
        ),
        "dropout": config.get("mlp_dropout", 0.0),
        "attention_dropout": config.get("attention_dropout", 0.0),
        "norm_eps": config.get("norm_eps", 1e-5),
    }
