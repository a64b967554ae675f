"""Stores a key and a value in 4 or 8 bits a channel, with one scale each.

A vector is centred, scaled channel by channel, and mixed by a fixed orthogonal matrix. Its channels are then nearly
Gaussian, whatever outliers it had, and even steps suit them.
"""

import functools
import hashlib
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import upcast
from ..rotation import rotated

# The steps with the least squared error for a Gaussian, as a share of its deviation.
STEPS = {4: 0.3352, 8: 0.0308}
PHASES = 256


class Codec(NamedTuple):
    """What a layer's keys and values are like. Each is [KV, 2, D], the key's first.

    Attributes:
        centre: The mean. A key's is taken as if the middle token of its block stood at position 0.
        unit: What each channel is divided by. It is smaller where the queries are larger, and errors cost more.
    """

    centre: Tensor
    unit: Tensor


@functools.cache
def mixing_matrix(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Hartley's transform after fixed signs. Unlike Hadamard's, it exists in every size."""
    with torch.inference_mode(False):  # it is kept, and may later meet gradients
        index = torch.arange(size, device="cpu")
        angles = (index[:, None] * index % size).double() * (2 * math.pi / size)
        signs = [1 if hashlib.sha256(str(channel).encode()).digest()[0] % 2 else -1 for channel in range(size)]
        matrix = torch.tensor(signs, device="cpu")[:, None] * (angles.cos() + angles.sin()) / math.sqrt(size)
        return matrix.to(device, dtype)


def block_phases(rotations: Tensor) -> Tensor:
    """[..., D // 2] bytes: the angles of the middle token of each block of `rotations` [..., N, 2, D // 2]."""
    cos, sin = upcast(rotations[..., rotations.shape[-3] // 2, :, :]).unbind(-2)
    return ((torch.atan2(sin, cos) * (PHASES / (2 * math.pi))).round().long() % PHASES).to(torch.uint8)


def phase_table(phases: Tensor, dtype: torch.dtype) -> Tensor:
    """The rotation [..., 2, D // 2] that `phases` stand for."""
    angles = phases.to(dtype) * (2 * math.pi / PHASES)
    return torch.stack([angles.cos(), angles.sin()], -2)


def block_centres(codec: Codec, phases: Tensor, reach: int) -> Tensor:
    """[..., KV, 2, D], for the blocks with these `phases` [..., D // 2]."""
    key, value = codec.centre.unbind(1)
    key = rotated(key, phase_table(phases, key.dtype), reach).expand(*phases.shape[:-1], -1, -1)
    return torch.stack([key, value.expand_as(key)], -2)


def encode(entries: Tensor, bits: int, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Packed codes [..., 2, C] and scales [..., 2], for centred and scaled keys and values [..., 2, D]."""
    mixed = entries @ mixing_matrix(entries.shape[-1], entries.device, entries.dtype)
    power = mixed.square().mean(-1, keepdim=True)
    middle = 2 ** (bits - 1)
    codes = (mixed / (STEPS[bits] * power.sqrt()).clamp_min(1e-12)).floor().clamp(-middle, middle - 1)
    levels = codes + 0.5
    overlap = (levels * mixed).mean(-1).clamp_min(1e-12)
    # A key's product with the true key is exact, so a query that matches it scores it no lower.
    # A value's scale is that of least squares.
    key_scale = power[..., 0, 0] / overlap[..., 0]
    value_scale = overlap[..., 1] / levels[..., 1, :].square().mean(-1)
    scales = torch.stack([key_scale, value_scale], -1).clamp_max(torch.finfo(scale_dtype).max).to(scale_dtype)

    codes = (codes + middle).to(torch.uint8)
    if bits == 8:
        return codes, scales
    low, high = F.pad(codes, (0, codes.shape[-1] % 2)).chunk(2, -1)
    return low | high << 4, scales


def decode(codes: Tensor, scales: Tensor, bits: int, size: int, dtype: torch.dtype) -> Tensor:
    """The reverse of `encode`, for heads of `size` channels."""
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], -1)[..., :size]
    levels = codes.to(dtype) - (2 ** (bits - 1) - 0.5)
    return (levels * scales[..., None]) @ mixing_matrix(size, codes.device, dtype).T
