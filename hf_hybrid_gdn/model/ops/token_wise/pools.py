"""What a layer remembers, as plain tensors with a slot for each sequence."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .settings import Settings


class Tokens(NamedTuple):
    """A layer's inputs, with any leading dimensions.

    Attributes:
        query: [..., H, D], rotated. None for tokens that are only to be remembered.
        entries: [..., KV, 2, D], each head's rotated key and its value.
        rotations: [..., 2, D // 2], as `rotation_table` gives.
        extra: [..., H, 1 + D], as `extra_entry` gives. The kernels take none.
    """

    query: Tensor | None
    entries: Tensor
    rotations: Tensor
    extra: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens._make(None if part is None else change(part) for part in self)


class Spans(NamedTuple):
    """The sequences of one call. Each is [sequences], on the host.

    Attributes:
        slots: Where each is remembered.
        seen: How many tokens each has had before.
        lengths: How many it has now, at least 1. Whatever stands behind them is ignored.
    """

    slots: Tensor
    seen: Tensor
    lengths: Tensor


@dataclass
class Pools:
    """Each tensor has the slots as its first dimension. E is the sum of `Settings.counts`.

    A block's entries are written once, by the token whose arrival closes it, and never change.

    An engine's pools may hold a longer ring, and two states for each head: that after b blocks is the (b % 2)th. A
    call can then go on from a little before the end of the last, as it must when drafts are rejected.

    Attributes:
        window: [slots, sinks + span, KV, 2, D]. The sinks, and then a ring in which token i has place i % span.
        rotations: [slots, sinks + span, 2, D // 2], of the same tokens.
        states: [slots, KV, D, D], in at least fp32.
        codes: [slots, blocks, E, 2, C]: the kept keys and values, packed in bytes, or as they are at 16 bits.
        scales: [slots, blocks, E, 2]. They are near 1, so a bf16 model's are fp16, which is finer. Empty at 16 bits.
        phases: [slots, blocks, D // 2], from which a block's centre follows. Empty at 16 bits.
        gradient_path: [slots, blocks, E, 2, D] zeros, which hand the entries' gradients straight through the rounding.
            None unless gradients are being taken.
    """

    window: Tensor
    rotations: Tensor
    states: Tensor
    codes: Tensor
    scales: Tensor
    phases: Tensor
    gradient_path: Tensor | None = None

    @classmethod
    def empty(cls, slots: int, settings: Settings, dtype: torch.dtype, device: torch.device | str) -> Self:
        heads, size, entries = len(settings.counts), settings.head_dim, sum(settings.counts)
        places, rounds = settings.sinks + settings.span, settings.bits < 16
        zeros = functools.partial(torch.zeros, slots, device=device)
        code_width = math.ceil(size * settings.bits / 8) if rounds else size
        return cls(
            window=zeros(places, heads, 2, size, dtype=dtype),
            rotations=zeros(places, 2, size // 2, dtype=dtype),
            states=zeros(heads, size, size, dtype=torch.promote_types(dtype, torch.float32)),
            codes=zeros(0, entries, 2, code_width, dtype=torch.uint8 if rounds else dtype),
            scales=zeros(0, entries, 2 if rounds else 0, dtype=torch.float16 if dtype.itemsize == 2 else dtype),
            phases=zeros(0, size // 2 if rounds else 0, dtype=torch.uint8),
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: change(tensor) for name, tensor in vars(self).items() if tensor is not None})

    def make_room(self, blocks: int) -> None:
        """Grow to this many closed blocks a slot, and no further: the cache is as small as it can be."""
        for name in ("codes", "scales", "phases", "gradient_path"):
            tensor = getattr(self, name)
            if tensor is not None and tensor.shape[1] < blocks:
                room = tensor.new_zeros(len(tensor), blocks - tensor.shape[1], *tensor.shape[2:])
                setattr(self, name, torch.cat([tensor, room], 1) if tensor.shape[1] else room)


@functools.lru_cache(maxsize=1024)
def _fixed_and_block_bytes(settings: Settings, dtype: torch.dtype) -> tuple[int, int]:
    pools = Pools.empty(1, settings, dtype, "meta")
    fixed = pools.window.nbytes + pools.rotations.nbytes + pools.states.nbytes
    pools.make_room(1)
    return fixed, pools.codes.nbytes + pools.scales.nbytes + pools.phases.nbytes


def slot_bytes(settings: Settings, length: int, dtype: torch.dtype) -> int:
    """What one sequence of `length` tokens takes."""
    fixed, per_block = _fixed_and_block_bytes(settings, dtype)
    return fixed + per_block * settings.blocks_after(length)
