"""Softmax attention over a part of the past."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.attention.reference import MASKED, soft_capped
from ...ops.chunks import CHUNK
from ...ops.precision import upcast

# A CPU takes a long sequence in parts with about this many scores, which then stay in its caches.
_CPU_PART = 800_000


def _in_blocks(q: Tensor, recent: Tensor, index: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The window's output and log-mass. `q` is [B, T, KV, G, D], and scaled."""
    length, groups = q.shape[1], q.shape[3]
    window = recent.shape[1] - length
    size = min(CHUNK, length)
    spare = -length % size
    part = CHUNK * max(_CPU_PART // (CHUNK * len(q) * q.shape[2] * groups * (window + CHUNK)), 1)
    if q.device.type == "cpu" and length > part:
        spans = zip(q.split(part, 1), index.split(part, 1), range(0, length, part), strict=True)
        parts = [_in_blocks(own, recent[:, start : start + window + part], at, softcap) for own, at, start in spans]
        outputs, log_masses = zip(*parts, strict=True)
        return torch.cat(outputs, 1), torch.cat(log_masses, 1)

    def padded(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, 0, 0, spare)) if spare else x

    def blocks(x: Tensor) -> Tensor:
        """[B, T, KV, G, X] -> [B, N, KV, G, size, X]."""
        return padded(x).unflatten(1, (-1, size)).movedim(2, 4)

    def tokens(x: Tensor) -> Tensor:
        return x.movedim(4, 2).flatten(1, 2)[:, :length]

    # Each block of queries meets its own keys and the window before it: [B, N, KV, D, W + size].
    keys, values = padded(upcast(recent)).unfold(1, window + size, size).unbind(2)
    steps = torch.arange(window + size, device=q.device)
    distance = steps[window:, None] - steps
    visible = (distance >= 0) & (distance <= blocks(index.clamp(0, window - 1)[..., None, None, None]))
    scores = soft_capped(blocks(q).flatten(3, 4) @ keys, softcap).unflatten(3, (groups, size))
    scores = scores.where(visible, MASKED)
    weights = scores.softmax(-1)
    output = (weights.flatten(3, 4) @ values.mT).unflatten(3, (groups, size))
    # Any weight is exp(score - log-mass), and the largest says so most exactly. `logsumexp` would redo the softmax.
    top, place = scores.max(-1, keepdim=True)
    return tokens(output), tokens(top - weights.gather(-1, place).log())


def window_attention(
    q: Tensor,
    recent: Tensor,
    sinks: Tensor,
    index: Tensor,
    scaling: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Softmax attention over each token's window and sinks, in time and memory linear in T.

    Args:
        q: [B, T, H, D], rotated.
        recent: [B, W + T, 2, KV, D]: rotated keys and values of the W tokens before the call, then of its own.
        sinks: [B, T or 1, S, 2, KV, D]: the same for the first S tokens of each token's document.
        index: [B, T], each token's index in its document.
        scaling, softcap: The teacher's factor on the scores, and its bound on them.

    Returns:
        The output [B, T, H, D] and the log of the softmax's denominator [B, T, H], in at least fp32.
    """
    window = recent.shape[1] - q.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        scaled = (upcast(q) * scaling).unflatten(2, (recent.shape[3], -1))
        output, log_mass = _in_blocks(scaled, recent, index, softcap)

        sink_keys, sink_values = upcast(sinks).unbind(3)
        # A sink that is still inside the window is counted there.
        has_left = torch.arange(sinks.shape[2], device=q.device) <= index[..., None] - window
        sink_scores = soft_capped(torch.einsum("btkgd,btskd->btkgs", scaled, sink_keys), softcap)
        parts = torch.cat([log_mass, sink_scores.masked_fill(~has_left[:, :, None, None], MASKED)], -1)
        shares = parts.softmax(-1)
        output = output * shares[..., :1] + torch.einsum("btkgs,btskd->btkgd", shares[..., 1:], sink_values)
        return output.flatten(2, 3), parts.logsumexp(-1).flatten(2)
