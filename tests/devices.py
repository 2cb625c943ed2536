"""The device that the tests marked `gpu` run on: a GPU if available, and otherwise the CPU."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

from mcbert_ray.training import acceleration
from mcbert_ray.training.cuda_graph import CudaGraphRunner

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
requires_triton = pytest.mark.skipif(
    not find_spec("triton")
    or (
        not HAS_GPU
        and Version(version("triton")) < Version("3.7")
        and Version(version("numpy")) >= Version("2.4")
    ),
    reason="needs Triton; without a GPU, also Triton >= 3.7 or NumPy < 2.4",
)


def emulate_graphs_on_cpu(monkeypatch):
    """Without a GPU, make a graph's replay call the function again on the same static inputs."""
    if not HAS_GPU:
        monkeypatch.setattr(CudaGraphRunner, "_capture_graph", lambda self, function: function)


def select_triton_on_cpu(monkeypatch):
    """Select the Triton backend on any device. Without a GPU, the kernels run in Triton's interpreter."""
    monkeypatch.setattr(acceleration, "get_fast_backend", lambda device: "triton")
