"""Compiled kernels, stored in the run so that a restarted or replaced worker does not recompile them.

Kernels are executable code, and a run directory may be untrusted. Each archive is therefore signed with a key
stored only on the user's driver machine, and is ignored if its signature is invalid. Does not import torch.
"""

import hmac
import io
import os
import secrets
import tarfile
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.storage.run_layout import RunLayout

_SIGNATURE_BYTE_COUNT = 32
_SOURCE_PACKAGES = ("model", "objectives", "ops", "training")


def get_user_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mcbert-ray"


def read_signing_key() -> bytes:
    """Return the user's HMAC key, which is created on first use."""
    cache_directory = get_user_cache_directory()
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    key_file = cache_directory / "compile-cache.key"
    with FileLock(f"{key_file}.lock"):
        if not key_file.exists() or not key_file.stat().st_size:
            key_file.touch(mode=0o600)
            key_file.write_bytes(secrets.token_bytes(_SIGNATURE_BYTE_COUNT))
        return key_file.read_bytes()


@dataclass
class CompileCache:
    """A run's archive of compiled kernels for `workload_key`. The driver creates the instance.

    A worker calls `restore_kernels` before its first compilation, and `save_kernels` afterwards.
    """

    run: StoragePath
    workload_key: str  # workers with equal `workload_key` strings compile the same kernels
    signing_key: bytes = field(default_factory=read_signing_key, repr=False)
    _fingerprint: str = field(default="", init=False)
    _archived_file_names: frozenset[str] = field(default=frozenset(), init=False)

    def restore_kernels(self, device_name: str) -> None:
        """Set the Inductor and Triton cache directories, and extract the run's archive for `device_name`."""
        package_directory = Path(__file__).parents[1]
        source_texts = [
            file.read_text("utf-8")
            for package_name in _SOURCE_PACKAGES
            for file in sorted((package_directory / package_name).rglob("*.py"))
        ]
        self._fingerprint = compute_fingerprint(
            [self.workload_key, device_name, metadata.version("torch"), source_texts]
        )
        self._local_directory.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._local_directory / "inductor")
        os.environ["TRITON_CACHE_DIR"] = str(self._local_directory / "triton")
        if not self._archive_file.exists():
            return
        archive_bytes = self._archive_file.read_bytes()
        signature, payload = archive_bytes[:_SIGNATURE_BYTE_COUNT], archive_bytes[_SIGNATURE_BYTE_COUNT:]
        if hmac.compare_digest(signature, self._compute_signature(payload)):
            with (
                FileLock(f"{self._local_directory}.lock"),
                tarfile.open(fileobj=io.BytesIO(payload)) as archive,
            ):
                missing_members = [member for member in archive if not self._is_extracted(member)]
                archive.extractall(self._local_directory, missing_members, filter="data")
                self._archived_file_names = frozenset(archive.getnames())

    def save_kernels(self) -> None:
        """Write the archive if there are new files. An I/O error is ignored: workers then recompile."""
        with suppress(OSError, StorageError), FileLock(f"{self._local_directory}.lock", blocking=False):
            relative_paths = (
                file.relative_to(self._local_directory)
                for file in self._local_directory.rglob("*")
                if file.is_file()
            )
            file_names = frozenset(str(path) for path in relative_paths if not _is_temporary_file(path))
            if file_names <= self._archived_file_names:
                return
            payload = io.BytesIO()
            with tarfile.open(fileobj=payload, mode="w:gz", compresslevel=1) as archive:
                for file_name in sorted(file_names):
                    archive.add(self._local_directory / file_name, file_name)
            self._archive_file.write_bytes(self._compute_signature(payload.getvalue()) + payload.getvalue())
            self._archived_file_names = file_names

    def _is_extracted(self, member: tarfile.TarInfo) -> bool:
        """Return whether `member` exists locally at full size. A killed process may truncate the file."""
        file = self._local_directory / member.name
        return file.exists() and file.stat().st_size >= member.size

    @property
    def _local_directory(self) -> Path:
        return get_user_cache_directory() / "compiled" / self._fingerprint

    @property
    def _archive_file(self) -> StoragePath:
        return RunLayout(self.run).compile_cache_directory / f"{self._fingerprint}.bin"

    def _compute_signature(self, payload: bytes) -> bytes:
        return hmac.digest(self.signing_key, payload, "sha256")


def _is_temporary_file(path: Path) -> bool:
    """Return whether `path` is a lock file, or a file that a compiler writes and then renames."""
    return any(part == "locks" or part.startswith(("tmp", ".")) for part in path.parts)
