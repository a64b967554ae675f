"""Cuts sequences into chunks, for recurrences whose state decays from token to token."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
# exp(-60) is far below round-off, and stopping there keeps denormal numbers, which stall CPUs, out of products.
LOG_FLOOR = -60.0


def to_chunks(x: Tensor, size: int) -> Tensor:
    """[B, T, H, D] -> [N * B * H, size, D], in at least fp32. The zeros that fill it up neither write nor decay."""
    if x.shape[1] % size:
        x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % size))
    x = x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)
    return x.to(torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format).flatten(0, 2)


def from_chunks(x: Tensor, like: Tensor) -> Tensor:
    """The reverse, to the batch, length, heads and precision of `like`."""
    batch, length, heads = like.shape[:3]
    x = x.unflatten(0, (-1, batch, heads)).permute(1, 0, 3, 2, 4)
    return x.to(like.dtype, memory_format=torch.contiguous_format).flatten(1, 2)[:, :length]


def decays(g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From log-decays [N, C, 1]: the decay from token j to token i >= j [N, C, C], to each token, and after each.

    Each span is summed on its own: a difference of running sums would lose the small terms after a strong decay.
    """
    below = torch.ones(g.shape[1], g.shape[1], dtype=g.dtype, device=g.device).tril(-1)
    between = (g.clamp_min(LOG_FLOOR) * below).cumsum(1).clamp_min(LOG_FLOOR).exp()
    from_start = g.cumsum(1).clamp_min(LOG_FLOOR).exp()
    to_end = F.pad(g[:, 1:], (0, 0, 0, 1)).flip(1).cumsum(1).flip(1).clamp_min(LOG_FLOOR).exp()
    return between, from_start, to_end
