"""A quicker `reference.attend` for a CPU, where no gradient is wanted: each block of queries takes just its keys."""

import itertools

import torch
from torch import Tensor

from ..attention.reference import MASKED
from ..precision import upcast
from .pools import Pools, Spans
from .reference import Past, kept_entries
from .rounding import Codec
from .settings import Settings


def _flash(query: Tensor, entries: Tensor, mask: Tensor | None, settings: Settings) -> tuple[Tensor, Tensor]:
    """The context [T, H, D] and its log-mass [T, H], for `query` [T, H, D] and `entries` [K, KV, 2, D]."""
    rows = query.unflatten(1, (entries.shape[1], -1)).permute(1, 2, 0, 3).flatten(1, 2)
    key, value = entries.permute(2, 1, 0, 3)[:, None]
    mask = None if mask is None else mask.repeat(rows.shape[1] // len(query), 1)
    # The public function returns no log-mass.
    parts = torch._scaled_dot_product_flash_attention_for_cpu(
        rows[None], key, value, attn_mask=mask, scale=settings.scaling
    )
    context, log_mass = (x[0].unflatten(1, (-1, len(query))).movedim(2, 0).flatten(1, 2) for x in parts)
    return context, log_mass


def _attend_sequence(
    query: Tensor, state_logit: Tensor, past: Past, entries: Tensor, seen: int, settings: Settings
) -> tuple[Tensor, Tensor]:
    """For one sequence. `entries` [blocks, E, 2, D] are its kept ones."""
    block, sinks, groups = settings.block, settings.sinks, query.shape[1] // len(settings.counts)
    by_head, ends = [], []
    choices = block * torch.arange(1, len(entries) + 1)[:, None] - sinks
    for own in entries.split(settings.counts, 1):
        is_filled = torch.arange(own.shape[1]) < choices
        by_head.append(upcast(own[is_filled])[:, None])
        ends.append([0, *is_filled.sum(1).cumsum(0).tolist()])

    context, state_share = torch.empty_like(query), torch.empty_like(state_logit)
    for first, end in itertools.pairwise([0, *range(block - seen % block, len(query), block), len(query)]):
        closed = settings.blocks_after(seen + first + 1)
        oldest = min(max(closed * block, sinks), seen + end)
        index = torch.cat([torch.arange(sinks), torch.arange(oldest, seen + end)])
        mask = query.new_zeros(()).where(index <= seen + torch.arange(first, end)[:, None], MASKED)
        opened = torch.cat([past.sinks, past.stream[settings.span + oldest - seen : settings.span + end]])
        near, near_mass = _flash(query[first:end], upcast(opened), mask, settings)

        far, far_mass = torch.zeros_like(near), torch.full_like(near_mass, MASKED)
        for head, own in enumerate(by_head):
            if count := ends[head][closed]:
                group = slice(head * groups, (head + 1) * groups)
                far[:, group], far_mass[:, group] = _flash(query[first:end, group], own[:count], None, settings)
        shares = torch.stack([near_mass, far_mass, state_logit[first:end]]).softmax(0)
        context[first:end] = torch.addcmul(near * shares[0, ..., None], far, shares[1, ..., None])
        state_share[first:end] = shares[2]
    return context, state_share


def attend_by_blocks(
    query: Tensor, state_logit: Tensor, past: Past, pools: Pools, spans: Spans, codec: Codec, settings: Settings
) -> tuple[Tensor, Tensor]:
    """`reference.attend`, for scores that are not capped."""
    query = upcast(query)
    context, state_share = torch.zeros_like(query), torch.zeros_like(state_logit)
    for row, (seen, length) in enumerate(zip(spans.seen.tolist(), spans.lengths.tolist(), strict=True)):
        entries = kept_entries(pools, spans.slots[row : row + 1], settings.blocks_after(seen + length), codec, settings)
        own = query[row, :length], state_logit[row, :length], Past(*(x[row] for x in past)), entries[0]
        context[row, :length], state_share[row, :length] = _attend_sequence(*own, seen, settings)
    return context, state_share
