import hashlib
import os
from contextlib import ExitStack

import pytest

from mcbert_ray.storage import digests
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout
from tests.s3 import run_s3_server


@pytest.mark.parametrize("scheme", ["file", "s3"])
def test_cached_digests_are_reused_until_a_file_is_rewritten(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(digests, "MIN_CACHED_BYTES", 1)
    monkeypatch.setattr("mcbert_ray.storage.path._CHUNK_BYTES", 3)
    run, hashed_files = StoragePath.parse(tmp_path / "run"), []
    RunLayout(run).experiment_file.write_record({})

    def compute_digest(file):
        hashed_files.append(file)
        return digests.compute_file_digest(file)

    def assert_digests(contents, expected_hashed_count):
        expected_digests = [hashlib.sha256(content).hexdigest() for content in contents]
        assert digests.map_files_cached(compute_digest, files, run) == expected_digests
        assert len(hashed_files) == expected_hashed_count

    with ExitStack() as stack:
        directory = (
            stack.enter_context(run_s3_server()).create_bucket()
            if scheme == "s3"
            else StoragePath.parse(tmp_path)
        )
        files, contents = [directory / name for name in "abc"], [b"content", b"", b"x"]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        assert_digests(contents, 3)
        assert_digests(contents, 3)
        if scheme == "s3":
            files[0].write_bytes(b"CONTENT")
        else:
            stat = (tmp_path / "a").stat()
            (tmp_path / "a").write_bytes(b"CONTENT")
            os.utime(tmp_path / "a", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        assert_digests([b"CONTENT", *contents[1:]], 6)
