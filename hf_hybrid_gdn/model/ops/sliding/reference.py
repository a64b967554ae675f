"""A layer's window and memory as functions of plain tensors, for a model and a serving engine alike.

This file defines the arguments and gives the PyTorch reference. `step_kernel` and `prefill_kernels`
have the same two functions in Triton. None of them has a backward pass.

N is the count of tokens, of all sequences together, and D the size of a head. KV counts the layer's converted
key-value heads, G the query heads of each, and H is KV * G.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.reference import MASKED, soft_capped
from ..gated_delta_rule.reference import unit_length
from ..precision import upcast
from ..rotation import partners
from .ring import Ring

GATES = DECAY, WRITE, FAR, OUTPUT = range(4)
# The count of departed tokens at which the far score has no term for it.
TYPICAL_COUNT = 1024


class Settings(NamedTuple):
    """What is the same for every call of a layer. A kernel is compiled for each distinct value.

    Attributes:
        reach: The distance between the channels that RoPE pairs; None without RoPE.
        scaling, softcap: The teacher's factor on the scores, and its bound on them.
        epsilon: That of the read's norm.
        far_limit: As in the configuration.
    """

    head_dim: int
    groups: int
    window: int
    sinks: int
    reach: int | None
    scaling: float
    softcap: float | None
    epsilon: float
    far_limit: int | None


class Tokens(NamedTuple):
    """One call's inputs. All are contiguous, except that the first three may have any stride from token to token.

    Attributes:
        query, key, value: [N, heads, D], rotated, with the layer's kept heads among them.
        gates: [N, H, 4], in the order of `GATES`, before their biases.
        channel_gates: [N, H, D]. If given, the read is scaled by their SiLU, and the `OUTPUT` gate is ignored.
        unrotation: [N, 2, D], as `rotation.unrotation` gives; None without RoPE.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    gates: Tensor
    channel_gates: Tensor | None
    unrotation: Tensor | None

    def select(self, index: Tensor | slice) -> "Tokens":
        selected: list[Any] = [None if tensor is None else tensor[index] for tensor in self]
        return Tokens(*selected)


class Weights(NamedTuple):
    """A layer's parameters, all contiguous. Those that are not described are [H], and zero if they are None.

    Attributes:
        heads: [KV], the index of each converted head among those of `Tokens.key`.
        q_map, k_map, v_map: [H, D, D].
        gain: [H, D], the weight of the read's norm, or [D] with `Tokens.channel_gates`.
    """

    heads: Tensor
    q_map: Tensor
    k_map: Tensor
    v_map: Tensor
    gain: Tensor
    A_log: Tensor
    dt_bias: Tensor
    write_bias: Tensor | None = None
    far_bias: Tensor | None = None
    growth: Tensor | None = None
    output_bias: Tensor | None = None


class Pools(NamedTuple):
    """What is remembered. Each slot is contiguous, serves one key-value head of one sequence, and changes in place.

    Attributes:
        rings: [slots, places, entry width], as `ring` describes.
        states: [slots, G, D, D], in fp32.
        slots: [sequences, KV]. A negative one marks a sequence to skip. A slot needs no clearing: nothing is read
            from it that its present sequence did not write. None means 0, 1, 2 and so on, which start as zeros.
    """

    rings: Tensor
    states: Tensor
    slots: Tensor | None = None


def log_departed(count: Tensor) -> Tensor:
    """What the far score grows with: the log of how many tokens have left the window, relative to a typical count."""
    return (count.clamp_min(1) / TYPICAL_COUNT).log()


def _biased(gate: Tensor, bias: Tensor | None) -> Tensor:
    return gate if bias is None else gate + bias


def _unrotated(states: Tensor, tokens: Tokens, settings: Settings) -> Tensor:
    if tokens.unrotation is None or settings.reach is None:
        return states
    own, other = tokens.unrotation[:, None].unbind(2)
    return states * own + states[..., partners(settings.head_dim, settings.reach, states.device)] * other


def _attend_to_ring(query: Tensor, rings: Tensor, visible: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The output [N, H, D] and the log-mass [N, H] of `query` [N, KV, G, D] over the places `visible` [N, places]."""
    keys, values = upcast(rings[..., : 2 * settings.head_dim]).chunk(2, -1)
    scores = soft_capped(query * settings.scaling @ keys.mT, settings.softcap).where(visible[:, None, None], MASKED)
    near = scores.softmax(-1) @ values
    return near.flatten(1, 2), scores.logsumexp(-1).flatten(1)


def _write_and_read(
    query: Tensor, leaving: Tensor, states: Tensor, decay_gate: Tensor, weights: Weights, settings: Settings
) -> Tensor:
    """Write the entry `leaving` [N, KV, C] to `states` [N, H, D, D], and read them with the unrotated `query`."""

    def mapped(head_map: Tensor, x: Tensor) -> Tensor:
        """[N, H, D] -> [N, H, 1, D]."""
        return torch.bmm(x.transpose(0, 1), head_map.to(x.dtype).mT).transpose(0, 1)[:, :, None]

    size, groups = settings.head_dim, settings.groups
    value, key = leaving[..., size : 3 * size].repeat_interleave(groups, 1).chunk(2, -1)
    key = unit_length(mapped(weights.k_map, key))
    query = unit_length(mapped(weights.q_map, query), size**-0.5)
    beta = _biased(leaving[..., 3 * size : 3 * size + groups].flatten(1), weights.write_bias).sigmoid()
    log_decay = -upcast(weights.A_log).exp() * F.softplus(decay_gate + weights.dt_bias)

    states.mul_(log_decay.exp()[..., None, None])
    written = beta[..., None, None] * (mapped(weights.v_map, value) - key @ states)
    states.addcmul_(key.mT, written)
    return (query @ states)[:, :, 0]


def _far_value(read: Tensor, gates: Tensor, tokens: Tokens, weights: Weights, settings: Settings) -> Tensor:
    normalised = F.rms_norm(read, read.shape[-1:], None, settings.epsilon) * weights.gain
    if tokens.channel_gates is not None:
        return normalised * F.silu(upcast(tokens.channel_gates))
    return normalised * 2 * _biased(gates[..., OUTPUT], weights.output_bias).sigmoid()[..., None]


def _far_score(gates: Tensor, departed: Tensor, weights: Weights, settings: Settings) -> Tensor:
    score = _biased(gates[..., FAR], weights.far_bias)
    if weights.growth is None:
        return score
    counted = departed if settings.far_limit is None else departed.clamp_max(settings.far_limit)
    return score + weights.growth * log_departed(counted)


def _step_in_order(
    tokens: Tokens, weights: Weights, rings: Tensor, states: Tensor, seen: Tensor, settings: Settings
) -> Tensor:
    """The output [N, KV, G, D], where `rings` [N, KV, places, C] and `states` [N, H, D, D] are the sequences' own."""
    ring, groups = Ring(settings.window, settings.sinks), settings.groups
    rows = torch.arange(len(seen), device=seen.device)
    query = upcast(tokens.query.unflatten(1, (-1, groups))[:, weights.heads])
    key, value = upcast(tokens.key[:, weights.heads]), tokens.value[:, weights.heads]
    gates = upcast(tokens.gates)

    entry = torch.cat([key, value, _unrotated(key, tokens, settings), gates[..., WRITE].unflatten(1, (-1, groups))], -1)
    rings[rows, :, ring.place(seen), : entry.shape[-1]] = entry.to(rings.dtype)

    departed = (seen - (ring.window + ring.sinks - 1))[:, None]
    leaving_place = ring.place((seen - ring.window).clamp_min(0))
    places = torch.arange(ring.places, device=seen.device)
    visible = (places <= seen[:, None]) & ((places != leaving_place[:, None]) | (departed <= 0))
    near, log_mass = _attend_to_ring(query, rings, visible, settings)

    leaving = upcast(rings[rows, :, leaving_place]).where(departed[..., None] > 0, 0)
    plain_query = _unrotated(query.flatten(1, 2), tokens, settings)
    read = _write_and_read(plain_query, leaving, states, gates[..., DECAY], weights, settings)

    far_share = (_far_score(gates, departed, weights, settings) - log_mass).sigmoid() * (departed > 0)
    output = torch.lerp(near, _far_value(read, gates, tokens, weights, settings), far_share[..., None])
    return output.unflatten(1, (-1, groups))


def step(tokens: Tokens, weights: Weights, pools: Pools, seen: Tensor, output: Tensor, settings: Settings) -> None:
    """One token for each sequence, which has had `seen` [N] tokens before.

    It fills the converted heads' part of `output`, which is contiguous and shaped as `tokens.query`.
    """
    by_group = output.unflatten(1, (-1, settings.groups))
    if pools.slots is None:
        rings = pools.rings.unflatten(0, (len(seen), -1))
        states = pools.states.view(len(seen), -1, settings.head_dim, settings.head_dim)
        by_group[:, weights.heads] = _step_in_order(tokens, weights, rings, states, seen, settings).to(output.dtype)
        return

    rows = (pools.slots[:, 0] >= 0).nonzero()[:, 0]
    slots = pools.slots[rows]
    is_used = (seen[rows] > 0)[:, None, None, None]
    rings = pools.rings[slots].where(is_used, 0)
    states = pools.states[slots].where(is_used[..., None], 0)
    result = _step_in_order(tokens.select(rows), weights, rings, states.flatten(1, 2), seen[rows], settings)
    by_group[rows[:, None], weights.heads] = result.to(output.dtype)
    pools.rings[slots] = rings
    pools.states[slots] = states


class Spans(NamedTuple):
    """Where each sequence's tokens are in a call. Each is [sequences].

    Attributes:
        starts, ends: Its tokens are `starts` to `ends - 1`. Tokens of no sequence are left alone.
        seen: How many tokens it has had before.
    """

    starts: Tensor
    ends: Tensor
    seen: Tensor


def prefill(
    tokens: Tokens, weights: Weights, pools: Pools, spans: Spans, longest: int, output: Tensor, settings: Settings
) -> None:
    """Up to `longest` tokens for each sequence. This reference takes them one by one; the rest is as in `step`."""
    slots = pools.slots
    if slots is None:
        slots = torch.arange(len(spans.seen) * len(weights.heads), device=output.device).view(len(spans.seen), -1)
    for offset in range(longest):
        going = spans.starts + offset < spans.ends
        index = spans.starts[going] + offset
        part = output[index]
        seen = spans.seen[going] + offset
        step(tokens.select(index), weights, pools._replace(slots=slots[going]), seen, part, settings)
        output[index] = part
