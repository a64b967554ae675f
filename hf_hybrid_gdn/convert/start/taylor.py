"""The closed-form rules of Taylor-Calibrate's first phase (Zhou et al., arXiv 2606.16429)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.layers.modules import inverse_softplus
from ...training.rates import rms

# The values of `init` that apply these rules, and those that scale the output gate instead.
INITS = ("taylor", "taylor_only")
GATE_FACTOR = {"zero_gate": 0.0, "small_gate": 0.02}


def half_life_to_dt_bias(half_life: Tensor) -> Tensor:
    """The bias at which, with A_log = 0 and no input, the state halves in `half_life` tokens."""
    return inverse_softplus((math.log(2) / half_life).clamp(0.001, 5))


def log_decay_to_half_life(g: Tensor) -> Tensor:
    return math.log(2) / (-g).clamp_min(1e-9)


def entropy_to_write_target(entropy: Tensor) -> Tensor:
    """0.7 for a layer's sharpest head, down to 0.3 for its most diffuse."""
    concentration = (entropy.max() - entropy) / (entropy.max() - entropy.min()).clamp_min(0.001)
    return 0.3 + 0.4 * concentration


def rescale_write_rows(weight: Tensor, target: Tensor) -> Tensor:
    """Scale each row of W_b, with sign, to a mean absolute value of logit(target) / sqrt(hidden size)."""
    wanted = torch.logit(target) / math.sqrt(weight.shape[1])
    return weight * (wanted / weight.abs().mean(1).clamp_min(1e-12))[:, None]


def value_scale(context: Tensor, read: Tensor) -> Tensor:
    """Per head, the least-squares factor from the recurrence's `read` to the teacher's `context`, both [B, T, H, D]."""
    return ((context * read).sum((0, 1, 3)) / read.square().sum((0, 1, 3)).clamp_min(1e-20)).clamp(0.1, 10)


def output_gate_scale(context: Tensor, values: Tensor) -> Tensor:
    """The alpha of W_g = alpha W_v, where `values` is W_v x."""
    return 0.01 * rms(context) / rms(F.silu(values)).clamp_min(1e-12)
