"""The work of `step_kernel` for many sequences, cut into three kernels so that nothing is read twice.

`_map_tokens` reads a head's maps once for a block of sequences, and `_attend_and_join` a ring once for all its query
heads. That leaves `_write_and_read` nothing to do but stream the states, which are most of the bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .reference import Pools, Settings, Tokens, Weights
from .tiles import (
    attend_to_block,
    biased,
    capped_scores,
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
)

# For each sequence and query head, the scratch space has these vectors. The state's read replaces the `_VALUE`.
_QUERY, _KEY, _VALUE, _VECTORS = map(tl.constexpr, range(4))
# A matrix product needs at least this many rows.
_ROWS = tl.constexpr(16)
_MAP = {"num_warps": 4}
_STATE = {"COLUMNS": 64, "num_warps": 4}
_ATTEND = {"KEYS": 64, "num_warps": 4, "num_stages": 3}


@triton.jit
def _scratch(Scratch: tl.tensor, row: tl.tensor, part: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    return Scratch + (row * _VECTORS + part) * shape.head_dim


@triton.jit(do_not_specialize=["sequences"])
def _map_tokens(
    tokens: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    strides: tl.tuple,
    Seen: tl.tensor,
    Scratch: tl.tensor,
    sequences: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """One map of one query head, on the queries or the leaving tokens of a block of sequences."""
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    part = tl.program_id(2)
    group = head // shape.groups
    # The last block repeats the last sequence to fill its rows.
    sequence = tl.minimum(tl.program_id(1) * _ROWS + tl.arange(0, _ROWS), sequences - 1).to(tl.int64)
    slot = find_slot(pools, sequence, group, heads // shape.groups)
    seen = tl.load(Seen + sequence).to(tl.int32)
    wanted = (slot >= 0) & (departed_count(seen, shape) > 0)
    leaving = pools.rings + slot * strides.ring + ring_place(seen - shape.window, shape) * shape.entry

    if part == _QUERY:
        query_offset = (tl.load(weights.heads + group) * shape.groups + head % shape.groups) * shape.head_dim
        query = load_unrotated(tokens.query + sequence * strides.query + query_offset, sequence, wanted, tokens, shape)
        query = query.to(tokens.query.dtype.element_ty)
        mapped = unit_rows(mapped_rows(query, weights.q_map, head, shape)) * shape.head_dim**-0.5
    elif part == _KEY:
        key = load_rows(leaving + 2 * shape.head_dim, wanted, shape)
        mapped = unit_rows(mapped_rows(key, weights.k_map, head, shape))
    else:
        value = load_rows(leaving + shape.head_dim, wanted, shape)
        mapped = mapped_rows(value, weights.v_map, head, shape)
    store_rows(_scratch(Scratch, sequence * heads + head, part, shape), mapped, wanted, shape)


@triton.jit
def _write_and_read(
    tokens: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    strides: tl.tuple,
    Seen: tl.tensor,
    Scratch: tl.tensor,
    shape: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of the state of one query head of one sequence."""
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    sequence = tl.program_id(2).to(tl.int64)
    member = head % shape.groups
    slot = find_slot(pools, sequence, head // shape.groups, heads // shape.groups)
    seen = tl.load(Seen + sequence).to(tl.int32)
    departed = departed_count(seen, shape)
    if (slot < 0) | (departed <= 0):
        return
    row = sequence * heads + head
    # Vectors are loaded with one axis. With two, Triton moves the whole state through shared memory to suit them.
    channel = tl.arange(0, shape.channels)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_channel = channel < shape.head_dim
    is_column = column < shape.head_dim
    is_cell = is_channel[:, None] & is_column[None, :]
    state_rows = pools.states + slot * strides.state + (member * shape.head_dim + channel) * shape.head_dim
    cells = state_rows[:, None] + column[None, :]
    state = tl.load(cells, is_cell & (departed > 1), 0.0)
    query = tl.load(_scratch(Scratch, row, _QUERY, shape) + channel, is_channel, 0.0)
    key = tl.load(_scratch(Scratch, row, _KEY, shape) + channel, is_channel, 0.0)
    value_cells = _scratch(Scratch, row, _VALUE, shape) + column
    value = tl.load(value_cells, is_column, 0.0)
    leaving = pools.rings + slot * strides.ring + ring_place(seen - shape.window, shape) * shape.entry
    beta = tl.sigmoid(biased(tl.load(leaving + 3 * shape.head_dim + member), weights.write_bias, head))

    state *= tl.exp(log_decay(tokens, weights, row, head, departed > 0))
    written = beta * (value - tl.sum(state * key[:, None], 0))
    state += key[:, None] * written[None, :]
    tl.store(cells, state, is_cell)
    tl.store(value_cells, tl.sum(state * query[:, None], 0), is_column)


@triton.jit
def _attend_and_join(
    tokens: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    strides: tl.tuple,
    Seen: tl.tensor,
    Scratch: tl.tensor,
    Output: tl.tensor,
    shape: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One key-value head of one sequence, with a row for each of its query heads."""
    group = tl.program_id(0)
    groups = tl.num_programs(0)
    sequence = tl.program_id(1).to(tl.int64)
    slot = find_slot(pools, sequence, group, groups)
    if slot < 0:
        return
    seen = tl.load(Seen + sequence).to(tl.int32)
    source = tl.load(weights.heads + group)
    ring = pools.rings + slot * strides.ring
    member = tl.arange(0, triton.next_power_of_2(max(shape.groups, _ROWS)))
    is_member = member < shape.groups
    head = group * shape.groups + tl.where(is_member, member, 0)
    row = sequence * groups * shape.groups + head
    query_offset = (source * shape.groups + member) * shape.head_dim
    query = load_rows(tokens.query + sequence * strides.query + query_offset, is_member, shape)

    # The new token, in tiles of one row.
    only = tl.zeros([1], tl.int64)
    always = only == 0
    key_row = tokens.key + sequence * strides.key + source * shape.head_dim + only
    key = load_rows(key_row, always, shape)
    value = load_rows(tokens.value + sequence * strides.value + source * shape.head_dim + only, always, shape)
    own_place = ring_place(seen, shape)
    entry = ring + own_place * shape.entry + only
    store_rows(entry, key, always, shape)
    store_rows(entry + shape.head_dim, value, always, shape)
    store_rows(
        entry + 2 * shape.head_dim, load_unrotated(key_row, sequence + only, always, tokens, shape), always, shape
    )
    tl.store(entry + 3 * shape.head_dim + member, tl.load(write_gates(tokens, row)), is_member)

    own_score = capped_scores(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), shape)
    softmax = own_score, tl.full(member.shape, 1, tl.float32), tl.broadcast_to(value.to(tl.float32), query.shape)
    departed = departed_count(seen, shape)
    leaving_place = tl.where(departed > 0, ring_place(seen - shape.window, shape), -1)
    filled = tl.minimum(seen, shape.sinks + shape.window + 1)
    for start in range(0, filled, KEYS):
        place = start + tl.arange(0, KEYS)
        visible = (place < filled) & (place != own_place) & (place != leaving_place)
        entries = ring + place * shape.entry
        softmax = attend_to_block(softmax, query, entries, entries + shape.head_dim, visible, visible[None, :], shape)

    peak, mass, total = softmax
    has_read = is_member & (departed > 0)
    read = load_rows(_scratch(Scratch, row, _VALUE, shape), has_read, shape)
    near = total / mass[:, None]
    output = joined(near, peak + tl.log(mass), read, departed, tokens, weights, row, head, has_read, shape)
    store_rows(Output + sequence * strides.output + query_offset, output, is_member, shape)


def batched_step(
    tokens: Tokens, weights: Weights, pools: Pools, seen: Tensor, output: Tensor, settings: Settings
) -> None:
    """As `reference.step`."""
    sequences, heads, _ = tokens.gates.shape
    shape = shape_of(settings)
    scratch = output.new_empty(sequences, heads, _VECTORS.value, shape.head_dim, dtype=torch.float32)
    common = tokens, weights, pools, strides_of(tokens, pools), seen, scratch
    with torch.cuda.device_of(output):
        _map_tokens[heads, -(-sequences // _ROWS.value), _VECTORS.value](*common, sequences, shape, **_MAP)
        _write_and_read[-(-shape.head_dim // _STATE["COLUMNS"]), heads, sequences](*common, shape, **_STATE)
        _attend_and_join[heads // shape.groups, sequences](*common, output, shape, **_ATTEND)
