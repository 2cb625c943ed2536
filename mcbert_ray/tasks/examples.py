"""A task's examples in memory, before tokenization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mcbert_ray.tasks.metrics import TaskEvaluator


@dataclass(frozen=True)
class Examples:
    """One split. A label is a class index, a number, a list of tag indices, or a question's answers.

    For tagging, a text is its words joined by spaces. For qa, `texts` has questions and `pairs` has passages.
    """

    texts: list[str]
    pairs: list[str] | None
    labels: list[Any]

    def __len__(self) -> int:
        return len(self.texts)

    def select_rows(self, indices: Sequence[int]) -> "Examples":
        """Return the examples at `indices`, in that order."""
        pairs = None if self.pairs is None else [self.pairs[index] for index in indices]
        labels = [self.labels[index] for index in indices]
        return Examples([self.texts[index] for index in indices], pairs, labels)

    @property
    def tokenizer_inputs(self) -> list[str] | list[tuple[str, str]]:
        """The texts or text pairs, as `Tokenizer.encode_batch` accepts them."""
        return self.texts if self.pairs is None else list(zip(self.texts, self.pairs, strict=True))


@dataclass(frozen=True)
class Task:
    train: Examples
    dev: Examples
    evaluator: TaskEvaluator
    is_subset: bool = False  # whether the task has fewer rows than the official GLUE task
    # The target of a regression is (label - label_offset) / label_scale.
    label_offset: float = 0.0
    label_scale: float = 1.0

    @property
    def overlap_count(self) -> int:
        """The number of dev rows whose input also occurs in the training set."""
        train_inputs = set(self.train.tokenizer_inputs)
        return sum(dev_input in train_inputs for dev_input in self.dev.tokenizer_inputs)
