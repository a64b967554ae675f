"""The layer as it runs, in PyTorch: `remember` takes tokens into the pools, and `attend` answers their queries.

S is the count of sequences, T that of the call's tokens in each, and D the size of a head. KV counts the key-value
heads, and H the query heads. A sequence's first token may stand anywhere in its block.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..layout import take
from .attention import attend_far, attend_near, joined
from .pools import Pools, Spans, Tokens
from .rounding import Codec, block_centres, block_phases, decode, encode
from .settings import Settings
from .state import Writes, block_states

# The layer's new weights, as a function of tokens [S, T, ...].
Gates: TypeAlias = Callable[[Tokens, Settings], Writes]
# Queries that take the far part together. Entries that none of them sees are left out.
_QUERIES_AT_ONCE = {"cuda": 4096, "cpu": 512}
# In the first layer a word scores the same wherever it stands. Round-off must not decide between its uses.
TIE_BREAK = 2.0**-11


class Past(NamedTuple):
    """What a call's queries need beside the kept entries.

    Attributes:
        stream, sinks: As `attend_near` takes them.
        states: [S, n, KV, D, D]: the state before the call, and after each block that it closed.
    """

    stream: Tensor
    sinks: Tensor
    states: Tensor


@functools.lru_cache(maxsize=1024)
def _entry_owners(counts: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """[E] twice: the head that each of a block's entries belongs to, and its rank among that head's."""
    pairs = [(head, rank) for head, count in enumerate(counts) for rank in range(count)]
    with torch.inference_mode(False):  # they are kept, and may later meet gradients
        owners = torch.tensor(pairs, dtype=torch.long, device=device).view(-1, 2)
        return owners[:, 0].clone(), owners[:, 1].clone()


def block_scores(score: Tensor, index: Tensor, settings: Settings) -> Tensor:
    """[S, T, KV] -> [S, blocks, KV, N], for whole blocks of tokens with the indices `index` [S, T]."""
    score = score + (index % settings.block)[..., None] * TIE_BREAK
    return score.masked_fill(index[..., None] < settings.sinks, -torch.inf).unflatten(1, (-1, settings.block)).mT


def choose(scores: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """From `block_scores`: each head's tokens, best first, and whether each token is kept. Both are like `scores`."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    counts = torch.tensor(settings.counts, device=scores.device)
    return order, order.argsort(dim=-1) < counts[:, None]


def _stream(pool: Tensor, new: Tensor, spans: Spans, settings: Settings) -> Tensor:
    """The `span` tokens before `new` [S, T, ...] and then those, which also take their places in `pool`."""
    sinks, span = settings.sinks, settings.span
    places = sinks + (spans.seen[:, None] + torch.arange(span)) % span
    stream = torch.cat([pool[spans.slots[:, None], places], new], 1)

    offsets = torch.arange(new.shape[1])
    index, ends = spans.seen[:, None] + offsets, spans.lengths[:, None]
    for stays, places in ((offsets >= ends - span, sinks + index % span), (index < sinks, index)):
        rows, columns = (stays & (offsets < ends)).nonzero().unbind(1)
        if len(rows):
            pool[spans.slots[rows], places[rows, columns]] = new[rows, columns]
    return stream


def _store(
    pools: Pools, at: tuple[Tensor, Tensor], kept: Tensor, rotations: Tensor, codec: Codec, settings: Settings
) -> None:
    """Write blocks to the slots and block numbers `at`: their entries `kept` [n, E, 2, D], and their `rotations`."""
    if settings.bits == 16:
        pools.codes[at] = kept.detach()
    else:
        heads, _ = _entry_owners(settings.counts, kept.device)
        pools.phases[at] = phases = block_phases(rotations)
        centred = kept.detach() - block_centres(codec, phases, settings.reach)[:, heads]
        pools.codes[at], pools.scales[at] = encode(centred / codec.unit[heads], settings.bits, pools.scales.dtype)
    if kept.requires_grad:
        if pools.gradient_path is None:
            pools.gradient_path = kept.new_zeros(*pools.codes.shape[:2], *kept.shape[1:])
        pools.gradient_path[at] = kept - kept.detach()


def _close_blocks(stream: Tokens, pools: Pools, spans: Spans, gates: Gates, codec: Codec, settings: Settings) -> Tensor:
    """Close the blocks that the new tokens push out of the window, and return `Past.states`."""
    block, device = settings.block, stream.entries.device
    first, end = settings.closed(spans.seen - 1), settings.closed(spans.seen + spans.lengths - 1)
    state, most = pools.states[spans.slots], int((end - first).max())
    if not most:
        return state[:, None]

    # Every sequence is given as many blocks. Those that it does not close yet neither write nor are stored.
    index = first[:, None] * block + torch.arange(most * block)
    positions = (index - spans.seen[:, None] + settings.span).clamp_max(stream.entries.shape[1] - 1).to(device)
    closing = stream.map(lambda x: take(x, positions))
    writes = gates(closing, settings)
    index, is_closing = index.to(device), (index < end[:, None] * block).to(device)
    scores = block_scores(writes.score, index, settings)
    order, is_kept = choose(scores, settings)

    heads, ranks = _entry_owners(settings.counts, device)
    rows, numbers = (torch.arange(most) < (end - first)[:, None]).nonzero().unbind(1)
    chosen = order[rows, numbers][:, heads, ranks]
    source = rows[:, None].to(device), numbers[:, None].to(device) * block + chosen, heads
    pools.make_room(int(end.max()))
    rotations = closing.rotations.unflatten(1, (-1, block))[rows, numbers]
    at = spans.slots[rows], first[rows] + numbers
    _store(pools, at, closing.entries[source], rotations, codec, settings)

    is_written = ~is_kept.mT.flatten(1, 2) & (is_closing & (index >= settings.sinks))[..., None]
    writes = writes._replace(log_decay=writes.log_decay * is_closing[..., None], beta=writes.beta * is_written)
    states = block_states(writes, state, block)
    pools.states[spans.slots] = states[:, -1]
    return states


def remember(tokens: Tokens, pools: Pools, spans: Spans, gates: Gates, codec: Codec, settings: Settings) -> Past:
    """Take `tokens` [S, T, ...] into `pools`, in place."""
    entries = _stream(pools.window, tokens.entries, spans, settings)
    rotations = _stream(pools.rotations, tokens.rotations, spans, settings)
    states = _close_blocks(Tokens(None, entries, rotations), pools, spans, gates, codec, settings)
    return Past(entries, pools.window[spans.slots, : settings.sinks], states)


def kept_entries(pools: Pools, slots: Tensor, blocks: int, codec: Codec, settings: Settings) -> Tensor:
    """The first `blocks` blocks' keys and values [S, blocks, E, 2, D]."""
    entries = pools.codes[slots, :blocks]
    if settings.bits < 16:
        heads, _ = _entry_owners(settings.counts, entries.device)
        centred = decode(entries, pools.scales[slots, :blocks], settings.bits, settings.head_dim, codec.unit.dtype)
        centres = block_centres(codec, pools.phases[slots, :blocks], settings.reach)
        entries = torch.addcmul(centres[:, :, heads], centred, codec.unit[heads])
    if pools.gradient_path is None or not torch.is_grad_enabled():
        return entries
    return entries + pools.gradient_path[slots, :blocks]


def _far_for_head(query: Tensor, entries: Tensor, log_mass: Tensor, spans: Spans, settings: Settings) -> Tensor:
    """`attend_far` over one head's `entries` [S, blocks, count, 2, D]."""
    count, device = entries.shape[2], query.device
    at_once = _QUERIES_AT_ONCE.get(device.type, _QUERIES_AT_ONCE["cpu"])
    parts = []
    for start in range(0, query.shape[1], at_once):
        queries = slice(start, min(start + at_once, query.shape[1]))
        closed = settings.closed(spans.seen[:, None] + torch.arange(queries.start, queries.stop))
        blocks = torch.arange(min(int(closed.max()), entries.shape[1]), device=device)[:, None]
        # A block of sinks may have fewer tokens to choose from than the head has places.
        is_filled = torch.arange(count, device=device) < (blocks + 1) * settings.block - settings.sinks
        visible = (is_filled & (blocks < closed.to(device)[..., None, None])).flatten(2)
        own = entries[:, : len(blocks)].flatten(1, 2)[:, :, None]
        parts.append(attend_far(query[:, queries], own, None, log_mass[:, queries], visible, settings))
    return torch.cat(parts, 1)


def attend(
    query: Tensor, state_logit: Tensor, past: Past, pools: Pools, spans: Spans, codec: Codec, settings: Settings
) -> tuple[Tensor, Tensor]:
    """For tokens that `remember` has just taken: the context [S, T, H, D], and the state's share [S, T, H]."""
    near = attend_near(query, past.stream, past.sinks, spans.seen.to(query.device), state_logit, settings)
    blocks = int(settings.closed(spans.seen + spans.lengths - 1).max())
    if not blocks or not any(settings.counts):
        return near.context, near.state_share

    entries = kept_entries(pools, spans.slots, blocks, codec, settings)
    heads = len(settings.counts)
    by_head = zip(query.chunk(heads, 2), entries.split(settings.counts, 2), near.log_mass.chunk(heads, 2), strict=True)
    return joined(near, torch.cat([_far_for_head(*head, spans, settings) for head in by_head], 2))
