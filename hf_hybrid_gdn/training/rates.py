"""How fast each of a GDN layer's parameters is trained. It follows from the role that the layer declares for it."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from ..model.layers.mixer import Mixer, Role

# An Adam step moves every weight of a row at once, so its effect grows with the row's width.
_REFERENCE_WIDTH = 576
# The share of the gate rate for parameters that have one number to a head or a channel.
_SMALL_PARAMETERS = 0.5
# The same for a slope in the log of the length, whose errors grow beyond the lengths that were trained on.
_GROWTH = 0.15


def rms(x: Tensor) -> Tensor:
    return x.detach().float().square().mean().sqrt()


def narrowing(width: int) -> float:
    return min(math.sqrt(_REFERENCE_WIDTH / width), 1.0)


def paper_rates(mixer: Mixer, projection_rate: float, gate_rate: float) -> dict[str, float]:
    """Absolute rates. The output projection, the norms and the convolution stay frozen."""
    rates = {Role.INPUT_PROJECTION: projection_rate} | dict.fromkeys(
        (Role.GATE, Role.GATE_BIAS, Role.HEAD_MAP, Role.STANDARD_MATRIX), gate_rate
    )
    return {name: rates[mixer.roles[name]] for name, _ in mixer.named_parameters() if mixer.roles[name] in rates}


def relative_rates(
    mixer: Mixer,
    x: Tensor,
    projection_rate: float,
    gate_rate: float,
    weights: Mapping[str, Tensor] | None = None,
) -> dict[str, float]:
    """Rates in proportion to each tensor's scale on inputs like `x`, so that rescaling a teacher changes nothing.

    `weights` are the mixer's parameters by their original names, if an adapter has renamed them.
    """
    width = x.shape[-1]
    # The size of the weights that turn the input into outputs of size 1.
    unit = narrowing(width) / max(float(rms(x)) * math.sqrt(width), 1e-12)
    shared = projection_rate * mixer.projection_freedom
    small = gate_rate * _SMALL_PARAMETERS

    def rate(role: Role, weight: Tensor) -> float:
        match role:
            case Role.INPUT_PROJECTION:
                return shared * unit * float(rms(F.linear(x, weight.detach().to(x.dtype))))
            case Role.OUTPUT_PROJECTION | Role.TEACHER_VECTOR:
                return shared * narrowing(width) * float(rms(weight))
            case Role.GATE:
                return gate_rate * unit
            case Role.GATE_BIAS | Role.CONVOLUTION:
                return small
            case Role.GROWTH:
                return _GROWTH * gate_rate
            case Role.GAIN:
                return 0.5 * small * float(rms(weight))
            case Role.STANDARD_MATRIX:
                return gate_rate / math.sqrt(weight.shape[-2])
            case Role.STANDARD_VECTOR:
                return 0.1 * gate_rate
            case Role.HEAD_MAP:
                return 2 * projection_rate / math.sqrt(mixer.head_dim)

    named = dict(mixer.named_parameters()) if weights is None else weights
    return {name: rate(mixer.roles[name], weight) for name, weight in named.items()}


def by_parameter(mixer: nn.Module, rates: dict[str, float], factor: float = 1.0) -> dict[nn.Parameter, float]:
    return {mixer.get_parameter(name): factor * rate for name, rate in rates.items()}
