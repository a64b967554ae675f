"""What the teacher's attention heads do: how far back they look, how sharply, and what they fetch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...model.ops.attention.reference import Heads, attention_scores

_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class HeadStatistics:
    """`distance` and `entropy` are [H], means over queries. `context` is P V, [B, T, H, D]."""

    distance: Tensor
    entropy: Tensor
    context: Tensor


@torch.no_grad()
def head_statistics(heads: Heads) -> HeadStatistics:
    """Visit the attention weights P a few queries at a time, so that P is never held whole."""
    batch, count, length, _ = heads.query.shape
    values = heads.value.float().repeat_interleave(count // heads.value.shape[1], 1)
    positions = torch.arange(length, device=values.device)
    distance, entropy = values.new_zeros(2, count)
    contexts = []
    for start in range(0, length, _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        weights = attention_scores(heads, queries).softmax(-1)
        lag = positions[queries, None] - positions[: queries.stop]
        distance += (weights * lag).sum((0, 2, 3))
        entropy -= (weights * weights.clamp_min(1e-30).log()).sum((0, 2, 3))
        contexts.append(weights @ values[:, :, : queries.stop])
    return HeadStatistics(
        distance=(distance / (batch * length)).clamp_min(0.5),
        entropy=entropy / (batch * length),
        context=torch.cat(contexts, 2).transpose(1, 2),
    )
