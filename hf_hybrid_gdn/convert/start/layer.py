"""Builds a GDN layer from one of the teacher's attention layers, up to the point where alignment takes over."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...model import HybridGDNConfig
from ...model.attention import output_projection
from ...model.blocks import make_mixer
from ...model.gated_delta_net import GatedDeltaNet
from ...model.headwise import HeadwiseMemory
from ...model.layout import TokenLayout
from ...model.memory import LayerMemory
from ...model.mixer import Role
from ...model.sliding_ops import DECAY
from ...model.window import WindowedGatedDeltaNet
from ...teachers.capture import Capture
from ...teachers.wrapping import placed
from ...training.rates import rms
from . import taylor
from .memory import start_memory
from .projections import folded_projections, least_squares, plain_projections
from .statistics import head_statistics

Mixer: TypeAlias = GatedDeltaNet | WindowedGatedDeltaNet | HeadwiseMemory
STATISTICS_TOKENS = 4096
_GATE_DEVIATION = 0.02
_FAR_HANDICAP = 2.0


def empty_mixer(config: HybridGDNConfig, index: int, attention: nn.Module) -> Mixer:
    """A frozen GDN layer without values, to take the place of `attention`, or a memory for all its heads."""
    with torch.device("meta"):
        mixer: Mixer
        if config.kept_heads is None:
            mixer = make_mixer(config, index, placed(attention, torch.device("meta"), torch.float32))
        else:
            mixer = HeadwiseMemory(config, index, kept=())
    return mixer.eval().requires_grad_(False)


def per_query_head(weight: Tensor, mixer: Mixer) -> Tensor:
    """Repeat the rows of each key or value head for every query head that shares it."""
    heads = weight.unflatten(0, (-1, mixer.head_dim))
    return heads.repeat_interleave(mixer.heads // len(heads), 0).flatten(0, 1)


def _default_weights(mixer: Mixer, deviation: float, generator: torch.Generator) -> dict[str, Tensor]:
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


def _copied(
    config: HybridGDNConfig, layer: Capture, projections: list[Tensor], unit: float, generator: torch.Generator
) -> Any:
    attention = layer.block.module.self_attn
    mixer = empty_mixer(config, layer.index, attention)
    weights = _default_weights(mixer, _GATE_DEVIATION * unit, generator)
    if isinstance(mixer, WindowedGatedDeltaNet):
        weights |= attention.state_dict()
    else:
        weights["o_proj.weight"] = output_projection(attention).weight
        for name, weight in zip("qkv", projections, strict=True):
            weights[f"{name}_proj.weight"] = per_query_head(weight, mixer)
    weights = {name: value.to(layer.device, torch.float32, copy=True).contiguous() for name, value in weights.items()}
    mixer.load_state_dict(weights, assign=True)
    return mixer


def _score_the_far_past_low(mixer: WindowedGatedDeltaNet, layer: Capture, x: Tensor) -> None:
    """Start the state's score a little below the window's, so that the layer begins close to the window alone."""
    heads = layer.block.tap(x.to(layer.inputs.dtype))
    rope = layer.positions["position_embeddings"]
    with torch.autocast(x.device.type, layer.inputs.dtype, enabled=layer.inputs.dtype != x.dtype):
        branches = mixer.branches(mixer.a_proj(x), mixer.b_proj(x), heads, rope, TokenLayout(), LayerMemory(None, 0))
    beyond = slice(mixer.window + mixer.sinks, None)
    x, log_mass = x[:, beyond], branches.log_mass[:, beyond]
    if log_mass.numel():
        mixer.far_proj.weight.copy_(least_squares(x - x.mean((0, 1)), log_mass, 1e-2))
        mixer.far_proj.bias.copy_((log_mass - mixer.far_proj(x)).mean((0, 1)) - _FAR_HANDICAP)


def _start_replacement(
    config: HybridGDNConfig, layer: Capture, init: str, x: Tensor, paper: bool, generator: torch.Generator
) -> tuple[Mixer, dict[str, Any]]:
    # The paper's sizes for the gates assume inputs of size 1.
    unit = 1.0 if paper else 1 / max(float(rms(x)), 1e-12)
    projections = (plain_projections if paper or config.window else folded_projections)(layer.block, x)
    mixer = _copied(config, layer, projections, unit, generator)
    heads = head_statistics(layer.block.tap(x.to(layer.inputs.dtype)), layer.block.span)
    write_target = taylor.entropy_to_write_target(heads.entropy)
    value_scale = torch.ones_like(heads.entropy)

    if init in taylor.INITS:
        mixer.decay_bias.A_log.zero_()
        mixer.decay_bias.dt_bias.copy_(taylor.half_life_to_dt_bias(heads.distance))
        mixer.b_proj.weight.copy_(unit * taylor.rescale_write_rows(mixer.b_proj.weight, write_target))
        values = per_query_head(projections[2], mixer)
        if isinstance(mixer, GatedDeltaNet):  # a window shares W_v, which must stay the teacher's
            read = mixer.read(x, TokenLayout(), LayerMemory(None, 0)) * math.sqrt(mixer.head_dim)
            value_scale = taylor.value_scale(heads.context, read)
            values = mixer.v_proj.weight.mul_(value_scale.repeat_interleave(mixer.head_dim)[:, None])
        mixer.g_proj.weight.copy_(taylor.output_gate_scale(heads.context, x @ values.T) * values)
    mixer.g_proj.weight.mul_(taylor.GATE_FACTOR.get(init, 1.0))
    if isinstance(mixer, WindowedGatedDeltaNet):
        _score_the_far_past_low(mixer, layer, x)

    return mixer, {
        "distance": heads.distance.tolist(),
        "entropy": heads.entropy.tolist(),
        "write_target": write_target.tolist(),
        "value_scale": value_scale.tolist(),
    }


def start_layer(
    config: HybridGDNConfig, layer: Capture, init: str, paper: bool, generator: torch.Generator
) -> tuple[Mixer, dict[str, Any]]:
    """The fp32 layer that `init` starts from, and what was measured for each head."""
    mixer: Mixer
    if config.kept_heads is None:
        x = layer.sample(STATISTICS_TOKENS)
        mixer, measured = _start_replacement(config, layer, init, x, paper, generator)
    else:
        # The regression for the far score needs several times as many tokens as the input has channels.
        x = layer.sample(max(STATISTICS_TOKENS, 4 * config.hidden_size))
        mixer, measured = start_memory(config, layer, init, x)
    return mixer, measured | {"half_life": half_lives(mixer, x.new_zeros(1, 1, x.shape[-1]))}


def half_lives(mixer: Mixer, x: Tensor) -> list[float]:
    """Per head, the tokens in which the state halves at its mean decay on inputs `x`."""
    a = mixer.gates(x)[..., DECAY] if isinstance(mixer, HeadwiseMemory) else mixer.a_proj(x)
    return taylor.log_decay_to_half_life(mixer.decay_bias(a).mean((0, 1))).tolist()
