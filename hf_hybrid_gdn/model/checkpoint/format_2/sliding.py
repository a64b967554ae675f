"""A sliding window of exact attention, and a GDN state that takes each token as it leaves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ...cache.memory import LayerMemory
from ...layers.mixer import Mixer, Role
from ...layers.modules import HeadMap
from ...ops.attention.reference import MASKED, Heads, undo_rope
from ...ops.gated_delta_rule.dispatch import rollback_ends
from ...ops.layout import TokenLayout, take
from ...ops.precision import upcast
from ...ops.rotation import Rope
from .ring import Ring, entry_width
from .window_attention import window_attention


@dataclass(frozen=True)
class Branches:
    """What a token gets from the window and from the state, with the pads first.

    Attributes:
        near: [B, T, H, D], the window's output.
        log_mass: [B, T, H], the log of the window's softmax mass. It is huge where no token has left yet.
        read: [B, T, H, D], the state's read, before any norm.
        departed: [B, T, 1], how many tokens have left the window.
    """

    near: Tensor
    log_mass: Tensor
    read: Tensor
    departed: Tensor

    def joined(self, far_value: Tensor, far_score: Tensor) -> Tensor:
        """The softmax over the window and one more value."""
        far_share = (far_score - self.log_mass).sigmoid()[..., None]
        return torch.lerp(self.near, far_value.to(self.near.dtype), far_share.to(self.near.dtype))


class SlidingMixer(Mixer):
    """The window and the state of the key-value heads `converted`. A subclass gives it the three maps."""

    q_map: HeadMap
    k_map: HeadMap
    v_map: HeadMap
    reads_teacher_heads = True
    vllm_obstacle = "it is a window or head-wise student, as earlier releases made them"

    def __init__(self, config: PreTrainedConfig, layer_idx: int, converted: Sequence[int]) -> None:
        groups = config.num_attention_heads // config.num_key_value_heads
        super().__init__(config, layer_idx, len(converted) * groups)
        assert config.window is not None
        self.groups = groups
        self.window = config.window
        self.sinks = config.window_sinks
        self.ring = Ring(self.window, self.sinks)
        self.ring_shape = len(converted), self.ring.places, entry_width(self.head_dim, groups)
        self.has_rope = layer_idx not in (config.layers_without_rope or ())
        self.roles |= dict.fromkeys(("q_map.weight", "k_map.weight", "v_map.weight"), Role.HEAD_MAP)

    def _write_gate(self, b: Tensor) -> Tensor:
        return upcast(b).sigmoid()

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        return super().cache_bytes(length, dtype) + dtype.itemsize * math.prod(self.ring_shape) + torch.long.itemsize

    def _keys_and_values(self, entries: Tensor) -> Tensor:
        """[..., KV, C] -> [..., 2, KV, D]."""
        return entries[..., : 2 * self.head_dim].unflatten(-1, (2, -1)).transpose(-3, -2)

    def _sinks(self, entries: Tensor, rings: Tensor, index: Tensor, layout: TokenLayout) -> Tensor:
        """The first entries of each token's document, [B, T or 1, S, KV, C], from `entries` or else the rings."""
        length, width = entries.shape[1], 2 * self.head_dim
        first = torch.arange(length, device=index.device) - index
        first = first if layout.starts is not None else first[:, -1:]
        positions = first[..., None] + torch.arange(self.sinks, device=index.device)
        new = take(entries[..., :width], positions.clamp(0, length - 1).flatten(1)).unflatten(1, (-1, self.sinks))
        stored = rings[:, None, :, : self.sinks, :width].transpose(2, 3)
        return torch.where((positions >= layout.pad_counts(index)[..., None])[..., None, None], new, stored)

    def branches(
        self, a: Tensor, b: Tensor, heads: Heads, rope: Rope, layout: TokenLayout, memory: LayerMemory
    ) -> Branches:
        """`a` and `b` [B, T, H] set the decay and the write gate. They have their pads first, and `heads` do not."""
        batch, length, _ = a.shape
        plain = undo_rope(heads, rope) if self.has_rope else heads
        query, key, value, plain_query, plain_key = (
            self.split_heads(layout.pads_first(states.transpose(1, 2).flatten(2)))
            for states in (heads.query, heads.key, heads.value, plain.query, plain.key)
        )
        parts = key, value, plain_key, b.unflatten(-1, (-1, self.groups))
        entries = torch.cat([part.to(value.dtype) for part in parts], -1)

        seen = memory.recent(1, a.new_empty(batch, 0, 1, dtype=torch.long))[:, 0]
        index = layout.token_index(seen, length)
        memory.append(1, index[..., None] + 1)
        rings = value.new_zeros(batch, *self.ring_shape) if memory.rings is None else memory.rings.to(value.dtype)
        stream = layout.join(self.ring.recent(rings, seen), entries)
        sinks = self._sinks(entries, rings, index, layout)
        if memory.cache is not None:
            pads, ends = layout.pad_counts(index), rollback_ends(length, memory.rollback)
            memory.store_rings([self.ring.advanced(rings, entries[:, :n], index[:, n - 1 : n], pads) for n in ends])

        near, log_mass = window_attention(
            query,
            self._keys_and_values(stream),
            self._keys_and_values(sinks),
            index,
            heads.scaling,
            heads.softcap,
        )

        _, old_value, old_key, old_b = stream[:, :length].split([part.shape[-1] for part in parts], -1)
        departed = index[..., None] - (self.window + self.sinks - 1)
        beta = self._write_gate(old_b.flatten(2)) * (departed > 0)
        read = self.recur(a, self.q_map(plain_query), self.k_map(old_key), self.v_map(old_value), beta, layout, memory)
        return Branches(near, log_mass.masked_fill(departed <= 0, -MASKED), read, departed)
