"""Closes the blocks that a call's tokens push out of the window.

The grid has room for as many as any sequence could close, and a program that has none returns at once. So the same
launches serve every step, and a CUDA graph can hold them.
"""

import math

import torch
import triton
import triton.language as tl

from ...chunks import LOG_FLOOR
from ...gated_delta_rule.step_kernel import softplus
from ..arguments import FlatTokens, Sequences, WriteWeights
from .addresses import find_blocks, find_home, find_state
from .choice import entry_net_sums, rank_tokens, standardised, store_kept, store_phases
from .launch import Memory, Shape
from .tiles import closed_blocks, find_sequence, head_entries, load_rows, net_output, product, token_rows

_LOG_FLOOR = tl.constexpr(LOG_FLOOR)


@triton.jit
def _mapped(
    maps: tl.tensor, rows: tl.tuple, weights: tl.tuple, memory: tl.tuple, head: tl.tensor, wanted: tl.tensor,
    PART: tl.constexpr, shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keys or values as the state takes them."""
    output = tl.arange(0, shape.channels)
    mapped = tl.full([shape.rows, shape.channels], 0, tl.float32)
    for first in range(0, shape.size, shape.width):
        channel = first + tl.arange(0, shape.width)
        matrix = load_rows(maps + (head * shape.size + output) * shape.size, channel, output < shape.size, shape)
        x = standardised(rows, weights, head, channel, wanted, PART, shape)
        mapped = product(x, tl.trans(matrix), memory, mapped)
    return mapped


@triton.jit
def _inverse(lower: tl.tensor, memory: tl.tuple, shape: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, from diagonal blocks that double. A series in `lower` would blow up where keys repeat."""
    row, column = tl.arange(0, shape.rows)[:, None], tl.arange(0, shape.rows)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    side = 2
    while side < shape.rows:
        corners = tl.where((row // side) ^ (column // side) == 1, lower, 0.0)
        inverse -= product(product(inverse, corners, memory), inverse, memory)
        side *= 2
    return inverse


@triton.jit
def _update_cells(Updates: tl.tensor, number: tl.tensor, channel: tl.tensor, shape: tl.constexpr) -> tuple:
    """Pointers to u, w and the keys at the chunk's end, as in `chunk_updates`."""
    area: tl.constexpr = shape.rows * shape.channels
    cells = Updates + number * (3 * area) + tl.arange(0, shape.rows)[:, None] * shape.channels + channel[None, :]
    return cells, cells + area, cells + 2 * area


@triton.jit
def _closing_chunk(sequences: tl.tuple, shape: tl.constexpr) -> tuple:
    """The program's sequence, block and chunk; whether the call closes that block; and the chunk's number in it."""
    chunks: tl.constexpr = (shape.block + shape.rows - 1) // shape.rows
    sequence = find_sequence(sequences, tl.program_id(2))
    _, seen, length, _ = sequence
    block = closed_blocks(seen - 1, shape) + tl.program_id(0) // chunks
    number = (tl.program_id(2).to(tl.int64) * shape.heads + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    return sequence, block, tl.program_id(0) % chunks, block < closed_blocks(seen + length - 1, shape), number


@triton.jit(do_not_specialize=["capacity"])
def _keep_best(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple, Dropped: tl.tensor,
    capacity: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Store a chunk's kept tokens, and mark its others in `Dropped`."""
    sequence, block, chunk, closes, number = _closing_chunk(sequences, shape)
    if not closes:
        return

    head, row = tl.program_id(1), tl.arange(0, shape.rows)
    place = chunk * shape.rows + row
    index, wanted = block * shape.block + place, place < shape.block
    rows = token_rows(tokens, memory, sequence, index, head, shape)
    middle = token_rows(tokens, memory, sequence, block * shape.block + shape.block // 2, head, shape)[2]
    found = find_blocks(find_home(tl.program_id(2), sequence[0], capacity, memory, shape), block, None, shape)
    if shape.bits < 16:  # noqa: SIM102 (this one is settled when the kernel is compiled)
        if (head == 0) & (chunk == 0):
            store_phases(middle, memory, found, shape)
    first, count, entries = head_entries(memory, head, shape)
    rank = rank_tokens(chunk, block, tokens, weights, memory, sequence, head, shape)
    store_kept(rows, middle, memory, head, (found, entries, first + rank), wanted & (rank < count), shape)
    tl.store(Dropped + number * shape.rows + row, wanted & (rank >= count) & (index >= shape.sinks))


@triton.jit
def _prepare_updates(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple, Dropped: tl.tensor, Updates: tl.tensor,
    Fades: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Work out what a chunk's dropped tokens will do to the state."""
    sequence, block, chunk, closes, number = _closing_chunk(sequences, shape)
    if not closes:
        return

    head, row = tl.program_id(1), tl.arange(0, shape.rows)
    place = chunk * shape.rows + row
    wanted = place < shape.block
    rows = token_rows(tokens, memory, sequence, block * shape.block + place, head, shape)
    sums = entry_net_sums(weights.key_gates, rows, weights, memory, head, wanted, 2, shape)
    beta = tl.sigmoid(net_output(sums, weights.key_gates, head, 0, 2) + tl.load(weights.write_bias + head))
    beta = tl.where(tl.load(Dropped + number * shape.rows + row) != 0, beta, 0.0)
    rate = softplus(net_output(sums, weights.key_gates, head, 1, 2) + tl.load(weights.dt_bias + head))
    log_decay = tl.where(wanted, tl.maximum(-tl.exp(tl.load(weights.A_log + head)) * rate, _LOG_FLOOR), 0.0)
    from_start, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay)

    key = _mapped(weights.k_map, rows, weights, memory, head, wanted, 0, shape)
    key = (key * tl.rsqrt(tl.sum(key * key, 1) + 1e-6)[:, None]).to(Updates.dtype.element_ty)
    between = tl.where(place[:, None] > place[None, :], from_start[:, None] - from_start[None, :], float("-inf"))
    overlap = product(key, tl.trans(key), memory) * beta[:, None] * tl.exp(between)
    solver = _inverse(overlap, memory, shape) * beta[None, :]

    u, w, keys_at_end = _update_cells(Updates, number, tl.arange(0, shape.channels), shape)
    tl.store(w, product(solver * tl.exp(from_start)[None, :], key, memory))
    tl.store(keys_at_end, key * tl.exp(whole - from_start)[:, None])
    tl.store(u, product(solver, _mapped(weights.v_map, rows, weights, memory, head, wanted, 1, shape), memory))
    tl.store(Fades + number, tl.exp(whole))


@triton.jit(do_not_specialize=["most"])
def _write_states(
    memory: tl.tuple, sequences: tl.tuple, Updates: tl.tensor, Fades: tl.tensor, History: tl.tensor, most: tl.tensor,
    shape: tl.constexpr,
) -> None:  # fmt: skip
    """Take some columns of one state through its chunks' updates."""
    chunks: tl.constexpr = (shape.block + shape.rows - 1) // shape.rows
    head = tl.program_id(1)
    slot, seen, length, _ = find_sequence(sequences, tl.program_id(2))
    before = closed_blocks(seen - 1, shape)
    blocks = closed_blocks(seen + length - 1, shape) - before
    if History is None:  # noqa: SIM102 (this one is settled when the kernel is compiled)
        if blocks == 0:
            return

    row, column = tl.arange(0, shape.channels), tl.program_id(0) * shape.width + tl.arange(0, shape.width)
    area: tl.constexpr = shape.size * shape.size
    cells = row[:, None] * shape.size + column[None, :]
    used = (row < shape.size)[:, None] & (column < shape.size)[None, :]
    state = tl.load(find_state(memory, slot, head, before, shape) + cells, used & (before > 0), 0.0)
    owner = tl.program_id(2).to(tl.int64) * shape.heads + head
    if History is not None:
        tl.store(History + owner * (most + 1) * area + cells, state, used)
    for chunk in range(blocks * chunks):
        number = owner * most * chunks + chunk
        u = _update_cells(Updates, number, column, shape)[0]
        _all_of_u, w, keys_at_end = _update_cells(Updates, number, row, shape)
        written = tl.load(u) - product(tl.load(w), state, memory)
        state = product(tl.trans(tl.load(keys_at_end)), written, memory, state * tl.load(Fades + number))
        if History is not None:
            ends_block = chunk % chunks == chunks - 1
            tl.store(History + (owner * (most + 1) + chunk // chunks + 1) * area + cells, state, used & ends_block)
        if shape.states > 1:
            is_last_but_one = chunk == (blocks - 1) * chunks - 1
            tl.store(find_state(memory, slot, head, before + blocks - 1, shape) + cells, state, used & is_last_but_one)
    tl.store(find_state(memory, slot, head, before + blocks, shape) + cells, state, used)


class Closing:
    """For sequences with up to `longest` new tokens. The window must still hold the blocks that they close.

    Attributes:
        history: With `keeps_history`, [S, KV, n, D, D]: each state before the call, and after each closed block.
    """

    def __init__(
        self,
        tokens: FlatTokens,
        weights: WriteWeights,
        memory: Memory,
        sequences: Sequences,
        longest: int,
        shape: Shape,
        keeps_history: bool,
    ) -> None:
        count, self.most = len(sequences.slots), triton.cdiv(longest, shape.block)
        self.grid = self.most * triton.cdiv(shape.block, shape.rows), shape.heads, count
        self.inputs, self.shape = (tokens, weights, memory, sequences), shape
        self.warps = 4 if shape.channels * shape.rows <= 64 * 128 else 8

        room, chunks = memory.mixing.new_empty, math.prod(self.grid)
        self.dropped = room(chunks, shape.rows, dtype=torch.int8)
        self.updates = room(chunks, 3, shape.rows, shape.channels)
        self.fades = room(chunks, dtype=torch.float32)
        self.history = room(count, shape.heads, self.most + 1, shape.size, shape.size) if keeps_history else None

    def keep_best(self, capacity: int) -> None:
        _keep_best[self.grid](*self.inputs, self.dropped, capacity, self.shape, num_warps=self.warps, num_stages=1)

    def write_states(self) -> None:
        """After `keep_best`. Each state takes its chunks in turn, which leaves most of a GPU free for other work."""
        shape, changes = self.shape, (self.updates, self.fades)
        _prepare_updates[self.grid](*self.inputs, self.dropped, *changes, shape, num_warps=self.warps, num_stages=1)
        _write_states[triton.cdiv(shape.size, shape.width), *self.grid[1:]](
            *self.inputs[2:], *changes, self.history, self.most, shape, num_warps=self.warps, num_stages=shape.stages
        )
