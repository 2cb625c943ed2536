"""The `corpus` section."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from mcbert_ray.config.base import (
    BaseConfig,
    DirectoryOrHubId,
    Encoding,
    OneOrMore,
    PathOrUri,
    PositiveFloat,
    PositiveInt,
)
from mcbert_ray.storage.path import StoragePath

SourceFormat = Literal["text", "wikiextractor", "jsonl", "csv", "parquet"]
TRAINABLE_TOKENIZER_NAMES = ("bpe", "wordpiece")


def _reject_blank_path(path: Any) -> Any:
    if isinstance(path, str) and not path.strip():
        raise ValueError("is empty; set it to a file, a directory or a glob pattern")
    return path


class SourceConfig(BaseConfig):
    path: Annotated[PathOrUri, BeforeValidator(_reject_blank_path)]
    format: SourceFormat | None = None  # None detects the format from each file's name and first bytes
    document_per: Literal["file", "line", "block"] = "file"
    text_column: str = "text"
    quoted: bool = True
    encoding: Annotated[Encoding, AfterValidator(lambda name: name.removesuffix("-sig"))] = "utf-8"
    language: str = "en"
    weight: PositiveFloat | None = None
    max_files: PositiveInt | None = None

    runtime_only_fields = {"path"}  # a source is identified by its content, so its path may change
    _dev_file_pattern: re.Pattern[str] | None = PrivateAttr(None)  # set by `load_experiment`

    def with_dev_files(self, pattern: re.Pattern[str]) -> Self:
        """Return a copy of this source whose `is_dev_file` is true for the paths that match `pattern`."""
        source = self.model_copy()
        source._dev_file_pattern = pattern  # noqa: SLF001 (an instance of this class)
        return source

    def is_dev_file(self, file: StoragePath) -> bool:
        """Return whether `file`, or its symlink target, has dev rows of a task of the experiment."""
        if (pattern := self._dev_file_pattern) is None:
            return False
        paths = (file.path, os.path.realpath(file.path)) if file.is_local else (str(file),)
        return any(map(pattern.fullmatch, paths))


def _expand_source_shorthand(source: Any) -> Any:
    return source if isinstance(source, dict | SourceConfig) else {"path": str(source or "")}


class CorpusConfig(BaseConfig):
    sources: Annotated[
        list[Annotated[SourceConfig, BeforeValidator(_expand_source_shorthand)]],
        OneOrMore,
        Field(min_length=1),
    ]
    tokenizer: Literal["bpe", "wordpiece"] | DirectoryOrHubId = "bpe"
    vocab_size: Annotated[int, Field(ge=32, le=2**20)] = 32768
    lowercase: bool = True
    tokenizer_sample_mb: PositiveFloat = 64
    sequence_length: Annotated[int, Field(ge=8, le=32768)] = 512
    deduplicate: bool = False
    expected_tokens: PositiveInt | None = None

    # The corpus's settings record identifies `sources` and `tokenizer` by their content instead.
    runtime_only_fields = {"expected_tokens", "sources", "tokenizer"}

    @property
    def trains_tokenizer(self) -> bool:
        return self.tokenizer in TRAINABLE_TOKENIZER_NAMES

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        unweighted_paths = [source.path for source in self.sources if source.weight is None]
        if 0 < len(unweighted_paths) < len(self.sources):
            raise ValueError(
                f"weight is missing for {len(unweighted_paths)} of {len(self.sources)} sources, but "
                f"must be set for all or none: {unweighted_paths[0]} needs a weight too"
            )
        return self
