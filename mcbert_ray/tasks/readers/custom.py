"""Reads a custom task: an entry of `sweep.tasks` that has a `train` file."""

import textwrap
from collections.abc import Sequence

import numpy as np

from mcbert_ray.config.tasks import METRICS_BY_KIND, TaskConfig, TaskKind
from mcbert_ray.errors import McbertError, format_suggestion
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.examples import Examples, Task
from mcbert_ray.tasks.metrics import TaskEvaluator
from mcbert_ray.tasks.readers.conll import read_sentences
from mcbert_ray.tasks.readers.labels import (
    are_labels_continuous,
    encode_class_labels,
    infer_class_names,
    normalize_label,
    parse_numeric_labels,
    validate_labels_not_withheld,
)
from mcbert_ray.tasks.readers.split import DevSplitter
from mcbert_ray.tasks.readers.squad import read_questions
from mcbert_ray.tasks.readers.tabular import ColumnSpec, ColumnTable, normalize_name, read_table
from mcbert_ray.tasks.tagging import extract_entities

MAX_CLASS_COUNT = 1_000_000
_DEFAULT_POSITIVE_LABELS = ("1", "true", "yes", "pos", "positive")
_TOTAL_ROW_TEXTS = ("", "sum", "total", "totals", "grand total")
_REGRESSION_STRATUM_COUNT = 10

SplitFiles = list[list[StoragePath]]  # the train files, then the dev files if there are any


def read_custom_task(config: TaskConfig, is_disjoint: bool = True) -> Task:
    """Return the task that `config` describes. `is_disjoint` is passed to `DevSplitter`."""
    splitter = DevSplitter(config, is_disjoint)
    split_files, kind = splitter.find_files(), _get_configured_kind(config)
    if kind == "tagging":
        return _read_tagging_task(config, split_files, splitter)
    if kind == "qa":
        return _read_qa_task(config, split_files, splitter)
    tables = _read_tables(config, split_files)
    if kind == "regression" or (kind is None and are_labels_continuous(tables[0].columns["label"])):
        return _build_regression_task(config, tables, splitter)
    return _build_classification_task(config, tables, splitter)


def _get_configured_kind(config: TaskConfig) -> TaskKind | None:
    """Return the kind implied by `config.kind`, `config.metric` or the `config.train` suffix, or None."""
    if config.kind is None and config.metric:
        return next(
            (kind for kind, metrics in METRICS_BY_KIND.items() if set(config.metric) <= set(metrics)), None
        )
    return config.kind or ("tagging" if str(config.train).lower().endswith(".conll") else None)


def _resolve_metrics(config: TaskConfig, kind: TaskKind) -> tuple[str, ...]:
    metrics = tuple(config.metric or (["accuracy"] if kind == "classification" else METRICS_BY_KIND[kind]))
    if not set(metrics) <= set(METRICS_BY_KIND[kind]):
        raise McbertError(
            f"sweep.tasks.{config.name}.metric is {', '.join(metrics)}, but the task's kind is {kind}; "
            f"choose the metric from {', '.join(METRICS_BY_KIND[kind])}"
        )
    return metrics


def _read_tables(config: TaskConfig, split_files: SplitFiles) -> list[ColumnTable]:
    names_by_role = {
        "text": [config.text or "text"],
        "text2": [config.text2 or "text2"],
        "label": [config.label or "label"],
    }
    column_spec = ColumnSpec(names_by_role, optional_roles=frozenset(() if config.text2 else ["text2"]))
    tables = [read_table(files, column_spec, config.encoding) for files in split_files]
    if tables[0].columns.keys() != tables[-1].columns.keys():
        raise McbertError(
            f"only one of {config.train} and {config.dev} has a text2 column; add the column to both files"
        )
    for table in tables:
        validate_labels_not_withheld(table.columns["label"], table.source_locations)
        if empty_roles := [role for role, column_values in table.columns.items() if not any(column_values)]:
            raise McbertError(
                f"{table.source_locations[0]}: the {empty_roles[0]} is empty in every row; "
                f"set the task's {empty_roles[0]} to another column"
            )
    return tables


def _build_classification_task(config: TaskConfig, tables: list[ColumnTable], splitter: DevSplitter) -> Task:
    class_names, row_count = infer_class_names(tables[0].columns["label"]), len(tables[0])
    _validate_class_count(config, class_names)
    splits = [
        table.to_examples(encode_class_labels(table.columns["label"], table.source_locations, class_names))
        for table in tables
    ]
    max_class_count = MAX_CLASS_COUNT if config.kind else max(10, row_count // 2)
    if not 2 <= len(class_names) <= max_class_count:
        raise McbertError(
            f"{config.train} has {len(class_names)} distinct labels in {row_count} rows, but must have 2 to "
            f"{max_class_count:,}; check the task's label column, or set the task's kind"
        )
    train, dev = splitter.split_examples(splits, splits[0].labels)
    metrics = _resolve_metrics(config, "classification")
    positive_index = _find_positive_class(config, class_names) if "f1" in metrics else 1
    evaluator = TaskEvaluator("classification", metrics, np.array(dev.labels), class_names, positive_index)
    return Task(train, dev, evaluator)


def _validate_class_count(config: TaskConfig, class_names: Sequence[str]) -> None:
    if len(class_names) > MAX_CLASS_COUNT:
        raise McbertError(
            f"{config.train} has {len(class_names):,} classes, but the limit is {MAX_CLASS_COUNT:,}; "
            "merge classes"
        )


def _find_positive_class(config: TaskConfig, class_names: Sequence[str]) -> int:
    normalized_names = [normalize_label(name) for name in class_names]
    if config.positive is not None and normalize_label(config.positive) not in normalized_names:
        suggestion = textwrap.shorten(
            format_suggestion(config.positive, class_names), 200, placeholder=" ..."
        )
        raise McbertError(
            f"sweep.tasks.{config.name}.positive is '{config.positive}', which is not a label; {suggestion}"
        )
    default_names = _DEFAULT_POSITIVE_LABELS if len(normalized_names) == 2 else ()
    positive_names = [normalize_label(config.positive)] if config.positive else default_names
    positive_indices = [index for index, name in enumerate(normalized_names) if name in positive_names]
    if len(positive_indices) != 1:
        raise McbertError(
            f"sweep.tasks.{config.name}: the metric f1 needs exactly 1 positive class, but found "
            f"{len(positive_indices)}; set positive, or use macro_f1"
        )
    return positive_indices[0]


def _build_regression_task(config: TaskConfig, tables: list[ColumnTable], splitter: DevSplitter) -> Task:
    splits = [
        table.to_examples(parse_numeric_labels(table.columns["label"], table.source_locations))
        for table in tables
    ]
    for table, examples in zip(tables, splits, strict=True):
        has_total_text = normalize_name(examples.texts[-1]) in _TOTAL_ROW_TEXTS
        if has_total_text and np.isclose(examples.labels[-1], sum(examples.labels[:-1])):
            raise McbertError(
                f"{table.source_locations[-1]}: the label is the sum of all previous labels "
                f"({examples.labels[-1]:g}); remove this total row"
            )
    ranks = np.argsort(splits[0].labels, kind="stable").argsort()
    strata = ranks * min(_REGRESSION_STRATUM_COUNT, len(ranks) // 2) // len(ranks)
    train, dev = splitter.split_examples(splits, strata.tolist())
    if not np.std(train.labels) or len(set(train.labels)) < 2 or len(set(dev.labels)) < 2:
        raise McbertError(
            f"sweep.tasks.{config.name}: a correlation needs train and dev labels with nonzero variance, "
            f"but their variances are {np.var(train.labels):g} and {np.var(dev.labels):g}; "
            "add rows with different labels"
        )
    evaluator = TaskEvaluator("regression", _resolve_metrics(config, "regression"), np.array(dev.labels))
    mean, std = float(np.mean(train.labels)), float(np.std(train.labels))
    return Task(train, dev, evaluator, label_offset=mean, label_scale=std)


def _read_tagging_task(config: TaskConfig, split_files: SplitFiles, splitter: DevSplitter) -> Task:
    sentence_lists = [read_sentences(files, config.encoding) for files in split_files]
    class_names = ("O", *sorted({word.tag for sentence in sentence_lists[0] for word in sentence} - {"O"}))
    _validate_class_count(config, class_names)
    splits = []
    for sentences in sentence_lists:
        _, tags, source_locations = zip(*(word for sentence in sentences for word in sentence), strict=True)
        tag_indices = iter(encode_class_labels(tags, source_locations, class_names))
        texts = [" ".join(word.text for word in sentence) for sentence in sentences]
        splits.append(
            Examples(texts, None, [[next(tag_indices) for _ in sentence] for sentence in sentences])
        )
    train, dev = splitter.split_examples(splits, [any(tags) for tags in splits[0].labels])
    entity_counts = np.array(
        [len(extract_entities([class_names[tag_index] for tag_index in tags])) for tags in dev.labels]
    )
    if not entity_counts.any():
        raise McbertError(f"{config.dev or config.train} has no entity to score; use a file with entity tags")
    evaluator = TaskEvaluator("tagging", _resolve_metrics(config, "tagging"), entity_counts, class_names)
    return Task(train, dev, evaluator)


def _read_qa_task(config: TaskConfig, split_files: SplitFiles, splitter: DevSplitter) -> Task:
    splits = [read_questions(files, config.encoding) for files in split_files]
    for path, examples in zip((config.train, config.dev), splits, strict=False):
        if not any(label["texts"] for label in examples.labels):
            raise McbertError(
                f"sweep.tasks.{config.name}: {path} has no answers; use train and dev files with answers"
            )
    train, dev = splitter.split_examples(splits, [bool(label["texts"]) for label in splits[0].labels])
    return Task(train, dev, TaskEvaluator("qa", _resolve_metrics(config, "qa"), np.ones(len(dev), int)))
