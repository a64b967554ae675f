"""A GDN layer with exact attention over a document's first tokens and its most recent ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from .attention import RMSNorm
from .configuration_hybrid_gdn import HybridGDNConfig
from .gated_delta_net import RecurrentMixer
from .layout import TokenLayout, take
from .memory import LayerMemory
from .recurrence import CHUNK, widened

_SEEN_SLOT, _SINK_SLOT = 1, 2
_MASKED = -1e30


def window_attention(q: Tensor, recent: Tensor, sinks: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax attention over each token's window and sinks, in time and memory linear in T.

    Args:
        q: [B, T, H, D], rotated.
        recent: [B, W + T, 2, KV, D]: rotated keys and values of the W tokens before the call, then of its own.
        sinks: [B, T or 1, S, 2, KV, D]: the same for the first S tokens of each token's document.
        index: [B, T], each token's index in its document.

    Returns:
        The output [B, T, H, D] and the log of the softmax's denominator [B, T, H], in at least fp32.
    """
    length, window = q.shape[1], recent.shape[1] - q.shape[1]
    size, groups = min(CHUNK, length), q.shape[2] // recent.shape[3]
    spare = -length % size
    with torch.autocast(q.device.type, enabled=False):
        q = (widened(q) * q.shape[-1] ** -0.5).unflatten(2, (-1, groups))
        sink_keys, sink_values = widened(sinks).unbind(3)
        # A sink that is still inside the window is counted there.
        has_left = torch.arange(sinks.shape[2], device=q.device) <= index[..., None] - window
        sink_scores = torch.einsum("btkgd,btskd->btkgs", q, sink_keys).masked_fill(~has_left[:, :, None, None], _MASKED)

        def blocks(x: Tensor) -> Tensor:
            """[B, T, KV, G, X] -> [B, N, KV, G, size, X]."""
            return F.pad(x, (0, 0, 0, 0, 0, 0, 0, spare)).unflatten(1, (-1, size)).movedim(2, 4)

        def tokens(x: Tensor) -> Tensor:
            return x.movedim(4, 2).flatten(1, 2)[:, :length]

        # Each block of queries meets its own keys and the window before it: [B, N, KV, D, W + size].
        keys, values = F.pad(widened(recent), (0, 0, 0, 0, 0, 0, 0, spare)).unfold(1, window + size, size).unbind(2)
        steps = torch.arange(window + size, device=q.device)
        distance = steps[window:, None] - steps
        visible = (distance >= 0) & (distance <= blocks(index.clamp(0, window - 1)[..., None, None, None]))
        scores = (blocks(q).flatten(3, 4) @ keys).unflatten(3, (groups, size)).masked_fill(~visible, _MASKED)
        weights = scores.softmax(-1)
        output = tokens((weights.flatten(3, 4) @ values.mT).unflatten(3, (groups, size)))

        parts = torch.cat([tokens(scores.logsumexp(-1, keepdim=True)), sink_scores], -1)
        shares = parts.softmax(-1)
        output = output * shares[..., :1] + torch.einsum("btkgs,btskd->btkgd", shares[..., 1:], sink_values)
        return output.flatten(2, 3), parts.logsumexp(-1).flatten(2)


class HeadMap(nn.Module):
    """One linear map per head. It starts as the identity."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads, width, width))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"weight": torch.eye(self.weight.shape[-1]).expand_as(self.weight)}

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("bthd,hed->bthe", x, self.weight)


class WindowedGatedDeltaNet(RecurrentMixer):
    """The teacher's attention over the window, and a GDN state for the tokens that have left it.

    A token is written to the state as it leaves the window. The state's read joins the softmax as one more
    value, whose score `far_proj` predicts, so until a token has left the layer is plain attention.
    """

    def __init__(self, config: HybridGDNConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        assert config.window is not None and config.num_key_value_heads is not None
        self.window, self.sinks = config.window, config.window_sinks
        self.groups = self.heads // config.num_key_value_heads
        inner, shared = self.heads * self.head_dim, config.num_key_value_heads * self.head_dim
        bias = config.attention_bias or config.teacher_model_type == "qwen2"
        self.q_proj = nn.Linear(config.hidden_size, inner, bias=bias)
        self.k_proj = nn.Linear(config.hidden_size, shared, bias=bias)
        self.v_proj = nn.Linear(config.hidden_size, shared, bias=bias)
        self.o_proj = nn.Linear(inner, config.hidden_size, bias=config.attention_bias)
        norm = RMSNorm if config.teacher_model_type == "qwen3" else nn.Identity
        self.q_norm, self.k_norm = norm(self.head_dim, config.rms_norm_eps), norm(self.head_dim, config.rms_norm_eps)
        self.q_map, self.k_map, self.v_map = (HeadMap(self.heads, self.head_dim) for _ in range(3))
        self.far_proj = nn.Linear(config.hidden_size, self.heads)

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
        self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], layout: TokenLayout, memory: LayerMemory
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The window's output and the state's read, both [B, T, H, D], and the log of the window's softmax mass.

        The mass is huge where no token has left the window yet.
        """
        length = x.shape[1]
        q, k = self.q_norm(self.split_heads(self.q_proj(x))), self.k_norm(self.split_heads(self.k_proj(x)))
        v, b = self.v_proj(x), self.b_proj(x)
        rotated_q, rotated_k = apply_rotary_pos_emb(q, k, *map(layout.pads_first, position_embeddings), unsqueeze_dim=2)

        index = layout.token_index(
            memory.history(_SEEN_SLOT, 1, x.new_empty(len(x), 0, 1, dtype=torch.long))[:, 0], length
        )
        memory.append(_SEEN_SLOT, 1, index[..., None] + 1)
        entries = torch.cat([rotated_k.flatten(2).to(v.dtype), v], -1)
        stream = memory.extend(self.window, torch.cat([entries, k.flatten(2).to(v.dtype), b], -1), layout)
        recent, old_k, old_b = stream.split([entries.shape[-1], v.shape[-1], self.heads], -1)
        shape = (2, -1, self.head_dim)
        recent, sinks = recent.unflatten(-1, shape), self._sinks(entries, index, layout, memory).unflatten(-1, shape)
        near, log_mass = window_attention(rotated_q, recent, sinks, index)

        def leaving(heads: Tensor) -> Tensor:
            return heads[:, :length, :, None].expand(-1, -1, -1, self.groups, -1).flatten(2, 3)

        beyond = (index >= self.window + self.sinks)[..., None]
        far_k, far_v = self.k_map(leaving(self.split_heads(old_k))), self.v_map(leaving(recent[:, :, 1]))
        beta = widened(old_b[:, :length]).sigmoid() * beyond
        read = self.recur(x, self.q_map(q), far_k, far_v, beta, layout, memory)
        return near, read, log_mass.masked_fill(~beyond, -_MASKED)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        layout: TokenLayout | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """[B, T, hidden] -> [B, T, hidden]."""
        layout = (layout or TokenLayout()).to(hidden_states.device)
        x = layout.pads_first(hidden_states)
        mixed, read, log_mass = self.branches(x, position_embeddings, layout, LayerMemory(cache, self.layer_idx))
        if not self.config.window_only:
            far_share = (self.far_proj(x) - log_mass).sigmoid()[..., None]
            mixed = torch.lerp(mixed, self.gate(x, read).to(mixed.dtype), far_share)
        return layout.pads_back(self.o_proj(mixed.flatten(2).to(x.dtype)))
