"""The token-wise layer's new weights. Each head's are a function of that head's own queries, keys and values."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.attention.reference import MASKED
from ..ops.token_wise.state import READ_EPSILON, TYPICAL_COUNT
from .modules import FullPrecision, TrainedInFull

_HIDDEN = 32


def log_share(share: Tensor) -> Tensor:
    """About 0 for a head that keeps a quarter of its tokens, and finite for one that keeps none."""
    return (4 * share + 0.04).log()


class HeadStatistics(FullPrecision):
    """What the teacher's heads were like on the calibration text. They are never trained.

    Attributes:
        query_mean, query_deviation: [H, D], without RoPE.
        entry_mean, entry_deviation: [KV, 2, D], the same for the keys and the values.
        code_centre, code_unit: The fields of `Codec`.
    """

    query_mean: Tensor
    query_deviation: Tensor
    entry_mean: Tensor
    entry_deviation: Tensor
    code_centre: Tensor
    code_unit: Tensor

    def __init__(self, query_heads: int, heads: int, size: int) -> None:
        super().__init__()
        for name in ("query_mean", "query_deviation"):
            self.register_buffer(name, torch.empty(query_heads, size, dtype=torch.float32))
        for name in ("entry_mean", "entry_deviation", "code_centre", "code_unit"):
            self.register_buffer(name, torch.empty(heads, 2, size, dtype=torch.float32))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {
            name: torch.full(buffer.shape, float(name.endswith(("deviation", "unit"))))
            for name, buffer in self.named_buffers()
        }

    def forward(self, like: Tensor) -> dict[str, Tensor]:
        """The buffers, in the precision of sums over `like`. A call brings an offloaded module's to the device."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        return {name: buffer.to(dtype) for name, buffer in self.named_buffers()}


class HeadNet(TrainedInFull):
    """For each head, a linear map plus one hidden layer. Not of `nn.Linear`s, which quantisers would round."""

    def __init__(self, heads: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.direct = nn.Parameter(torch.empty(heads, inputs, outputs))
        self.up = nn.Parameter(torch.empty(heads, inputs, _HIDDEN))
        self.up_bias = nn.Parameter(torch.empty(heads, _HIDDEN))
        self.down = nn.Parameter(torch.empty(heads, _HIDDEN, outputs))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """Every output is zero."""
        values = {name: torch.zeros(parameter.shape) for name, parameter in self.named_parameters()}
        return values | {"up": torch.randn(self.up.shape, generator=generator) / math.sqrt(self.up.shape[1])}

    def forward(self, x: Tensor) -> Tensor:
        """[..., heads, inputs] -> [..., heads, outputs], in the precision of `x`."""
        by_head = x.flatten(0, -3).transpose(0, 1)
        hidden = F.silu(torch.baddbmm(self.up_bias[:, None].to(x.dtype), by_head, self.up.to(x.dtype)))
        output = torch.baddbmm(by_head @ self.direct.to(x.dtype), hidden, self.down.to(x.dtype))
        return output.transpose(0, 1).unflatten(0, x.shape[:-2])


class StateBias(FullPrecision):
    """The part of the state's logit that does not depend on the query.

    It is linear in the logs of how many tokens the state stands for, and of the share that its head keeps beside it.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.growth = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.by_share = nn.Parameter(torch.empty(heads, dtype=torch.float32))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        zeros = torch.zeros(self.bias.shape)
        return {"bias": zeros, "growth": zeros + 1, "by_share": zeros}

    def forward(self, logit: Tensor, dropped: Tensor, share: Tensor) -> Tensor:
        """`logit` and `dropped` are [..., H], and `share` [H]. With no token dropped, the state has no weight."""
        by_count = self.growth * ((dropped + 1) / TYPICAL_COUNT).log()
        by_share = self.by_share * log_share(share)
        # While it is trained, a head can drop a fraction of a token.
        present = torch.where(dropped > 1e-3, dropped.clamp(1e-3, 1).log(), MASKED)
        return logit + self.bias + by_count + by_share + present


class StateValue(TrainedInFull):
    """constant + RMSNorm(read) * gain * 2 sigmoid(gate), in units of the values' deviation from their mean."""

    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.empty(heads, size))
        self.gain = nn.Parameter(torch.empty(heads, size))

    def starting_values(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {"constant": torch.zeros(self.constant.shape), "gain": torch.full(self.gain.shape, 0.1)}

    def forward(self, read: Tensor, gate: Tensor) -> Tensor:
        normalised = F.rms_norm(read, read.shape[-1:], None, READ_EPSILON)
        return self.constant + normalised * self.gain * (2 * gate.sigmoid())[..., None]
