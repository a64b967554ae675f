"""Where a key-value head keeps its sinks and its window between calls, so that a step moves no entry."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.layout import take


def entry_width(head_dim: int, groups: int) -> int:
    """An entry is a token's key, its value, its key without RoPE, and one write gate for each query head."""
    return 3 * head_dim + groups


class Ring(NamedTuple):
    """The first `sinks` places hold a document's first tokens, and later tokens take the other places in turn."""

    window: int
    sinks: int

    @property
    def places(self) -> int:
        return self.sinks + self.window

    def place(self, index: Tensor) -> Tensor:
        """Where the token with this index in its document is kept."""
        return torch.where(index < self.sinks, index, self.sinks + (index - self.sinks) % self.window)

    def recent(self, ring: Tensor, seen: Tensor) -> Tensor:
        """The last W of `seen` [B, 1] tokens in order, [B, W, KV, C], from `ring` [B, KV, places, C]."""
        index = seen + torch.arange(-self.window, 0, device=seen.device)
        return take(ring.transpose(1, 2), self.place(index.clamp_min(0)))

    def advanced(self, ring: Tensor, entries: Tensor, last: Tensor, pads: Tensor) -> Tensor:
        """A copy of `ring` that has taken `entries` [B, T, KV, C].

        `last` [B, 1] is the last entry's index in its document. The first `pads` [B, 1] entries are not tokens.
        """
        places = torch.arange(self.places, device=ring.device)
        age = torch.where(places < self.sinks, last - places, (last - places) % self.window)
        source = entries.shape[1] - 1 - age
        is_new = (places <= last) & (source >= pads)
        new = take(entries, source.clamp(0, entries.shape[1] - 1)).transpose(1, 2)
        return torch.where(is_new[:, None, :, None], new, ring).contiguous()
