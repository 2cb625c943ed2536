"""A cache of the files that are derived from a run's results."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mcbert_ray.storage.digests import compute_content_digests
from mcbert_ray.storage.output_directory import OutputDirectory
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.storage.run_layout import RunLayout

REPORT_DIRECTORY_NAME = "report"


@dataclass(frozen=True)
class OutputCache:
    """A group of derived files in `directory`, stale once `input_fingerprint` or the package changes."""

    directory: StoragePath
    group_name: str  # identifies the group's record file
    input_fingerprint: str

    def read_if_current(self) -> dict[str, bytes] | None:
        """Return each file's content by relative path, or None if a file is missing, edited or stale."""
        try:
            record = self._record_file.read_record()
            if (record.get("inputs"), record.get("code")) != (
                self.input_fingerprint,
                _compute_source_digest(),
            ):
                return None
            contents_by_path = {path: (self.directory / path).read_bytes() for path in record["files"]}
        except StorageError:
            return None
        return contents_by_path if compute_content_digests(contents_by_path) == record["files"] else None

    def write_files(self, contents_by_path: Mapping[str, bytes]) -> None:
        """Replace the cached files with `contents_by_path`.

        Outside a run's directory, raise instead of overwriting a file that this cache did not write.
        """
        output_directory = OutputDirectory(self.directory, self._record_file)
        if not RunLayout(self.directory).is_run_directory():
            output_directory.validate_overwritable(contents_by_path)
        output_directory.write_files(
            contents_by_path, {"inputs": self.input_fingerprint, "code": _compute_source_digest()}
        )

    @property
    def _record_file(self) -> StoragePath:
        return self.directory / REPORT_DIRECTORY_NAME / f".{self.group_name}.json"


@functools.cache
def _compute_source_digest() -> str:
    """Return a digest of the package, so that any source or template change invalidates the cache."""
    package_directory = Path(__file__).parents[1]
    source_files = sorted((*package_directory.rglob("*.py"), *package_directory.glob("report/templates/*")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in source_files)).hexdigest()
