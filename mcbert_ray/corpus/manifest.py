"""The manifest describes a prepared corpus. It is written last and marks the corpus as complete."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import MANIFEST_NAME


class _ManifestModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Vocabulary(_ManifestModel):
    """The vocabulary size and the ids of the special tokens."""

    size: int
    pad: int
    cls: int
    sep: int
    mask: int
    unknown: int | None = None
    nota: int | None  # the id of [NOTA]; None for a pretrained tokenizer, whose vocabulary is not extended
    special: tuple[int, ...]


class Shard(_ManifestModel):
    """A Parquet file of unpadded rows, `[CLS] sentences [SEP] the next document's sentences [SEP]`.

    The file has two list columns: `input_ids`, and `sentence_starts` (each sentence's start in the row).
    """

    file: str  # relative to the corpus directory
    rows: int  # the row count
    tokens: int  # the token count, including [CLS] and [SEP]
    byte_count: int | None = None  # the file size; Parquet page checksums verify the file's content


class Manifest(_ManifestModel):
    fingerprint: str  # a hash of the rows and the tokenizer
    settings: dict[str, Any]
    sequence_length: int
    vocabulary: Vocabulary
    rows_per_group: int  # the row count of every Parquet row group except the last group of a shard
    train: list[Shard]
    validation: list[Shard]
    summary: dict[str, Any]
    tokenizer_digest: str | None = None  # SHA-256 of tokenizer.json

    @property
    def packing_efficiency(self) -> float:
        """The fraction of the training rows' positions that are not padding."""
        token_count = sum(shard.tokens for shard in self.train)
        return token_count / sum(shard.rows for shard in self.train) / self.sequence_length

    @classmethod
    def from_directory(cls, corpus_directory: StoragePath) -> Self:
        """Return the manifest in `corpus_directory`."""
        return cls.model_validate((corpus_directory / MANIFEST_NAME).read_record())

    def write_file(self, corpus_directory: StoragePath) -> None:
        """Write this manifest into `corpus_directory`."""
        (corpus_directory / MANIFEST_NAME).write_record(self.model_dump(mode="json"))
