import os
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ARCHIVE_DIRECTORY = Path(os.environ.get("MCBERT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
OPTIONAL_HUB_MODELS = ("answerdotai/ModernBERT-base",)  # missing from some Hub mirrors
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)  # tests use local servers; a large value overflows poll()
SUBPROCESS_ENVIRONMENT = dict(os.environ)  # for subprocesses: without the variables of `start_local_ray`
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def skip_unless_ci(reason):
    """Skip the test with `reason`, or fail it in CI, where every prerequisite must be installed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def real_data_directory(tmp_path_factory):
    """Return a directory with `corpus/`, `glue/`, `glue-all-columns/` and `glue-parquet/`."""
    if not (ARCHIVE_DIRECTORY / "glue.tar.xz").exists():
        skip_unless_ci(f"needs corpus.tar.xz and glue.tar.xz in MCBERT_TEST_DATA ({ARCHIVE_DIRECTORY})")
    directory = tmp_path_factory.mktemp("data")
    for archive_file in ARCHIVE_DIRECTORY.glob("*.tar.xz"):
        with tarfile.open(archive_file) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def find_hub_model_directory():
    """Return a function that maps `model_id` to its directory in the Hugging Face cache."""
    from huggingface_hub import try_to_load_from_cache

    def find_model_directory(model_id):
        weights_path = try_to_load_from_cache(model_id, "model.safetensors")
        if not isinstance(weights_path, str):
            (pytest.skip if model_id in OPTIONAL_HUB_MODELS else skip_unless_ci)(
                f"needs {model_id} in the Hugging Face cache: run `make models`"
            )
        return Path(weights_path).parent

    return find_model_directory


@pytest.fixture(scope="session")
def start_local_ray():
    """Start one local Ray cluster, shared by all tests that run a stage in this process."""
    from mcbert_ray.cluster.connection import connect_to_ray

    with connect_to_ray():
        yield
