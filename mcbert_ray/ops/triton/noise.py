"""SplitMix64 noise in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mcbert_ray.ops.noise import SPLITMIX_INCREMENT, SPLITMIX_ROUNDS

BLOCK_SIZE = 1024


@triton.jit(do_not_specialize=["length", "noise_count", "start_index"])
def _noise_kernel(
    seeds, output, length, noise_count, start_index,
    INCREMENT: tl.constexpr, SHIFT_1: tl.constexpr, MULTIPLIER_1: tl.constexpr, SHIFT_2: tl.constexpr,
    MULTIPLIER_2: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row_index, offsets = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    counters = offsets // noise_count + length * (start_index + offsets % noise_count)
    bits = tl.load(seeds + row_index) + counters.to(tl.int64) * INCREMENT
    bits = (bits ^ (bits.to(tl.uint64) >> SHIFT_1).to(tl.int64)) * MULTIPLIER_1
    bits = (bits ^ (bits.to(tl.uint64) >> SHIFT_2).to(tl.int64)) * MULTIPLIER_2
    uniform_noise = (bits.to(tl.uint64) >> 40).to(tl.float32) * 2**-24
    tl.store(
        output + row_index * length * noise_count + offsets,
        uniform_noise,
        mask=offsets < length * noise_count,
    )


def generate_uniform_noise(seeds: Tensor, length: int, noise_count: int, start_index: int) -> Tensor:
    """Implement `ops.noise.generate_uniform_noise`."""
    output = seeds.new_empty(len(seeds), length, noise_count, dtype=torch.float32)
    _noise_kernel[len(seeds), triton.cdiv(length * noise_count, BLOCK_SIZE)](
        seeds.contiguous(),
        output,
        length,
        noise_count,
        start_index,
        SPLITMIX_INCREMENT,
        *SPLITMIX_ROUNDS[0],
        *SPLITMIX_ROUNDS[1],
        BLOCK_SIZE,
    )
    return output
