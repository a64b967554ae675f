"""Builds a pure GDN layer from one of the teacher's attention layers, up to the point where alignment takes over."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.cache.memory import LayerMemory
from ...model.checkpoint.files import Report
from ...model.layers.adoption import output_projection
from ...model.layers.gated_delta_net import GatedDeltaNet
from ...model.layers.mixer import Role
from ...model.ops.layout import TokenLayout
from ...teachers.capture import Capture
from ...training.rates import rms
from . import taylor
from .projections import constant_direction, copied_projections, folded_projections
from .statistics import head_statistics

_GATE_DEVIATION = 0.02
_LINEAR_RANGE = 0.1
_OPEN_GATE = 4.0


def _load_copy(
    mixer: GatedDeltaNet, layer: Capture, projections: list[Tensor], unit: float, generator: torch.Generator
) -> None:
    """Fill an empty mixer with fp32 copies of the teacher's `projections`, and with random gates of size `unit`."""
    weights = {"o_proj.weight": output_projection(layer.block.module.self_attn).weight.detach()}
    for name, weight in zip("qkv", projections, strict=True):
        # A key or value head's rows are repeated for every query head that shares it.
        heads = weight.unflatten(0, (-1, mixer.head_dim))
        weights[f"{name}_proj.weight"] = heads.repeat_interleave(mixer.heads // len(heads), 0).flatten(0, 1)
    module: Any
    for name, module in mixer.named_children():
        if hasattr(module, "starting_values"):
            weights |= {f"{name}.{key}": value for key, value in module.starting_values(generator).items()}
        elif mixer.roles[f"{name}.weight"] is Role.GATE:
            weights[f"{name}.weight"] = _GATE_DEVIATION * unit * torch.randn(module.weight.shape, generator=generator)
    weights = {name: value.to(layer.device, torch.float32, copy=True).contiguous() for name, value in weights.items()}
    mixer.load_state_dict(weights, assign=True)


def start_layer(mixer: GatedDeltaNet, layer: Capture, init: str, paper: bool, generator: torch.Generator) -> Report:
    """Give an empty mixer the values that `init` starts from. Returns what was measured for each head."""
    x = layer.sample()
    # The paper's sizes for the gates assume inputs of size 1.
    unit = 1.0 if paper else 1 / max(float(rms(x)), 1e-12)
    _load_copy(mixer, layer, (copied_projections if paper else folded_projections)(layer.block, x), unit, generator)
    heads = head_statistics(layer.block.tap(x.to(layer.inputs.dtype)))
    write_target = taylor.entropy_to_write_target(heads.entropy)
    value_scale = torch.ones_like(heads.entropy)

    if init in taylor.INITS:
        mixer.decay_bias.A_log.zero_()
        mixer.decay_bias.dt_bias.copy_(taylor.half_life_to_dt_bias(heads.distance))
        mixer.b_proj.weight.copy_(unit * taylor.rescale_write_rows(mixer.b_proj.weight, write_target))
        read = mixer.read(x, TokenLayout(), LayerMemory(None, 0)) * math.sqrt(mixer.head_dim)
        value_scale = taylor.value_scale(heads.context, read)
        values = mixer.v_proj.weight.mul_(value_scale.repeat_interleave(mixer.head_dim)[:, None])
        mixer.g_proj.weight.copy_(taylor.output_gate_scale(heads.context, x @ values.T) * values)
    mixer.g_proj.weight.mul_(taylor.GATE_FACTOR.get(init, 1.0))
    return {
        "distance": heads.distance.tolist(),
        "entropy": heads.entropy.tolist(),
        "write_target": write_target.tolist(),
        "value_scale": value_scale.tolist(),
        "half_life": taylor.log_decay_to_half_life(mixer.decay_bias(x.new_zeros(mixer.heads))).tolist(),
    }


def condition_layer(mixer: GatedDeltaNet, layer: Capture) -> None:
    """Open the output gate, make SiLU nearly linear, and fit the output's size. The other gates stay as they are."""
    x = layer.sample()
    mixer.g_proj.weight.add_(_OPEN_GATE * constant_direction(x))
    # Each of the three is normalised further on, so its size only decides how much SiLU bends it.
    for projection in (mixer.q_proj, mixer.k_proj, mixer.v_proj):
        projection.weight.mul_(_LINEAR_RANGE / rms(projection(x)).clamp_min(1e-12))
    output = mixer(x)
    target = layer.outputs[layer.held_out :][: len(x)].to(x.device).float()
    likeness = F.cosine_similarity(output.flatten(), target.flatten(), dim=0).clamp_min(0.1)
    mixer.norm.weight.mul_(likeness * rms(target) / rms(output).clamp_min(1e-12))
