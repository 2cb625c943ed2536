"""Prepares a corpus in steps. A step is a list of jobs, and each completed job stores a record."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any, Protocol

from mcbert_ray.config.corpus import CorpusConfig, SourceConfig
from mcbert_ray.corpus.chunks import Chunk, write_chunks
from mcbert_ray.corpus.duplicates import KEYS_PER_PASS, DuplicateIndex
from mcbert_ray.corpus.manifest import Manifest, Shard
from mcbert_ray.corpus.packing import SPLIT_NAMES, ChunkPacker, PackedChunk, compute_validation_threshold
from mcbert_ray.corpus.preflight import build_empty_source_error, build_settings_record
from mcbert_ray.corpus.readers.files import FileListing, list_source_files
from mcbert_ray.corpus.readers.spans import Span, plan_reads
from mcbert_ray.corpus.shards import ROWS_PER_GROUP, SHARD_NAME_PATTERN, ShardWriter, compute_repeat_factors
from mcbert_ray.corpus.summary import summarize_corpus
from mcbert_ray.corpus.tokenizer import StoredTokenizer, fetch_tokenizer
from mcbert_ray.corpus.tokenizer_training import train_tokenizer
from mcbert_ray.errors import McbertError
from mcbert_ray.progress import Progress
from mcbert_ray.storage.digests import compute_file_digest
from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import TOKENIZER_NAME, RunLayout

JobRecord = dict[str, Any]

# These names are stored, so that an interrupted build resumes after an upgrade.
_WORK_DIRECTORY_NAME = "unfinished"
_WORK_SETTINGS_NAME, _TRAINED_TOKENIZER_NAME = "stamp.json", "learnt.json"
_STEP_DIRECTORY_NAMES = {
    "read": "read",
    "deduplicate": "deduplicate",
    "tokenize": "tokenise",
    "shuffle train": "shuffle-train",
    "shuffle validation": "shuffle-validation",
}
# Matches every file that a build writes in the work directory.
_WORK_FILE_PATTERN = (
    r"(stamp|learnt)\.json|\d+-\d+\.(keys|text|train|validation)|duplicates-\d+\.bits"
    rf"|({'|'.join(_STEP_DIRECTORY_NAMES.values())})/\d+\.json"
)


class JobRunner(Protocol):
    def __call__(
        self, job: Callable[[int], None], job_indices: list[int], on_driver_node: bool
    ) -> Iterator[object]:
        """Call `job` with each of `job_indices` in any order, and yield once for each completed call.

        With `on_driver_node`, every call runs on the caller's machine.
        """


def run_serially(
    job: Callable[[int], None], job_indices: list[int], on_driver_node: bool
) -> Iterator[object]:
    """Call `job` with each of `job_indices` in this process. Implements `JobRunner`."""
    return map(job, job_indices)


@dataclass(frozen=True)
class PartitionSizes:
    """The input size per job of each step. The sizes affect the rows, so they are hardware-independent."""

    read_bytes: int = 2**23
    chunk_bytes: int = 3 * 2**22
    keys_per_pass: int = KEYS_PER_PASS
    shard_tokens: int = 2**24


@dataclass
class CorpusBuilder:
    """Writes the corpus of the run in the directory `run`."""

    config: CorpusConfig
    run: StoragePath
    progress: Progress
    job_runner: JobRunner = run_serially
    partition_sizes: PartitionSizes = PartitionSizes()

    def __post_init__(self) -> None:
        self.corpus_directory = RunLayout(self.run).corpus_directory
        self.work_directory = self.corpus_directory / _WORK_DIRECTORY_NAME

    def build_corpus(self) -> Manifest:
        """Run the jobs that have no record yet, write the manifest and return it."""
        listings = [list_source_files(source, self.run) for source in self.config.sources]
        settings_record = build_settings_record(self.config, listings, self.run)
        self._delete_stale_work(settings_record)
        if (
            sum(file.byte_count for listing in listings for file in listing.files)
            <= self.partition_sizes.read_bytes
        ):
            self.job_runner = run_serially  # a single read job takes less time than a worker's startup
        all_chunks = self._read_sources(listings)
        chunks = [chunk for chunk in all_chunks if chunk.parts]
        tokenizer = self._prepare_tokenizer(chunks)
        packed_chunks = self._pack_chunks(chunks, tokenizer)
        repeat_factors = compute_repeat_factors(self.config.sources, packed_chunks)
        shards, digests = self._write_shards(packed_chunks, repeat_factors)
        tokenizer.write_files(self.corpus_directory, self.config.sequence_length)
        holds_out_documents = compute_validation_threshold(chunks) is not None
        manifest = Manifest(
            fingerprint=compute_fingerprint([tokenizer.json, digests]),
            settings=settings_record,
            sequence_length=self.config.sequence_length,
            vocabulary=tokenizer.vocabulary,
            rows_per_group=ROWS_PER_GROUP,
            train=shards["train"],
            validation=shards["validation"],
            summary=summarize_corpus(
                listings, all_chunks, packed_chunks, repeat_factors, holds_out_documents
            ),
            tokenizer_digest=compute_file_digest(self.corpus_directory / TOKENIZER_NAME),
        )
        manifest.write_file(self.corpus_directory)
        self.work_directory.delete_matching_files(_WORK_FILE_PATTERN)
        return manifest

    def _delete_stale_work(self, settings_record: dict[str, Any]) -> None:
        """Delete the files of an interrupted build whose settings differ from `settings_record`."""
        settings_file = self.work_directory / _WORK_SETTINGS_NAME
        expected_record = {"stamp": compute_fingerprint([settings_record, asdict(self.partition_sizes)])}
        if settings_file.exists() and settings_file.read_record() == expected_record:
            return
        # `settings_file` is deleted first, so that no file is reused after an interrupted deletion.
        settings_file.delete_file()
        for split in SPLIT_NAMES:
            (self.corpus_directory / split).delete_matching_files(SHARD_NAME_PATTERN)
        self.work_directory.delete_matching_files(_WORK_FILE_PATTERN)
        settings_file.write_record(expected_record)

    def _read_sources(self, listings: list[FileListing]) -> list[Chunk]:
        sources = self.config.sources
        read_jobs = [
            (sources[source_index], source_index, spans)
            for source_index, listing in enumerate(listings)
            for spans in plan_reads(sources[source_index], listing.files, self.partition_sizes.read_bytes)
        ]
        job = functools.partial(
            _run_read_job, read_jobs, self.work_directory, self.partition_sizes.chunk_bytes
        )
        has_local_source = any(StoragePath.parse(source.path).is_local for source in sources)
        records = self._run_step("read", job, len(read_jobs), on_driver_node=has_local_source)
        chunks = [Chunk(**chunk_fields) for record in records for chunk_fields in record["chunks"]]
        for source_index, source in enumerate(sources):
            if not any(chunk.parts for chunk in chunks if chunk.source == source_index):
                raise build_empty_source_error(source)
        return chunks

    def _prepare_tokenizer(self, chunks: list[Chunk]) -> StoredTokenizer:
        if not self.config.trains_tokenizer:
            return fetch_tokenizer(self.config.tokenizer)
        tokenizer_file = self.work_directory / _TRAINED_TOKENIZER_NAME
        if not tokenizer_file.exists():
            self.progress.update("prepare, train the tokenizer", 0, 1)
            tokenizer_file.write_record(asdict(train_tokenizer(self.config, chunks, self.work_directory)))
            self.progress.update("prepare, train the tokenizer", 1, 1)
        return StoredTokenizer(**tokenizer_file.read_record())

    def _pack_chunks(self, chunks: list[Chunk], tokenizer: StoredTokenizer) -> list[PackedChunk]:
        text_offsets = [0, *accumulate(chunk.parts for chunk in chunks)]
        pass_count = (
            math.ceil(text_offsets[-1] / self.partition_sizes.keys_per_pass) if self.config.deduplicate else 0
        )
        duplicate_index = DuplicateIndex(self.work_directory, pass_count)
        self._run_step("deduplicate", lambda index: duplicate_index.write_pass(index, chunks), pass_count)
        packer = ChunkPacker(
            work_directory=self.work_directory,
            tokenizer_json=tokenizer.json,
            vocabulary=tokenizer.vocabulary,
            sequence_length=self.config.sequence_length,
            source_languages=[source.language for source in self.config.sources],
            duplicate_index=duplicate_index,
            validation_threshold=compute_validation_threshold(chunks),
        )
        records = self._run_step(
            "tokenize",
            lambda index: asdict(packer.pack_chunk(chunks[index], text_offsets[index])),
            len(chunks),
        )
        return [PackedChunk(**record) for record in records]

    def _write_shards(
        self, packed_chunks: list[PackedChunk], repeat_factors: list[float]
    ) -> tuple[dict[str, list[Shard]], list[str]]:
        """Write `packed_chunks` as shards, and return the shards by split and each shard's row digest."""
        writers = [
            ShardWriter(
                split=split,
                work_directory=self.work_directory,
                sequence_length=self.config.sequence_length,
                chunks=packed_chunks,
                repeat_factors=repeat_factors if split == "train" else [1.0] * len(repeat_factors),
                tokens_per_shard=self.partition_sizes.shard_tokens,
            )
            for split in SPLIT_NAMES
        ]
        if not all(writer.shard_count for writer in writers):
            raise McbertError(
                "corpus.sources: the text must give at least 1 training row and 1 validation row, but gives "
                f"{sum(chunk.rows['train'] for chunk in packed_chunks):,} and "
                f"{sum(chunk.rows['validation'] for chunk in packed_chunks):,}; add text"
            )
        shards, digests = {}, []
        for writer in writers:
            job = functools.partial(_run_shard_job, writer, self.corpus_directory)
            records = self._run_step(f"shuffle {writer.split}", job, writer.shard_count)
            shards[writer.split] = [Shard(**record["shard"]) for record in records]
            digests += [record["digest"] for record in records]
        return shards, digests

    def _run_step(
        self,
        step_name: str,
        job: Callable[[int], JobRecord | None],
        job_count: int,
        on_driver_node: bool = False,
    ) -> list[JobRecord]:
        """Call `job` with each index below `job_count` that has no stored record, and return all records."""
        step_directory = self.work_directory / _STEP_DIRECTORY_NAMES[step_name]
        record_files = [step_directory / f"{index}.json" for index in range(job_count)]
        stored_files = set(step_directory.list_files())
        pending_indices = [index for index, file in enumerate(record_files) if file not in stored_files]

        def run_job_and_write_record(index: int) -> None:
            (step_directory / f"{index}.json").write_record(job(index) or {})

        # A single job does not justify a worker's startup time.
        runner = self.job_runner if len(pending_indices) > 1 else run_serially
        completions = runner(run_job_and_write_record, pending_indices, on_driver_node)
        for completed_count, _ in enumerate(completions, job_count - len(pending_indices) + 1):
            if job_count > 1:
                self.progress.update(f"prepare, {step_name}", completed_count, job_count)
        return [file.read_record() for file in record_files]


def _run_read_job(
    read_jobs: list[tuple[SourceConfig, int, list[Span]]],
    work_directory: StoragePath,
    chunk_bytes: int,
    job_index: int,
) -> JobRecord:
    chunks = write_chunks(*read_jobs[job_index], work_directory, str(job_index), chunk_bytes)
    return {"chunks": [asdict(chunk) for chunk in chunks]}


def _run_shard_job(writer: ShardWriter, corpus_directory: StoragePath, shard_index: int) -> JobRecord:
    shard, digest = writer.write_shard(shard_index, corpus_directory)
    return {"shard": shard.model_dump(), "digest": digest}
