"""SHA-256 digests of files, cached in the run until the files' metadata changes."""

import contextlib
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyarrow import fs

from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.storage.run_layout import RunLayout

MIN_CACHED_BYTES = 2**23  # below this total file size, hashing is as fast as reading the cache
TIMESTAMP_RESOLUTION_SECONDS = 1.1  # S3 and Lustre store whole seconds
_IO_THREAD_COUNT = 8
_MIN_LISTED_FILE_COUNT = 3  # from this file count, one listing is cheaper than a request per file


def compute_content_digests(contents: Mapping[str, bytes]) -> dict[str, str]:
    """Return the hexadecimal digest of each value of `contents`, by file name."""
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def compute_file_digest(file: StoragePath) -> str:
    """Return the hexadecimal digest of `file`, without caching."""
    digest = hashlib.sha256()
    for chunk in file.iter_chunks():
        digest.update(chunk)
    return digest.hexdigest()


def compute_file_digests(files: Sequence[StoragePath], run: StoragePath) -> list[str]:
    """Return the hexadecimal digest of each of `files`, cached in `run`."""
    return map_files_cached(compute_file_digest, files, run)


def map_files_cached[T](
    function: Callable[[StoragePath], T], files: Sequence[StoragePath], run: StoragePath
) -> list[T]:
    """Return `function(file)` for each of `files`, from the cache in `run` if no file has changed."""
    versions = _get_file_versions(files)
    layout, total_bytes = RunLayout(run), sum(size for size, *_ in versions)
    is_cacheable = total_bytes >= MIN_CACHED_BYTES and layout.experiment_file.exists()
    cache_key = compute_fingerprint([function.__name__, *map(str, files)])
    cache_file = layout.digests_directory / f"{cache_key}.json"
    if is_cacheable:
        with contextlib.suppress(StorageError):
            record = cache_file.read_record()
            if record["version"] == compute_fingerprint(versions):
                return list(record["results"])
        # Two writes within the timestamp resolution would have the same timestamp.
        age_seconds = time.time() - max(change_time_ns for _, change_time_ns, *_ in versions) / 1e9
        time.sleep(max(0, TIMESTAMP_RESOLUTION_SECONDS - max(0, age_seconds)))
    with ThreadPoolExecutor(_IO_THREAD_COUNT) as pool:
        results = list(pool.map(function, files))
    if is_cacheable:
        with contextlib.suppress(StorageError):  # the run may be read-only
            cache_file.write_record({"version": compute_fingerprint(versions), "results": results})
    return results


def _get_file_versions(files: Sequence[StoragePath]) -> list[tuple[int, ...]]:
    """Return each file's size and change time in ns, and for a local file its mtime and inode.

    Programs can restore a local mtime, but neither a ctime nor the last-modified time of an object.
    """
    file_counts = Counter(file.parent for file in files if not file.is_local)
    listed_infos = {
        StoragePath(directory.scheme, info.path): info
        for directory, file_count in file_counts.items()
        if file_count >= _MIN_LISTED_FILE_COUNT
        for info in directory.list_file_infos()
    }

    def get_version(file: StoragePath) -> tuple[int, ...]:
        if file.is_local:
            stat = file.call_with_retry("read", lambda _: Path(file.path).stat())
            return stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns, stat.st_ino
        info: fs.FileInfo = listed_infos.get(file) or file.get_file_info()
        return info.size or 0, info.mtime_ns or 0

    return list(map(get_version, files))
