"""One token for each sequence.

A head's softmax is taken in parts, side by side: runs of its open tokens, runs of its kept entries, and the state.
Heads keep very unequal counts, so each gets runs in proportion to its count, and all the runs are about as long.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import FlatTokens, Sequences, Weights
from ..pools import Pools
from ..settings import Settings
from .closing import close_blocks
from .codes import attend_codes, attend_unrounded, centre_scores, mixed_query
from .launch import Memory, Shape, hardware, memory_of, shape_of
from .state_entry import mapped_query, query_gates, standardised_query, state_value
from .tiles import (
    LOWEST,
    add_to_softmax,
    attend_open,
    closed_blocks,
    empty_softmax,
    find_sequence,
    head_entries,
    keep_in_window,
    load_rows,
    load_vector,
    open_count,
    product,
    store_part,
    store_rows,
)

# A core holds this many runs of entries at once. They are split until all the cores are full, within these lengths.
_RUNS_A_CORE = 16
_FEWEST_ENTRIES, _MOST_ENTRIES = 256, 2048
_MOST_OPEN_RUNS = 6
# A matrix product needs this many rows.
_ROWS = tl.constexpr(16)
_BLOCKS_AT_ONCE = tl.constexpr(32)


class _Scratch(NamedTuple):
    """What one kernel leaves for the next. There are S sequences, and G of the H query heads share a key-value head.

    Attributes:
        mixed, centre_scores: [S, H, D] and [S, KV, blocks, G], for `attend_codes`.
        asking, logits, gates: [S, H, D], and [S, H] twice, for the state's entry.
        open_contexts, open_masses: [S, KV, runs, G, D] and [S, KV, runs, G], as `store_part` leaves them.
        kept_contexts, kept_masses: [S, runs, G, D] and [S, runs, G], one head's runs after another's.
    """

    mixed: Tensor
    centre_scores: Tensor
    asking: Tensor
    logits: Tensor
    gates: Tensor
    open_contexts: Tensor
    open_masses: Tensor
    kept_contexts: Tensor
    kept_masses: Tensor


@triton.jit
def _run_bounds(run: tl.tensor, runs: tl.tensor, total: tl.tensor, TILE: tl.constexpr) -> tuple:
    """The start and end of one of `runs` through `total` things, in whole tiles."""
    tiles = tl.cdiv(total, TILE).to(tl.int64)
    first, end = (run * tiles // runs).to(tl.int32) * TILE, ((run + 1) * tiles // runs).to(tl.int32) * TILE
    return first, tl.minimum(end, total)


@triton.jit
def _attend_to_window(
    part: tl.tensor, runs: tl.tensor, tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple,
    shape: tl.constexpr,
) -> None:  # fmt: skip
    sequence = find_sequence(sequences, part // runs // shape.heads)
    _, index, _, token = sequence
    head, group = part // runs % shape.heads, tl.arange(0, shape.group_rows)
    queries = tokens.query + ((token * shape.heads + head) * shape.groups + group) * shape.size
    query = load_rows(queries, tl.arange(0, shape.channels), group < shape.groups, shape)
    first, end = _run_bounds(part % runs, runs, open_count(index, shape), shape.keys)
    softmax, closed = empty_softmax(shape.group_rows, shape), closed_blocks(index, shape)
    softmax = attend_open(query, index + 0 * group, closed, first, end, softmax, tokens, memory, sequence, head, shape)
    result = part.to(tl.int64) * shape.groups
    store_part(softmax, scratch.open_contexts + result * shape.size, scratch.open_masses + result, shape)


@triton.jit
def _ask_states(
    part: tl.tensor, count: tl.tensor, tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple,
    scratch: tl.tuple, shape: tl.constexpr,
) -> None:  # fmt: skip
    """For one query head of several sequences, which share its weights."""
    heads: tl.constexpr = shape.heads * shape.groups
    head, number = part % heads, part // heads * _ROWS + tl.arange(0, _ROWS)
    wanted, result = number < count, number * heads + head
    _, index, _, token = find_sequence(sequences, tl.minimum(number, count - 1))
    logit, gate = query_gates(tokens, weights, memory, token, wanted, head, closed_blocks(index, shape), shape)
    query = standardised_query(tokens, weights, token, head, tl.arange(0, shape.channels), wanted, shape)
    for first in tl.range(0, shape.size, shape.width, num_stages=1):
        row = first + tl.arange(0, shape.width)
        asking = mapped_query(query, weights, memory, head, row, shape)
        store_rows(scratch.asking + result * shape.size, row, asking, wanted, shape)
    tl.store(scratch.logits + result, logit, wanted)
    tl.store(scratch.gates + result, gate, wanted)


@triton.jit
def _prepare_queries(
    part: tl.tensor, capacity: tl.tensor, tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple,
    shape: tl.constexpr,
) -> None:  # fmt: skip
    """For some of a sequence's queries: their scores for a tile of blocks' centres or, behind those, their mixing."""
    heads: tl.constexpr = shape.heads * shape.groups
    head_tiles: tl.constexpr = (heads + _ROWS - 1) // _ROWS
    block_tiles = tl.cdiv(capacity, _BLOCKS_AT_ONCE)
    number, block_tile = part // head_tiles // (block_tiles + 1), part // head_tiles % (block_tiles + 1)
    slot, index, _, token = find_sequence(sequences, number)
    query_head = part % head_tiles * _ROWS + tl.arange(0, _ROWS)
    head, wanted = query_head // shape.groups, query_head < heads
    queries = tokens.query + (token * heads + query_head) * shape.size
    closed = closed_blocks(index, shape)
    if block_tile == block_tiles:
        mixed = mixed_query(queries, head, wanted, memory, shape)
        rows = scratch.mixed + (number * heads + query_head) * shape.size
        store_rows(rows, tl.arange(0, shape.channels), mixed, wanted, shape)
    elif block_tile * _BLOCKS_AT_ONCE < closed:
        block = block_tile * _BLOCKS_AT_ONCE + tl.arange(0, _BLOCKS_AT_ONCE)
        scores = centre_scores(queries, head, wanted, slot * capacity + block, block < closed, memory, shape)
        first = (number.to(tl.int64) * shape.heads + head) * capacity * shape.groups + query_head % shape.groups
        cells = scratch.centre_scores + first[:, None] + block[None, :] * shape.groups
        tl.store(cells, scores, wanted[:, None] & (block < closed)[None, :])


@triton.jit(do_not_specialize=["count", "capacity", "open_runs"])
def _begin(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple, count: tl.tensor,
    capacity: tl.tensor, open_runs: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Three small jobs that need nothing from each other, in one launch."""
    part = tl.program_id(0)
    open_parts, state_parts = count * shape.heads * open_runs, tl.cdiv(count, _ROWS) * shape.heads * shape.groups
    if part < state_parts:
        _ask_states(part, count, tokens, weights, memory, sequences, scratch, shape)
    elif part < state_parts + open_parts:
        _attend_to_window(part - state_parts, open_runs, tokens, memory, sequences, scratch, shape)
    elif shape.bits < 16:
        _prepare_queries(part - state_parts - open_parts, capacity, tokens, memory, sequences, scratch, shape)


def _programs_to_begin(count: int, capacity: int, open_runs: int, shape: Shape) -> int:
    heads = shape.heads * shape.groups
    programs = triton.cdiv(count, _ROWS.value) * heads + count * shape.heads * open_runs
    if shape.bits == 16:
        return programs
    return programs + count * triton.cdiv(heads, _ROWS.value) * (triton.cdiv(capacity, _BLOCKS_AT_ONCE.value) + 1)


@triton.jit
def _runs_by_head(memory: tl.tuple, kept_runs: tl.tensor, shape: tl.constexpr) -> tuple:
    """How many runs of kept entries each head has, and where they end among a sequence's."""
    head = tl.arange(0, triton.next_power_of_2(shape.heads))
    is_head = head < shape.heads
    counts = tl.load(memory.firsts + head + 1, is_head, 0) - tl.load(memory.firsts + head, is_head, 0)
    runs = tl.cdiv(counts * kept_runs, tl.maximum(tl.sum(counts), 1))
    return runs, tl.cumsum(runs, 0)


@triton.jit
def _pick(by_head: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, by_head.shape[0]) == head, by_head, 0))


@triton.jit(do_not_specialize=["capacity", "kept_runs"])
def _attend_to_kept(
    tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple, capacity: tl.tensor,
    kept_runs: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    part, number = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot, index, _, token = find_sequence(sequences, number)
    runs, ends = _runs_by_head(memory, kept_runs, shape)
    head = tl.sum((ends <= part).to(tl.int32))
    own_runs = _pick(runs, head)
    _, count, entries = head_entries(memory, head, shape)
    run = part - (_pick(ends, head) - own_runs)
    first, end = _run_bounds(run, own_runs, closed_blocks(index, shape) * count, shape.codes)

    result = (number * tl.num_programs(0) + part) * shape.groups
    contexts, masses = scratch.kept_contexts + result * shape.size, scratch.kept_masses + result
    slot_start = slot * capacity * entries
    if shape.bits == 16:
        queries = tokens.query + (token * shape.heads + head) * (shape.groups * shape.size)
        attend_unrounded(queries, contexts, masses, memory, slot_start, first, end, head, shape)
    else:
        first_query = (number * shape.heads + head) * shape.groups
        queries, scores = scratch.mixed + first_query * shape.size, scratch.centre_scores + first_query * capacity
        attend_codes(queries, scores, contexts, masses, memory, slot_start, first, end, head, shape)


@triton.jit
def _add_parts(
    softmax: tl.tuple, Contexts: tl.tensor, Masses: tl.tensor, first: tl.tensor, runs: tl.tensor, channel: tl.tensor,
    TILE: tl.constexpr, shape: tl.constexpr,
) -> tuple:  # fmt: skip
    """Add `runs` parts from the `first` on. Each is like one key, which a single query sees."""
    group = tl.arange(0, shape.group_rows)
    for start in range(0, runs * shape.groups, TILE):
        row = start + tl.arange(0, TILE)
        result, wanted = first * shape.groups + row, row < runs * shape.groups
        log_mass = tl.load(Masses + result, wanted, float("-inf"))
        scores = tl.where(group[:, None] == (row % shape.groups)[None, :], log_mass[None, :], float("-inf"))
        softmax = add_to_softmax(
            softmax, scores, 1.0, load_rows(Contexts + result * shape.size, channel, wanted, shape)
        )
    return softmax


@triton.jit
def _merged_kept(
    first: tl.tensor, runs: tl.tensor, memory: tl.tuple, scratch: tl.tuple, head: tl.tensor, shape: tl.constexpr
) -> tuple:
    """A running softmax of those runs of kept entries."""
    channel, softmax = tl.arange(0, shape.channels), empty_softmax(shape.group_rows, shape)
    parts = scratch.kept_contexts, scratch.kept_masses, first, runs
    if shape.bits == 16:
        return _add_parts(softmax, *parts, channel, shape.keys, shape)
    else:
        peak, mass, mean = softmax
        for first_column in tl.range(0, shape.size, shape.width, num_stages=1):
            column = first_column + tl.arange(0, shape.width)
            matrix = tl.load(memory.mixing + channel[:, None] * shape.channels + column[None, :])
            some = softmax[0], softmax[1], tl.full([shape.group_rows, shape.width], 0, tl.float32)
            peak, mass, mixed = _add_parts(some, *parts, column, 2 * shape.keys, shape)
            mean = product(mixed / tl.maximum(mass, 1e-30)[:, None], tl.trans(matrix), memory, mean)
        mean *= load_vector(memory.unit, 2 * head + 1, channel, 0.0, shape)
        mean += load_vector(memory.centre, 2 * head + 1, channel, 0.0, shape)
        return peak, mass, mean * mass[:, None]


@triton.jit(do_not_specialize=["open_runs", "kept_runs"])
def _finish(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple, Output: tl.tensor,
    open_runs: tl.tensor, kept_runs: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Read one head's state, merge it with the head's parts, and put the token in the window."""
    head, number = tl.program_id(0), tl.program_id(1).to(tl.int64)
    sequence = find_sequence(sequences, number)
    slot, index, _, token = sequence
    group, channel = tl.arange(0, shape.group_rows), tl.arange(0, shape.channels)
    is_query, owner = group < shape.groups, number * shape.heads + head
    query = owner * shape.groups + group

    state = memory.states + (slot * shape.heads + head) * (shape.size * shape.size)
    read = tl.full([shape.group_rows, shape.channels], 0, tl.float32)
    for first_row in tl.range(0, shape.size, shape.width, num_stages=1):
        row = first_row + tl.arange(0, shape.width)
        asking = load_rows(scratch.asking + query * shape.size, row, is_query, shape)
        read = product(asking, load_rows(state + row * shape.size, channel, row < shape.size, shape), memory, read)
    logit, gate = tl.load(scratch.logits + query, is_query, LOWEST), tl.load(scratch.gates + query, is_query, 0.0)
    from_state = state_value(read, gate, weights, head * shape.groups + group, shape)

    runs, ends = _runs_by_head(memory, kept_runs, shape)
    first = number * tl.sum(runs) + _pick(ends - runs, head)
    softmax = _merged_kept(first, _pick(runs, head), memory, scratch, head, shape)
    parts = scratch.open_contexts, scratch.open_masses, owner * open_runs, open_runs
    peak, mass, total = _add_parts(softmax, *parts, channel, 2 * _ROWS, shape)
    higher = tl.maximum(peak, logit)
    of_keys, of_state = tl.exp2(peak - higher)[:, None], tl.exp2(logit - higher)[:, None]
    output = (total * of_keys + from_state * of_state) / (mass[:, None] * of_keys + of_state)
    rows = Output + ((token * shape.heads + head) * shape.groups + group) * shape.size
    store_rows(rows, channel, output, is_query, shape)

    # A sink has a place of its own, beside that in the ring.
    as_sink = tl.arange(0, 2) == 1
    places = tl.where(as_sink, index, shape.sinks + index % shape.span)
    keep_in_window(tokens, memory, sequence, index + 0 * places, places, ~as_sink | (index < shape.sinks), head, shape)


def _scratch(memory: Memory, count: int, open_runs: int, kept_parts: int, shape: Shape) -> _Scratch:
    def room(*sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return memory.mixing.new_empty((count, *sizes), dtype=dtype)

    heads, half = shape.heads * shape.groups, memory.mixing.dtype
    return _Scratch(
        mixed=room(heads, shape.size, dtype=half),
        centre_scores=room(heads, memory.codes.shape[1]),
        asking=room(heads, shape.size, dtype=half),
        logits=room(heads),
        gates=room(heads),
        open_contexts=room(heads, open_runs, shape.size),
        open_masses=room(heads, open_runs),
        kept_contexts=room(kept_parts, shape.groups, shape.size, dtype=half if shape.bits < 16 else torch.float32),
        kept_masses=room(kept_parts, shape.groups),
    )


def step(
    tokens: FlatTokens, weights: Weights, pools: Pools, sequences: Sequences, output: Tensor, settings: Settings
) -> None:
    """`prefill` for sequences with one new token each. Its launches depend only on the shapes of the tensors."""
    shape, device = shape_of(tokens, weights, settings), hardware(output.device)
    memory = memory_of(pools, weights, settings, shape)
    count, (_, capacity, entries, *_) = len(sequences.slots), pools.codes.shape
    open_runs = max(min(device.cores // (count * shape.heads), _MOST_OPEN_RUNS), 1)
    # Each head's share of the runs is rounded up.
    filling = _RUNS_A_CORE * device.cores // count - shape.heads
    kept_runs = max(min(filling, capacity * entries // _FEWEST_ENTRIES), capacity * entries // _MOST_ENTRIES, 1)
    kept_parts = sum(triton.cdiv(each * kept_runs, max(entries, 1)) for each in settings.counts)
    scratch = _scratch(memory, count, open_runs, kept_parts, shape)
    # With so few rows a product can take more channels at once, and waits for memory less often.
    wide = shape._replace(width=min(2 * shape.width, shape.channels))
    common = memory, sequences, scratch

    with torch.cuda.device_of(output):
        close_blocks(tokens, weights.write, memory, sequences, 1, shape, keeps_history=False)
        _begin[(_programs_to_begin(count, capacity, open_runs, shape),)](
            tokens, weights.read, *common, count, capacity, open_runs, wide, num_stages=min(shape.stages, 2)
        )
        # A single warp waits for no other.
        warps = 1 if shape.bits < 16 else 4
        _attend_to_kept[kept_parts, count](tokens, *common, capacity, kept_runs, shape, num_warps=warps, num_stages=2)
        _finish[shape.heads, count](tokens, weights.read, *common, output, open_runs, kept_runs, wide, num_stages=2)
