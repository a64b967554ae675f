"""What every kind of GDN layer shares: the decay, the recurrence, and the roles of the parameters."""

import copy
import enum
import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_hybrid_gdn import HybridGDNConfig
from .dispatch import gated_delta_rule
from .layout import TokenLayout
from .memory import LayerMemory
from .recurrence import widened


class Role(enum.Enum):
    """What a parameter does in its layer. Training sets its learning rate from this."""

    INPUT_PROJECTION = enum.auto()
    OUTPUT_PROJECTION = enum.auto()
    # A bias or a norm's gain that came with the teacher's projections.
    TEACHER_VECTOR = enum.auto()
    GATE = enum.auto()
    GATE_BIAS = enum.auto()
    # A gate's slope in the log of the length.
    GROWTH = enum.auto()
    CONVOLUTION = enum.auto()
    GAIN = enum.auto()
    HEAD_MAP = enum.auto()


def inverse_softplus(x: Tensor) -> Tensor:
    return x + torch.log(-torch.expm1(-x))


class FullPrecision(nn.Module):
    """A module whose parameters never drop below fp32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def never_half(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype.itemsize < tensor.dtype.itemsize == 4 else result

        return super()._apply(never_half, recurse)


class TrainedInFull(nn.Module):
    """A small module that peft trains whole, among its `modules_to_save`. It must take inputs of any precision.

    peft trains a deep copy, and unlike its own weights leaves that in half precision. There fp16 overflows, and bf16
    rounds the steps away. So a copy of this module alone is fp32, and a copy of a model that holds it is unchanged.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        is_alone = not memo
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        return twin.float() if is_alone and any(p.dtype.itemsize < 4 for p in twin.parameters()) else twin


class Decay(FullPrecision):
    """g = -exp(A_log) * softplus(a + dt_bias)."""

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


class GatedRMSNorm(TrainedInFull):
    """RMSNorm(x) * SiLU(gate), with one weight shared by the heads."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"weight": torch.ones(self.weight.shape)}

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps) * F.silu(gate)


class RecurrentMixer(nn.Module):
    """The recurrence of a layer with `heads` states. A subclass gives it a `decay_bias`.

    Trainer exempts names that contain "bias" from weight decay, which would erode A_log.

    Attributes:
        roles: The role of each parameter, by its name. A subclass adds its own.
        projection_freedom: How far the projections may move from the teacher's, as a share of the usual rate.
    """

    decay_bias: Decay
    projection_freedom = 1.0

    def __init__(self, config: HybridGDNConfig, layer_idx: int, heads: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.heads = heads
        self.head_dim = config.head_dim
        self.last_backend: str | None = None
        self.roles = {"decay_bias.A_log": Role.GATE_BIAS, "decay_bias.dt_bias": Role.GATE_BIAS}

    def cache_bytes(self, itemsize: int) -> int:
        """What the layer holds for one sequence, if activations take `itemsize` bytes. The state is fp32."""
        return 4 * self.heads * self.head_dim**2

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def recur(
        self, a: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, layout: TokenLayout, memory: LayerMemory
    ) -> Tensor:
        """Write `k` and `v` to the state and read it with `q`, all [B, T, H, D]. `a` [B, T, H] sets the decay."""
        g, beta = layout.gates(self.decay_bias(a), beta)
        output, states, self.last_backend = gated_delta_rule(
            (q, k, v, g, beta),
            memory.state,
            self.config.recurrence_backend,
            memory.rollback,
            self.config.orthogonal_share,
            heads_vary=self.config.kept_heads is not None,
        )
        memory.store(states)
        return output


class ProjectedGates(RecurrentMixer):
    """The gates of a layer that replaces all of an attention module, in Qwen3.5's form."""

    def add_gates(self) -> None:
        width = self.config.hidden_size
        self.a_proj = nn.Linear(width, self.heads, bias=False)
        self.b_proj = nn.Linear(width, self.heads, bias=False)
        self.g_proj = nn.Linear(width, self.heads * self.head_dim, bias=False)
        self.decay_bias = Decay(self.heads)
        self.norm = GatedRMSNorm(self.head_dim, self.config.rms_norm_eps)
        self.roles |= {
            "a_proj.weight": Role.GATE,
            "b_proj.weight": Role.GATE,
            "g_proj.weight": Role.GATE,
            "norm.weight": Role.GAIN,
        }

    def gate(self, x: Tensor, read: Tensor) -> Tensor:
        return self.norm(read, self.split_heads(self.g_proj(x)))
