"""Starts a head-wise memory in closed form, from the part of the teacher's attention that falls beyond the window."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model import HybridGDNConfig
from ...model.cache.memory import LayerMemory
from ...model.checkpoint.files import Report
from ...model.layers.headwise import HeadwiseMemory
from ...model.ops.attention.reference import Heads, attention_scores
from ...model.ops.layout import TokenLayout
from ...model.ops.sliding.reference import DECAY, FAR, WRITE, log_departed
from ...teachers.capture import Capture
from ...training.rates import rms
from ...training.stepping import autocast
from . import taylor
from .projections import least_squares

_QUERIES_AT_ONCE = 256
# The read starts as a poor guess, so it gets less than the share of the softmax that it stands for.
_FAR_HANDICAP = 1.0
# As shares of a head's value RMS.
_USUAL_GAIN, _GAIN_RANGE = 0.25, (0.05, 1.0)
_WRITE_RANGE = (0.01, 0.5)


@dataclass(frozen=True)
class FarAttention:
    """The teacher's attention to the tokens that have left the window, for the queries that have any.

    Attributes:
        log_mass: [B, T, H], the log of the sum of those tokens' exponentiated scores.
        near_log_mass: The same for the window and the sinks.
        context: [B, T, H, D], their values, averaged by their weights.
        distance: [H], how long ago they left, on average.
        entropy: [H], the mean entropy of their weights.
    """

    log_mass: Tensor
    near_log_mass: Tensor
    context: Tensor
    distance: Tensor
    entropy: Tensor

    @property
    def share(self) -> Tensor:
        """[B, T, H], their share of the whole softmax."""
        return (self.log_mass - self.near_log_mass).sigmoid()


def far_attention(heads: Heads, window: int, sinks: int) -> FarAttention:
    """The two means count each query by its `share`, since one that looks only nearby says nothing about the rest."""
    count, length = heads.query.shape[1:3]
    values = heads.value.float().repeat_interleave(count // heads.value.shape[1], 1)
    positions = torch.arange(length, device=values.device)
    parts = []
    for start in range(window + sinks, length, _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        scores = attention_scores(heads, queries)
        age = positions[queries, None] - positions[: queries.stop] - window
        far = (age >= 0) & (positions[: queries.stop] >= sinks)
        far_scores = scores.masked_fill(~far, -torch.inf)
        weights = far_scores.softmax(-1)
        near_log_mass = scores.masked_fill(far, -torch.inf).logsumexp(-1)
        summaries = (
            far_scores.logsumexp(-1),
            near_log_mass,
            (weights * age).sum(-1),
            torch.special.entr(weights).sum(-1),
        )
        parts.append((*summaries, weights @ values[:, :, : queries.stop]))
    log_mass, near_log_mass, age, entropy, context = (
        torch.cat(each, 2).transpose(1, 2) for each in zip(*parts, strict=True)
    )
    weight = F.logsigmoid(log_mass - near_log_mass).flatten(0, 1).softmax(0).view_as(log_mass)
    distance = (weight * age).sum((0, 1)).clamp_min(0.5)
    return FarAttention(log_mass, near_log_mass, context, distance, (weight * entropy).sum((0, 1)))


def _neutral(config: HybridGDNConfig, layer: Capture) -> HeadwiseMemory:
    """Identity maps, gates that ignore the input, and half-lives spread from 23 to 460 tokens."""
    memory = HeadwiseMemory(config, layer.index, kept=()).float().eval().requires_grad_(False)
    module: Any
    for module in memory.children():
        module.load_state_dict(module.starting_values(torch.Generator()))
    memory.decay_bias.A_log.zero_()
    memory.decay_bias.dt_bias.copy_(torch.linspace(-6.5, -3.5, memory.heads))
    return memory.to(layer.device)


def _fit_far_score(memory: HeadwiseMemory, x: Tensor, far: FarAttention) -> None:
    """Regress the teacher's log-mass on the input and on the log of the count of tokens that have left."""
    x = x[:, -far.log_mass.shape[1] :]
    departed = log_departed(torch.arange(1, x.shape[1] + 1, device=x.device))[None, :, None].expand(len(x), -1, -1)
    # At size 1, so that the ridge weighs on the input and on the count alike.
    size = rms(x).clamp_min(1e-12)
    inputs = torch.cat([x / size, departed], -1)
    fit = least_squares(inputs - inputs.mean((0, 1)), far.log_mass, 1e-2)
    memory.gates.weight[:, FAR] = fit[:, :-1] / size
    memory.far_bias.growth.copy_(fit[:, -1])
    memory.far_bias.bias.copy_((far.log_mass - inputs @ fit.T).mean((0, 1)) - _FAR_HANDICAP)


def _aim_queries_at_keys(memory: HeadwiseMemory, unrotated: Heads) -> None:
    """Map the mean query onto the mean key, so that the read starts near the mean of the values.

    That mean is the first term of the softmax's Taylor series. Left alone, a query's dot product with the keys can
    have any offset, which the softmax ignores and a linear read does not.
    """
    queries = unrotated.query[:, :, memory.sinks :].float()
    mean_query = queries.mean((0, 2))
    mean_key = unrotated.key[:, :, memory.sinks :].float().mean((0, 2)).repeat_interleave(memory.groups, 0)
    direction = F.normalize(mean_key, dim=-1)
    size = queries.norm(dim=-1).mean((0, 2))[:, None]
    missing = (size - (mean_query * direction).sum(-1, keepdim=True)) * direction
    # A small mean is no reliable constant, and is not blown up into one.
    constant = mean_query / mean_query.square().sum(-1, keepdim=True).maximum(size.square() / 4).clamp_min(1e-12)
    memory.q_map.weight.add_(missing[:, :, None] * constant[:, None, :])


def _fitted_gain(memory: HeadwiseMemory, layer: Capture, x: Tensor, heads: Heads, far: FarAttention) -> Tensor:
    """[H]: the least-squares factor from the normalised read to what the teacher fetched."""
    gates = memory.gates(x)
    rope = layer.positions["position_embeddings"]
    with autocast(heads.value):
        branches = memory.branches(
            gates[..., DECAY], gates[..., WRITE], heads, rope, TokenLayout(), LayerMemory(None, 0)
        )
    read = F.rms_norm(branches.read[:, -far.context.shape[1] :].float(), (memory.head_dim,), eps=1e-12)
    weight = far.share.square()
    return (weight * (read * far.context).mean(-1)).sum((0, 1)) / weight.sum((0, 1)).clamp_min(1e-20)


def start_memory(config: HybridGDNConfig, layer: Capture, init: str, x: Tensor) -> tuple[HeadwiseMemory, Report]:
    """The fp32 memory, for all of a layer's heads, that `init` starts from; and what was measured for each head."""
    memory = _neutral(config, layer)
    heads = layer.block.tap(x.to(layer.inputs.dtype))
    far = far_attention(heads, memory.window, memory.sinks)
    values = heads.value[:, :, memory.sinks :].float()
    value_rms = values.square().mean((0, 2, 3)).sqrt().clamp_min(1e-12).repeat_interleave(memory.groups)
    # A head that spreads its weight over n tokens should write each with 1/n, so that the state averages them.
    write_target = (-far.entropy).exp().clamp(*_WRITE_RANGE)

    if init in taylor.INITS:
        memory.decay_bias.dt_bias.copy_(taylor.half_life_to_dt_bias(far.distance))
        memory.write_bias.bias.copy_(write_target.logit())
        _fit_far_score(memory, x, far)
        _aim_queries_at_keys(memory, layer.block.tap(x.to(layer.inputs.dtype), rotated=False))
        scale = _fitted_gain(memory, layer, x, heads, far) / value_rms
        scale = scale.abs().clamp(*_GAIN_RANGE).copysign(scale)
    else:
        memory.far_bias.bias.copy_(far.near_log_mass.mean((0, 1)) - 2 * _FAR_HANDICAP)
        scale = torch.full_like(value_rms, _USUAL_GAIN * taylor.GATE_FACTOR.get(init, 1.0))
    memory.norm.weight.mul_((scale * value_rms)[:, None])
    return memory, {
        "distance": far.distance.tolist(),
        "entropy": far.entropy.tolist(),
        "write_target": write_target.tolist(),
        "value_scale": scale.tolist(),
        "far_share": far.share.mean((0, 1)).tolist(),
    }


def without_heads(memory: HeadwiseMemory, kept: list[int]) -> HeadwiseMemory:
    """A memory for all of a layer's heads, less the part for the key-value heads `kept`."""
    with torch.device("meta"):
        smaller = HeadwiseMemory(memory.config, memory.layer_idx, kept)
    weights = {name: tensor[smaller.query_heads] for name, tensor in memory.state_dict().items()}
    smaller.load_state_dict(weights, assign=True)
    return smaller.eval().requires_grad_(False)
