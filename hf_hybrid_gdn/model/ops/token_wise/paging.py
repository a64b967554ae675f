"""`Pools` in an engine's pages. The kernels work on those in place, and PyTorch on a dense copy of one sequence's."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .pools import Pools
from .settings import Settings

# A GPU's cache line.
ALIGNMENT = 128
_OPEN_PARTS, _CLOSED_PARTS = ("window", "rotations", "states"), ("codes", "scales", "phases")


def aligned_bytes(parts: Iterable[Tensor]) -> int:
    return sum(part.nbytes + -part.nbytes % ALIGNMENT for part in parts)


def page_views(pages: Tensor, parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """For each of the `parts` that lie one after another in each of the `pages` [n, bytes], a view [n, ...]."""
    start = 0
    for part in parts:
        yield pages[:, start : start + part.nbytes].view(part.dtype).view(len(pages), *part.shape)
        start += aligned_bytes([part])


class PageFormat(NamedTuple):
    """How a layer's pools lie in two kinds of page: a sequence's open page, and its pages of closed blocks.

    Attributes:
        tokens: How many tokens a closed page stands for.
        drafts: How many tokens at the end of a call may be taken back. They must be fewer than a block.
    """

    settings: Settings
    dtype: torch.dtype
    tokens: int
    drafts: int = 0

    def _parts(self, names: tuple[str, ...]) -> dict[str, Tensor]:
        """One page's, on the meta device."""
        pools = Pools.empty(1, self.settings, self.dtype, "meta")
        pools.make_room(-(-self.tokens // self.settings.block))
        if self.drafts:
            places = pools.window.shape[1] + self.drafts + 1
            pools.window = pools.window[:, :1].expand(-1, places, -1, -1, -1)
            pools.rotations = pools.rotations[:, :1].expand(-1, places, -1, -1)
            pools.states = pools.states.repeat(1, 2, 1, 1)
        return {name: getattr(pools, name)[0] for name in names}

    @property
    def open_bytes(self) -> int:
        return aligned_bytes(self._parts(_OPEN_PARTS).values())

    @property
    def closed_bytes(self) -> int:
        return aligned_bytes(self._parts(_CLOSED_PARTS).values())

    def pools(self, open_pages: Tensor, closed_pages: Tensor) -> Pools:
        """Views of both kinds, each [pages, bytes]."""
        views: dict[str, Tensor] = {}
        for pages, names in ((open_pages, _OPEN_PARTS), (closed_pages, _CLOSED_PARTS)):
            views.update(zip(names, page_views(pages, self._parts(names).values()), strict=True))
        return Pools(**views)


class Lender(NamedTuple):
    """For the sequence that has `slot`. `table` [n] has the page of each run of `tokens` tokens."""

    pools: Pools
    slot: int
    table: Tensor
    tokens: int
    settings: Settings

    def _places(self, count: int, ring: int) -> Tensor:
        """Those of the sinks and the open tokens, after `count` tokens."""
        sinks, recent = self.settings.sinks, torch.arange(max(count - self.settings.span, 0), count)
        return torch.cat([torch.arange(min(count, sinks)), sinks + recent % ring])

    def _blocks(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Their pages, and their places there."""
        settings, tokens = self.settings, self.tokens
        closing_tokens = (torch.arange(first, end) + settings.lag + 1) * settings.block
        return self.table[closing_tokens // tokens].long(), closing_tokens % tokens // settings.block

    def _state(self, blocks: int) -> Tensor:
        states = self.pools.states[self.slot].split(len(self.settings.counts))
        return states[blocks % len(states)]

    @contextlib.contextmanager
    def dense(self, seen: int, length: int) -> Iterator[Pools]:
        """Pools with one slot, as they were after `seen` tokens. They go back once they have taken `length` more."""
        pools, settings = self.pools, self.settings
        dense = Pools.empty(1, settings, pools.window.dtype, pools.window.device)
        before, after = settings.blocks_after(seen), settings.blocks_after(seen + length)
        ring = pools.window.shape[1] - settings.sinks
        windows = (dense.window[0], pools.window[self.slot]), (dense.rotations[0], pools.rotations[self.slot])
        closed = [name for name in _CLOSED_PARTS if getattr(pools, name).numel()]

        dense.make_room(after)
        for own, paged in windows:
            own[self._places(seen, settings.span)] = paged[self._places(seen, ring)]
        if before:
            dense.states[0] = self._state(before)
        for name in closed:
            getattr(dense, name)[0, :before] = getattr(pools, name)[self._blocks(0, before)]

        yield dense

        for own, paged in windows:
            paged[self._places(seen + length, ring)] = own[self._places(seen + length, settings.span)]
        self._state(after).copy_(dense.states[0])
        for name in closed:
            getattr(pools, name)[self._blocks(before, after)] = getattr(dense, name)[0, before:]

    def pieces(self, length: int) -> list[int]:
        """The lengths in which to take a call, so that the pages can go on from any token that may be taken back."""
        singles = min(self.pools.window.shape[1] - self.settings.sinks - self.settings.span, length)
        return [length - singles] * (length > singles) + [1] * singles
