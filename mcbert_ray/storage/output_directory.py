"""Write a command's files into a directory that may also hold the user's files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.digests import compute_content_digests, compute_file_digest
from mcbert_ray.storage.path import StorageError, StoragePath


@dataclass(frozen=True)
class OutputDirectory:
    """A directory whose `record_file` has each written file's digest. An edited file is user-owned."""

    directory: StoragePath
    record_file: StoragePath

    def validate_overwritable(self, paths: Iterable[str]) -> None:
        """Raise if one of the relative `paths` exists, and does not match a digest in `record_file`."""
        existing_paths = [path for path in paths if (self.directory / path).exists()]
        unchanged_digests = self._find_unchanged_files(existing_paths)
        for path in existing_paths:
            if path not in unchanged_digests:
                raise McbertError(
                    f"{self.directory / path} would be overwritten, but mcbert-ray did not write it, or it "
                    "was edited since. Move it elsewhere, or set --output to another directory."
                )

    def write_files(self, files: Mapping[str, bytes], record: Mapping[str, Any]) -> None:
        """Write `files` and `record`, and delete the previous call's unedited files that `files` omits."""
        digests = compute_content_digests(files)
        previous_digests = self._find_unchanged_files({path for path, _ in self._read_digests()})
        # After an interruption, each file's digest is under `files` or `previous_files`.
        self.record_file.write_record({"files": digests, "previous_files": previous_digests})
        for directory in {(self.directory / path).parent for path in files}:
            directory.delete_temporary_files(recursive=False)
        for path, content in files.items():
            (self.directory / path).write_bytes(content)
        for path in previous_digests.keys() - files.keys():
            (self.directory / path).delete_file()
        self.record_file.write_record({**record, "files": digests})

    def _find_unchanged_files(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the digest of each of `paths` that is a file with its recorded content."""
        recorded_digests = self._read_digests()
        files = {
            path: self.directory / path for path in paths if (self.directory / path).get_file_info().is_file
        }
        digests = {path: compute_file_digest(file) for path, file in files.items()}
        return dict(digests.items() & recorded_digests)

    def _read_digests(self) -> set[tuple[str, str]]:
        """Return the (path, digest) pairs in `record_file`, or an empty set if it is unreadable."""
        try:
            record = self.record_file.read_record()
        except StorageError:
            return set()
        return {
            path_and_digest
            for key in ("files", "previous_files")
            for path_and_digest in record.get(key, {}).items()
        }
