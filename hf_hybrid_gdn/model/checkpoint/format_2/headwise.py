"""A small GDN memory behind the teacher's own attention module, for the heads that do not keep their whole cache."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ...cache.memory import LayerMemory
from ...layers.mixer import Role
from ...layers.modules import Decay, FullPrecision, GateBias, HeadMap, TrainedInFull
from ...ops.attention.reference import Heads
from ...ops.layout import TokenLayout
from ...ops.rotation import Rope
from .sliding import SlidingMixer

_READ_EPSILON = 1e-8
_GATES = "decay", "write", "far", "output"
# The count of departed tokens at which the far score has no term for it.
_TYPICAL_COUNT = 1024


class Gates(TrainedInFull):
    """Each head's four scalars, linear in the input. Not an `nn.Linear`, which quantisers would round."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads, len(_GATES), width))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"weight": torch.zeros(self.weight.shape)}

    def forward(self, x: Tensor) -> Tensor:
        """[B, T, hidden] -> [B, T, H, 4]."""
        return F.linear(x, self.weight.flatten(0, 1).to(x.dtype)).unflatten(-1, (-1, len(_GATES)))


class FarBias(FullPrecision):
    """The far score's bias for each head. It grows with the log of the count of tokens that the memory stands for."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.growth = nn.Parameter(torch.empty(heads, dtype=torch.float32))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"bias": torch.zeros(self.bias.shape), "growth": torch.zeros(self.growth.shape)}

    def forward(self, gate: Tensor, departed: Tensor) -> Tensor:
        return gate + self.bias + self.growth * (departed.clamp_min(1) / _TYPICAL_COUNT).log()


class ReadNorm(TrainedInFull):
    """RMSNorm(read) * gain * 2 sigmoid(gate), with a gain for each head and channel."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads, width))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"weight": torch.ones(self.weight.shape)}

    def forward(self, read: Tensor, gate: Tensor) -> Tensor:
        normalised = F.rms_norm(read, self.weight.shape[1:], None, _READ_EPSILON).to(read.dtype)
        return normalised * self.weight.to(read.dtype) * (2 * gate.sigmoid()).to(read.dtype)[..., None]


def _pick(states: Tensor, runs: Sequence[range], size: int = 1) -> Tensor:
    """Runs of key-value heads from `states` [B, heads, T, D], which has `size` heads for each.

    Slices, because an index would have to be copied to the device, which a CUDA graph cannot record.
    """
    parts = [states[:, run.start * size : run.stop * size] for run in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class HeadwiseMemory(SlidingMixer):
    """Attention in which only the key-value heads `kept` see every token. It holds none of the teacher's weights.

    Each other head attends to the window and to the read of a GDN state, as one more value in the same softmax.
    Every parameter has these heads' query heads as its first dimension.
    """

    replaces_attention = False
    tunes_kernels = False
    heads_vary = True

    def __init__(self, config: PreTrainedConfig, layer_idx: int, kept: Collection[int]) -> None:
        converted = [head for head in range(config.num_key_value_heads) if head not in kept]
        super().__init__(config, layer_idx, converted)
        self.kept = tuple(sorted(kept))
        self.runs = []
        for is_kept, heads in itertools.groupby(range(config.num_key_value_heads), kept.__contains__):
            members = list(heads)
            self.runs.append((is_kept, range(members[0], members[-1] + 1)))

        self.gates = Gates(self.heads, config.hidden_size)
        self.decay_bias = Decay(self.heads)
        self.write_bias = GateBias(self.heads)
        self.far_bias = FarBias(self.heads)
        self.output_bias = GateBias(self.heads)
        self.q_map = HeadMap(self.heads, self.head_dim)
        self.k_map = HeadMap(self.heads, self.head_dim)
        self.v_map = HeadMap(self.heads, self.head_dim)
        self.norm = ReadNorm(self.heads, self.head_dim)
        self.roles |= {
            "gates.weight": Role.GATE,
            "write_bias.bias": Role.GATE_BIAS,
            "far_bias.bias": Role.GATE_BIAS,
            "far_bias.growth": Role.GROWTH,
            "output_bias.bias": Role.GATE_BIAS,
            "norm.weight": Role.GAIN,
        }

    @classmethod
    def for_attention(cls, config: PreTrainedConfig, layer_idx: int, attention: nn.Module) -> Self:
        return cls(config, layer_idx, config.kept_heads_in(layer_idx))

    @staticmethod
    def exact_tokens(config: PreTrainedConfig) -> int:
        return config.window + config.window_sinks

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        return super().cache_bytes(length, dtype) + length * len(self.kept) * 2 * self.head_dim * dtype.itemsize

    def _subset(self, heads: Heads, kept: bool) -> Heads:
        runs = [run for is_kept, run in self.runs if is_kept == kept]
        query = _pick(heads.query, runs, self.groups)
        return dataclasses.replace(heads, query=query, key=_pick(heads.key, runs), value=_pick(heads.value, runs))

    def _write_gate(self, b: Tensor) -> Tensor:
        return self.write_bias(b).sigmoid()

    def _remember(self, x: Tensor, heads: Heads, rope: Rope, layout: TokenLayout, memory: LayerMemory) -> Tensor:
        heads = self._subset(heads, kept=False)
        decay, write, far, output = self.gates(layout.pads_first(x)).unbind(-1)
        branches = self.branches(decay, write, heads, rope, layout, memory)
        mixed = branches.near
        if not self.config.window_only:
            limit = self.config.far_limit
            departed = branches.departed if limit is None else branches.departed.clamp_max(limit)
            far_score = self.far_bias(far, departed)
            mixed = branches.joined(self.norm(branches.read, self.output_bias(output)), far_score)
        return layout.pads_back(mixed.to(heads.value.dtype))

    def _attend_with_kept(self, heads: Heads, cache: Cache | None) -> Tensor:
        """The kept heads' output, [B, T, their query heads, D]."""
        kept = self._subset(heads, kept=True)
        key, value = (kept.key, kept.value) if cache is None else cache.update(kept.key, kept.value, self.layer_idx)
        batch, query_heads, length, _ = kept.query.shape
        assert heads.softmax is not None
        return heads.softmax(kept.query, key, value).reshape(batch, length, query_heads, self.head_dim)

    def forward(
        self, heads: Heads, x: Tensor, rope: Rope, layout: TokenLayout | None = None, cache: Cache | None = None
    ) -> Tensor:
        """What the attention module's softmax would give, [B, T, all heads, D]. `x` is that module's input."""
        layout = (layout or TokenLayout()).to(x.device)
        memory = LayerMemory(cache, self.layer_idx)
        remembered = self._remember(x, heads, rope, layout, memory)
        if not self.kept:
            return remembered
        attended = self._attend_with_kept(heads, cache).to(remembered.dtype)
        parts = {
            side: iter(output.split([len(run) * self.groups for is_kept, run in self.runs if is_kept == side], 2))
            for side, output in ((False, remembered), (True, attended))
        }
        return torch.cat([next(parts[is_kept]) for is_kept, _ in self.runs], 2)
