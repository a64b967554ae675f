"""Softmax attention over a part of the past, in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Heads
from .chunks import CHUNK
from .recurrence import widened

MASKED = -1e30


def soft_capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else (scores / cap).tanh() * cap


def attention_weights(heads: Heads, queries: slice, span: int | None = None) -> Tensor:
    """The causal softmax [B, H, Q, K] of a run of queries over the keys up to its end, in fp32.

    `span` is how many tokens each query sees, if not all.
    """
    positions = torch.arange(heads.query.shape[2], device=heads.query.device)
    lag = positions[queries, None] - positions[: queries.stop]
    groups = heads.query.shape[1] // heads.key.shape[1]
    key = heads.key[:, :, : queries.stop].float().repeat_interleave(groups, 1)
    scores = soft_capped(heads.query[:, :, queries].float() * heads.scaling @ key.mT, heads.softcap)
    return scores.masked_fill((lag < 0) | (lag >= (span or len(positions))), -torch.inf).softmax(-1)


def window_attention(
    q: Tensor, recent: Tensor, sinks: Tensor, index: Tensor, scaling: float, softcap: float | None = None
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
    length, window = q.shape[1], recent.shape[1] - q.shape[1]
    size, groups = min(CHUNK, length), q.shape[2] // recent.shape[3]
    spare = -length % size
    with torch.autocast(q.device.type, enabled=False):
        q = (widened(q) * scaling).unflatten(2, (-1, groups))
        sink_keys, sink_values = widened(sinks).unbind(3)
        # A sink that is still inside the window is counted there.
        has_left = torch.arange(sinks.shape[2], device=q.device) <= index[..., None] - window
        sink_scores = soft_capped(torch.einsum("btkgd,btskd->btkgs", q, sink_keys), softcap)
        sink_scores = sink_scores.masked_fill(~has_left[:, :, None, None], MASKED)

        def blocks(x: Tensor) -> Tensor:
            """[B, T, KV, G, X] -> [B, N, KV, G, size, X]."""
            return F.pad(x, (0, 0, 0, 0, 0, 0, 0, spare)).unflatten(1, (-1, size)).movedim(2, 4)

        def tokens(x: Tensor) -> Tensor:
            return x.movedim(4, 2).flatten(1, 2)[:, :length]

        # Each block of queries meets its own keys and the window before it: [B, N, KV, D, W + size].
        keys, values = F.pad(widened(recent), (0, 0, 0, 0, 0, 0, 0, spare)).unfold(1, window + size, size).unbind(2)
        steps = torch.arange(window + size, device=q.device)
        distance = steps[window:, None] - steps
        visible = (distance >= 0) & (distance <= blocks(index.clamp(0, window - 1)[..., None, None, None]))
        scores = soft_capped(blocks(q).flatten(3, 4) @ keys, softcap)
        scores = scores.unflatten(3, (groups, size)).masked_fill(~visible, MASKED)
        weights = scores.softmax(-1)
        output = tokens((weights.flatten(3, 4) @ values.mT).unflatten(3, (groups, size)))

        parts = torch.cat([tokens(scores.logsumexp(-1, keepdim=True)), sink_scores], -1)
        shares = parts.softmax(-1)
        output = output * shares[..., :1] + torch.einsum("btkgs,btskd->btkgd", shares[..., 1:], sink_values)
        return output.flatten(2, 3), parts.logsumexp(-1).flatten(2)
