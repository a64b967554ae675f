"""The Gated DeltaNet layer, in Qwen3.5's parameterisation."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..cache.memory import LayerMemory
from ..ops.backends import may_fuse, may_fuse_step
from ..ops.gated_delta_rule.fla_kernels import fla_convolution, has_fla
from ..ops.layout import TokenLayout
from ..ops.precision import upcast
from .hooks import is_unmodified
from .mixer import ProjectedGates, Role
from .modules import Decay, GatedRMSNorm, TrainedInFull


class CausalConvolution(TrainedInFull):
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
            return F.conv2d(stream.mT[:, :, None], self.weight[:, None].to(stream.dtype), groups=channels)[:, :, 0].mT
        taps = stream.unfold(1, width, 1)
        if reach is not None:
            taps = taps * (torch.arange(width - 1, -1, -1, device=reach.device) <= reach[..., None, None])
        return (upcast(taps) * self.weight[:, 0]).sum(-1).to(stream.dtype)


class GatedDeltaNet(ProjectedGates):
    """A token mixer with a fixed-size state: no biases, no RoPE, one key and value head per query head."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, config.num_attention_heads)
        self.add_gates()
        inner = self.heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.o_proj = nn.Linear(inner, config.hidden_size, bias=False)
        self.conv1d = CausalConvolution(3 * inner, config.conv_kernel_size)
        self.roles |= {
            "q_proj.weight": Role.INPUT_PROJECTION,
            "k_proj.weight": Role.INPUT_PROJECTION,
            "v_proj.weight": Role.INPUT_PROJECTION,
            "o_proj.weight": Role.OUTPUT_PROJECTION,
            "conv1d.weight": Role.CONVOLUTION,
        }

    @classmethod
    def for_attention(cls, config: PreTrainedConfig, layer_idx: int, attention: nn.Module) -> Self:
        return cls(config, layer_idx)

    @staticmethod
    def history_shape(config: PreTrainedConfig) -> tuple[int, int]:
        """Of what the convolution remembers of one sequence."""
        return 3 * config.num_attention_heads * config.head_dim, config.conv_kernel_size

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        return super().cache_bytes(length, dtype) + dtype.itemsize * math.prod(self.history_shape(self.config))

    def _convolve(self, x: Tensor, layout: TokenLayout, memory: LayerMemory) -> list[Tensor]:
        """q, k and v, each [B, T, H * D], after the convolution and SiLU."""
        width, past = self.config.conv_kernel_size, memory.history
        projected = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        # fla cannot carry a history over pads, nor keep one for the backward pass that the cache overwrites.
        fla_can_continue = past is None or (
            layout.real is None and not memory.recording and not torch.is_grad_enabled()
        )
        fusing = fla_can_continue and x.shape[1] > 1 and may_fuse(self.config, x) and has_fla()
        if fusing and is_unmodified(self.conv1d, CausalConvolution):
            pasts = [None] * 3 if past is None else past.chunk(3, 1)
            parts = zip(projected, self.conv1d.weight.chunk(3), pasts, strict=True)
            convolved = [fla_convolution(*part, layout.boundaries) for part in parts]
            if memory.cache is not None:
                memory.append(width, torch.cat(projected, -1))
            return convolved
        stream, reach = memory.extend(width, torch.cat(projected, -1), layout)[:, 1:], None
        if layout.starts is not None:
            reach = layout.token_index(torch.full((len(x), 1), width, device=x.device), x.shape[1])
        return list(F.silu(self.conv1d(stream, reach)).chunk(3, 2))

    def read(self, x: Tensor, layout: TokenLayout, memory: LayerMemory) -> Tensor:
        """The recurrence's output [B, T, H, D], before the norm and the output gate."""
        q, k, v = map(self.split_heads, self._convolve(x, layout, memory))
        return self.recur(self.a_proj(x), q, k, v, upcast(self.b_proj(x)).sigmoid(), layout, memory)

    def _fused_step(self, x: Tensor, layout: TokenLayout, memory: LayerMemory) -> Tensor | None:
        """A single token's gated read from one kernel, which advances the cache. None where that does not apply."""
        if memory.state is None or memory.recording or layout.real is not None or not may_fuse_step(self.config, x):
            return None
        history, conv, decay, norm = memory.history, self.conv1d, self.decay_bias, self.norm
        if (
            self.config.orthogonal_share
            or history is None
            or not (history.is_contiguous() and memory.state.is_contiguous())
        ):
            return None
        if not (
            is_unmodified(conv, CausalConvolution) and is_unmodified(decay, Decay) and is_unmodified(norm, GatedRMSNorm)
        ):
            return None

        from ..ops.gated_delta_rule.step_kernel import gated_delta_step

        projections = [getattr(self, f"{name}_proj")(x) for name in "qkvgab"]
        parameters: list[Tensor] = [conv.weight, decay.A_log, decay.dt_bias, norm.weight]
        memory.count_token()
        self.last_backend = "fla"
        return gated_delta_step(projections, parameters, history, memory.state, norm.eps)

    def forward(
        self, hidden_states: Tensor, layout: TokenLayout | None = None, cache: Cache | None = None, **kwargs: object
    ) -> Tensor:
        """[B, T, hidden] -> [B, T, hidden]."""
        layout, memory = (layout or TokenLayout()).to(hidden_states.device), LayerMemory(cache, self.layer_idx)
        x = layout.pads_first(hidden_states)
        if (gated := self._fused_step(x, layout, memory)) is None:
            gated = self.gate(x, self.read(x, layout, memory)).flatten(2)
        return layout.pads_back(self.o_proj(gated))
