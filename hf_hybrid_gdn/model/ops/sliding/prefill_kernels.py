"""Triton kernels for a layer's converted heads over many tokens.

`_solve_chunks` and `_carry_state` are the chunked gated delta rule, fused with the head maps and the
gates. `_attend_to_window` is flash attention that ends by joining the state's read. `_fill_ring` runs last.
They are compiled once for all of a model's layers and lengths, and are not tuned at run time.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backends import sharing_a_core
from ..chunks import CHUNK
from .reference import Pools, Settings, Spans, Tokens, Weights
from .tiles import (
    NARROWEST_TILE,
    attend_to_block,
    biased,
    departed_count,
    find_slot,
    joined,
    load_rows,
    load_unrotated,
    log_decay,
    mapped_rows,
    ring_place,
    shape_of,
    store_rows,
    strides_of,
    unit_rows,
    write_gates,
    zero_rows,
)

_CHUNK = tl.constexpr(CHUNK)
_DOUBLINGS = tl.constexpr(CHUNK.bit_length() - 1)
# For each token and head, the scratch space has four vectors and then a row of its chunk's scores.
_QUERY, _KEY, _ERASED, _VALUE, _SCORES = map(tl.constexpr, range(5))
# The kernels subtract running sums of the log-decay, which a huge term would swamp. exp(-30) is already nothing.
_LOG_FLOOR = tl.constexpr(-30.0)
_SOLVE = {"num_warps": 4}
_CARRY = {"COLUMNS": NARROWEST_TILE, "num_warps": 4}
_WINDOW = {"QUERIES": 128, "KEYS": 32, "num_stages": 3, **sharing_a_core(programs=2, warps=8)}
_FILL = {"BLOCK": 32}


@triton.jit
def _span(spans: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence: its first token in the call, its count of them, and its count before."""
    sequence = tl.program_id(2)
    start = tl.load(spans.starts + sequence).to(tl.int64)
    length = tl.load(spans.ends + sequence) - start
    return start, length.to(tl.int32), tl.load(spans.seen + sequence).to(tl.int32)


@triton.jit
def _scratch(Scratch: tl.tensor, row: tl.tensor, part: tl.constexpr, shape: tl.constexpr) -> tl.tensor:
    return Scratch + row * (_SCORES * shape.head_dim + _CHUNK) + part * shape.head_dim


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus the part of `lower` below its diagonal.

    The inverted blocks on the diagonal double in size each round. Every entry then stays within [-1, 1], where the
    powers of a Neumann series would overflow on repeated keys.
    """
    i = tl.arange(0, _CHUNK)[:, None]
    j = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -lower, 0.0))
    for doubling in tl.static_range(1, _DOUBLINGS):
        corners = tl.where((i > j) & ((i ^ j) >> doubling == 1), lower, 0.0).to(dtype)
        blocks = inverse.to(dtype)
        inverse -= tl.dot(tl.dot(blocks, corners).to(dtype), blocks)
    return inverse


@triton.jit
def _solve_chunks(
    tokens: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    strides: tl.tuple,
    spans: tl.tuple,
    Scratch: tl.tensor,
    Decays: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """All of one chunk and query head that does not depend on the state. Chunks start where tokens begin to leave."""
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    group = head // shape.groups
    member = head % shape.groups
    start, length, seen = _span(spans)
    first = tl.maximum(shape.window + shape.sinks - seen, 0) + tl.program_id(1) * _CHUNK
    slot = find_slot(pools, tl.program_id(2), group, heads // shape.groups)
    if (first >= length) | (slot < 0):
        return
    dtype: tl.constexpr = Scratch.dtype.element_ty
    source = tl.load(weights.heads + group)
    step = tl.arange(0, _CHUNK)
    inside = first + step < length
    token = start + first + step
    row = token * heads + head

    # The token that leaves is of this call, or else in the ring.
    leaving = token - shape.window
    is_new = inside & (leaving >= start)
    is_stored = inside & (leaving < start)
    entry = pools.rings + slot * strides.ring + ring_place(seen + first + step - shape.window, shape) * shape.entry
    key = load_unrotated(tokens.key + leaving * strides.key + source * shape.head_dim, leaving, is_new, tokens, shape)
    key = key.to(dtype)
    if first < shape.window:
        key = tl.where(is_new[:, None], key, load_rows(entry + 2 * shape.head_dim, is_stored, shape))
    new_gate = tl.load(write_gates(tokens, leaving * heads + head), is_new, 0.0).to(dtype)
    gate = tl.where(is_new, new_gate, tl.load(entry + 3 * shape.head_dim + member, is_stored, 0.0))
    beta = tl.where(inside, tl.sigmoid(biased(gate, weights.write_bias, head)), 0.0)
    log_decays = tl.maximum(log_decay(tokens, weights, row, head, inside), _LOG_FLOOR)
    from_start = tl.cumsum(log_decays, 0)
    whole = tl.sum(log_decays)
    tl.store(Decays + (start + first) * heads + head, tl.exp(whole))

    key = unit_rows(mapped_rows(key, weights.k_map, head, shape))
    store_rows(_scratch(Scratch, row, _KEY, shape), key * tl.exp(whole - from_start)[:, None], inside, shape)
    key = key.to(dtype)

    query_rows = tokens.query + token * strides.query + (source * shape.groups + member) * shape.head_dim
    query = load_unrotated(query_rows, token, inside, tokens, shape).to(dtype)
    query = unit_rows(mapped_rows(query, weights.q_map, head, shape)) * shape.head_dim**-0.5
    store_rows(_scratch(Scratch, row, _QUERY, shape), query * tl.exp(from_start)[:, None], inside, shape)
    between = tl.exp(tl.where(step[:, None] >= step[None, :], from_start[:, None] - from_start[None, :], float("-inf")))
    scores = tl.dot(query.to(dtype), tl.trans(key)) * between
    tl.store(_scratch(Scratch, row, _SCORES, shape)[:, None] + step[None, :], scores, inside[:, None])

    # A token writes `value - erased @ state`, where the state is that at the start of its chunk.
    overlap = tl.dot(key, tl.trans(key)) * between * beta[:, None]
    # fp16 has three more bits than bf16, and range enough.
    solver = _invert(overlap, tl.float16 if dtype == tl.bfloat16 else dtype) * beta[None, :]
    erased = tl.dot((solver * tl.exp(from_start)[None, :]).to(dtype), key)
    store_rows(_scratch(Scratch, row, _ERASED, shape), erased, inside, shape)

    new_values = tokens.value + leaving * strides.value + source * shape.head_dim
    value = load_rows(tl.where(is_new, new_values, entry + shape.head_dim), inside, shape)
    value = mapped_rows(value, weights.v_map, head, shape)
    store_rows(_scratch(Scratch, row, _VALUE, shape), tl.dot(solver.to(dtype), value.to(dtype)), inside, shape)


@triton.jit
def _carry_state(
    pools: tl.tuple,
    strides: tl.tuple,
    spans: tl.tuple,
    Scratch: tl.tensor,
    Decays: tl.tensor,
    shape: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes some columns of one head's state through the chunks. Each token's read replaces its `_VALUE`."""
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    start, length, seen = _span(spans)
    begin = tl.maximum(shape.window + shape.sinks - seen, 0)
    slot = find_slot(pools, tl.program_id(2), head // shape.groups, heads // shape.groups)
    if (begin >= length) | (slot < 0):
        return
    dtype: tl.constexpr = Scratch.dtype.element_ty
    step = tl.arange(0, _CHUNK)
    channel = tl.arange(0, shape.channels)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = pools.states + slot * strides.state + (head % shape.groups * shape.head_dim + channel) * shape.head_dim
    used = (channel < shape.head_dim) & (column < shape.head_dim)
    state = tl.load(cells + column, used & (seen > shape.window + shape.sinks), 0.0)

    for first in range(begin, length, _CHUNK):
        inside = first + step < length
        row = (start + first + step) * heads + head
        value_cells = _scratch(Scratch, row, _VALUE, shape)[:, None] + column
        wanted = inside[:, None] & (column < shape.head_dim)
        value = tl.load(value_cells, wanted, 0.0)
        erased = load_rows(_scratch(Scratch, row, _ERASED, shape), inside, shape)
        query = load_rows(_scratch(Scratch, row, _QUERY, shape), inside, shape)
        key = load_rows(_scratch(Scratch, row, _KEY, shape), inside, shape)
        scores = tl.load(_scratch(Scratch, row, _SCORES, shape)[:, None] + step[None, :], inside[:, None], 0.0)
        decay = tl.load(Decays + (start + first) * heads + head)

        rounded = state.to(dtype)
        written = (value.to(tl.float32) - tl.dot(erased, rounded)).to(dtype)
        state = tl.dot(tl.trans(key), written, state * decay)
        tl.store(value_cells, tl.dot(scores, written, tl.dot(query, rounded)), wanted)
    tl.store(cells + column, state, used)


@triton.jit
def _attend_to_window(
    tokens: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    strides: tl.tuple,
    spans: tl.tuple,
    Scratch: tl.tensor,
    Output: tl.tensor,
    shape: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One block of one query head. An `index` counts from the start of the sequence, and a `token` of the call."""
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    group = head // shape.groups
    start, length, seen = _span(spans)
    first = tl.program_id(1) * QUERIES
    slot = find_slot(pools, tl.program_id(2), group, heads // shape.groups)
    if (first >= length) | (slot < 0):
        return
    source = tl.load(weights.heads + group)
    offset = first + tl.arange(0, QUERIES)
    inside = offset < length
    token = start + offset
    index = seen + offset
    query_offset = (source * shape.groups + head % shape.groups) * shape.head_dim
    query = load_rows(tokens.query + token * strides.query + query_offset, inside, shape)
    ring = pools.rings + slot * strides.ring
    keys = tokens.key + (start - seen) * strides.key + source * shape.head_dim
    values = tokens.value + (start - seen) * strides.value + source * shape.head_dim
    peak = tl.full([QUERIES], -1e30, tl.float32)
    softmax = peak, tl.zeros([QUERIES], tl.float32), zero_rows(QUERIES, shape)

    oldest = seen + first - shape.window + 1
    end = seen + tl.minimum(first + QUERIES, length)
    for block in range(tl.maximum(oldest, 0), seen, KEYS):
        key_index = block + tl.arange(0, KEYS)
        exists = key_index < seen
        entry = ring + ring_place(key_index, shape) * shape.entry
        visible = exists[None, :] & (index[:, None] - key_index[None, :] < shape.window)
        softmax = attend_to_block(softmax, query, entry, entry + shape.head_dim, exists, visible, shape)
    for block in range(tl.maximum(oldest, seen), end, KEYS):
        key_index = block + tl.arange(0, KEYS)
        lag = index[:, None] - key_index[None, :]
        key_rows = keys + key_index.to(tl.int64) * strides.key
        value_rows = values + key_index.to(tl.int64) * strides.value
        visible = (lag >= 0) & (lag < shape.window)
        softmax = attend_to_block(softmax, query, key_rows, value_rows, key_index < end, visible, shape)
    # A sink that is still inside the window has been counted there.
    for block in range(0, shape.sinks, 16):
        sink = block + tl.arange(0, 16)
        is_sink = sink < tl.minimum(shape.sinks, end)
        sink_keys = tl.where(sink < seen, ring + sink * shape.entry, keys + sink * strides.key)
        sink_values = tl.where(sink < seen, ring + sink * shape.entry + shape.head_dim, values + sink * strides.value)
        has_left = is_sink[None, :] & (index[:, None] - sink[None, :] >= shape.window)
        softmax = attend_to_block(softmax, query, sink_keys, sink_values, is_sink, has_left, shape)

    peak, mass, total = softmax
    mass = tl.maximum(mass, 1e-30)
    output = total / mass[:, None]
    if end > shape.window + shape.sinks:
        row = token * heads + head
        departed = departed_count(index, shape)
        has_read = inside & (departed > 0)
        read = load_rows(_scratch(Scratch, row, _VALUE, shape), has_read, shape).to(tl.float32)
        output = joined(output, peak + tl.log(mass), read, departed, tokens, weights, row, head, has_read, shape)
    store_rows(Output + token * strides.output + query_offset, output, inside, shape)


@triton.jit
def _fill_ring(
    tokens: tl.tuple,
    Heads: tl.tensor,
    pools: tl.tuple,
    strides: tl.tuple,
    spans: tl.tuple,
    shape: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some places of one key-value head's ring, as in `Ring.advanced`."""
    group = tl.program_id(0)
    groups = tl.num_programs(0)
    start, length, seen = _span(spans)
    slot = find_slot(pools, tl.program_id(2), group, groups)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    last = seen + length - 1
    age = tl.where(place < shape.sinks, last - place, (last - place) % (shape.window + 1))
    is_new = (slot >= 0) & (place <= tl.minimum(last, shape.sinks + shape.window)) & (age < length)
    token = start + length - 1 - age

    source = tl.load(Heads + group)
    key_rows = tokens.key + token * strides.key + source * shape.head_dim
    value_rows = tokens.value + token * strides.value + source * shape.head_dim
    entry = pools.rings + slot * strides.ring + place * shape.entry
    store_rows(entry, load_rows(key_rows, is_new, shape), is_new, shape)
    store_rows(entry + shape.head_dim, load_rows(value_rows, is_new, shape), is_new, shape)
    store_rows(entry + 2 * shape.head_dim, load_unrotated(key_rows, token, is_new, tokens, shape), is_new, shape)
    for member in range(shape.groups):
        gate = tl.load(write_gates(tokens, (token * groups + group) * shape.groups + member), is_new)
        tl.store(entry + 3 * shape.head_dim + member, gate, is_new)


@functools.cache
def _chunks_in_flight(device: torch.device) -> int:
    """How many chunks `_carry_state` loads ahead. Each takes up to 65 KB of a core's shared memory."""
    if device.type != "cuda":
        return 1
    properties = torch.cuda.get_device_properties(device)
    return min(properties.shared_memory_per_block_optin // 75_000, 3)  # type: ignore[attr-defined]


def prefill(
    tokens: Tokens, weights: Weights, pools: Pools, spans: Spans, longest: int, output: Tensor, settings: Settings
) -> None:
    """As `reference.prefill`."""
    count, heads, _ = tokens.gates.shape
    sequences = len(spans.seen)
    shape = shape_of(settings)
    strides = strides_of(tokens, pools)
    scratch = output.new_empty(count, heads, _SCORES.value * shape.head_dim + CHUNK)
    decays = output.new_empty(count, heads, dtype=torch.float32)
    common = tokens, weights, pools, strides, spans, scratch

    with torch.cuda.device_of(output):
        _solve_chunks[heads, -(-longest // CHUNK), sequences](*common, decays, shape, **_SOLVE)
        grid = -(-shape.head_dim // _CARRY["COLUMNS"]), heads, sequences
        stages = _chunks_in_flight(output.device)
        _carry_state[grid](pools, strides, spans, scratch, decays, shape, num_stages=stages, **_CARRY)
        _attend_to_window[heads, -(-longest // _WINDOW["QUERIES"]), sequences](*common, output, shape, **_WINDOW)
        grid = heads // shape.groups, (shape.sinks + shape.window) // _FILL["BLOCK"] + 1, sequences
        _fill_ring[grid](tokens, weights.heads, pools, strides, spans, shape, **_FILL)
