"""Uniform random numbers that depend only on a row's seed, so that any device can compute any row."""

import torch
from torch import Tensor

from mcbert_ray.ops.backend import get_backend

# SplitMix64's constants, as signed integers: the increment, and each mixing round's (shift, multiplier).
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def generate_uniform_noise(seeds: Tensor, length: int, noise_count: int, start_index: int) -> Tensor:
    """Return fp32 noise [row_count, length, noise_count] on [0, 1), for int64 `seeds` [row_count].

    Each position has a stream of random numbers, which is read from index `start_index`.
    """
    if get_backend("noise", seeds) == "triton":
        from mcbert_ray.ops.triton import noise

        return noise.generate_uniform_noise(seeds, length, noise_count, start_index)
    positions = torch.arange(length, device=seeds.device)[:, None]
    counters = positions + length * torch.arange(start_index, start_index + noise_count, device=seeds.device)
    bits = seeds[:, None, None] + counters * SPLITMIX_INCREMENT
    for shift, multiplier in SPLITMIX_ROUNDS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
    return (bits >> 40).bitwise_and_(2**24 - 1).float().mul_(2**-24)
