"""The Gated DeltaNet layer, in Qwen3.5's parameterisation."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .configuration_hybrid_gdn import HybridGDNConfig
from .dispatch import fla_convolution, gated_delta_rule, has_fla
from .fused import is_plain, may_fuse, may_fuse_step
from .layout import TokenLayout
from .memory import LayerMemory
from .recurrence import widened


def inverse_softplus(x: Tensor) -> Tensor:
    return x + torch.log(-torch.expm1(-x))


class Decay(nn.Module):
    """g = -exp(A_log) * softplus(a + dt_bias), with parameters that never drop below fp32."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.A_log = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(heads, dtype=torch.float32))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """exp(A_log) uniform in (0, 16]; softplus(dt_bias) log-uniform in [0.001, 0.1]."""
        rate, step = torch.rand(2, len(self.A_log), generator=generator, dtype=torch.float32)
        return {"A_log": (16 * (1 - rate)).log(), "dt_bias": inverse_softplus(0.001 * (step * math.log(100)).exp())}

    def forward(self, a: Tensor) -> Tensor:
        return -widened(self.A_log).exp() * F.softplus(widened(a) + self.dt_bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Decay":
        def never_half(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype.itemsize < tensor.dtype.itemsize == 4 else result

        return super()._apply(never_half, recurse)


class CausalConvolution(nn.Module):
    """One short filter per channel. It starts as the identity."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        weight = torch.zeros(self.weight.shape)
        weight[..., -1] = 1
        return {"weight": weight}

    def forward(self, stream: Tensor, reach: Tensor | None = None) -> Tensor:
        """Filter `stream` [B, width - 1 + T, C] to [B, T, C]. Token t looks at most `reach[:, t]` tokens back."""
        channels, _, width = self.weight.shape
        if reach is None and stream.shape[1] > width:
            # As an image with channels last, the stream is filtered without being transposed.
            return F.conv2d(stream.mT[:, :, None], self.weight[:, None], groups=channels)[:, :, 0].mT
        taps = stream.unfold(1, width, 1)
        if reach is not None:
            taps = taps * (torch.arange(width - 1, -1, -1, device=reach.device) <= reach[..., None, None])
        return (widened(taps) * self.weight[:, 0]).sum(-1).to(stream.dtype)


class GatedRMSNorm(nn.Module):
    """RMSNorm(x) * SiLU(gate), with one weight shared by the heads."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps) * F.silu(gate)


class RecurrentMixer(nn.Module):
    """What the pure and the windowed layer share: the gates, the recurrence and its gated read."""

    def __init__(self, config: HybridGDNConfig, layer_idx: int) -> None:
        super().__init__()
        assert config.head_dim is not None
        self.config, self.layer_idx = config, layer_idx
        self.heads, self.head_dim = config.num_attention_heads, config.head_dim
        self.a_proj = nn.Linear(config.hidden_size, self.heads, bias=False)
        self.b_proj = nn.Linear(config.hidden_size, self.heads, bias=False)
        self.g_proj = nn.Linear(config.hidden_size, self.heads * self.head_dim, bias=False)
        # Trainer exempts names that contain "bias" from weight decay, which would erode A_log.
        self.decay_bias = Decay(self.heads)
        self.norm = GatedRMSNorm(self.head_dim, config.rms_norm_eps)
        self.last_backend: str | None = None

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def recur(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, layout: TokenLayout, memory: LayerMemory
    ) -> Tensor:
        """Write `k` and `v` to the state and read it with `q`, all [B, T, H, D], before the norm."""
        g, beta = layout.gates(self.decay_bias(self.a_proj(x)), beta)
        output, states, self.last_backend = gated_delta_rule(
            (q, k, v, g, beta),
            memory.state,
            self.config.recurrence_backend,
            memory.rollback,
            self.config.orthogonal_share,
        )
        memory.store(states)
        return output

    def gate(self, x: Tensor, read: Tensor) -> Tensor:
        return self.norm(read, self.split_heads(self.g_proj(x)))


class GatedDeltaNet(RecurrentMixer):
    """A token mixer with a fixed-size state: no biases, no RoPE, one key and value head per query head."""

    def __init__(self, config: HybridGDNConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        inner = self.heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.o_proj = nn.Linear(inner, config.hidden_size, bias=False)
        self.conv1d = CausalConvolution(3 * inner, config.conv_kernel_size)

    def _convolve(self, x: Tensor, layout: TokenLayout, memory: LayerMemory) -> list[Tensor]:
        """q, k and v, each [B, T, H * D], after the convolution and SiLU."""
        width, past = self.config.conv_kernel_size, memory.stored(0)
        projected = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        # fla cannot carry a history over pads, nor keep one for the backward pass that the cache overwrites.
        simple = past is None or (layout.real is None and not memory.recording and not torch.is_grad_enabled())
        fusing = simple and x.shape[1] > 1 and may_fuse(self.config, x) and has_fla()
        if fusing and is_plain(self.conv1d, CausalConvolution):
            pasts = [None] * 3 if past is None else past.chunk(3, 1)
            parts = zip(projected, self.conv1d.weight.chunk(3), pasts, strict=True)
            convolved = [fla_convolution(*part, layout.boundaries) for part in parts]
            if memory.cache is not None:
                memory.append(0, width, torch.cat(projected, -1))
            return convolved
        stream, reach = memory.extend(width, torch.cat(projected, -1), layout)[:, 1:], None
        if layout.starts is not None:
            reach = layout.token_index(torch.full((len(x), 1), width, device=x.device), x.shape[1])
        return list(F.silu(self.conv1d(stream, reach)).chunk(3, 2))

    def read(self, x: Tensor, layout: TokenLayout, memory: LayerMemory) -> Tensor:
        """The recurrence's output [B, T, H, D], before the norm and the output gate."""
        q, k, v = map(self.split_heads, self._convolve(x, layout, memory))
        return self.recur(x, q, k, v, widened(self.b_proj(x)).sigmoid(), layout, memory)

    def _fused_step(self, x: Tensor, layout: TokenLayout, memory: LayerMemory) -> Tensor | None:
        """A single token's gated read from one kernel, which advances the cache. None where that does not apply."""
        if memory.state is None or memory.recording or layout.real is not None or not may_fuse_step(self.config, x):
            return None
        history, conv, decay, norm = memory.stored(0), self.conv1d, self.decay_bias, self.norm
        if (
            self.config.orthogonal_share
            or history is None
            or not (history.is_contiguous() and memory.state.is_contiguous())
        ):
            return None
        if not (is_plain(conv, CausalConvolution) and is_plain(decay, Decay) and is_plain(norm, GatedRMSNorm)):
            return None

        from .step_kernel import gated_delta_step

        projections = [getattr(self, f"{name}_proj")(x) for name in "qkvgab"]
        parameters: list[Tensor] = [conv.weight, decay.A_log, decay.dt_bias, norm.weight]
        memory.count_token()
        self.last_backend = "fla"
        return gated_delta_step(projections, parameters, history, memory.state, norm.eps)

    def forward(
        self, hidden_states: Tensor, layout: TokenLayout | None = None, cache: Cache | None = None, **kwargs: Any
    ) -> Tensor:
        """[B, T, hidden] -> [B, T, hidden]."""
        layout, memory = (layout or TokenLayout()).to(hidden_states.device), LayerMemory(cache, self.layer_idx)
        x = layout.pads_first(hidden_states)
        if (gated := self._fused_step(x, layout, memory)) is None:
            gated = self.gate(x, self.read(x, layout, memory)).flatten(2)
        return layout.pads_back(self.o_proj(gated))
