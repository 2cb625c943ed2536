"""Converts label strings to class indices or numbers. `source_locations` has each label's file and line."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from mcbert_ray.errors import McbertError
from mcbert_ray.tasks.readers.tabular import normalize_name

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_INTEGER_PATTERN = re.compile(r"-?\d{1,640}")  # `int` may reject a string of more than 640 digits
_ZERO_FRACTION_PATTERN = re.compile(r"([-+]?\d+)[.,]0{1,2}")
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # the comma may separate thousands


def normalize_label(label: str) -> str:
    """Return the canonical form of `label`: ` Spam.` becomes `spam`, and `1.0` becomes `1`."""
    name = re.sub(r"(?<=\w)\.$", "", normalize_name(label))
    return match[1] if (match := _ZERO_FRACTION_PATTERN.fullmatch(name)) else name


def are_labels_continuous(labels: Sequence[str]) -> bool:
    """Return whether over half of `labels` are numbers, and at least one number has a fractional part."""
    numeric_labels = [label for label in map(normalize_label, labels) if _NUMBER_PATTERN.fullmatch(label)]
    return 2 * len(numeric_labels) > len(labels) and any(
        set(numeric_label) & set(".,") for numeric_label in numeric_labels
    )


def infer_class_names(labels: Sequence[str]) -> tuple[str, ...]:
    """Return the most frequent spelling of each class in `labels`, sorted by the normalized label."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        if name := normalize_label(label):
            spellings.setdefault(name, name if _NUMBER_PATTERN.fullmatch(name) else label.strip())
    names = sorted(
        spellings, key=lambda name: (int(name) if _INTEGER_PATTERN.fullmatch(name) else math.inf, name)
    )
    return tuple(spellings[name] for name in names)


def encode_class_labels(
    labels: Sequence[str], source_locations: Sequence[str], class_names: Sequence[str]
) -> list[int]:
    """Return the index into `class_names` of each of `labels`. Raise for a label that is empty or unknown."""
    indices_by_name = {normalize_label(name): index for index, name in enumerate(class_names)}
    indices_by_label = {label: indices_by_name.get(normalize_label(label), -1) for label in set(labels)}
    class_indices = [indices_by_label[label] for label in labels]
    if -1 in class_indices:
        row_index = class_indices.index(-1)
        _validate_label_not_empty(labels[row_index], source_locations[row_index])
        class_names_text = ", ".join(" ".join(name[:40].split()) for name in class_names[:10])
        raise McbertError(
            f"{source_locations[row_index]}: the label {labels[row_index][:40]!r} is not among the "
            f"training labels ({class_names_text}{', ...' if len(class_names) > 10 else ''}); "
            "correct the label, or add training rows of this class"
        )
    return class_indices


def parse_numeric_labels(labels: Sequence[str], source_locations: Sequence[str]) -> list[float]:
    """Return `labels` as numbers. Raise for a label that is empty, not a number, or ambiguous.

    Commas are decimal separators if at least one comma in `labels` cannot be a thousands separator.
    """
    labels = [label.strip().replace("\N{MINUS SIGN}", "-") for label in labels]
    has_decimal_commas = any(
        "," in label and not _AMBIGUOUS_COMMA_PATTERN.fullmatch(label) for label in labels
    )
    numbers = []
    for label, source_location in zip(labels, source_locations, strict=True):
        _validate_label_not_empty(label, source_location)
        if not _NUMBER_PATTERN.fullmatch(label) or abs(number := float(label.replace(",", "."))) > 1e30:
            raise McbertError(
                f"{source_location}: the label {label[:40]!r} is not a number between -1e30 and 1e30; "
                "correct the label, or set the task's kind to classification"
            )
        if (
            _AMBIGUOUS_COMMA_PATTERN.fullmatch(label.replace(".", ","))
            and ("," in label) != has_decimal_commas
        ):
            raise McbertError(
                f"{source_location}: the label {label} may have a decimal or a thousands separator; "
                "write the labels with a decimal point and no thousands separator"
            )
        numbers.append(number)
    return numbers


def validate_labels_not_withheld(labels: Sequence[str], source_locations: Sequence[str]) -> None:
    """Raise if all `labels` are -1, as in a test set on the Hub."""
    if all(normalize_label(label) == "-1" for label in set(labels)):
        raise McbertError(
            f"{source_locations[0]}: every label is -1, which marks test rows whose labels are withheld; "
            "use a labeled file, such as the validation split"
        )


def _validate_label_not_empty(label: str, source_location: str) -> None:
    if not normalize_label(label):
        raise McbertError(f"{source_location}: the label is empty; add a label, or remove this row")
