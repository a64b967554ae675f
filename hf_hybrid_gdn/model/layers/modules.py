"""The small modules that the mixers are built from."""

import copy
import math
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.precision import upcast


def inverse_softplus(x: Tensor) -> Tensor:
    return x + torch.log(-torch.expm1(-x))


class FullPrecision(nn.Module):
    """A module whose parameters never drop below fp32.

    Example:
        >>> student = HybridGDNForCausalLM.from_pretrained("student", dtype=torch.bfloat16)
        >>> {p.dtype for m in student.modules() if isinstance(m, FullPrecision) for p in m.parameters()}
        {torch.float32}
    """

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

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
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
        return -upcast(self.A_log).exp() * F.softplus(upcast(a) + self.dt_bias)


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


class HeadMap(TrainedInFull):
    """One linear map per head. It starts as the identity."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads, width, width))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"weight": torch.eye(self.weight.shape[-1]).expand_as(self.weight)}

    def forward(self, x: Tensor) -> Tensor:
        """[B, T, heads, D] -> [B, T, H, D]. With fewer heads than maps, each serves a group of them."""
        by_group = self.weight.to(x.dtype).unflatten(0, (x.shape[2], -1))
        return torch.einsum("btkd,kged->btkge", x, by_group).flatten(2, 3)


class GateBias(FullPrecision):
    """One gate's bias for each head."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(heads, dtype=torch.float32))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"bias": torch.zeros(self.bias.shape)}

    def forward(self, gate: Tensor) -> Tensor:
        return gate + self.bias
