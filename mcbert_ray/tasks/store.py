"""Stores each task in its run: the examples once, and the token ids once for each tokenizer."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import safetensors.numpy

from mcbert_ray.checkpoints.index import Checkpoint
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.sweep import SweepConfig
from mcbert_ray.config.tasks import TaskConfig, TaskKind
from mcbert_ray.errors import McbertError
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.storage.digests import compute_content_digests, compute_file_digest, compute_file_digests
from mcbert_ray.storage.fingerprint import compute_fingerprint, validate_settings_unchanged
from mcbert_ray.storage.hub import HUB_SCHEME
from mcbert_ray.storage.path import CorruptedFileError, StoragePath
from mcbert_ray.storage.run_layout import (
    ENCODED_RECORD_NAME,
    MODEL_CONFIG_NAME,
    TASK_RECORD_NAME,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_NAME,
    RunLayout,
)
from mcbert_ray.tasks.examples import Examples, Task
from mcbert_ray.tasks.metrics import TaskEvaluator
from mcbert_ray.tasks.readers.custom import read_custom_task
from mcbert_ray.tasks.readers.files import resolve_files
from mcbert_ray.tasks.readers.glue import list_glue_files, read_glue_task
from mcbert_ray.tasks.tokenization import load_tokenizer, tokenize_examples
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples

SPLIT_NAMES = ("train", "dev")
_DEFAULT_MAX_POSITIONS = 512
_EVALUATOR_FILE_NAME = "answers.json"
_ENCODED_DIRECTORY_NAME = "encoded"
_ENCODED_FILE_PATTERN = r"[0-9a-f]{16}-\d+/(encoded\.json|(train|dev)\.safetensors)"


@dataclass(frozen=True)
class TaskRecord:
    """The content of task.json, which is written after the task's other files."""

    name: str
    kind: TaskKind
    metrics: list[str]
    fingerprint: str  # a hash of the examples, the metrics and `max_length`
    train_rows: int
    dev_rows: int
    subset: bool  # whether the task has fewer rows than the official GLUE task
    overlap: int  # the number of dev rows that also occur in the training set
    max_length: int | None
    # The target of a regression is (label - offset) / scale.
    offset: float
    scale: float
    origin: str  # a fingerprint of the task's configuration and of its source files' content
    files: dict[str, str] = field(default_factory=dict)  # the stored files' SHA-256 digests, by name
    # `is_disjoint` is missing from earlier records, whose splits could have a text in common.
    is_disjoint: bool = False


@dataclass(frozen=True)
class EncodedRecord:
    """The content of encoded.json: a task's token counts and truncated example counts for one tokenizer."""

    limit: int  # the maximum sequence length
    train_tokens: int  # the token count of one epoch
    train_truncated: int
    dev_tokens: int
    dev_truncated: int
    files: dict[str, str] = field(default_factory=dict)  # the token files' SHA-256 digests, by name


def validate_tasks(experiment: Experiment) -> None:
    """Read every new or changed task of `experiment`, and raise if one is invalid. Stores nothing."""
    if sweep := experiment.sweep:
        for config in sweep.tasks:
            _load_task_record(config, sweep.data, experiment.run)


def compute_task_record(experiment: Experiment, name: str) -> TaskRecord:
    """Return the record that `ensure_task_stored` would store for the task `name`, without storing it."""
    assert experiment.sweep is not None
    config = _get_task_config(experiment.sweep, name)
    record, _ = _load_task_record(config, experiment.sweep.data, experiment.run)
    return record


def ensure_task_stored(experiment: Experiment, name: str) -> TaskRecord:
    """Store the task `name` unless it is up to date, and return its record. Raise if its examples changed."""
    assert experiment.sweep is not None
    config = _get_task_config(experiment.sweep, name)
    record, task = _load_task_record(config, experiment.sweep.data, experiment.run)
    return record if task is None else _write_task(experiment.run, record, task)


def ensure_task_tokenized(experiment: Experiment, name: str, checkpoint: Checkpoint) -> StoragePath:
    """Store the task `name` and its tokens for `checkpoint` if necessary; return the tokens' directory."""
    ensure_task_stored(experiment, name)
    return tokenize_stored_task(experiment.run, name, checkpoint.directory)


def tokenize_stored_task(run: StoragePath, name: str, checkpoint_directory: StoragePath) -> StoragePath:
    """Tokenize the task `name` for `checkpoint_directory` if necessary; return the tokens' directory."""
    record = read_task_record(run, name)
    tokenizer_json = (checkpoint_directory / TOKENIZER_NAME).read_bytes()
    max_length = min(filter(None, (_read_max_positions(checkpoint_directory), record.max_length)))
    encoded_directory = (
        _get_encoded_root_directory(run, name)
        / f"{hashlib.sha256(tokenizer_json).hexdigest()[:16]}-{max_length}"
    )
    if not (encoded_directory / ENCODED_RECORD_NAME).exists():
        record_fields, tokenizer = {"limit": max_length}, load_tokenizer(tokenizer_json)
        digests: dict[str, str] = {}
        for split in SPLIT_NAMES:
            examples = read_examples(run, name, split)
            tokenized_examples, truncated_count = tokenize_examples(
                examples, record.kind, tokenizer, max_length
            )
            file, content = (
                encoded_directory / f"{split}.safetensors",
                safetensors.numpy.save(vars(tokenized_examples)),
            )
            file.write_bytes(content)
            digests |= compute_content_digests({file.name: content})
            record_fields |= {
                f"{split}_tokens": len(tokenized_examples.ids),
                f"{split}_truncated": truncated_count,
            }
        (encoded_directory / ENCODED_RECORD_NAME).write_record({**record_fields, "files": digests})
    return encoded_directory


def read_task_record(run: StoragePath, name: str) -> TaskRecord:
    """Return the record of the stored task `name`."""
    return TaskRecord(**_get_record_file(run, name).read_record())


def read_evaluator(run: StoragePath, name: str) -> TaskEvaluator:
    """Return the evaluator of the stored task `name`."""
    return TaskEvaluator.from_record(_read_task_file(run, name, _EVALUATOR_FILE_NAME))


def read_examples(run: StoragePath, name: str, split: str) -> Examples:
    """Return the examples in `split` of the stored task `name`."""
    return Examples(**_read_task_file(run, name, f"{split}.json"))


def read_encoded_record(encoded_directory: StoragePath) -> EncodedRecord:
    """Return the record in `encoded_directory`, which `tokenize_stored_task` returned."""
    return EncodedRecord(**(encoded_directory / ENCODED_RECORD_NAME).read_record())


def read_encoded_records(run: StoragePath, name: str) -> list[EncodedRecord]:
    """Return a record for each tokenizer and maximum length with which the task `name` was tokenized."""
    files = _get_encoded_root_directory(run, name).list_files(recursive=True)
    return [read_encoded_record(file.parent) for file in files if file.name == ENCODED_RECORD_NAME]


def read_tokenized_examples(encoded_directory: StoragePath, split: str) -> TokenizedExamples:
    """Return the tokens of `split` in `encoded_directory`, which `tokenize_stored_task` returned."""
    file = encoded_directory / f"{split}.safetensors"
    try:
        arrays = safetensors.numpy.load(
            _read_verified_bytes(file, read_encoded_record(encoded_directory).files)
        )
    except safetensors.SafetensorError:
        raise CorruptedFileError.from_file(file) from None
    return TokenizedExamples(*(arrays[array_field.name] for array_field in fields(TokenizedExamples)))


def get_run_and_task_name(encoded_directory: StoragePath) -> tuple[StoragePath, str]:
    """Return the run directory and the name of the task whose tokens are in `encoded_directory`."""
    task_directory = encoded_directory.parent.parent
    return task_directory.parent.parent, task_directory.name


def _get_record_file(run: StoragePath, name: str) -> StoragePath:
    return RunLayout(run).get_task_directory(name) / TASK_RECORD_NAME


def _get_encoded_root_directory(run: StoragePath, name: str) -> StoragePath:
    return RunLayout(run).get_task_directory(name) / _ENCODED_DIRECTORY_NAME


def _write_task(run: StoragePath, record: TaskRecord, task: Task) -> TaskRecord:
    """Write the files of `task` into `run`, and return `record` with the files' digests."""
    task_directory, record_file = (
        RunLayout(run).get_task_directory(record.name),
        _get_record_file(run, record.name),
    )
    if not record_file.exists():  # without task.json, stored tokens may be from outdated examples
        _get_encoded_root_directory(run, record.name).delete_matching_files(_ENCODED_FILE_PATTERN)
    contents = {
        "train.json": vars(task.train),
        "dev.json": vars(task.dev),
        _EVALUATOR_FILE_NAME: task.evaluator.to_record(),
    }
    for file_name, content in contents.items():
        (task_directory / file_name).write_record(content)
    digests = {file_name: compute_file_digest(task_directory / file_name) for file_name in contents}
    record = replace(record, files=digests)
    record_file.write_record(asdict(record))
    return record


def _read_task_file(run: StoragePath, name: str, file_name: str) -> dict[str, Any]:
    file = RunLayout(run).get_task_directory(name) / file_name
    return file.parse_record(_read_verified_bytes(file, read_task_record(run, name).files))


def _read_verified_bytes(file: StoragePath, digests: Mapping[str, str]) -> bytes:
    content = file.read_bytes()
    if file.name in digests and hashlib.sha256(content).hexdigest() != digests[file.name]:
        raise CorruptedFileError.from_file(file)
    return content


def _get_task_config(sweep: SweepConfig, name: str) -> TaskConfig:
    return next(config for config in sweep.tasks if config.name == name)


def _load_task_record(config: TaskConfig, glue_path: str, run: StoragePath) -> tuple[TaskRecord, Task | None]:
    """Return the record of the task `config`, and the task, or None if its files in `run` are up to date.

    `glue_path` is the value of `sweep.data`. Raise if the stored task's examples or settings differ.
    """
    name, task_directory = config.name, RunLayout(run).get_task_directory(config.name)
    stored_record = read_task_record(run, name) if _get_record_file(run, name).exists() else None
    origin_fingerprint = _compute_origin_fingerprint(config, glue_path, run)
    if stored_record and stored_record.origin == origin_fingerprint:
        return stored_record, None
    is_disjoint = stored_record.is_disjoint if stored_record else True
    record, task = _read_source_task(config.model_dump_json(), glue_path, origin_fingerprint, is_disjoint)
    if stored_record and stored_record.fingerprint != record.fingerprint:
        stored_settings = {"max_length": stored_record.max_length, "metric": stored_record.metrics}
        settings = {"max_length": record.max_length, "metric": record.metrics}
        validate_settings_unchanged(stored_settings, settings, f"sweep.tasks.{name}", task_directory)
        raise McbertError(
            f"the examples of {name} in {config.train or glue_path} differ from the examples stored in "
            f"{task_directory}; restore the examples, or give the "
            f"{'experiment' if config.is_glue else 'task'} a new name"
        )
    return record, task


def _compute_origin_fingerprint(config: TaskConfig, glue_path: str, run: StoragePath) -> str:
    """Return `TaskRecord.origin` for `config`. A Hub file is identified by its path, and is not fetched."""
    paths = [path for path in (config.train or glue_path, config.dev) if path]
    hashed_paths = [path for path in paths if StoragePath.parse(path).scheme != HUB_SCHEME]
    if config.is_glue:
        split_files = list_glue_files(StoragePath.parse(glue_path), config.name) if hashed_paths else []
    else:
        split_files = [resolve_files(path) for path in hashed_paths]
    files = [file for file_list in split_files for file in file_list]
    file_digests = list(zip(map(str, files), compute_file_digests(files, run), strict=True))
    return compute_fingerprint([config.model_dump(mode="json"), paths, file_digests])


@functools.lru_cache(maxsize=32)  # `validate_tasks` has usually read the task already
def _read_source_task(
    config_json: str, glue_path: str, origin_fingerprint: str, is_disjoint: bool
) -> tuple[TaskRecord, Task]:
    config = TaskConfig.model_validate_json(config_json)
    if config.is_glue:
        task = read_glue_task(StoragePath.parse(glue_path), config.name)
    else:
        task = read_custom_task(config, is_disjoint)
    evaluator = task.evaluator
    content = [vars(task.train), vars(task.dev), evaluator.kind, evaluator.metrics, evaluator.positive]
    record = TaskRecord(
        name=config.name,
        kind=evaluator.kind,
        metrics=list(evaluator.metrics),
        fingerprint=compute_fingerprint([content, config.max_length]),
        train_rows=len(task.train),
        dev_rows=len(task.dev),
        subset=task.is_subset,
        overlap=task.overlap_count,
        max_length=config.max_length,
        offset=task.label_offset,
        scale=task.label_scale,
        origin=origin_fingerprint,
        is_disjoint=is_disjoint,
    )
    return record, task


def _read_max_positions(checkpoint_directory: StoragePath) -> int:
    """Return the maximum sequence length of the model in `checkpoint_directory`.

    For a model that `Architecture` does not support, only the tokenizer's configuration is reliable.
    """
    model_config = json.loads((checkpoint_directory / MODEL_CONFIG_NAME).read_bytes())
    if architecture := Architecture.from_transformers(model_config):
        return architecture.positions
    tokenizer_config_file = checkpoint_directory / TOKENIZER_CONFIG_NAME
    tokenizer_max_length = (
        json.loads(tokenizer_config_file.read_bytes()).get("model_max_length")
        if tokenizer_config_file.exists()
        else None
    )
    position_count = model_config.get("max_position_embeddings", 0)
    if position_count % 8 == 2:  # models derived from RoBERTa reserve two positions, as in 514
        position_count -= 2
    model_max_length = position_count if position_count > 0 else _DEFAULT_MAX_POSITIONS
    return int(min(tokenizer_max_length or _DEFAULT_MAX_POSITIONS, model_max_length))
