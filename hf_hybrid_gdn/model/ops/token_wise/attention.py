"""One softmax over the open tokens, the kept tokens and the state, taken in two parts.

The near part is small, and is written out. Its log-mass then joins the far part as one more key, so that PyTorch's
fused attention can take that part, gradients included, though it returns no log-mass of its own.
"""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.reference import MASKED, soft_capped, without_cudnn_attention
from ..precision import upcast
from .settings import Settings

# Fused attention wants a multiple of this many channels.
_SPARE_CHANNELS = 8
# Below this many queries, copying the keys to add those channels costs more than writing the scores out.
_FEWEST_FUSED = 16
# The log of the weight of a token that is not kept. Half precision can hold it.
DROPPED = -1e4


class Partial(NamedTuple):
    """A softmax over some of the keys.

    Attributes:
        context: [S, T, H, D], the weighted sum of their values. The state's value is left out.
        state_share: [S, T, H], the state's weight.
        log_mass: [S, T, H], the log of the denominator.
    """

    context: Tensor
    state_share: Tensor
    log_mass: Tensor


class _SoftmaxSum(torch.autograd.Function):
    """softmax(scores) @ values and logsumexp(scores), in far fewer passes over the scores than autograd would take."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        weights = scores.softmax(-1)
        context = weights @ values
        ctx.save_for_backward(weights, values, context)
        # Any weight is exp(score - log-mass), and the largest says so most exactly.
        return context, scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_context: Tensor, d_log_mass: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        weights, values, context = ctx.saved_tensors
        common = (d_context * context).sum(-1, keepdim=True) - d_log_mass
        return (d_context @ values.mT).sub_(common).mul_(weights), weights.mT @ d_context


def in_tiles(x: Tensor, tile: int, heads: int) -> Tensor:
    """[S, T, H, C] -> [S, tiles, KV, G * tile, C], filled up with zeros."""
    if spare := -x.shape[1] % tile:
        x = F.pad(x, (0, 0, 0, 0, 0, spare))
    return x.unflatten(1, (-1, tile)).unflatten(3, (heads, -1)).permute(0, 1, 3, 4, 2, 5).flatten(3, 4)


def from_tiles(x: Tensor, tile: int, length: int) -> Tensor:
    """The reverse."""
    return x.unflatten(3, (-1, tile)).permute(0, 1, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, :length]


def attend_near(
    query: Tensor,
    stream: Tensor,
    sinks: Tensor,
    seen: Tensor,
    state_logit: Tensor,
    settings: Settings,
    log_keep: Tensor | None = None,
) -> Partial:
    """Over the open blocks, the sinks and the state, in at least fp32.

    Args:
        query: [S, T, H, D].
        stream: [S, span + T, KV, 2, D]: the keys and values of the `span` tokens before the queries', and of theirs.
        sinks: [S, sinks, KV, 2, D].
        seen: [S], the index of the first query.
        state_logit: [S, T, H].
        log_keep: [S, span + T, KV]. If given, closed tokens less than `span` back count too, with this bias.
    """
    length, heads, span = query.shape[1], stream.shape[2], settings.span
    tile = min(length, settings.block)
    spare = -length % tile

    def by_tile(x: Tensor, of_sinks: Tensor) -> Tensor:
        """[S, span + T, ...] and [S, sinks, ...] -> [S, tiles, ..., keys]."""
        recent = F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare)).unfold(1, span + tile, tile)
        return torch.cat([recent, of_sinks.movedim(1, -1)[:, None].expand(*recent.shape[:-1], -1)], -1)

    offsets = torch.arange(-span, length + spare, device=query.device)
    query_index = (seen[:, None] + offsets[span:]).unflatten(1, (-1, tile))[..., None]
    key_index = (seen[:, None] + offsets).unfold(1, span + tile, tile)[:, :, None]
    is_past = (key_index >= settings.sinks) & (key_index <= query_index)
    is_open = is_past & (key_index >= settings.closed(query_index) * settings.block)
    is_exact = torch.cat([is_open, torch.arange(settings.sinks, device=query.device) <= query_index], -1)
    hidden: Tensor | float = MASKED
    if log_keep is not None:
        is_near = F.pad(is_past & (key_index > query_index - span), (0, settings.sinks))
        hidden = by_tile(log_keep, log_keep[:, : settings.sinks])[:, :, :, None].where(is_near[:, :, None], MASKED)
    bias = torch.where(is_exact[:, :, None], 0.0, hidden)

    keys, values = by_tile(upcast(stream), upcast(sinks)).unbind(3)
    scores = soft_capped(in_tiles(upcast(query) * settings.scaling, tile, heads) @ keys, settings.softcap)
    scores = (scores.unflatten(3, (-1, tile)) + bias[:, :, :, None]).flatten(3, 4)
    context, log_mass = (from_tiles(x, tile, length) for x in _SoftmaxSum.apply(scores, values.mT))
    log_mass = log_mass[..., 0]
    state_share = (state_logit - log_mass).sigmoid()
    return Partial(context * (1 - state_share[..., None]), state_share, torch.logaddexp(log_mass, state_logit))


def _written_out(
    query: Tensor, entries: Tensor, bias: Tensor | None, log_mass: Tensor, visible: Tensor, settings: Settings
) -> Tensor:
    key, value = upcast(entries)[:, :, None].unbind(-2)
    scores = soft_capped(upcast(query) * settings.scaling @ key.mT, settings.softcap)
    if bias is not None:
        scores = scores + bias[:, :, None, None]
    weights = torch.cat([scores.where(visible[:, None, None], MASKED), log_mass[..., None]], -1).softmax(-1)
    return torch.cat([weights[..., :-1] @ value, weights[..., -1:]], -1)


def _fused(
    query: Tensor, entries: Tensor, bias: Tensor | None, log_mass: Tensor, visible: Tensor | None, settings: Settings
) -> Tensor:
    """Spare channels carry each key's bias and the near part's score, and bring back the near part's share."""
    size, dtype = settings.head_dim, query.dtype
    width = size + _SPARE_CHANNELS + -size % _SPARE_CHANNELS

    def widened(*parts: Tensor) -> Tensor:
        joined = torch.cat([part.to(dtype) for part in parts], -1)
        return F.pad(joined, (0, width - joined.shape[-1]))

    # In two numbers, since half precision holds a large score too coarsely.
    score = log_mass[..., None] / settings.scaling
    coarse = score.detach().to(dtype)
    queries = widened(query, torch.full_like(coarse, 1 / settings.scaling), coarse, score - coarse)
    key, value = entries.unbind(-2)
    keys = widened(key) if bias is None else widened(key, bias[..., None])
    channels = torch.arange(width, device=query.device).expand(*key.shape[:2], 1, -1)
    keys = torch.cat([((channels > size) & (channels <= size + 2)).to(dtype), keys], 2)
    values = torch.cat([(channels == size).to(dtype), widened(value)], 2)

    groups = query.shape[2]
    keys, values = (x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (keys, values))
    mask = None if visible is None else F.pad(visible, (1, 0), value=True)[:, None]
    with without_cudnn_attention() if query.is_cuda else contextlib.nullcontext():
        output = F.scaled_dot_product_attention(
            queries.flatten(1, 2), keys, values, mask, is_causal=mask is None, scale=settings.scaling
        )
    return upcast(output[..., : size + 1]).unflatten(1, (-1, groups))


def attend_far(
    query: Tensor, entries: Tensor, bias: Tensor | None, log_mass: Tensor, visible: Tensor | None, settings: Settings
) -> Tensor:
    """[S, T, H, D + 1]: the context from `entries`, and last the share that is left for the near part.

    Args:
        query: [S, T, H, D], for the heads of `entries`.
        entries: [S, K, KV, 2, D], keys and values.
        bias: [S, K, KV], added to their scores.
        log_mass: [S, T, H], that of the near part.
        visible: [S, T, K]. None lets query t see the entries before entry t.
    """
    heads, length = entries.shape[2], query.shape[1]
    query, log_mass = (x.unflatten(2, (heads, -1)).movedim(1, 3) for x in (query, log_mass))
    arguments = query, entries.transpose(1, 2), None if bias is None else bias.mT, log_mass
    if settings.softcap is None and length >= _FEWEST_FUSED:
        output = _fused(*arguments, visible, settings)
    else:
        if visible is None:
            visible = torch.ones(1, length, entries.shape[1], dtype=torch.bool, device=query.device).tril(-1)
        output = _written_out(*arguments, visible, settings)
    return output.movedim(3, 1).flatten(2, 3)


def joined(near: Partial, far: Tensor) -> tuple[Tensor, Tensor]:
    """The whole softmax's context, and the state's share of it."""
    return torch.addcmul(far[..., :-1], far[..., -1:], near.context), far[..., -1] * near.state_share
