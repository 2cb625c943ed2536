"""Lists the files of a source: on a local disk, in an object store or on the Hub."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO

from fsspec.utils import glob_translate

from mcbert_ray.config.corpus import SourceConfig, SourceFormat
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.hub import HUB_SCHEME, open_hub_filesystem
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout

FORMATS_BY_SUFFIX: dict[str, SourceFormat] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
_COMPRESSION_SUFFIX_PATTERN = re.compile(r"\.(gz|bz2|xz|zst|zstd)$")
_HIDDEN_FILE_PATTERN = re.compile(r"(^|/)(\.|__MACOSX/)")
_METADATA_FILE_PATTERN = re.compile(
    r"(^|/)((readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_success)$", re.IGNORECASE
)
_TRAIN_SPLIT_PATTERN = re.compile(r"(^|[/._-])train([/._-]|$)")
_EVALUATION_SPLIT_PATTERN = re.compile(r"(^|[/._-])(test|validation|valid|dev)([/._-]|$)")
_MAX_SIGNATURE_BYTES = 256 * 2**20  # the total sample size for the signature of one source


class MissingSourceError(McbertError):
    """A source does not exist, or has no files."""


@dataclass(frozen=True)
class SourceFile:
    storage_path: StoragePath
    byte_count: int
    hub_hash: str = ""

    @property
    def suffix(self) -> str:
        """The extension before any compression suffix. A number, as in `part.001`, is not an extension."""
        suffix = PurePosixPath(_COMPRESSION_SUFFIX_PATTERN.sub("", self.storage_path.name.lower())).suffix
        return suffix if re.fullmatch(r"\.[a-z]\w*", suffix) else ""

    @contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Yield a seekable binary stream of the file, without decompression."""
        path = self.storage_path.path
        if self.storage_path.scheme == HUB_SCHEME:
            with (
                open_hub_filesystem(self.storage_path) as hub,
                hub.open(path, "rb", block_size=2**24) as stream,
            ):
                yield stream
        else:
            stream = self.storage_path.call_with_retry(
                "read", lambda filesystem: filesystem.open_input_file(path)
            )
            with stream:
                yield stream


@dataclass(frozen=True)
class FileListing:
    files: list[SourceFile]
    skipped_counts: Counter[str]  # the number of skipped files by reason, as stored in the manifest
    dev_file_names: tuple[str, ...] = ()  # the excluded dev files, relative to the source's directory

    def compute_signature(self) -> str:
        """Return the file count, the total size and a hash of a bounded sample, independent of the paths."""
        digest, total_bytes = hashlib.sha256(), sum(file.byte_count for file in self.files)
        for file in self.files:
            digest.update(f"{file.byte_count} {file.hub_hash}".encode())
            if file.storage_path.is_local:
                digest.update(
                    _hash_sample(
                        file, max(2**16, _MAX_SIGNATURE_BYTES * file.byte_count // max(total_bytes, 1))
                    )
                )
        return f"{len(self.files):,} files, {total_bytes:,} bytes, hash {digest.hexdigest()[:16]}"


def list_source_files(source: SourceConfig, run: StoragePath) -> FileListing:
    """Return the files of `source` in name order, without the tasks' dev files and the files under `run`."""
    return _list_files(source, run, lambda name, file: source.is_dev_file(file.storage_path))


def list_prepared_source_files(
    source: SourceConfig, run: StoragePath, dev_file_names: Collection[str] | None
) -> FileListing:
    """Return the files of `source` without `dev_file_names`, the names that the stored corpus excluded.

    `dev_file_names` is None for a manifest that predates this exclusion. Otherwise, raise if a remaining file
    is a dev file of the current tasks.
    """
    listing = _list_files(source, run, lambda name, file: name in (dev_file_names or ()))
    for file in listing.files if dev_file_names is not None else ():
        if source.is_dev_file(file.storage_path):
            raise McbertError(
                f"corpus.sources: {file.storage_path} contains a task's dev rows, but "
                f"{RunLayout(run).corpus_directory} does not exclude that file; if the file is newer "
                f"than the corpus, move it out of {source.path}, and otherwise give the experiment a new name"
            )
    return listing


def _list_files(
    source: SourceConfig, run: StoragePath, is_dev_file: Callable[[str, SourceFile], bool]
) -> FileListing:
    path = StoragePath.parse(source.path)
    root_directory, matching_files = _expand_pattern(path)
    files_by_name = {file.storage_path.path[len(root_directory.path) + 1 :]: file for file in matching_files}
    if list(files_by_name) == [""]:  # `path` is a single file
        if is_dev_file("", matching_files[0]):
            raise _build_dev_files_error(path)
        return FileListing(matching_files, Counter())
    output_prefix = next(
        (
            f"{directory}/"
            for directory in (run.parent, run)
            if str(directory).startswith(f"{root_directory}/")
        ),
        None,
    )
    has_train_split = path.scheme == HUB_SCHEME and any(map(_TRAIN_SPLIT_PATTERN.search, files_by_name))
    files, dev_file_names, skipped_counts = [], [], Counter[str]()
    for name, file in sorted(files_by_name.items()):
        if _HIDDEN_FILE_PATTERN.search(name) or (
            output_prefix and str(file.storage_path).startswith(output_prefix)
        ):
            continue
        if reason := _get_skip_reason(name, file, source, has_train_split):
            skipped_counts[reason] += 1
        elif is_dev_file(name, file):
            dev_file_names.append(name)
            skipped_counts["files with a task's dev rows"] += 1
        else:
            files.append(file)
    if dev_file_names and not files:
        raise _build_dev_files_error(path)
    if not files and skipped_counts:
        raise MissingSourceError(
            f"corpus.sources: {path} has no files except {', '.join(skipped_counts)}; "
            "set the source's format to read those files"
        )
    if not files:
        raise MissingSourceError(f"corpus.sources: {path} has no files; check the path")
    if excess_count := len(files[source.max_files or len(files) :]):
        skipped_counts["files beyond max_files"] = excess_count
    return FileListing(files[: source.max_files], skipped_counts, tuple(dev_file_names))


def _build_dev_files_error(path: StoragePath) -> McbertError:
    return McbertError(
        f"corpus.sources: {path} has only files with a task's dev rows, which pre-training excludes; "
        "remove this source, or give the task separate train and dev files and list only the train file in "
        "corpus.sources"
    )


def _get_skip_reason(name: str, file: SourceFile, source: SourceConfig, has_train_split: bool) -> str | None:
    if _METADATA_FILE_PATTERN.search(name):
        return "README, licence and metadata files"
    if has_train_split and _EVALUATION_SPLIT_PATTERN.search(name) and not _TRAIN_SPLIT_PATTERN.search(name):
        return "files of the data set's test and validation splits"
    is_requested = source.format or _COMPRESSION_SUFFIX_PATTERN.sub("", source.path.lower()).endswith(
        file.suffix
    )
    return None if is_requested or file.suffix in FORMATS_BY_SUFFIX else f"{file.suffix} files"


def _expand_pattern(path: StoragePath) -> tuple[StoragePath, list[SourceFile]]:
    """Return the longest prefix of `path` that has no wildcard, and the files that `path` matches."""
    literal_prefix = re.split(r"[*?\[]", path.path)[0]
    if literal_prefix == path.path or (path.scheme != HUB_SCHEME and path.exists()):
        return path, _walk_files(path, recursive=True)
    root_directory = StoragePath(path.scheme, literal_prefix.rpartition("/")[0])
    pattern = path.path[len(root_directory.path) + 1 :]
    has_format_suffix = _COMPRESSION_SUFFIX_PATTERN.sub("", pattern).endswith(tuple(FORMATS_BY_SUFFIX))
    regex = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}")
    files = _walk_files(root_directory, recursive="/" in pattern or not has_format_suffix)
    return root_directory, [
        file for file in files if regex.match(file.storage_path.path[len(root_directory.path) + 1 :])
    ]


def _walk_files(path: StoragePath, recursive: bool) -> list[SourceFile]:
    if path.scheme == HUB_SCHEME:
        return _walk_hub_files(path, recursive)
    if path.scheme not in ("", "s3", "gs"):
        raise McbertError(f"corpus.sources: cannot read {path}; use a local path, s3://... or hf://...")
    if not path.exists():
        raise MissingSourceError(f"corpus.sources: {path} does not exist; check the path")
    file_info = path.get_file_info()
    file_sizes = {path: file_info.size} if file_info.is_file else path.list_file_sizes(recursive)
    return [SourceFile(file, size) for file, size in file_sizes.items()]


def _walk_hub_files(path: StoragePath, recursive: bool) -> list[SourceFile]:
    with open_hub_filesystem(path) as hub:
        entries = [hub.info(path.path)]
        if entries[0]["type"] != "file":
            entries = hub.find(path.path, maxdepth=None if recursive else 1, detail=True).values()
    return [
        SourceFile(StoragePath(HUB_SCHEME, entry["name"]), entry["size"], entry["blob_id"])
        for entry in entries
    ]


def _hash_sample(file: SourceFile, max_bytes: int) -> bytes:
    """Return a hash of `file`, or of 16 evenly spaced windows if `file.byte_count` exceeds `max_bytes`."""
    digest, window_bytes = hashlib.sha256(), min(max_bytes, file.byte_count) // 16 + 1
    with file.open_stream() as stream:
        for window_index in range(16):
            stream.seek(max(0, file.byte_count - window_bytes) * window_index // 15)
            digest.update(stream.read(window_bytes))
    return digest.digest()
