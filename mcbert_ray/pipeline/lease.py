"""Mutual exclusion between the drivers of a run, using only the storage.

Each driver writes heartbeats to its lease file, and acquires the lease once no other lease file exists.
A lease file whose heartbeat has timed out belongs to a dead driver. No clocks are compared between machines.
"""

import contextlib
import os
import re
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import filelock

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import MissingFileError, StorageError, StoragePath
from mcbert_ray.storage.run_layout import RunLayout

HEARTBEAT_INTERVAL_SECONDS = 3.0
HEARTBEAT_TIMEOUT_SECONDS = 30.0


class Lease:
    """A context manager that holds the lease on `run`. Entering raises if a live driver has priority."""

    def __init__(self, run: StoragePath, log: Callable[[str], None]) -> None:
        self._run, self._log = run, log
        self._lease_file = RunLayout(run).drivers_directory / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        self._local_lock = _create_local_lock(self._lease_file)
        self._release_event = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat_loop, daemon=True)
        self._is_acquired = self._is_lost = False

    def __enter__(self) -> Self:
        self._local_lock.acquire()
        try:
            self._write_heartbeat()
            self._heartbeat_thread.start()
            while competing_lease_files := [
                lease_file for lease_file in _list_lease_files(self._run) if lease_file != self._lease_file
            ]:
                self._wait_for_lease_expiry(competing_lease_files)
            self._is_acquired = True
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._release_event.set()
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join(2)
            with contextlib.suppress(StorageError):
                self._lease_file.delete()
        self._local_lock.release()
        Path(self._local_lock.lock_file).unlink(missing_ok=True)

    def validate_ownership(self) -> None:
        """Raise if another driver has deleted this lease as expired."""
        if self._is_lost:
            raise McbertError(
                f"another driver acquired the lease on {self._run}, because this driver wrote no heartbeat "
                f"within the timeout of {HEARTBEAT_TIMEOUT_SECONDS:g} s"
            )

    def _write_heartbeat(self) -> None:
        heartbeat = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "holding": self._is_acquired,
            "time": time.time(),
        }
        self._lease_file.write_record(heartbeat)

    def _run_heartbeat_loop(self) -> None:
        while not self._is_lost and not self._release_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            with contextlib.suppress(StorageError):  # the stages report a persistent storage failure
                self._is_lost = not self._lease_file.exists()
                if not self._is_lost:
                    self._write_heartbeat()

    def _wait_for_lease_expiry(self, competing_lease_files: list[StoragePath]) -> None:
        """Delete `competing_lease_files` once all have expired, or return early if one gets a new heartbeat.

        Raise if the new heartbeat is from a driver that holds the lease or that started earlier.
        """
        initial_heartbeats = {
            lease_file: heartbeat
            for lease_file in competing_lease_files
            if not _is_local_owner_dead(lease_file) and (heartbeat := _read_heartbeat(lease_file))
        }
        for heartbeat in initial_heartbeats.values():
            self._log(f"waiting for the lease of process {heartbeat['pid']} on {heartbeat['host']} to expire")
        deadline, has_new_heartbeat = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS, False
        while initial_heartbeats and not has_new_heartbeat and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 6)
            for lease_file, initial_heartbeat in list(initial_heartbeats.items()):
                heartbeat = _read_heartbeat(lease_file)
                if not heartbeat:
                    del initial_heartbeats[lease_file]
                elif heartbeat != initial_heartbeat:
                    if heartbeat["holding"] or lease_file < self._lease_file:
                        raise McbertError(
                            f"process {heartbeat['pid']} on {heartbeat['host']} holds the lease on "
                            f"{self._run}. Stop that process first, or monitor the run with `mcbert status`."
                        )
                    has_new_heartbeat = True
        if not has_new_heartbeat:
            for lease_file in competing_lease_files:
                lease_file.delete()
                Path(_create_local_lock(lease_file).lock_file).unlink(missing_ok=True)


def read_latest_heartbeat(run: StoragePath) -> dict[str, Any] | None:
    """Return the newest heartbeat of any driver of `run`, or None if there is no lease file."""
    heartbeats = [
        heartbeat for lease_file in _list_lease_files(run) if (heartbeat := _read_heartbeat(lease_file))
    ]
    return max(heartbeats, key=lambda heartbeat: heartbeat["time"], default=None)


def _list_lease_files(run: StoragePath) -> list[StoragePath]:
    lease_files = RunLayout(run).drivers_directory.list_files()
    return [lease_file for lease_file in lease_files if re.fullmatch(r"\d+-\w+\.json", lease_file.name)]


def _read_heartbeat(lease_file: StoragePath) -> dict[str, Any]:
    try:
        return lease_file.read_record()
    except MissingFileError:
        return {}


def _create_local_lock(lease_file: StoragePath) -> filelock.BaseFileLock:
    return filelock.FileLock(
        Path(tempfile.gettempdir(), f"mcbert-{lease_file.name}.lock"), timeout=0, thread_local=False
    )


def _is_local_owner_dead(lease_file: StoragePath) -> bool:
    """Return whether the owner of `lease_file` ran on this machine and has died.

    The kernel releases a dead process's lock, so a driver on the same machine need not wait for the timeout.
    """
    lock = _create_local_lock(lease_file)
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock:
            return True
    except (filelock.Timeout, PermissionError):
        return False
