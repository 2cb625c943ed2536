"""Validates, without Ray, that a corpus can be prepared and that a stored corpus matches its settings."""

import os
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

from mcbert_ray.config.corpus import CorpusConfig, SourceConfig
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.objectives import UNTRAINED_NAME
from mcbert_ray.config.pretrain import TrainedModelConfig
from mcbert_ray.config.stored import read_stored_experiment
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.corpus.readers.documents import read_documents
from mcbert_ray.corpus.readers.files import (
    FileListing,
    MissingSourceError,
    SourceFile,
    list_prepared_source_files,
    list_source_files,
)
from mcbert_ray.corpus.readers.spans import Span
from mcbert_ray.corpus.tokenizer import fetch_tokenizer, is_hub_id
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.digests import compute_file_digest, compute_file_digests
from mcbert_ray.storage.fingerprint import compute_fingerprint, validate_settings_unchanged
from mcbert_ray.storage.hub import HUB_SCHEME
from mcbert_ray.storage.path import CorruptedFileError, StorageError, StoragePath
from mcbert_ray.storage.run_layout import TOKENIZER_CONFIG_NAME, TOKENIZER_NAME, RunLayout


def has_manifest(run: StoragePath) -> bool:
    """Return whether the run in the directory `run` has a complete corpus."""
    return RunLayout(run).manifest_file.exists()


def validate_corpus_sources(experiment: Experiment) -> None:
    """Raise if the tokenizer or a source of `experiment` is unreadable, unless the corpus is prepared.

    Every source is listed, but only local sources are read, up to their first non-empty document.
    """
    if experiment.corpus is not None and not has_manifest(experiment.run):
        _validate_inputs(experiment.corpus, experiment.run)


def validate_corpus_size(experiment: Experiment) -> None:
    """Raise if a batch size in `experiment` exceeds the corpus's training row count.

    Before the corpus is prepared, the limit is an upper bound on that row count.
    """
    if experiment.corpus is not None:
        _validate_batch_sizes(experiment.corpus, experiment.trained_models, experiment.run)


def is_corpus_prepared(experiment: Experiment, offline: bool = False) -> bool:
    """Return whether `experiment` has a complete corpus or configures no corpus.

    Raise if the stored corpus's settings or text differ from those of `experiment`. With `offline`, the text
    of remote sources is not compared.
    """
    if experiment.corpus is None:
        return True
    if not has_manifest(experiment.run):
        return False
    _validate_stored_corpus(experiment.corpus, experiment.run, offline)
    return True


def build_settings_record(
    config: CorpusConfig, listings: list[FileListing], run: StoragePath
) -> dict[str, Any]:
    """Return the settings and digests that determine the rows, without any local path.

    `listings` has one listing for each of `config.sources`.
    """
    source_records = [
        {
            "name": _get_source_name(source),
            "content": listing.compute_signature(),
            "settings": source.to_settings_record(),
            "dev_files": list(listing.dev_file_names),
            "digest": _compute_source_digest(listing, run),
        }
        for source, listing in zip(config.sources, listings, strict=True)
    ]
    tokenizer_name = (
        config.tokenizer if is_hub_id(config.tokenizer) else StoragePath.parse(config.tokenizer).name
    )
    return config.to_settings_record() | {
        "sources": source_records,
        "tokenizer": {"name": tokenizer_name, "content": _compute_tokenizer_signature(config)},
    }


def build_empty_source_error(source: SourceConfig) -> McbertError:
    """Return the error for a `source` that has no non-empty document."""
    return McbertError(f"corpus.sources: {source.path} contains no text; add text, or remove this source")


def _validate_inputs(config: CorpusConfig, run: StoragePath) -> None:
    if not config.trains_tokenizer:
        fetch_tokenizer(config.tokenizer)
    for source in config.sources:
        files = list_source_files(source, run).files
        if files[0].storage_path.is_local and not any(_iter_texts(source, files)):
            raise build_empty_source_error(source)


def _validate_batch_sizes(
    config: CorpusConfig, model_configs: Mapping[str, TrainedModelConfig], run: StoragePath
) -> None:
    batch_sizes = {
        name: model.max_batch_size
        for name, model in model_configs.items()
        if model.objective != UNTRAINED_NAME
    }
    if not batch_sizes:
        return
    model_name, batch_size = max(batch_sizes.items(), key=itemgetter(1))
    if has_manifest(run):
        row_count = sum(
            shard.rows for shard in Manifest.from_directory(RunLayout(run).corpus_directory).train
        )
        is_too_small, limit_message = row_count < batch_size, f"the corpus has only {row_count} training rows"
    else:
        # `min_bytes` is a lower bound that assumes one token per byte and rows that are half padding.
        min_bytes = batch_size * config.sequence_length // 2
        is_too_small = _is_text_shorter_than(config, run, min_bytes)
        limit_message = (
            f"corpus.sources has less than {min_bytes:,} bytes of text, the minimum for {batch_size} rows "
            f"at corpus.sequence_length {config.sequence_length}"
        )
    if is_too_small:
        key = "batch_size" if batch_size == model_configs[model_name].batch_size else "search"
        raise McbertError(
            f"models.{model_name}.{key}: the batch size is {batch_size}, but {limit_message}; "
            "lower the batch size, or add text"
        )


def _is_text_shorter_than(config: CorpusConfig, run: StoragePath, min_bytes: int) -> bool:
    """Return whether `config.sources` have less than `min_bytes` of text.

    The result is False if a source is remote or has a weight, since weighted sources are repeated.
    """
    if any(source.weight or not StoragePath.parse(source.path).is_local for source in config.sources):
        return False
    missing_bytes = min_bytes
    for source in config.sources:
        byte_count = 0
        for text in filter(None, _iter_texts(source, list_source_files(source, run).files)):
            byte_count += len(text.encode(errors="ignore")) + 1  # 1 for the separator token
            if byte_count >= missing_bytes:
                return False
        if not byte_count:
            raise build_empty_source_error(source)
        missing_bytes -= byte_count
    return True


def _iter_texts(source: SourceConfig, files: Iterable[SourceFile]) -> Iterator[str]:
    return (text for file in files for text, _ in read_documents(source, Span(file, file.byte_count)))


def _validate_stored_corpus(config: CorpusConfig, run: StoragePath, offline: bool) -> None:
    corpus_directory = RunLayout(run).corpus_directory
    manifest = Manifest.from_directory(corpus_directory)
    stored_settings = dict(manifest.settings)
    source_records, tokenizer_record = stored_settings.pop("sources"), stored_settings.pop("tokenizer")
    validate_settings_unchanged(stored_settings, config.to_settings_record(), "corpus", corpus_directory)
    _validate_tokenizer_unchanged(config, tokenizer_record, corpus_directory)
    if len(source_records) != len(config.sources):
        stored_names = [record["name"] for record in source_records]
        source_names = [_get_source_name(source) for source in config.sources]
        validate_settings_unchanged(
            {"sources": stored_names}, {"sources": source_names}, "corpus", corpus_directory
        )
    for index, (record, source) in enumerate(zip(source_records, config.sources, strict=True)):
        validate_settings_unchanged(
            record["settings"], source.to_settings_record(), f"corpus.sources.{index}", corpus_directory
        )
        if not offline or StoragePath.parse(source.path).is_local:
            _validate_text_unchanged(source, record, run)
    _validate_stored_files(manifest, corpus_directory)


def _get_source_name(source: SourceConfig) -> str:
    path = StoragePath.parse(source.path)
    return path.name if path.is_local else str(path)


def _compute_tokenizer_signature(config: CorpusConfig) -> str:
    """Return the algorithm name if `config.trains_tokenizer`, and otherwise the tokenizer's fingerprint."""
    if config.trains_tokenizer:
        return config.tokenizer
    return compute_fingerprint(fetch_tokenizer(config.tokenizer).json)


def _validate_tokenizer_unchanged(
    config: CorpusConfig, record: dict[str, str], corpus_directory: StoragePath
) -> None:
    """Raise if the tokenizer differs from the stored `record`. An unchanged Hub id is not fetched again."""
    if not config.trains_tokenizer and is_hub_id(config.tokenizer) and config.tokenizer == record["name"]:
        return
    if _compute_tokenizer_signature(config) != record["content"]:
        raise McbertError(
            f"corpus.tokenizer: the content of {config.tokenizer} differs from the tokenizer recorded in "
            f"{corpus_directory} ({record['name']}); restore that value, or give the experiment a new name"
        )


def _compute_source_digest(listing: FileListing, run: StoragePath) -> str:
    """Return a fingerprint of the content of `listing.files`, or of each `hub_hash` for Hub files."""
    if listing.files[0].storage_path.scheme == HUB_SCHEME:
        return compute_fingerprint([file.hub_hash for file in listing.files])
    return compute_fingerprint(compute_file_digests([file.storage_path for file in listing.files], run))


def _validate_text_unchanged(source: SourceConfig, record: dict[str, Any], run: StoragePath) -> None:
    """Raise if the text of `source` differs from its stored `record`.

    A source whose path is unchanged may be deleted or unreachable, since the shards contain its text. A Hub
    source whose path is unchanged is not listed again: the run keeps the revision in its shards.
    """
    has_same_path = _get_source_name(source) == record["name"] and _is_recorded_path(source, run)
    if has_same_path and StoragePath.parse(source.path).scheme == HUB_SCHEME:
        return
    try:
        listing = list_prepared_source_files(source, run, record.get("dev_files"))
    except (MissingSourceError, StorageError):
        if has_same_path:
            return
        raise
    if "digest" in record:
        is_unchanged = _compute_source_digest(listing, run) == record["digest"]
    else:
        is_unchanged = listing.compute_signature() == record["content"]
    if not is_unchanged:
        raise McbertError(
            f"corpus.sources: the content of {source.path} differs from the source recorded in "
            f"{RunLayout(run).corpus_directory} ({record['name']}: {record['content']}); "
            "restore that content, or give the experiment a new name"
        )


def _is_recorded_path(source: SourceConfig, run: StoragePath) -> bool:
    """Return whether the stored experiment has a source at `source.path`, absolute or relative to `run`.

    The result is True if no corpus configuration is stored, or if `source` is remote.
    """
    stored_experiment = read_stored_experiment(run)
    if not stored_experiment or not stored_experiment.corpus or not StoragePath.parse(source.path).is_local:
        return True
    stored_run_path = f"{stored_experiment.storage}/{stored_experiment.name}"
    relative_path = os.path.relpath(source.path, run.path)
    return any(
        path == source.path or os.path.relpath(path, stored_run_path) == relative_path
        for path in (stored_source.path for stored_source in stored_experiment.corpus.sources)
    )


def _validate_stored_files(manifest: Manifest, corpus_directory: StoragePath) -> None:
    byte_counts = corpus_directory.list_file_sizes(recursive=True)
    expected_byte_counts = dict.fromkeys((TOKENIZER_NAME, TOKENIZER_CONFIG_NAME)) | {
        shard.file: shard.byte_count for shard in manifest.train + manifest.validation
    }
    for name, expected_byte_count in expected_byte_counts.items():
        if corpus_directory / name not in byte_counts:
            raise CorruptedFileError.from_file(corpus_directory / name, "is missing")
        if expected_byte_count not in (None, byte_count := byte_counts[corpus_directory / name]):
            problem = f"is corrupted ({byte_count:,} bytes, but the manifest records {expected_byte_count:,})"
            raise CorruptedFileError.from_file(corpus_directory / name, problem)
    if manifest.tokenizer_digest not in (None, compute_file_digest(corpus_directory / TOKENIZER_NAME)):
        raise CorruptedFileError.from_file(corpus_directory / TOKENIZER_NAME)
