"""A GDN layer with exact attention over a document's first tokens and its most recent ones."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from .adoption import Adopter
from .attention import Heads, Rope, output_projection, undo_rope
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


class WindowedGatedDeltaNet(RecurrentMixer, Adopter):
    """The teacher's attention over the window, and a GDN state for the tokens that have left it.

    It takes over the weights of the teacher's `attention` module, and runs that module's code around its own.
    A token is written to the state as it leaves the window. The state's read joins the softmax as one more
    value, whose score `far_proj` predicts, so until a token has left the layer is plain attention.
    """

    # The window is already right with the teacher's projections.
    projection_freedom = 0.02

    def __init__(self, config: HybridGDNConfig, layer_idx: int, attention: nn.Module) -> None:
        super().__init__(config, layer_idx)
        assert config.window is not None
        self.window = config.window
        self.sinks = config.window_sinks
        self.groups = self.heads // config.num_key_value_heads

        output_weight = output_projection(attention).weight
        for name, parameter in attention.named_parameters():
            if parameter is output_weight:
                self.roles[name] = Role.OUTPUT_PROJECTION
            elif parameter.ndim == 2 and parameter.shape[1] == config.hidden_size:
                self.roles[name] = Role.INPUT_PROJECTION
            else:
                self.roles[name] = Role.TEACHER_VECTOR
        self.adopt(attention)

        self.q_map = HeadMap(self.heads, self.head_dim)
        self.k_map = HeadMap(self.heads, self.head_dim)
        self.v_map = HeadMap(self.heads, self.head_dim)
        self.far_proj = nn.Linear(config.hidden_size, self.heads)
        self.roles |= {
            "q_map.weight": Role.HEAD_MAP,
            "k_map.weight": Role.HEAD_MAP,
            "v_map.weight": Role.HEAD_MAP,
            "far_proj.weight": Role.GATE,
            "far_proj.bias": Role.GATE_BIAS,
        }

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
        self, x: Tensor, heads: Heads, rope: Rope, layout: TokenLayout, memory: LayerMemory
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The window's output and the state's read, both [B, T, H, D], and the log of the window's softmax mass.

        `x` has its pads first, and so have the results. The mass is huge where no token has left the window yet.
        """
        length = x.shape[1]
        plain = (
            heads if self.layer_idx in (self.config.layers_without_rope or ()) else undo_rope(heads, rope, self.adopted)
        )
        query, key, value, plain_query, plain_key = (
            layout.pads_first(states.transpose(1, 2).flatten(2))
            for states in (heads.query, heads.key, heads.value, plain.query, plain.key)
        )

        seen = memory.history(_SEEN_SLOT, 1, x.new_empty(len(x), 0, 1, dtype=torch.long))[:, 0]
        index = layout.token_index(seen, length)
        memory.append(_SEEN_SLOT, 1, index[..., None] + 1)

        entries = torch.cat([key.to(value.dtype), value], -1)
        stream = memory.extend(self.window, torch.cat([entries, plain_key.to(value.dtype), self.b_proj(x)], -1), layout)
        recent, old_key, old_b = stream.split([entries.shape[-1], value.shape[-1], self.heads], -1)
        recent = recent.unflatten(-1, (2, -1, self.head_dim))
        sinks = self._sinks(entries, index, layout, memory).unflatten(-1, (2, -1, self.head_dim))
        near, log_mass = window_attention(self.split_heads(query), recent, sinks, index, heads.scaling, heads.softcap)

        def leaving(states: Tensor) -> Tensor:
            return states[:, :length, :, None].expand(-1, -1, -1, self.groups, -1).flatten(2, 3)

        beyond = (index >= self.window + self.sinks)[..., None]
        far_query = self.q_map(self.split_heads(plain_query))
        far_key = self.k_map(leaving(self.split_heads(old_key)))
        far_value = self.v_map(leaving(recent[:, :, 1]))
        beta = widened(old_b[:, :length]).sigmoid() * beyond
        read = self.recur(x, far_query, far_key, far_value, beta, layout, memory)
        return near, read, log_mass.masked_fill(~beyond, -MASKED)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rope,
        layout: TokenLayout | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """[B, T, hidden] -> [B, T, hidden]. `kwargs` go to the teacher's attention."""
        tokens = (layout or TokenLayout()).to(hidden_states.device)

        def attend(heads: Heads) -> Tensor:
            x = tokens.pads_first(hidden_states)
            memory = LayerMemory(cache, self.layer_idx)
            mixed, read, log_mass = self.branches(x, heads, position_embeddings, tokens, memory)
            if not self.config.window_only:
                far_share = (self.far_proj(x) - log_mass).sigmoid()[..., None]
                mixed = torch.lerp(mixed, self.gate(x, read).to(mixed.dtype), far_share)
            return tokens.pads_back(mixed.to(x.dtype))

        kwargs |= {"position_embeddings": position_embeddings, "attention_mask": None, "attend": attend}
        return self.adopted.forward(hidden_states, **kwargs)[0]
