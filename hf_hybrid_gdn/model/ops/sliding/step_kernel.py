"""One Triton kernel for all that a layer's converted heads do with a single token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backends import sharing_a_core
from .batch_kernels import batched_step
from .reference import Pools, Settings, Tokens, Weights
from .tiles import (
    biased,
    capped_scores,
    departed_count,
    find_slot,
    joined,
    load_map,
    load_rows,
    load_unrotated,
    log_decay,
    ring_place,
    shape_of,
    store_rows,
    strides_of,
    write_gates,
    zero_rows,
)

_LAUNCH = {"BLOCK": 32, "STAGES": 4, **sharing_a_core(programs=2, warps=8)}
# With more programs than this, the time goes to reading the maps and the rings again and again, not to launches.
_MOST_PROGRAMS = 132


@triton.jit
def _attend_to_ring(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ring: tl.tensor,
    seen: tl.tensor,
    leaving_place: tl.tensor,
    shape: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The output and the log-mass over the ring and the new token, whose `key` and `value` are not read from it."""
    # Each row of the block keeps a softmax of its own, so that the warps need not meet before the end.
    peak = tl.full([BLOCK], -1e30, tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)
    total = zero_rows(BLOCK, shape)
    own_place = ring_place(seen, shape)
    filled = tl.minimum(seen, shape.sinks + shape.window + 1)
    for start in tl.range(0, filled, BLOCK, num_stages=STAGES):
        place = start + tl.arange(0, BLOCK)
        visible = (place < filled) & (place != own_place) & (place != leaving_place)
        keys = load_rows(ring + place * shape.entry, visible, shape).to(tl.float32)
        values = load_rows(ring + place * shape.entry + shape.head_dim, visible, shape).to(tl.float32)
        scores = tl.where(visible, capped_scores(tl.sum(keys * query, 1), shape), float("-inf"))
        higher = tl.maximum(peak, scores)
        fade = tl.exp(peak - higher)
        weight = tl.exp(scores - higher)
        total = total * fade[:, None] + values * weight[:, None]
        mass = mass * fade + weight
        peak = higher

    own_score = capped_scores(tl.sum(query * key), shape)
    highest = tl.maximum(tl.max(peak), own_score)
    fade = tl.exp(peak - highest)
    own_weight = tl.exp(own_score - highest)
    whole_mass = tl.sum(mass * fade) + own_weight
    near = (tl.sum(total * fade[:, None], 0)[None, :] + own_weight * value) / whole_mass
    return near, highest + tl.log(whole_mass)


@triton.jit
def _mapped(maps: tl.tensor, head: tl.tensor, vector: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    return tl.sum(load_map(maps, head, shape).to(tl.float32) * vector.to(tl.float32), 1)


@triton.jit
def _step(
    tokens: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    strides: tl.tuple,
    Seen: tl.tensor,
    Output: tl.tensor,
    shape: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One query head of one sequence."""
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    group = head // shape.groups
    member = head % shape.groups
    slot = find_slot(pools, sequence, group, tl.num_programs(0) // shape.groups)
    if slot < 0:
        return
    seen = tl.load(Seen + sequence).to(tl.int32)
    source = tl.load(weights.heads + group)
    ring = pools.rings + slot * strides.ring

    # Tiles of one row.
    only = tl.zeros([1], tl.int64)
    always = only == 0
    token = sequence + only
    row = token * tl.num_programs(0) + head
    query_offset = (source * shape.groups + member) * shape.head_dim
    query_row = tokens.query + token * strides.query + query_offset
    key_row = tokens.key + token * strides.key + source * shape.head_dim
    query = load_rows(query_row, always, shape).to(tl.float32)
    key = load_rows(key_row, always, shape).to(tl.float32)
    value = load_rows(tokens.value + token * strides.value + source * shape.head_dim, always, shape).to(tl.float32)
    plain_query = load_unrotated(query_row, token, always, tokens, shape)
    plain_key = load_unrotated(key_row, token, always, tokens, shape)
    write_gate = tl.load(write_gates(tokens, row))

    departed = departed_count(seen, shape)
    leaving_place = tl.where(departed > 0, ring_place(seen - shape.window, shape), -1)
    read = zero_rows(1, shape)
    if departed > 0:
        channel = tl.arange(0, shape.channels)
        inside = channel < shape.head_dim
        state_rows = pools.states + slot * strides.state + (member * shape.head_dim + channel) * shape.head_dim
        state = load_rows(state_rows, inside & (departed > 1), shape)
        leaving = ring + leaving_place * shape.entry + only
        beta = tl.sigmoid(biased(tl.load(leaving + 3 * shape.head_dim + member), weights.write_bias, head))
        decay = tl.exp(log_decay(tokens, weights, row, head, always))
        far_key = _mapped(weights.k_map, head, load_rows(leaving + 2 * shape.head_dim, always, shape), shape)
        far_value = _mapped(weights.v_map, head, load_rows(leaving + shape.head_dim, always, shape), shape)
        far_query = _mapped(weights.q_map, head, plain_query, shape)
        far_key *= tl.rsqrt(tl.sum(far_key * far_key) + 1e-6)
        far_query *= tl.rsqrt((tl.sum(far_query * far_query) + 1e-6) * shape.head_dim)

        state *= decay[:, None]
        written = beta * (far_value - tl.sum(state * far_key[:, None], 0))
        state += far_key[:, None] * written[None, :]
        store_rows(state_rows, state, inside, shape)
        read = tl.sum(state * far_query[:, None], 0)[None, :]

    near, log_mass = _attend_to_ring(query, key, value, ring, seen, leaving_place, shape, BLOCK, STAGES)
    output = joined(near, log_mass, read, departed, tokens, weights, row, head, always & (departed > 0), shape)
    store_rows(Output + token * strides.output + query_offset, output, always, shape)

    entry = ring + ring_place(seen, shape) * shape.entry + only
    tl.store(entry + 3 * shape.head_dim + member, write_gate)
    if member == 0:
        store_rows(entry, key, always, shape)
        store_rows(entry + shape.head_dim, value, always, shape)
        store_rows(entry + 2 * shape.head_dim, plain_key, always, shape)


def step(tokens: Tokens, weights: Weights, pools: Pools, seen: Tensor, output: Tensor, settings: Settings) -> None:
    """As `reference.step`."""
    sequences, heads, _ = tokens.gates.shape
    if sequences * heads > _MOST_PROGRAMS:
        batched_step(tokens, weights, pools, seen, output, settings)
        return
    strides = strides_of(tokens, pools)
    with torch.cuda.device_of(output):
        _step[heads, sequences](tokens, weights, pools, strides, seen, output, shape_of(settings), **_LAUNCH)
