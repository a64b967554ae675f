"""One token for each row on a CPU, where no gradient is wanted.

A step is bound by its count of operations. It reads the pools where they lie, and takes all the heads' codes at once.
"""

import functools
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.reference import MASKED
from ..precision import upcast
from .pools import Pools, Tokens
from .rounding import Codec, block_centres, levels, mixing_matrix
from .settings import Settings

_TILE = 128


class Step(NamedTuple):
    """Where each row's new token stands. All the layers share this.

    Attributes:
        position, closed: [B, 1]: its index in its document, and the count of closed blocks.
        at: Its row and its place in the window.
        is_hidden: [B, 1, 1, places], for the window.
    """

    position: Tensor
    closed: Tensor
    at: tuple[Tensor, Tensor]
    is_hidden: Tensor

    @staticmethod
    def is_plain(seen: list[int], settings: Settings) -> bool:
        """Whether no row's next token is a sink or closes a block."""
        return all(n >= settings.sinks and settings.blocks_after(n) == settings.blocks_after(n + 1) for n in seen)

    @classmethod
    def after(cls, seen: list[int], settings: Settings) -> Self:
        index = torch.tensor(seen)[:, None]
        closed = settings.closed(index)
        in_ring = index - (index - torch.arange(settings.span)) % settings.span
        is_hidden = F.pad(in_ring < (closed * settings.block).clamp_min(settings.sinks), (settings.sinks, 0))
        at = torch.arange(len(seen)), settings.sinks + index[:, 0] % settings.span
        return cls(index, closed, at, is_hidden[:, None, None])


class _Tiles(NamedTuple):
    """A slot's entries, head by head, in n tiles. A head's last tile is filled up with entries that are never seen.

    Attributes:
        heads: [n], the head of each tile.
        is_others: [KV, 1, n], whether a tile is another head's.
        entries: [n * tile], their places in the slot.
        centres: [n * tile], the places of their centres among [blocks, KV].
        seen_from: [n, 1, tile], the count of closed blocks from which each is seen.
    """

    heads: Tensor
    is_others: Tensor
    entries: Tensor
    centres: Tensor
    seen_from: Tensor


@functools.lru_cache(maxsize=256)
def _tiles(settings: Settings, blocks: int) -> _Tiles:
    counts = torch.tensor(settings.counts)
    tile_counts = -(-counts * blocks // _TILE)
    heads = torch.repeat_interleave(tile_counts)
    tile = torch.arange(len(heads)) - (tile_counts.cumsum(0) - tile_counts)[heads]
    number, count = tile[:, None] * _TILE + torch.arange(_TILE), counts[heads, None]
    block, rank = number // count, number % count
    is_filled = rank < (block + 1) * settings.block - settings.sinks
    seen_from = (block + 1).where(is_filled, blocks + 1)
    block = block.clamp_max(blocks - 1)
    entries = block * counts.sum() + (counts.cumsum(0) - counts)[heads, None] + rank
    is_others = heads != torch.arange(len(counts))[:, None, None]
    return _Tiles(
        heads, is_others, entries.flatten(), (block * len(counts) + heads[:, None]).flatten(), seen_from[:, None]
    )


def _attend_to_tiles(
    query: Tensor, tiles: _Tiles, pools: Pools, step: Step, codec: Codec, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Each tile's context [B, n, G, D] and log-mass [B, n, G], for the scaled `query` [B, KV, G, D]."""

    def in_tiles(x: Tensor, places: Tensor) -> Tensor:
        return x.flatten(1, 2).index_select(1, places).unflatten(1, (-1, _TILE))

    codes = in_tiles(pools.codes, tiles.entries)
    is_unseen = tiles.seen_from > step.closed[..., None, None]
    if settings.bits == 16:
        key, value = upcast(codes).unbind(3)
        scores = (query.index_select(1, tiles.heads) @ key.mT).masked_fill_(is_unseen, MASKED)
        return scores.softmax(-1) @ value, scores.logsumexp(-1)

    # The query is mixed as the keys were, and the values' sums are unmixed, so no entry is decoded.
    mixing = mixing_matrix(settings.head_dim, query.device, query.dtype)
    key, value = levels(codes, settings.bits, settings.head_dim, query.dtype).unbind(3)
    key_scale, value_scale = in_tiles(pools.scales, tiles.entries)[:, :, None].unbind(-1)
    of_centres = block_centres(codec, pools.phases, settings.reach)[..., 0, :].transpose(1, 2) @ query.mT
    of_levels = (query * codec.unit[:, :1] @ mixing).index_select(1, tiles.heads) @ key.mT
    scores = torch.addcmul(in_tiles(of_centres.transpose(1, 2), tiles.centres).mT, of_levels, key_scale)
    weights = scores.masked_fill_(is_unseen, MASKED).softmax(-1)
    centre, unit = (x[:, 1:].index_select(0, tiles.heads) for x in codec)
    return torch.addcmul(centre, weights * value_scale @ value @ mixing.T, unit), scores.logsumexp(-1)


def take_step(
    tokens: Tokens, state_logit: Tensor | None, pools: Pools, step: Step, codec: Codec, settings: Settings
) -> tuple[Tensor, Tensor]:
    """`remember` and `attend` for a plain step's `tokens` [B, 1, ...]. `state_logit` is None until a block closes."""
    assert tokens.query is not None
    pools.window[step.at], pools.rotations[step.at] = tokens.entries[:, 0], tokens.rotations[:, 0]
    batch, heads, places = len(tokens.query), len(settings.counts), pools.window.shape[1]
    query = upcast(tokens.query).reshape(batch, heads, -1, settings.head_dim) * settings.scaling
    key, value = upcast(pools.window).permute(3, 0, 2, 1, 4)
    scores = [(query @ key.mT).masked_fill_(step.is_hidden, MASKED)]

    # A tile then counts as one key.
    tiles = _tiles(settings, pools.codes.shape[1])
    if len(tiles.heads):
        contexts, log_masses = _attend_to_tiles(query, tiles, pools, step, codec, settings)
        scores.append(log_masses.mT[:, None].masked_fill(tiles.is_others, MASKED))
    logit = torch.full_like(query[..., :1], MASKED) if state_logit is None else state_logit.view(batch, heads, -1, 1)
    weights = torch.cat([*scores, logit], -1).softmax(-1)
    context = weights[..., :places] @ value
    if len(tiles.heads):
        context += (weights[..., places:-1].transpose(1, 2) @ contexts.transpose(1, 2)).transpose(1, 2)
    return context.view(tokens.query.shape), weights[..., -1].reshape(batch, 1, -1)
