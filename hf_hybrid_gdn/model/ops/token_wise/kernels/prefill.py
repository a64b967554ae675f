"""Any count of tokens for each sequence, onto empty or filled pools.

Many queries share each kept entry, so one layer's entries are decoded once, side by side, for the length of the call.
A tile of queries lies within one block, and so sees one state and one run of those entries, with no mask.
The states are written beside that attention, and their entries are added to its softmax afterwards.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...streams import branch, fork_point
from ..arguments import FlatTokens, Pages, Sequences, Weights
from ..pools import Pools
from ..settings import Settings
from .addresses import find_blocks, find_home, find_stored
from .closing import Closing
from .launch import Memory, Shape, capacity_of, memory_of, shape_of
from .state_entry import mapped_query, query_gates, standardised_query, state_value
from .tiles import (
    attend_open,
    attend_tile,
    closed_blocks,
    dropped_tokens,
    empty_softmax,
    find_sequence,
    head_entries,
    keep_in_window,
    key_centres,
    load_phases,
    load_rows,
    load_vector,
    open_count,
    product,
    store_rows,
    with_sink,
)


@triton.jit
def _kept_tokens(blocks: tl.tensor, count: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """How many a head keeps of the first `blocks`. A block with sinks may not fill its places."""
    return tl.maximum(blocks * shape.block - shape.sinks, 0) - dropped_tokens(blocks, count, shape)


@triton.jit
def _decoded_rows(
    Decoded: tl.tensor, memory: tl.tuple, number: tl.tensor, head: tl.tensor, capacity: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """Where the head's entries start for the call's sequence `number`."""
    first, _, entries = head_entries(memory, head, shape)
    return Decoded + (number.to(tl.int64) * entries + first) * capacity * (2 * shape.size)


@triton.jit
def _load_levels(
    memory: tl.tuple, entry: tl.tuple, wanted: tl.tensor, PART: tl.constexpr, shape: tl.constexpr
) -> tl.tensor:
    """Keys or values before their scale, in the order of the columns of `memory.mixing`."""
    byte_count: tl.constexpr = shape.size * shape.bits // 8
    byte = tl.arange(0, shape.channels * shape.bits // 8)[None, :]
    rows = find_stored(memory.codes, *entry, 2 * byte_count, shape) + PART * byte_count
    codes = tl.load(rows[:, None] + byte, wanted[:, None] & (byte < byte_count), 0)
    if shape.bits == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    return codes.to(tl.float32) - ((1 << (shape.bits - 1)) - 0.5)


@triton.jit(do_not_specialize=["capacity"])
def _decode(
    memory: tl.tuple, sequences: tl.tuple, Decoded: tl.tensor, capacity: tl.tensor, shape: tl.constexpr
) -> None:
    """A tile of one head's kept entries, in the precision of the queries."""
    head = tl.program_id(1)
    slot, seen, length, _ = find_sequence(sequences, tl.program_id(2))
    first, count, entries = head_entries(memory, head, shape)
    closed = closed_blocks(seen + length - 1, shape)
    if tl.program_id(0) * shape.rows >= closed * count:
        return

    number = tl.program_id(0) * shape.rows + tl.arange(0, shape.rows)
    block, rank = number // count, number % count
    wanted = (block < closed) & (rank < (block + 1) * shape.block - shape.sinks)
    found = find_blocks(find_home(tl.program_id(2), slot, capacity, memory, shape), block, wanted, shape)
    entry = found, entries, first + rank
    target = _decoded_rows(Decoded, memory, tl.program_id(2), head, capacity, shape)
    target += (_kept_tokens(block, count, shape) + rank).to(tl.int64) * (2 * shape.size)
    column = tl.arange(0, shape.channels)
    for part in tl.static_range(2):
        if shape.bits == 16:
            rows = find_stored(memory.codes, *entry, 2 * shape.size, shape) + part * shape.size
            x = load_rows(rows, column, wanted, shape)
            store_rows(target + part * shape.size, column, x, wanted, shape)
        else:
            levels = _load_levels(memory, entry, wanted, part, shape)
            scale = tl.load(find_stored(memory.scales, *entry, 2, shape) + part, wanted, 0.0).to(tl.float32)
            for start in range(0, shape.size, shape.width):
                channel = start + tl.arange(0, shape.width)
                matrix = tl.load(memory.mixing + channel[:, None] * shape.channels + column[None, :])
                y = product(levels, tl.trans(matrix), memory) * scale[:, None]
                y *= load_vector(memory.unit, 2 * head + part, channel, 0.0, shape)
                if part == 0 and shape.reach:
                    y += key_centres(memory, head, load_phases(memory, found, channel, wanted, shape), channel, shape)
                else:
                    y += load_vector(memory.centre, 2 * head + part, channel, 0.0, shape)
                store_rows(target + part * shape.size, channel, y, wanted, shape)


@triton.jit
def _query_tile(sequence: tl.tuple, ROWS: tl.constexpr, shape: tl.constexpr) -> tuple:
    """The program's query head, and the start and end of its tile. Late tiles have the most work, and go first."""
    _, seen, length, _ = sequence
    heads: tl.constexpr = shape.heads * shape.groups
    tiles: tl.constexpr = (shape.block + ROWS - 1) // ROWS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // heads
    block = seen // shape.block + tile // tiles
    first = block * shape.block + tile % tiles * ROWS
    end = tl.minimum(tl.minimum(first + ROWS, (block + 1) * shape.block), seen + length)
    return tl.program_id(0) % heads, tl.maximum(first, seen), end


@triton.jit(do_not_specialize=["states"])
def _read_states(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple, History: tl.tensor, Output: tl.tensor,
    Masses: tl.tensor, states: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Add the state's entry to what `_attend` has left for a tile of queries."""
    sequence = find_sequence(sequences, tl.program_id(1))
    _, seen, _, start = sequence
    head, first, end = _query_tile(sequence, shape.rows, shape)
    index, closed = first + tl.arange(0, shape.rows), closed_blocks(first, shape)
    if (first >= end) | (closed == 0):
        return
    owner = tl.program_id(1).to(tl.int64) * shape.heads + head // shape.groups
    state = History + (owner * states + closed - closed_blocks(seen - 1, shape)) * (shape.size * shape.size)
    token, wanted = start + (index - seen), index < end
    logit, gate = query_gates(tokens, weights, memory, token, wanted, head, closed, shape)

    channel = tl.arange(0, shape.channels)
    query = standardised_query(tokens, weights, token, head, channel, wanted, shape).to(History.dtype.element_ty)
    read = tl.zeros(query.shape, tl.float32)
    for first_row in tl.range(0, shape.size, shape.width, num_stages=1):
        row = first_row + tl.arange(0, shape.width)
        some = load_rows(state + row * shape.size, channel, row < shape.size, shape)
        read = product(mapped_query(query, weights, memory, head, row, shape), some, memory, read)

    number = token * (shape.heads * shape.groups) + head
    value = state_value(read, gate, weights, head + tl.arange(0, 1), shape)
    log_mass, rows = tl.load(Masses + number, wanted, 0.0), Output + number * shape.size
    higher = tl.maximum(log_mass, logit)
    of_keys, of_state = tl.exp2(log_mass - higher), tl.exp2(logit - higher)
    context = load_rows(rows, channel, wanted, shape).to(tl.float32)
    store_rows(rows, channel, context + (value - context) * (of_state / (of_keys + of_state))[:, None], wanted, shape)


@triton.jit(do_not_specialize=["capacity"])
def _attend(
    tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, Decoded: tl.tensor, Output: tl.tensor, Masses: tl.tensor,
    capacity: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """The softmax over the keys. Its means go to `Output` [N, H, D], and the logs of its masses to `Masses` [N, H]."""
    sequence = find_sequence(sequences, tl.program_id(1))
    _, seen, _, start = sequence
    head, first, end = _query_tile(sequence, shape.queries, shape)
    if first >= end:
        return
    index, channel = first + tl.arange(0, shape.queries), tl.arange(0, shape.channels)
    wanted, closed = index < end, closed_blocks(first, shape)
    number = (start + (index - seen)) * (shape.heads * shape.groups) + head
    query = load_rows(tokens.query + number * shape.size, channel, wanted, shape)
    softmax = empty_softmax(shape.queries, shape)

    shared_head = head // shape.groups
    kept = _kept_tokens(closed, head_entries(memory, shared_head, shape)[1], shape)
    row = tl.arange(0, shape.keys)
    entries = _decoded_rows(Decoded, memory, tl.program_id(1), shared_head, capacity, shape)
    cells, used = row[:, None] * (2 * shape.size) + channel[None, :], (channel < shape.size)[None, :]
    for _tile in range(kept // shape.keys):
        key, value = tl.load(entries + cells, used, 0.0), tl.load(entries + shape.size + cells, used, 0.0)
        softmax = attend_tile(query, key, value, None, softmax, shape)
        entries += shape.keys * 2 * shape.size
    if kept % shape.keys:
        rows, is_left = entries + row * (2 * shape.size), row < kept % shape.keys
        key, value = load_rows(rows, channel, is_left, shape), load_rows(rows + shape.size, channel, is_left, shape)
        softmax = attend_tile(query, key, value, is_left[None, :], softmax, shape)

    opened = open_count(end - 1, shape)
    softmax = attend_open(query, index, closed, 0, opened, softmax, tokens, memory, sequence, shared_head, shape)
    peak, mass, total = with_sink(softmax, tokens, head + 0 * index, shape)
    store_rows(Output + number * shape.size, channel, total / mass[:, None], wanted, shape)
    tl.store(Masses + number, peak + tl.log2(mass), wanted)


@triton.jit
def _fill_window(tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, shape: tl.constexpr) -> None:
    """A tile of the window's places. Each takes the last token that belongs there, if that is new."""
    sequence = find_sequence(sequences, tl.program_id(2))
    _, seen, length, _ = sequence
    place, last = tl.program_id(0) * shape.rows + tl.arange(0, shape.rows), seen + length - 1
    in_ring = last - (last + shape.ring - (place - shape.sinks)) % shape.ring
    index = tl.where(place < shape.sinks, place, in_ring)
    wanted = (place < shape.sinks + shape.ring) & (index >= seen) & (index <= last)
    keep_in_window(tokens, memory, sequence, index, place, wanted, tl.program_id(1), shape)


def _tiled(kernel: triton.JITFunction, rows: int, blocks: int, count: int, shape: Shape) -> Callable[..., None]:
    """`kernel`, with a program for each tile of `rows` queries in `blocks` blocks."""
    grid = blocks * triton.cdiv(shape.block, rows) * shape.heads * shape.groups, count
    return functools.partial(kernel[grid], num_warps=4 if shape.channels * rows <= 64 * 128 else 8)


def _decoded(memory: Memory, sequences: Sequences, capacity: int, counts: tuple[int, ...], shape: Shape) -> Tensor:
    count = len(sequences.slots)
    decoded = memory.window.new_empty(count, sum(counts) * capacity, 2, shape.size)
    if decoded.numel():
        _decode[triton.cdiv(capacity * max(counts), shape.rows), shape.heads, count](
            memory, sequences, decoded, capacity, shape, num_stages=1
        )
    return decoded


def prefill(
    tokens: FlatTokens,
    weights: Weights,
    pools: Pools,
    sequences: Sequences,
    longest: int,
    output: Tensor | None,
    settings: Settings,
    pages: Pages | None = None,
) -> None:
    """Take up to `longest` tokens of each sequence into `pools`, which must have room, and answer their queries.

    `output` [N, H, D] is None if they have none. Its rows that belong to no sequence are left as they are.
    """
    shape, capacity, count = shape_of(weights, pools, pages, settings), capacity_of(pools, pages), len(sequences.slots)
    memory = memory_of(weights, pools, pages, settings, shape)
    with torch.cuda.device_of(tokens.key):
        closing = Closing(tokens, weights.write, memory, sequences, longest, shape, keeps_history=output is not None)
        closing.keep_best(capacity)
        await_states = branch(fork_point(tokens.key, only_in_graphs=False), "states", closing.write_states)
        if output is None:
            await_states()
        else:
            # A call's tokens touch one block more than they can close.
            blocks, masses = closing.most + 1, output.new_empty(output.shape[:2], dtype=torch.float32)
            decoded = _decoded(memory, sequences, capacity, settings.counts, shape)
            _tiled(_attend, shape.queries, blocks, count, shape)(
                tokens, memory, sequences, decoded, output, masses, capacity, shape, num_stages=shape.stages
            )
            await_states()
            _tiled(_read_states, shape.rows, blocks, count, shape)(
                tokens, weights.read, memory, sequences, closing.history, output, masses, blocks, shape, num_stages=1
            )
        places = triton.cdiv(shape.sinks + shape.ring, shape.rows)
        _fill_window[places, shape.heads, count](tokens, memory, sequences, shape)
