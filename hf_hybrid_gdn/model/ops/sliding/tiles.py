"""The parts that the window's and the memory's Triton kernels share. Each works on a tile of tokens by channels.

The arguments are those of `reference`. `shape` has the fields of `Settings`, and a few sizes that follow from them.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from ..gated_delta_rule.step_kernel import softplus
from .reference import DECAY, FAR, GATES, OUTPUT, TYPICAL_COUNT, WRITE, Pools, Settings, Tokens
from .ring import entry_width

# For Hopper, the assembler that comes with Triton 3.6 and 3.7 miscompiles products with narrower tiles:
# https://github.com/triton-lang/triton/issues/11366
NARROWEST_TILE = 64
# A kernel can read a global only if it is marked as a constant.
_DECAY, _WRITE, _FAR, _OUTPUT, _GATES = map(tl.constexpr, (DECAY, WRITE, FAR, OUTPUT, len(GATES)))
_TYPICAL_COUNT = tl.constexpr(TYPICAL_COUNT)


class Shape(NamedTuple):
    """`Settings`, with zero for None. Tiles have `channels` columns, and a ring's entries have `entry` numbers."""

    head_dim: int
    groups: int
    window: int
    sinks: int
    reach: int
    scaling: float
    softcap: float
    epsilon: float
    far_limit: int
    channels: int
    entry: int


class Strides(NamedTuple):
    """From one token or slot to the next."""

    query: int
    key: int
    value: int
    output: int
    ring: int
    state: int


@functools.cache
def shape_of(settings: Settings) -> Shape:
    channels = triton.next_power_of_2(max(settings.head_dim, NARROWEST_TILE))
    return Shape._make([*(field or 0 for field in settings), channels, entry_width(settings.head_dim, settings.groups)])


def strides_of(tokens: Tokens, pools: Pools) -> Strides:
    query, key, value = tokens[:3]
    rings, states, _ = pools
    output = query.shape[1] * query.shape[2]
    return Strides(query.stride(0), key.stride(0), value.stride(0), output, rings.stride(0), states.stride(0))


@triton.jit
def find_slot(pools: tl.tuple, sequence: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The slot of a sequence's key-value head, which is one of `heads`."""
    slot = sequence * heads + head
    if pools.slots is not None:
        slot = tl.load(pools.slots + slot)
    return slot.to(tl.int64)


@triton.jit
def ring_place(index: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    return tl.where(index < shape.sinks, index, shape.sinks + (index - shape.sinks) % (shape.window + 1))


@triton.jit
def departed_count(index: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """How many tokens have left the window once the token `index` is in it. It is negative while there is room."""
    return index - (shape.window + shape.sinks - 1)


@triton.jit
def zero_rows(count: tl.constexpr, shape: tl.constexpr) -> tl.tensor:
    channels: tl.constexpr = shape.channels
    return tl.zeros([count, channels], tl.float32)


@triton.jit
def load_rows(rows: tl.tensor, wanted: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The vector at each of the pointers `rows`, or zeros where it is not `wanted`."""
    channel = tl.arange(0, shape.channels)[None, :]
    return tl.load(rows[:, None] + channel, wanted[:, None] & (channel < shape.head_dim), 0.0)


@triton.jit
def store_rows(rows: tl.tensor, tile: tl.tensor, wanted: tl.tensor, shape: tl.constexpr) -> None:
    channel = tl.arange(0, shape.channels)[None, :]
    tl.store(rows[:, None] + channel, tile, wanted[:, None] & (channel < shape.head_dim))


@triton.jit
def load_map(maps: tl.tensor, head: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """One head's matrix, outputs by inputs."""
    channel = tl.arange(0, shape.channels)
    return load_rows(maps + (head * shape.head_dim + channel) * shape.head_dim, channel < shape.head_dim, shape)


@triton.jit
def mapped_rows(tile: tl.tensor, maps: tl.tensor, head: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    return tl.dot(tile, tl.trans(load_map(maps, head, shape).to(tile.dtype)))


@triton.jit
def unit_rows(tile: tl.tensor) -> tl.tensor:
    return tile * tl.rsqrt(tl.sum(tile * tile, 1) + 1e-6)[:, None]


@triton.jit
def load_unrotated(
    rows: tl.tensor, token: tl.tensor, wanted: tl.tensor, tokens: tl.tuple, shape: tl.constexpr
) -> tl.tensor:
    """As `load_rows`, in fp32, with the RoPE of each `token` undone."""
    tile = load_rows(rows, wanted, shape).to(tl.float32)
    if tokens.unrotation is not None:
        channel = tl.arange(0, shape.channels)[None, :]
        leads = channel // shape.reach % 2 == 0
        # Two plain loads are much faster than one gather.
        has_later = wanted[:, None] & leads & (channel + shape.reach < shape.head_dim)
        has_earlier = wanted[:, None] & ~leads & (channel < shape.head_dim)
        later = tl.load(rows[:, None] + channel + shape.reach, has_later, 0.0)
        earlier = tl.load(rows[:, None] + channel - shape.reach, has_earlier, 0.0)
        factors = tokens.unrotation + token * 2 * shape.head_dim
        own = load_rows(factors, wanted, shape).to(tl.float32)
        other = load_rows(factors + shape.head_dim, wanted, shape).to(tl.float32)
        tile = tile * own + tl.where(leads, later, earlier).to(tl.float32) * other
    return tile


@triton.jit
def capped_scores(products: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    scores = products * shape.scaling
    if shape.softcap != 0:
        scores = shape.softcap * (2 * tl.sigmoid(2 * scores / shape.softcap) - 1)
    return scores


@triton.jit
def attend_to_block(
    softmax: tl.tuple,
    query: tl.tensor,
    key_rows: tl.tensor,
    value_rows: tl.tensor,
    exists: tl.tensor,
    visible: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one more block of keys into a running `softmax`: its highest score, its mass and its weighted sum."""
    peak, mass, total = softmax
    scores = capped_scores(tl.dot(query, tl.trans(load_rows(key_rows, exists, shape))), shape)
    scores = tl.where(visible, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade = tl.exp(peak - higher)
    weight = tl.exp(scores - higher[:, None])
    total = tl.dot(weight.to(query.dtype), load_rows(value_rows, exists, shape), total * fade[:, None])
    return higher, mass * fade + tl.sum(weight, 1), total


@triton.jit
def biased(gate: tl.tensor, bias: tl.tensor, head: tl.tensor) -> tl.tensor:
    gate = gate.to(tl.float32)
    if bias is not None:
        gate += tl.load(bias + head).to(tl.float32)
    return gate


@triton.jit
def write_gates(tokens: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Pointers to the write gates. `row` is `token * H + head`, here and below."""
    return tokens.gates + row * _GATES + _WRITE


@triton.jit
def log_decay(tokens: tl.tuple, weights: tl.tuple, row: tl.tensor, head: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    gate = biased(tl.load(tokens.gates + row * _GATES + _DECAY, wanted, 0.0), weights.dt_bias, head)
    return tl.where(wanted, -tl.exp(tl.load(weights.A_log + head).to(tl.float32)) * softplus(gate), 0.0)


@triton.jit
def joined(
    near: tl.tensor,
    log_mass: tl.tensor,
    read: tl.tensor,
    departed: tl.tensor,
    tokens: tl.tuple,
    weights: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """The softmax over the window and, where it is `wanted`, the state's read as one more value.

    `head` is that of the whole tile, or has an entry for each row.
    """
    channel = tl.arange(0, shape.channels)[None, :]
    gates = tokens.gates + row * _GATES
    far_value = read * tl.rsqrt(tl.sum(read * read, 1) / shape.head_dim + shape.epsilon)[:, None]
    if tokens.channel_gates is not None:
        gain = tl.load(weights.gain + channel, channel < shape.head_dim, 0.0)
        channel_gate = load_rows(tokens.channel_gates + row * shape.head_dim, wanted, shape).to(tl.float32)
        far_value *= gain.to(tl.float32) * channel_gate * tl.sigmoid(channel_gate)
    else:
        gain_rows = weights.gain + tl.expand_dims(head, -1) * shape.head_dim
        gain = tl.load(gain_rows + channel, channel < shape.head_dim, 0.0)
        output_gate = biased(tl.load(gates + _OUTPUT, wanted, 0.0), weights.output_bias, head)
        far_value *= gain.to(tl.float32) * 2 * tl.sigmoid(output_gate)[:, None]

    far_score = biased(tl.load(gates + _FAR, wanted, 0.0), weights.far_bias, head)
    if weights.growth is not None:
        counted = tl.maximum(departed, 1)
        if shape.far_limit != 0:
            counted = tl.minimum(counted, shape.far_limit)
        far_score += tl.load(weights.growth + head).to(tl.float32) * tl.log(counted.to(tl.float32) / _TYPICAL_COUNT)
    far_share = tl.where(wanted, tl.sigmoid(far_score - log_mass), 0.0)
    return near + far_share[:, None] * (far_value - near)
