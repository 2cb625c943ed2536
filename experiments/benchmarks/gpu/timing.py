"""Timing and profiling of work that is enqueued on a GPU."""

import gc
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
PROFILE_ROW_COUNT = 40


class Measurement(NamedTuple):
    items_per_second: float
    details_text: str = ""
    report_text: str = ""  # the kernel profile, or the traceback of a failure


def synchronize_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def release_memory() -> None:
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def time_calls(function: Callable[[], object], call_count: int) -> float:
    """Return the mean seconds per call of `function`, synchronizing only before and after all calls."""
    synchronize_device()
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize_device()
    return (time.perf_counter() - start_time) / call_count


def time_steps(run_step: Callable[[], object], duration_seconds: float) -> float:
    """Return the seconds per call of `run_step` over about `duration_seconds`, after three warmup steps."""
    time_calls(run_step, 2)
    return time_calls(run_step, max(2, round(duration_seconds / time_calls(run_step, 1))))


def profile_kernels(function: Callable[[], object], step_count: int = 1) -> str:
    """Return a table of each kernel's GPU time and launches per step. `function` runs `step_count` steps."""
    if DEVICE.type != "cuda":
        return ""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time_calls(function, 1)
    microseconds_by_kernel, launch_counts = Counter[str](), Counter[str]()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            microseconds_by_kernel[event.name] += event.device_time / step_count
            launch_counts[event.name] += 1 / step_count
    rows = [("all kernels", microseconds_by_kernel.total(), launch_counts.total())]
    rows += [
        (kernel_name, microseconds, launch_counts[kernel_name])
        for kernel_name, microseconds in microseconds_by_kernel.most_common(PROFILE_ROW_COUNT)
    ]
    lines = (
        f"{microseconds / 1000:9.3f} {launch_count:8.1f}  {kernel_name[:150]}\n"
        for kernel_name, microseconds, launch_count in rows
    )
    return "  ms/step launches  kernel\n" + "".join(lines)
