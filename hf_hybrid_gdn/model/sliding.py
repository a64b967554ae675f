"""A sliding window of exact attention, and a GDN state that takes each token as it leaves."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .attention import Heads, Rope, undo_rope
from .configuration_hybrid_gdn import HybridGDNConfig
from .layout import TokenLayout, take
from .memory import LayerMemory
from .mixer import RecurrentMixer, Role
from .recurrence import widened
from .window_attention import MASKED, window_attention

_SEEN_SLOT, _SINK_SLOT = 1, 2


class HeadMap(nn.Module):
    """One linear map per head. It starts as the identity."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads, width, width))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"weight": torch.eye(self.weight.shape[-1]).expand_as(self.weight)}

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("bthd,hed->bthe", x, self.weight)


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


class SlidingMixer(RecurrentMixer):
    """The window and the state of some key-value heads. A subclass gives it a `q_map`, a `k_map` and a `v_map`."""

    q_map: HeadMap
    k_map: HeadMap
    v_map: HeadMap

    def __init__(self, config: HybridGDNConfig, layer_idx: int, key_value_heads: int) -> None:
        groups = config.num_attention_heads // config.num_key_value_heads
        super().__init__(config, layer_idx, key_value_heads * groups)
        assert config.window is not None
        self.groups = groups
        self.window = config.window
        self.sinks = config.window_sinks
        self.has_rope = layer_idx not in (config.layers_without_rope or ())
        self.rope_may_stretch = not config.rope_types <= {"default", "linear", "dynamic", "llama3"}
        self.roles |= dict.fromkeys(("q_map.weight", "k_map.weight", "v_map.weight"), Role.HEAD_MAP)

    def _write_gate(self, b: Tensor) -> Tensor:
        return widened(b).sigmoid()

    def cache_bytes(self, itemsize: int) -> int:
        width = self.heads // self.groups * self.head_dim
        # Each recent token has its key with and without RoPE, its value and its write gates.
        numbers = self.window * (3 * width + self.heads) + self.sinks * 2 * width
        return super().cache_bytes(itemsize) + itemsize * numbers + torch.long.itemsize

    def _sinks(self, entries: Tensor, index: Tensor, layout: TokenLayout, memory: LayerMemory) -> Tensor:
        """The first entries of each token's document, [B, T or 1, S, C], from `entries` [B, T, C] or the cache."""
        batch, length, channels = entries.shape
        first = torch.arange(length, device=index.device) - index
        first = first if layout.starts is not None else first[:, -1:]
        positions = first[..., None] + torch.arange(self.sinks, device=index.device)
        sinks = take(entries, positions.clamp(0, length - 1).flatten(1)).unflatten(1, (-1, self.sinks))
        if memory.cache is None:
            return sinks
        stored = memory.history(_SINK_SLOT, 1, entries.new_empty(batch, 0, self.sinks * channels))
        pads = 0 if layout.real is None else (~layout.real).sum(1)[:, None, None]
        sinks = torch.where((positions >= pads)[..., None], sinks, stored.unflatten(2, (self.sinks, channels)))
        # One copy for each token that may be rolled back. Sinks past the rolled-back count are never read.
        memory.append(_SINK_SLOT, 1, sinks[:, -1:].flatten(2).expand(-1, min(length, memory.rollback + 1), -1))
        return sinks

    def branches(
        self, a: Tensor, b: Tensor, heads: Heads, rope: Rope, layout: TokenLayout, memory: LayerMemory
    ) -> Branches:
        """`a` and `b` [B, T, H] set the decay and the write gate. They have their pads first, and `heads` do not."""
        batch, length, _ = a.shape
        plain = undo_rope(heads, rope, self.rope_may_stretch) if self.has_rope else heads
        query, key, value, plain_query, plain_key = (
            layout.pads_first(states.transpose(1, 2).flatten(2))
            for states in (heads.query, heads.key, heads.value, plain.query, plain.key)
        )

        one_document = memory.stored(0) is None and layout.real is None and layout.starts is None
        seen = memory.history(_SEEN_SLOT, 1, a.new_empty(batch, 0, 1, dtype=torch.long))[:, 0]
        index = layout.token_index(seen, length)
        memory.append(_SEEN_SLOT, 1, index[..., None] + 1)

        entries = torch.cat([key.to(value.dtype), value], -1)
        stream = torch.cat([entries, plain_key.to(value.dtype), b.to(value.dtype)], -1)
        stream = memory.extend(self.window, stream, layout)
        recent, old_key, old_b = stream.split([entries.shape[-1], value.shape[-1], self.heads], -1)
        recent = recent.unflatten(-1, (2, -1, self.head_dim))
        sinks = self._sinks(entries, index, layout, memory).unflatten(-1, (2, -1, self.head_dim))
        near, log_mass = window_attention(
            self.split_heads(query),
            recent,
            sinks,
            index,
            heads.scaling,
            heads.softcap,
            may_flash=one_document and self.config.recurrence_backend != "reference",
        )

        def leaving(states: Tensor) -> Tensor:
            return states[:, :length, :, None].expand(-1, -1, -1, self.groups, -1).flatten(2, 3)

        departed = index[..., None] - (self.window + self.sinks - 1)
        far_query = self.q_map(self.split_heads(plain_query))
        far_key = self.k_map(leaving(self.split_heads(old_key)))
        far_value = self.v_map(leaving(recent[:, :, 1]))
        beta = self._write_gate(old_b[:, :length]) * (departed > 0)
        read = self.recur(a, far_query, far_key, far_value, beta, layout, memory)
        return Branches(near, log_mass.masked_fill(departed <= 0, -MASKED), read, departed)
