"""Random numbers that are a function of a key and a position, computed on the device.

The generator is SplitMix64, which can start at any point of its sequence. torch's own generators have one state
per call, so their numbers would depend on which other sequences are in the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# SplitMix64's constants, as signed integers. torch's int64 arithmetic wraps around, as the algorithm requires.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def random_key(seed: Sequence[int]) -> int:
    return int(np.random.SeedSequence(list(seed)).generate_state(1, np.uint64).view(np.int64)[0])


def random_bits(keys: Tensor, indices: Tensor) -> Tensor:
    """Output number `indices`, from 0, of the generators with these keys."""
    bits = keys + (indices + 1) * _INCREMENT
    for shift, factor in _ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * factor
    return bits ^ _shifted(bits, 31)


def gumbel_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """[sequences, count], in fp32."""
    indices = positions[:, None] * count + torch.arange(count, device=keys.device)
    # fp32 is most precise near 0. So the largest noise values, which let rare tokens win, come from there.
    uniform = (_shifted(random_bits(keys[:, None], indices), 11).float() + 0.5) * 2.0**-53
    return -(-torch.log1p(-uniform.clamp_(max=1 - 2.0**-24))).log()


def host_gumbel_noise(seeds: Sequence[Sequence[int]], positions: Sequence[int], steps: int, count: int) -> Tensor:
    """[steps, sequences, count], from NumPy's generator. These are the numbers of `host_sampling_noise`."""
    drawn = [
        np.random.Generator(np.random.PCG64(list(seed)).advance(position * count)).gumbel(size=(steps, count))
        for seed, position in zip(seeds, positions, strict=True)
    ]
    return torch.from_numpy(np.stack(drawn, axis=1).astype(np.float32))


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """A right shift that fills with zeros. torch's shift copies the sign bit."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
