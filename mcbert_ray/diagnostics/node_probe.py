"""The checks that `mcbert check` runs on a node. Each check returns a summary line or raises.

This module does not depend on Ray.
"""

import importlib.metadata
import platform
import time

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath

CHECKED_PACKAGES = ("ray", "torch", "tokenizers", "pyarrow", "numpy", "optuna", "safetensors")
GRADIENT_BYTES = 64_000_000
ALL_REDUCE_COUNT = 3


def get_versions() -> dict[str, str]:
    """Return the versions of Python and of `CHECKED_PACKAGES`, by name."""
    return {"python": platform.python_version()} | {
        name: importlib.metadata.version(name) for name in CHECKED_PACKAGES
    }


class NodeProbe:
    """Runs the checks on `device`. Imports torch lazily, so `check_versions` works without that import."""

    def __init__(self, device: str) -> None:
        self._device = device

    def check_versions(self, driver_versions: dict[str, str]) -> str:
        """Return a summary of the node's versions, and raise if any differs from `driver_versions`.

        Local version suffixes such as `+cpu` are ignored.
        """
        node_versions = get_versions()
        for name, version in node_versions.items():
            if version.partition("+")[0] != driver_versions[name].partition("+")[0]:
                raise McbertError(
                    f"{name} version is {version} on the node, "
                    f"but must match the driver's {driver_versions[name]}"
                )
        return ", ".join(f"{name} {version}" for name, version in node_versions.items())

    def check_storage(self, source_file: StoragePath, target_file: StoragePath) -> str:
        """Copy `source_file` to `target_file`, and return a summary of the read and write throughputs."""
        source_file.exists()  # opens the connection, which is not timed
        start_time = time.perf_counter()
        payload = source_file.read_bytes()
        read_end_time = time.perf_counter()
        target_file.write_bytes(payload)
        write_throughput = _format_throughput(len(payload), time.perf_counter() - read_end_time)
        read_throughput = _format_throughput(len(payload), read_end_time - start_time)
        return f"reads {read_throughput}, writes {write_throughput}"

    def check_training_step(self) -> str:
        """Run one fp16 step with loss scaling on a small encoder, and return a summary of both losses.

        Raise unless the loss after the step is below the loss before the step.
        """
        import torch

        from mcbert_ray.model.architecture import Architecture
        from mcbert_ray.model.encoder import Encoder
        from mcbert_ray.model.tokens import PackedTokens

        device, hardware_description = torch.device(self._device), self._initialize_device()
        torch.manual_seed(0)
        architecture = Architecture(
            vocab_size=64, positions=16, layers=2, width=64, ffn=128, heads=1, embedding_size=64
        ).with_dropout(0)
        encoder = Encoder(architecture).to(device)
        encoder.dtype = torch.float16
        input_ids = torch.randint(architecture.vocab_size, (4, architecture.positions), device=device)
        tokens = PackedTokens.from_rows(input_ids, torch.ones_like(input_ids, dtype=torch.bool))
        optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(device.type, init_scale=128)

        # On a GPU node without a C compiler, training falls back to slower, uncompiled kernels with a
        # warning. This check has no fallback, so that such a node is reported before a run.
        @torch.compile(disable=device.type == "cpu")
        def compute_loss(hidden_states: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(hidden_states.float(), tokens.ids)

        initial_loss = compute_loss(encoder(tokens))
        scaler.scale(initial_loss).backward()
        scaler.step(optimizer)
        final_loss = compute_loss(encoder(tokens))
        summary = (
            f"{hardware_description}, the loss went from {initial_loss.item():.3f} to {final_loss.item():.3f}"
        )
        if not final_loss < initial_loss:
            raise McbertError(f"{summary}, but must decrease")
        return summary

    def check_all_reduce(self, rendezvous_url: str, rank: int, world_size: int) -> str:
        """Verify an all-reduce as worker `rank`, and return a summary of the throughput.

        This is a collective: all `world_size` workers must call it with the same `rendezvous_url`.
        """
        import torch
        import torch.distributed as dist

        backend = "gloo" if self._device == "cpu" else "nccl"
        dist.init_process_group(backend, rendezvous_url, rank=rank, world_size=world_size)
        gradients = torch.ones(GRADIENT_BYTES // 4, device=self._device)
        durations_seconds = []
        for _ in range(ALL_REDUCE_COUNT):
            start_time = time.perf_counter()
            dist.all_reduce(gradients)
            gradients[-1].item()  # synchronizes with a GPU
            durations_seconds.append(time.perf_counter() - start_time)
        dist.destroy_process_group()
        expected_sum = world_size**ALL_REDUCE_COUNT
        if not torch.allclose(gradients, gradients.new_tensor(expected_sum)):
            raise McbertError(
                f"the all-reduce result has elements from {gradients.min().item():g} to "
                f"{gradients.max().item():g}, but every element must be {expected_sum}"
            )
        throughput = _format_throughput(GRADIENT_BYTES, min(durations_seconds))
        return f"{throughput} of gradients between {world_size} workers ({backend})"

    def _initialize_device(self) -> str:
        """Make the probe's GPU the current device, and return a description of the hardware."""
        import torch

        if self._device == "cpu":
            return "CPU"
        if not torch.cuda.is_available():
            raise McbertError(
                "the node has a GPU resource in Ray, but torch.cuda.is_available() is False with "
                f"torch {torch.__version__}. Install a CUDA build of torch and a compatible NVIDIA driver."
            )
        torch.cuda.set_device(self._device)
        properties = torch.cuda.get_device_properties(self._device)
        return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"


def _format_throughput(byte_count: int, elapsed_seconds: float) -> str:
    return f"{byte_count / elapsed_seconds / 1e6:,.0f} MB/s"
