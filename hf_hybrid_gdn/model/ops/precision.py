"""The precision that states, gates and sums are computed in."""

import torch
from torch import Tensor


def upcast(x: Tensor) -> Tensor:
    """`x` in fp32, or left in fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
