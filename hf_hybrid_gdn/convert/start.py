"""Builds a GDN layer from one of the teacher's attention layers, up to the point where alignment takes over."""

import math
from typing import Any

import torch
from torch import Tensor

from ..model import HybridGDNConfig
from ..model.gated_delta_net import GatedDeltaNet
from ..model.layout import TokenLayout
from ..model.memory import LayerMemory
from ..model.modeling_hybrid_gdn import make_mixer
from ..model.window import WindowedGatedDeltaNet
from . import taylor
from .capture import Capture
from .statistics import head_statistics

Mixer = GatedDeltaNet | WindowedGatedDeltaNet
STATISTICS_TOKENS = 4096
_GATE_FACTOR = {"zero_gate": 0.0, "small_gate": 0.02}
_FAR_HANDICAP = 2.0


def least_squares(x: Tensor, y: Tensor, ridge: float) -> Tensor:
    """The W for which W x is nearest to y. `ridge` is relative to the size of `x`."""
    x, y = x.flatten(0, -2).double(), y.flatten(0, -2).double()
    moments = x.T @ x
    moments.diagonal().add_(ridge * moments.diagonal().mean() + 1e-30)
    return torch.linalg.solve(moments, x.T @ y).T.float()


def folded_projection(attention: Any, name: str, x: Tensor) -> Tensor:
    """One matrix that stands for the teacher's q, k or v projection with its bias and its norm, on inputs like `x`."""
    linear, norm = getattr(attention, f"{name}_proj"), getattr(attention, f"{name}_norm", None)
    weight = linear.weight.float()
    if linear.bias is not None:
        # Some direction of the input is nearly constant, and can carry the bias.
        weight = weight + linear.bias.float()[:, None] * least_squares(x, torch.ones_like(x[..., :1]), 1e-4)
    if norm is None:
        return weight
    typical = (x @ weight.T).unflatten(-1, (-1, attention.head_dim)).square().mean((0, 1, 3))
    gain = norm.weight.float() * (typical[:, None] + norm.variance_epsilon).rsqrt()
    return weight * gain.view(-1, 1)


def per_query_head(weight: Tensor, mixer: Mixer) -> Tensor:
    """Repeat the rows of each key or value head for every query head that shares it."""
    heads = weight.unflatten(0, (-1, mixer.head_dim))
    return heads.repeat_interleave(mixer.heads // len(heads), 0).flatten(0, 1)


def _default_weights(mixer: Mixer, deviation: float, generator: torch.Generator) -> dict[str, Tensor]:
    weights = {"norm.weight": torch.ones(mixer.head_dim)}
    module: Any
    for name, module in mixer.named_children():
        if hasattr(module, "starting_values"):
            weights |= {f"{name}.{key}": value for key, value in module.starting_values(generator).items()}
        elif name in ("a_proj", "b_proj", "g_proj"):
            weights[f"{name}.weight"] = deviation * torch.randn(module.weight.shape, generator=generator)
        elif name == "far_proj":
            weights |= {f"{name}.{key}": torch.zeros(value.shape) for key, value in module.named_parameters()}
    return weights


def _copy(
    config: HybridGDNConfig, layer: Capture, x: Tensor, unit: float, fold: bool, generator: torch.Generator
) -> Mixer:
    with torch.device("meta"):
        mixer = make_mixer(config, layer.index)
    attention: Any = layer.block.self_attn
    weights = _default_weights(mixer, 0.02 * unit, generator)
    if isinstance(mixer, WindowedGatedDeltaNet):
        weights |= attention.state_dict()
    else:
        weights["o_proj.weight"] = attention.o_proj.weight
        for name in "qkv":
            weight = folded_projection(attention, name, x) if fold else getattr(attention, f"{name}_proj").weight
            weights[f"{name}_proj.weight"] = per_query_head(weight, mixer)
    weights = {name: value.to(x.device, torch.float32, copy=True).contiguous() for name, value in weights.items()}
    mixer.load_state_dict(weights, assign=True)
    return mixer.requires_grad_(False)


def _score_the_far_past_low(mixer: WindowedGatedDeltaNet, x: Tensor, rope: tuple[Tensor, Tensor]) -> None:
    """Start the state's score a little below the window's, so that the layer begins close to the window alone."""
    _, _, log_mass = mixer.branches(x, rope, TokenLayout(), LayerMemory(None, 0))
    x, log_mass = (tensor[:, mixer.window + mixer.sinks :] for tensor in (x, log_mass))
    if log_mass.numel():
        mixer.far_proj.weight.copy_(least_squares(x - x.mean((0, 1)), log_mass, 1e-2))
        mixer.far_proj.bias.copy_((log_mass - mixer.far_proj(x)).mean((0, 1)) - _FAR_HANDICAP)


def start_layer(
    config: HybridGDNConfig, layer: Capture, init: str, paper: bool, generator: torch.Generator
) -> tuple[Mixer, dict[str, Any]]:
    """The fp32 layer that `init` starts from, and what was measured for each head."""
    x = layer.sample(STATISTICS_TOKENS)
    # The paper's sizes for the gates assume inputs of size 1.
    unit = 1.0 if paper else 1 / max(float(taylor.rms(x)), 1e-12)
    mixer = _copy(config, layer, x, unit, not paper, generator)
    heads = head_statistics(layer.block.self_attn, x.to(layer.inputs.dtype), layer.rope, layer.span)
    write_target, scale = taylor.entropy_to_write_target(heads.entropy), torch.ones_like(heads.entropy)

    if init in ("taylor", "taylor_only"):
        mixer.decay_bias.A_log.zero_()
        mixer.decay_bias.dt_bias.copy_(taylor.half_life_to_dt_bias(heads.distance))
        mixer.b_proj.weight.copy_(unit * taylor.rescale_write_rows(mixer.b_proj.weight, write_target))
        if isinstance(mixer, GatedDeltaNet):  # a window shares W_v, which must stay the teacher's
            read = mixer.read(x, TokenLayout(), LayerMemory(None, 0)) * math.sqrt(mixer.head_dim)
            scale = taylor.value_scale(heads.context, read)
            mixer.v_proj.weight.mul_(scale.repeat_interleave(mixer.head_dim)[:, None])
        values = per_query_head(mixer.v_proj.weight, mixer)
        mixer.g_proj.weight.copy_(taylor.output_gate_scale(heads.context, x @ values.T) * values)
    mixer.g_proj.weight.mul_(_GATE_FACTOR.get(init, 1.0))
    if isinstance(mixer, WindowedGatedDeltaNet):
        _score_the_far_past_low(mixer, x, layer.rope)

    return mixer, {
        "distance": heads.distance.tolist(),
        "entropy": heads.entropy.tolist(),
        "half_life": half_lives(mixer, x.new_zeros(1, 1, x.shape[-1])),
        "write_target": write_target.tolist(),
        "value_scale": scale.tolist(),
    }


def half_lives(mixer: Mixer, x: Tensor) -> list[float]:
    """Per head, the tokens in which the state halves at its mean decay on inputs `x`."""
    return taylor.log_decay_to_half_life(mixer.decay_bias(mixer.a_proj(x)).mean((0, 1))).tolist()
