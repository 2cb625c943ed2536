"""Reads the GLUE tasks, from a `glue_data` directory or from Parquet files in the Hub's layout."""

from dataclasses import dataclass

import numpy as np

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.hub import HUB_SCHEME
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.examples import Examples, Task
from mcbert_ray.tasks.metrics import TaskEvaluator
from mcbert_ray.tasks.readers.files import list_matching_files
from mcbert_ray.tasks.readers.labels import (
    encode_class_labels,
    normalize_label,
    parse_numeric_labels,
    validate_labels_not_withheld,
)
from mcbert_ray.tasks.readers.tabular import ColumnSpec, ColumnTable, read_table

STSB_MAX_SCORE = 5.0
_COLA_COLUMN_NAMES = ("source", "label", "mark", "sentence")  # CoLA's labeled TSV files have no header
_COLUMN_NAMES_BY_ROLE = {
    "text": ("sentence1", "#1 String", "question1", "question", "premise", "sentence"),
    "text2": ("sentence2", "#2 String", "question2", "hypothesis", "sentence"),
    "label": ("gold_label", "label", "Quality", "is_duplicate", "score"),
}


@dataclass(frozen=True)
class GlueTaskSpec:
    directory_name: str  # the task's subdirectory of `glue_data`
    train_row_count: int  # the row counts of the official splits
    dev_row_count: int
    metrics: tuple[str, ...]
    class_names: tuple[str, ...]  # the class names in the Hub's order; empty for a regression
    has_text_pairs: bool = True
    group_names: tuple[str, ...] = ()  # the names of the task's dev and test sets, if there are several

    def get_split_names(self, split: str) -> list[str]:
        """Return the set names of `split` ("dev" or "test"), such as dev_matched and dev_mismatched."""
        return [f"{split}_{group}" for group in self.group_names] or [split]


_ENTAILMENT_CLASS_NAMES = ("entailment", "not_entailment")
_MNLI_CLASS_NAMES = ("entailment", "neutral", "contradiction")
GLUE_TASK_SPECS = {
    "cola": GlueTaskSpec(
        "CoLA", 8551, 1043, ("matthews",), ("unacceptable", "acceptable"), has_text_pairs=False
    ),
    "sst2": GlueTaskSpec("SST-2", 67349, 872, ("accuracy",), ("negative", "positive"), has_text_pairs=False),
    "mrpc": GlueTaskSpec("MRPC", 3668, 408, ("accuracy", "f1"), ("not_equivalent", "equivalent")),
    "stsb": GlueTaskSpec("STS-B", 5749, 1500, ("pearson", "spearman"), ()),
    "qqp": GlueTaskSpec("QQP", 363846, 40430, ("accuracy", "f1"), ("not_duplicate", "duplicate")),
    "mnli": GlueTaskSpec(
        "MNLI", 392702, 19647, ("accuracy",), _MNLI_CLASS_NAMES, group_names=("matched", "mismatched")
    ),
    "qnli": GlueTaskSpec("QNLI", 104743, 5463, ("accuracy",), _ENTAILMENT_CLASS_NAMES),
    "rte": GlueTaskSpec("RTE", 2490, 277, ("accuracy",), _ENTAILMENT_CLASS_NAMES),
}


def find_split_files(
    glue_directory: StoragePath, task_name: str, split: str, tsv_path: str
) -> list[StoragePath]:
    """Return the Parquet files of `split` of the task `task_name`, or else `tsv_path` if that file exists.

    `tsv_path` is relative to `glue_directory`.
    """
    if parquet_files := list_matching_files(glue_directory / _format_parquet_pattern(task_name, split)):
        return parquet_files
    tsv_file = glue_directory / tsv_path
    return [tsv_file] if tsv_file.scheme != HUB_SCHEME and tsv_file.exists() else []


def resolve_split_files(glue_directory: StoragePath, task_name: str, split: str) -> list[StoragePath]:
    """Return the files of `split` of the task `task_name` in `glue_directory`. Raise if no file exists."""
    tsv_path = f"{GLUE_TASK_SPECS[task_name].directory_name}/{split}.tsv"
    if files := find_split_files(glue_directory, task_name, split, tsv_path):
        return files
    raise McbertError(
        f"{glue_directory} has no {split} file for {task_name}; "
        f"sweep.data must contain {tsv_path}, or {_format_parquet_pattern(task_name, split)}"
    )


def list_glue_files(glue_directory: StoragePath, task_name: str) -> list[list[StoragePath]]:
    """Return the train files of the task `task_name`, then the files of each of its dev sets."""
    splits = ("train", *GLUE_TASK_SPECS[task_name].get_split_names("dev"))
    return [resolve_split_files(glue_directory, task_name, split) for split in splits]


def read_unlabeled_examples(task_name: str, files: list[StoragePath]) -> Examples:
    """Return the examples in the test `files` of the task `task_name`, each with the label -1."""
    table = _read_glue_table(task_name, files, has_labels=False)
    return table.to_examples([-1] * len(table))


def read_labeled_examples(task_name: str, files: list[StoragePath]) -> Examples:
    """Return the examples in the train or dev `files` of the task `task_name`."""
    table, class_names = (
        _read_glue_table(task_name, files, has_labels=True),
        GLUE_TASK_SPECS[task_name].class_names,
    )
    raw_labels = table.columns["label"]
    validate_labels_not_withheld(raw_labels, table.source_locations)
    if not class_names:  # the scores are rounded to fp32, the dtype of the Hub's files
        scores = parse_numeric_labels(raw_labels, table.source_locations)
        return table.to_examples(np.array(scores, np.float32).tolist())
    names_by_index = {str(index): class_name for index, class_name in enumerate(class_names)}
    label_names = [names_by_index.get(normalize_label(label), label) for label in raw_labels]
    return table.to_examples(encode_class_labels(label_names, table.source_locations, class_names))


def read_glue_task(glue_directory: StoragePath, task_name: str) -> Task:
    """Return the GLUE task `task_name` in `glue_directory`, with its dev sets concatenated."""
    spec = GLUE_TASK_SPECS[task_name]
    train, *dev_sets = (
        read_labeled_examples(task_name, files) for files in list_glue_files(glue_directory, task_name)
    )
    dev = Examples(
        [text for examples in dev_sets for text in examples.texts],
        [text for examples in dev_sets for text in examples.pairs or ()] or None,
        [label for examples in dev_sets for label in examples.labels],
    )
    evaluator = TaskEvaluator(
        "classification" if spec.class_names else "regression",
        spec.metrics,
        np.array(dev.labels),
        spec.class_names,
        groups=dict(zip(spec.group_names, map(len, dev_sets), strict=False)),
    )
    is_subset = len(train) < spec.train_row_count or len(dev) < spec.dev_row_count
    return Task(train, dev, evaluator, is_subset, label_scale=1.0 if spec.class_names else STSB_MAX_SCORE)


def _format_parquet_pattern(task_name: str, split: str) -> str:
    return f"{task_name}/{split.replace('dev', 'validation')}-*.parquet"


def _read_glue_table(task_name: str, files: list[StoragePath], has_labels: bool) -> ColumnTable:
    roles = ("text", *["text2"] * GLUE_TASK_SPECS[task_name].has_text_pairs, *["label"] * has_labels)
    column_spec = ColumnSpec({role: _COLUMN_NAMES_BY_ROLE[role] for role in roles})
    column_names = _COLA_COLUMN_NAMES if task_name == "cola" and has_labels else None
    return read_table(files, column_spec, allow_tsv_quoting=False, column_names=column_names)
