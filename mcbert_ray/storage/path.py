"""`StoragePath`: one interface to files and directories, on a local disk or in an object store."""

import functools
import json
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs

from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.storage.credentials import validate_no_credentials
from mcbert_ray.storage.recovery import get_recovery_instructions
from mcbert_ray.storage.retry import retry_request

FORMAT_VERSION = 1
_CHUNK_BYTES = 2**24
_TEMPORARY_NAME_PATTERN = re.compile(r"\.[0-9a-f]{32}\.partial|\.probe-[0-9a-f]{32}")


class StorageError(McbertError):
    """A file could not be read or written."""


class MissingFileError(StorageError):
    """A file does not exist."""


class UnrecognizedRecordError(StorageError):
    """A JSON file has no format version."""


class CorruptedFileError(StorageError):
    """A file of a run differs from the content that was written."""

    @classmethod
    def from_file(cls, file: "StoragePath", error_text: str = "is corrupted") -> "CorruptedFileError":
        """Return an error that names `file` and its `error_text`, followed by the recovery instructions."""
        return cls(f"{file} {error_text}. {get_recovery_instructions(file.path)}")


@functools.cache
def _get_filesystem(root_uri: str) -> fs.FileSystem:
    """Return the file system of the bucket `root_uri`, or the local file system if `root_uri` is empty."""
    try:
        return fs.FileSystem.from_uri(root_uri)[0] if root_uri else fs.LocalFileSystem()
    except ValueError as error:
        raise StorageError(
            f"cannot use {root_uri} ({get_first_line(error)}); use a local directory or an s3:// URI"
        ) from None


@dataclass(frozen=True, order=True)
class StoragePath:
    """The absolute path of a file or directory. `scheme` is empty for a local path.

    An instance is picklable, and refers to the same file in every process that shares the storage.
    """

    scheme: str
    path: str

    @classmethod
    def parse(cls, path_or_uri: "str | os.PathLike[str]") -> "StoragePath":
        """Return the path for `path_or_uri`. A local path is made absolute, with its symlinks resolved."""
        text = os.fspath(path_or_uri)
        validate_no_credentials(text)
        scheme, separator, path = text.removeprefix("file://").rpartition("://")
        if separator:
            if "" in path.rstrip("/").split("/"):
                raise StorageError(
                    f"{text} has an empty path component; write it as {scheme}://BUCKET/PREFIX"
                )
            return cls(scheme, path.rstrip("/"))
        local_path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises for ~nobody)
        real_path = Path(os.path.realpath(local_path))
        if real_path.suffix != local_path.suffix and os.path.isfile(real_path):  # noqa: PTH113
            # `os.path.isfile` is used because `Path.is_file` may raise.
            # The symlink's suffix identifies the format: in the Hub's cache, its target has no suffix.
            real_path = local_path.parent.resolve() / local_path.name
        return cls("", str(real_path))

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(self.scheme, f"{self.path}/{name}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "StoragePath":
        return StoragePath(self.scheme, self.path.rpartition("/")[0])

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def filesystem(self) -> fs.FileSystem:
        return _get_filesystem(self._root_uri)

    @property
    def _root_uri(self) -> str:
        return "" if self.is_local else f"{self.scheme}://{self.path.partition('/')[0]}"

    def call_with_retry[T](self, operation_name: str, operation: Callable[[fs.FileSystem], T]) -> T:
        """Return `operation(self.filesystem)`, retried during an object store's outage.

        An `OSError` becomes a `StorageError` that starts with "cannot `operation_name`" and this path.
        """
        try:
            if self.is_local:
                return operation(self.filesystem)
            return retry_request(lambda: operation(self.filesystem), self._root_uri)
        except FileNotFoundError as error:
            raise MissingFileError(f"cannot {operation_name} {self}: it does not exist") from error
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else get_first_line(error)
            raise StorageError(f"cannot {operation_name} {self}: {reason}") from error

    def get_file_info(self) -> fs.FileInfo:
        return self.call_with_retry("read", lambda filesystem: filesystem.get_file_info(self.path))

    def exists(self) -> bool:
        return bool(self.get_file_info().type != fs.FileType.NotFound)

    def list_file_infos(self, recursive: bool = False) -> list[fs.FileInfo]:
        """Return this directory's entries, including hidden entries, or [] if the directory is missing."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return list(self.call_with_retry("list", lambda filesystem: filesystem.get_file_info(selector)))

    def list_file_sizes(self, recursive: bool = False) -> dict["StoragePath", int]:
        """Return the size in bytes of each file of `list_files`."""
        return {
            StoragePath(self.scheme, info.path): info.size
            for info in sorted(self.list_file_infos(recursive), key=lambda info: info.path)
            if info.is_file and not info.base_name.startswith(".")
        }

    def list_files(self, recursive: bool = False) -> list["StoragePath"]:
        """Return this directory's non-hidden files, sorted by path, or [] if the directory is missing."""
        return list(self.list_file_sizes(recursive))

    def read_bytes(self) -> bytes:
        def read_file(filesystem: fs.FileSystem) -> bytes:
            with filesystem.open_input_file(self.path) as stream:
                return bytes(stream.read())

        return self.call_with_retry("read", read_file)

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield this file's content in chunks of at most `_CHUNK_BYTES` bytes."""
        with self.call_with_retry("read", lambda filesystem: filesystem.open_input_file(self.path)) as stream:
            file_bytes = stream.size()
            for offset in range(0, file_bytes, _CHUNK_BYTES):
                read_chunk = functools.partial(stream.read_at, min(_CHUNK_BYTES, file_bytes - offset), offset)
                yield self.call_with_retry("read", lambda _: read_chunk())  # noqa: B023 (called immediately)

    def write_bytes(self, content: bytes | memoryview) -> None:
        """Write `content` atomically: a reader gets either the previous content or all of `content`."""

        def write_file(filesystem: fs.FileSystem, path: str = self.path) -> None:
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)

        def write_and_rename_file(filesystem: fs.FileSystem) -> None:
            filesystem.create_dir(self.parent.path)
            temporary_path = f"{self.parent.path}/.{uuid.uuid4().hex}.partial"
            try:
                write_file(filesystem, temporary_path)
                with Path(temporary_path).open("r+b") as stream:
                    os.fsync(stream)
                filesystem.move(temporary_path, self.path)
            finally:
                Path(temporary_path).unlink(missing_ok=True)

        operation = write_and_rename_file if self.is_local else write_file
        try:
            self.call_with_retry("write", operation)
        except MissingFileError:  # another process has run `delete_temporary_files` concurrently
            self.call_with_retry("write", operation)

    def read_record(self) -> dict[str, Any]:
        """Return the JSON object that `write_record` wrote, in the current or an earlier format version."""
        return self.parse_record(self.read_bytes())

    def parse_record(self, content: bytes) -> dict[str, Any]:
        """Return the record in `content`, this file's bytes, without its `format` key."""
        try:
            record: dict[str, Any] = json.loads(content)
        except ValueError as error:
            raise CorruptedFileError.from_file(self) from error
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            raise UnrecognizedRecordError(
                f"{self} was not written by mcbert-ray; use another directory for the run"
            )
        if (format_version := record.pop("format")) > FORMAT_VERSION:
            raise StorageError(
                f"{self} was written by a newer mcbert-ray: its format version is {format_version}, but the "
                f"maximum supported version is {FORMAT_VERSION}. Upgrade mcbert-ray."
            )
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        """Write `record` as a JSON object, with `FORMAT_VERSION` under the key `format`."""
        self.write_bytes(json.dumps({"format": FORMAT_VERSION, **record}, indent=1).encode())

    def validate_writable(self) -> None:
        """Raise if no file can be created in this directory. The check leaves no file or directory behind."""
        directory = self
        while directory.is_local and not directory.exists():
            directory = directory.parent if directory.parent.path else StoragePath("", "/")
        if directory.get_file_info().is_file:
            raise StorageError(f"cannot write in {self}: {directory} is a file; choose another directory")
        probe_file = directory / f".probe-{uuid.uuid4().hex}"
        self.call_with_retry(
            "write in", lambda filesystem: filesystem.open_output_stream(probe_file.path).close()
        )
        probe_file.delete_file()

    def delete(self) -> None:
        """Delete this file, or this directory recursively, if it exists."""
        file_type = self.get_file_info().type
        if file_type == fs.FileType.File:
            self.call_with_retry("delete", lambda filesystem: filesystem.delete_file(self.path))
        elif file_type == fs.FileType.Directory:
            self.call_with_retry("delete", lambda filesystem: filesystem.delete_dir(self.path))

    def delete_file(self) -> None:
        """Delete this file if it exists. Unlike `delete`, this ignores a directory."""
        if self.get_file_info().is_file:
            with suppress(MissingFileError):
                self.call_with_retry("delete", lambda filesystem: filesystem.delete_file(self.path))

    def delete_matching_files(self, pattern: str) -> None:
        """Delete the files whose paths relative to this directory match the regular expression `pattern`.

        The directory itself is deleted if it has no other file.
        """
        infos = [info for info in self.list_file_infos(recursive=True) if info.is_file]
        matching_infos = [
            info
            for info in infos
            if re.fullmatch(pattern, info.path[len(self.path) + 1 :])
            or _TEMPORARY_NAME_PATTERN.fullmatch(info.base_name)
        ]
        if len(matching_infos) == len(infos) and not (self.is_local and Path(self.path).is_symlink()):
            self.delete()  # an object store deletes a prefix in batches
            return
        for info in matching_infos:
            StoragePath(self.scheme, info.path).delete_file()

    def delete_temporary_files(self, recursive: bool = True) -> None:
        """Delete the partial files and write probes that killed processes left in this local directory."""
        for directory, subdirectories, file_names in os.walk(self.path) if self.is_local else ():
            for file_name in filter(_TEMPORARY_NAME_PATTERN.fullmatch, file_names):
                StoragePath("", f"{directory}/{file_name}").delete_file()
            if not recursive:
                subdirectories.clear()

    def copy_to(self, destination: "StoragePath") -> None:
        """Copy this directory's files recursively into the directory `destination`."""
        for file in self.list_files(recursive=True):
            (destination / file.path[len(self.path) + 1 :]).write_bytes(file.read_bytes())

    @contextmanager
    def as_directory(self) -> Iterator[Path]:
        """Yield this directory if it is local, or else a temporary local copy that is deleted on exit."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory(prefix="mcbert-") as temporary_directory:
            self.copy_to(StoragePath.parse(temporary_directory))
            yield Path(temporary_directory)
