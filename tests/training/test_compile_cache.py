import os
import subprocess
import sys
from pathlib import Path

import pytest

from mcbert_ray.storage.path import StoragePath
from mcbert_ray.training.compile_cache import CompileCache
from tests.conftest import SUBPROCESS_ENVIRONMENT
from tests.devices import DEVICE

COMPILATION_COUNT_SCRIPT = """
import pathlib, sys, torch
from torch._dynamo.utils import counters
from mcbert_ray.pretrain import trainer
from mcbert_ray.training.compile_cache import CompileCache
from tests.support import RecordingCallback, prepare_plan, create_small_experiment

settings = create_small_experiment(pathlib.Path(sys.argv[1]), "roberta")
plan = prepare_plan(settings, "pretrain.compile=true", "pretrain.size.layers=1", "pretrain.precision=auto")
compile_cache = CompileCache(plan.run, "model", b"key")
trainer.train_replica(plan, torch.device(sys.argv[2]), RecordingCallback(stop_step=10), compile_cache)
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.fixture
def restore_node_cache(tmp_path, monkeypatch):
    """Return a function that restores a cache on a simulated node and returns (cache, kernel_directory)."""

    def restore_cache(node_name, signing_key=b"key", device_name="H100"):
        monkeypatch.setattr(os, "environ", os.environ | {"XDG_CACHE_HOME": str(tmp_path / node_name)})
        cache = CompileCache(StoragePath.parse(tmp_path / "run"), "model", signing_key)
        cache.restore_kernels(device_name)
        (kernel_directory := Path(os.environ["TRITON_CACHE_DIR"])).mkdir(exist_ok=True)
        return cache, kernel_directory

    return restore_cache


def test_archive_is_restored_only_with_same_signing_key_and_device(restore_node_cache):
    cache, kernel_directory = restore_node_cache("first")
    (kernel_directory / "kernel.cubin").write_text("code")
    cache.save_kernels()
    assert (restore_node_cache("replacement")[1] / "kernel.cubin").read_text() == "code"
    assert not any(restore_node_cache("other-user", signing_key=b"other")[1].iterdir())
    assert not any(restore_node_cache("other-gpu", device_name="A100")[1].iterdir())


def test_corrupted_archive_is_ignored_and_replaced(restore_node_cache, tmp_path):
    for node_name in ("first", "second"):
        cache, kernel_directory = restore_node_cache(node_name)
        assert not any(kernel_directory.iterdir())
        (kernel_directory / "kernel.cubin").write_text("code")
        cache.save_kernels()
        [archive_file] = (tmp_path / "run" / "compiled").iterdir()
        if node_name == "first":
            archive_file.write_bytes(archive_file.read_bytes()[:-5])
    assert any(restore_node_cache("third")[1].iterdir())


def test_save_ignores_unwritable_archive_and_retries_on_next_call(restore_node_cache, tmp_path):
    cache, kernel_directory = restore_node_cache("first")
    (kernel_directory / "kernel.cubin").write_text("code")
    (tmp_path / "run").write_text("a file where the directory should be")
    cache.save_kernels()
    (tmp_path / "run").unlink()
    cache.save_kernels()
    assert any(restore_node_cache("second")[1].iterdir())


def test_signing_key_is_stable_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first_cache, second_cache = (CompileCache(StoragePath.parse(tmp_path), "model") for _ in range(2))
    assert first_cache.signing_key == second_cache.signing_key and len(first_cache.signing_key) == 32
    assert (tmp_path / "mcbert-ray" / "compile-cache.key").stat().st_mode & 0o077 == 0


@pytest.mark.gpu
@pytest.mark.slow
def test_replaced_worker_loads_all_kernels_from_archive(tmp_path):
    def train_on_new_node():
        (node_cache_directory := tmp_path / "cache").mkdir()
        command = [sys.executable, "-c", COMPILATION_COUNT_SCRIPT, tmp_path, str(DEVICE)]
        stdout = subprocess.check_output(
            command, env=SUBPROCESS_ENVIRONMENT | {"XDG_CACHE_HOME": str(node_cache_directory)}
        )
        kernel_files = {
            file.relative_to(node_cache_directory)
            for file in node_cache_directory.rglob("*")
            if file.suffix in (".cubin", ".so")
        }
        node_cache_directory.rename(tmp_path / f"removed-node-{len(list(tmp_path.iterdir()))}")
        return *map(int, stdout.split()[-2:]), kernel_files

    miss_count, _, kernel_files = train_on_new_node()
    assert miss_count > 0 and kernel_files
    assert train_on_new_node() == (0, miss_count, kernel_files)
