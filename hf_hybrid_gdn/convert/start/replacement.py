"""Starts a mixer that replaces all of an attention module, up to the point where alignment takes over."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...model.checkpoint.files import Report
from ...model.layers.mixer import ProjectedGates, Role
from ...training.rates import rms
from . import taylor
from .projections import constant_direction
from .statistics import HeadStatistics

_GATE_DEVIATION = 0.02
OPEN_GATE = 4.0


def per_query_head(weight: Tensor, mixer: ProjectedGates) -> Tensor:
    """Repeat the rows of each key or value head for every query head that shares it."""
    heads = weight.unflatten(0, (-1, mixer.head_dim))
    return heads.repeat_interleave(mixer.heads // len(heads), 0).flatten(0, 1)


def _default_weights(mixer: ProjectedGates, deviation: float, generator: torch.Generator) -> dict[str, Tensor]:
    """Values for all that the teacher has no counterpart of."""
    weights: dict[str, Tensor] = {}
    module: Any
    for name, module in mixer.named_children():
        if hasattr(module, "starting_values"):
            weights |= {f"{name}.{key}": value for key, value in module.starting_values(generator).items()}
        elif name == "far_proj":
            weights |= {f"{name}.{key}": torch.zeros(value.shape) for key, value in module.named_parameters()}
        elif mixer.roles.get(f"{name}.weight") is Role.GATE:
            weights[f"{name}.weight"] = deviation * torch.randn(module.weight.shape, generator=generator)
    return weights


def load_copy(mixer: ProjectedGates, copied: Mapping[str, Tensor], unit: float, generator: torch.Generator) -> None:
    """Fill an empty mixer with fp32 copies of the teacher's tensors, and with random gates of size `unit`."""
    device = next(iter(copied.values())).device
    weights = _default_weights(mixer, _GATE_DEVIATION * unit, generator) | dict(copied)
    weights = {name: value.to(device, torch.float32, copy=True).contiguous() for name, value in weights.items()}
    mixer.load_state_dict(weights, assign=True)


def gate_unit(x: Tensor, paper: bool) -> float:
    """The factor on the paper's sizes for the gates, which assume inputs of size 1."""
    return 1.0 if paper else 1 / max(float(rms(x)), 1e-12)


def start_gates(mixer: ProjectedGates, heads: HeadStatistics, unit: float) -> None:
    """Phase 1's decay and write gate."""
    mixer.decay_bias.A_log.zero_()
    mixer.decay_bias.dt_bias.copy_(taylor.half_life_to_dt_bias(heads.distance))
    write_target = taylor.entropy_to_write_target(heads.entropy)
    mixer.b_proj.weight.copy_(unit * taylor.rescale_write_rows(mixer.b_proj.weight, write_target))


def head_report(heads: HeadStatistics, value_scale: Tensor) -> Report:
    return {
        "distance": heads.distance.tolist(),
        "entropy": heads.entropy.tolist(),
        "write_target": taylor.entropy_to_write_target(heads.entropy).tolist(),
        "value_scale": value_scale.tolist(),
    }


def open_output_gate(mixer: ProjectedGates, x: Tensor) -> None:
    """Phase 1 leaves it nearly closed, and opening it would take much of a short run."""
    mixer.g_proj.weight.add_(OPEN_GATE * constant_direction(x))
