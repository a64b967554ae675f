"""Where the pads and the document boundaries of a batch are, in the form that recurrent layers need."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.utils import is_tracing

# A log-decay that empties the state.
_FORGET = -1e4
Value = TypeVar("Value")


def take(x: Tensor, index: Tensor) -> Tensor:
    """Pick positions `index` [B, T'] from `x` [B or 1, T, ...]."""
    rows = torch.arange(index.shape[0], device=x.device)[:, None]
    return x.expand(index.shape[0], *x.shape[1:])[rows, index.to(x.device)]


def document_offsets(starts: Tensor) -> Tensor:
    """How far each position is from the latest true entry of `starts` [B, T], or from position 0."""
    positions = torch.arange(starts.shape[1], device=starts.device)
    return positions - (positions * starts).cummax(1).values


def find_document_starts(
    shape: torch.Size, position_ids: Tensor | None, cu_seq_lens: Tensor | None, real: Tensor | None
) -> Tensor | None:
    """[B, T], true where a packed document follows another one; None if nothing is packed."""
    batch, length = shape
    if cu_seq_lens is not None:
        starts = torch.zeros(batch * length + 1, dtype=torch.bool, device=cu_seq_lens.device)
        starts = starts.index_fill(0, cu_seq_lens.flatten().long(), True)[:-1].view(batch, length)[:, 1:]
    elif position_ids is not None and length > 1:
        starts = (position_ids.diff() <= 0).expand(batch, -1)
    else:
        return None
    if real is not None:
        starts = starts & real[:, 1:] & real[:, :-1]
    if not is_tracing(starts) and not starts.any():
        return None
    return torch.nn.functional.pad(starts, (1, 0))


@dataclass(frozen=True)
class TokenLayout:
    """The layout of one call's tokens. The default is no padding and no packing.

    A recurrent layer first moves each row's pads to its front, so that real tokens are adjacent wherever the
    pads were. `real` and `starts` describe the rows after that move.

    Attributes:
        order: [B, T], the permutation that moves the pads.
        real: [B, T], false at pads.
        starts: [B, T], true where a packed document follows another one.
        real_length: [B], in place of those three, for rows that end in pads. Only kernels heed it.
        seen: [B], how many tokens each row has had, for a CUDA graph, which cannot ask the host.
        pictures: [B, T], before the move: the number of each token's picture, or -1, if a picture's tokens all see
            each other.
    """

    order: Tensor | None = None
    real: Tensor | None = None
    starts: Tensor | None = None
    real_length: Tensor | None = None
    seen: Tensor | None = None
    pictures: Tensor | None = None

    @classmethod
    def of(cls, real: Tensor | None, starts: Tensor | None) -> "TokenLayout":
        if real is None:
            return cls(starts=starts)
        order = real.to(torch.uint8).argsort(dim=1, stable=True)
        return cls(order, take(real, order), None if starts is None else take(starts, order))

    def to(self, device: torch.device) -> "TokenLayout":
        tensors = self.order, self.real, self.starts, self.real_length, self.seen, self.pictures
        if all(x is None or x.device == device for x in tensors):
            return self
        return TokenLayout(*(None if x is None else x.to(device) for x in tensors))

    @functools.cached_property
    def boundaries(self) -> Tensor | None:
        """Where each document starts in the flattened batch, and where the last ends; None if nothing is packed."""
        if self.starts is None:
            return None
        offsets = document_offsets(self.starts).flatten()
        return torch.nn.functional.pad((offsets == 0).nonzero()[:, 0], (0, 1), value=len(offsets)).int()

    @functools.cached_property
    def _shared(self) -> dict[Hashable, Any]:
        return {}

    def shared(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What all the layers of this call need alike, made by the first that asks. A tensor is a key by identity."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def documents(self, batch: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """On the host: each document's row, its start in the flattened batch, and its length. Pads are in none."""

        def find() -> tuple[Tensor, Tensor, Tensor]:
            real = torch.ones(batch, length, dtype=torch.bool) if self.real is None else self.real.cpu()
            is_first = real & ~torch.nn.functional.pad(real[:, :-1], (1, 0))
            if self.starts is not None:
                is_first |= self.starts.cpu() & real
            starts = is_first.flatten().nonzero()[:, 0]
            rows = starts // length
            following = torch.nn.functional.pad(starts[1:], (0, 1), value=batch * length)
            return rows, starts, following.minimum((rows + 1) * length) - starts

        return self.shared(("documents", batch, length), find)

    def pads_first(self, x: Tensor) -> Tensor:
        """Reorder `x` [B, T, C], with zeros for the pads."""
        if self.order is None or self.real is None:
            return x
        return take(x, self.order).masked_fill(~self.real[..., None], 0)

    def pad_counts(self, like: Tensor) -> Tensor:
        """[B, 1], for a batch like `like` [B, T]."""
        return torch.zeros_like(like[:, :1]) if self.real is None else (~self.real).sum(1, keepdim=True)

    def pads_back(self, x: Tensor) -> Tensor:
        return x if self.order is None else take(x, self.order.argsort(dim=1))

    def join(self, history: Tensor, new: Tensor) -> Tensor:
        """[B, K, C] and [B, T, C] -> [B, K + T, C], with the history moved up against the first real token."""
        stream = torch.cat([history, new], 1)
        if self.real is None:
            return stream
        pads = self.pad_counts(self.real)
        positions = torch.arange(stream.shape[1], device=stream.device)
        return take(
            stream, torch.where(positions < history.shape[1] + pads, (positions - pads).clamp_min(0), positions)
        )

    def token_index(self, seen: Tensor, length: int) -> Tensor:
        """[B, T]: each token's index in its document, after `seen` [B, 1] earlier tokens.

        A pad repeats the index before it, which is -1 if there is none.
        """
        index = (
            seen - 1 + (torch.arange(1, length + 1, device=seen.device) if self.real is None else self.real.cumsum(1))
        )
        if self.starts is None:
            return index
        return torch.where(self.starts.cumsum(1) > 0, document_offsets(self.starts), index)

    def gates(self, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """Change the gates [B, T, H] so that a pad neither decays nor writes and a new document starts empty."""
        if self.real is not None:
            g, beta = g * self.real[..., None], beta * self.real[..., None]
        if self.starts is not None:
            g = g.masked_fill(self.starts[..., None], _FORGET)
        return g, beta
