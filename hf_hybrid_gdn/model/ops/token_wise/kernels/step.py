"""One token for each sequence.

A head's softmax is taken in parts, side by side: runs of its open tokens, runs of its kept entries, and the state.
Heads keep very unequal counts, so each gets runs in proportion to its count, and all the runs are about as long.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...backends import sharing_a_core
from ...streams import branch, fork_point
from ..arguments import FlatTokens, Pages, Sequences, Weights
from ..pools import Pools
from ..settings import Settings
from .addresses import find_blocks, find_home, find_state
from .closing import Closing
from .codes import attend_codes, attend_unrounded, centre_scores, mixed_query
from .launch import Memory, Shape, capacity_of, hardware, memory_of, shape_of
from .state_entry import mapped_query, query_gates, standardised_query, state_value
from .tiles import (
    LOWEST,
    add_to_softmax,
    closed_blocks,
    empty_softmax,
    find_sequence,
    head_entries,
    keep_in_window,
    load_rows,
    load_vector,
    open_count,
    product,
    store_rows,
    with_sink,
)
from .window import attend_window

# A core holds this many runs of entries at once. They are split until all the cores are full, within these lengths.
_RUNS_A_CORE = 16
_FEWEST_ENTRIES, _MOST_ENTRIES = tl.constexpr(128), 1024
_MOST_OPEN_RUNS = 8
_OPEN_KEYS = 16
# When the heads outnumber the cores, so many of `_finish`'s programs share a core, in narrow tiles.
_FINISHES_A_CORE, _FINISH_WARPS, _FINISH_WIDTH = 4, 4, 32
# A matrix product needs this many rows.
_ROWS = tl.constexpr(16)
_BLOCKS_AT_ONCE = tl.constexpr(32)


class _Scratch(NamedTuple):
    """What one kernel leaves for the next. There are S sequences, and G of the H query heads share a key-value head.

    Attributes:
        mixed, centre_scores: [S, H, D] and [S, KV, blocks, G], for `attend_codes`.
        asking, logits, gates: [S, H, D], and [S, H] twice, for the state's entry.
        open_contexts, open_masses: [S, KV, runs, G, D] and [S, KV, runs, G].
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
def _attend_to_open(
    tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple, shape: tl.constexpr
) -> None:
    head, run, runs, number = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    sequence = find_sequence(sequences, number)
    first, end = _run_bounds(run, runs, open_count(sequence[1], shape), shape.keys)
    result = ((number.to(tl.int64) * shape.heads + head) * runs + run) * shape.groups
    contexts, masses = scratch.open_contexts + result * shape.size, scratch.open_masses + result
    attend_window(contexts, masses, first, end, tokens, memory, sequence, head, shape)


@triton.jit(do_not_specialize=["count"])
def _ask_states(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple, count: tl.tensor,
    shape: tl.constexpr,
) -> None:  # fmt: skip
    """For one query head of several sequences, which share its weights."""
    head, number = tl.program_id(0), tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)
    wanted, result = number < count, number * (shape.heads * shape.groups) + head
    _, index, _, token = find_sequence(sequences, tl.minimum(number, count - 1))
    logit, gate = query_gates(tokens, weights, memory, token, wanted, head, closed_blocks(index, shape), shape)
    query = standardised_query(tokens, weights, token, head, tl.arange(0, shape.channels), wanted, shape)
    for first in tl.range(0, shape.size, shape.width, num_stages=1):
        row = first + tl.arange(0, shape.width)
        asking = mapped_query(query, weights, memory, head, row, shape)
        store_rows(scratch.asking + result * shape.size, row, asking, wanted, shape)
    tl.store(scratch.logits + result, logit, wanted)
    tl.store(scratch.gates + result, gate, wanted)


@triton.jit(do_not_specialize=["capacity"])
def _prepare_queries(
    tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple, capacity: tl.tensor, shape: tl.constexpr
) -> None:
    """For some of a sequence's queries: their scores for a tile of blocks' centres or, behind those, their mixing."""
    heads: tl.constexpr = shape.heads * shape.groups
    block_tile, number = tl.program_id(1), tl.program_id(2)
    slot, index, _, token = find_sequence(sequences, number)
    query_head = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    head, wanted = query_head // shape.groups, query_head < heads
    queries = tokens.query + (token * heads + query_head) * shape.size
    closed = closed_blocks(index, shape)
    if block_tile == tl.num_programs(1) - 1:
        mixed = mixed_query(queries, head, wanted, memory, shape)
        rows = scratch.mixed + (number * heads + query_head) * shape.size
        store_rows(rows, tl.arange(0, shape.channels), mixed, wanted, shape)
    elif block_tile * _BLOCKS_AT_ONCE < closed:
        block = block_tile * _BLOCKS_AT_ONCE + tl.arange(0, _BLOCKS_AT_ONCE)
        found = find_blocks(find_home(number, slot, capacity, memory, shape), block, block < closed, shape)
        scores = centre_scores(queries, head, wanted, found, block < closed, memory, shape)
        first = (number.to(tl.int64) * shape.heads + head) * capacity * shape.groups + query_head % shape.groups
        cells = scratch.centre_scores + first[:, None] + block[None, :] * shape.groups
        tl.store(cells, scores, wanted[:, None] & (block < closed)[None, :])


@triton.jit
def _runs_by_head(memory: tl.tuple, closed: tl.tensor, most_runs: tl.tensor, shape: tl.constexpr) -> tuple:
    """How many runs of kept entries each head has, and where they end among a sequence's. A short one has fewer."""
    head = tl.arange(0, triton.next_power_of_2(shape.heads))
    is_head = head < shape.heads
    counts = tl.load(memory.firsts + head + 1, is_head, 0) - tl.load(memory.firsts + head, is_head, 0)
    entries = tl.maximum(tl.sum(counts), 1)
    runs = tl.cdiv(counts * tl.minimum(most_runs, tl.cdiv(closed * entries, _FEWEST_ENTRIES)), entries)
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
    closed = closed_blocks(index, shape)
    runs, ends = _runs_by_head(memory, closed, kept_runs, shape)
    if part >= tl.sum(runs):
        return
    head = tl.sum((ends <= part).to(tl.int32))
    own_runs, count = _pick(runs, head), head_entries(memory, head, shape)[1]
    run = part - (_pick(ends, head) - own_runs)
    first, end = _run_bounds(run, own_runs, closed * count, shape.codes)

    result = (number * tl.num_programs(0) + part) * shape.groups
    contexts, masses = scratch.kept_contexts + result * shape.size, scratch.kept_masses + result
    home = find_home(number, slot, capacity, memory, shape)
    if shape.bits == 16:
        queries = tokens.query + (token * shape.heads + head) * (shape.groups * shape.size)
        attend_unrounded(queries, contexts, masses, memory, home, first, end, head, shape)
    else:
        first_query = (number * shape.heads + head) * shape.groups
        queries, scores = scratch.mixed + first_query * shape.size, scratch.centre_scores + first_query * capacity
        attend_codes(queries, scores, contexts, masses, memory, home, first, end, head, shape)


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


@triton.jit
def _keep_token(tokens: tl.tuple, memory: tl.tuple, sequences: tl.tuple, shape: tl.constexpr) -> None:
    """Put one head of one sequence's token in the window. A sink has a place of its own, beside that in the ring."""
    sequence = find_sequence(sequences, tl.program_id(1))
    _, index, length, _ = sequence
    as_sink = tl.arange(0, 2) == 1
    places = tl.where(as_sink, index, shape.sinks + index % shape.ring)
    wanted = (~as_sink | (index < shape.sinks)) & (length > 0)
    keep_in_window(tokens, memory, sequence, index + 0 * places, places, wanted, tl.program_id(0), shape)


@triton.jit(do_not_specialize=["open_runs", "kept_runs", "kept_parts"])
def _finish(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequences: tl.tuple, scratch: tl.tuple, Output: tl.tensor,
    open_runs: tl.tensor, kept_runs: tl.tensor, kept_parts: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Read one head's state, merge it with the head's parts, and put the token in the window."""
    head, number = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot, index, length, token = find_sequence(sequences, number)
    if length == 0:
        return
    closed, group, channel = closed_blocks(index, shape), tl.arange(0, shape.group_rows), tl.arange(0, shape.channels)
    is_query, owner = group < shape.groups, number * shape.heads + head
    query = owner * shape.groups + group

    state = find_state(memory, slot, head, closed, shape)
    read = tl.full([shape.group_rows, shape.channels], 0, tl.float32)
    for first_row in tl.range(0, shape.size, shape.width, num_stages=1):
        row = first_row + tl.arange(0, shape.width)
        asking = load_rows(scratch.asking + query * shape.size, row, is_query, shape)
        some = load_rows(state + row * shape.size, channel, (row < shape.size) & (closed > 0), shape)
        read = product(asking, some, memory, read)
    logit, gate = tl.load(scratch.logits + query, is_query, LOWEST), tl.load(scratch.gates + query, is_query, 0.0)
    from_state = state_value(read, gate, weights, head * shape.groups + group, shape)

    runs, ends = _runs_by_head(memory, closed, kept_runs, shape)
    first = number * kept_parts + _pick(ends - runs, head)
    softmax = _merged_kept(first, _pick(runs, head), memory, scratch, head, shape)
    parts = scratch.open_contexts, scratch.open_masses, owner * open_runs, open_runs
    softmax = _add_parts(softmax, *parts, channel, 2 * _ROWS, shape)
    peak, mass, total = with_sink(softmax, tokens, head * shape.groups + group, shape)
    higher = tl.maximum(peak, logit)
    of_keys, of_state = tl.exp2(peak - higher)[:, None], tl.exp2(logit - higher)[:, None]
    output = (total * of_keys + from_state * of_state) / (mass[:, None] * of_keys + of_state)
    rows = Output + ((token * shape.heads + head) * shape.groups + group) * shape.size
    store_rows(rows, channel, output, is_query, shape)
    _keep_token(tokens, memory, sequences, shape)


def _scratch(memory: Memory, count: int, capacity: int, open_runs: int, kept_parts: int, shape: Shape) -> _Scratch:
    def room(*sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return memory.mixing.new_empty((count, *sizes), dtype=dtype)

    heads, half = shape.heads * shape.groups, memory.mixing.dtype
    return _Scratch(
        mixed=room(heads, shape.size, dtype=half),
        centre_scores=room(heads, capacity),
        asking=room(heads, shape.size, dtype=half),
        logits=room(heads),
        gates=room(heads),
        open_contexts=room(heads, open_runs, shape.size),
        open_masses=room(heads, open_runs),
        kept_contexts=room(kept_parts, shape.groups, shape.size, dtype=half if shape.bits < 16 else torch.float32),
        kept_masses=room(kept_parts, shape.groups),
    )


def _sharing(programs: int, warps: int, shape: Shape) -> dict[str, int]:
    """The largest heads need all of a warp's registers."""
    return sharing_a_core(programs, warps) if shape.channels <= 128 else {"num_warps": warps}


def _run_options(shape: Shape) -> dict[str, int]:
    """A run of codes takes a single warp, which waits for no other."""
    return {"num_stages": 2} | ({"num_warps": 4} if shape.bits == 16 else _sharing(_RUNS_A_CORE, 1, shape))


def step(
    tokens: FlatTokens,
    weights: Weights,
    pools: Pools,
    sequences: Sequences,
    output: Tensor,
    settings: Settings,
    pages: Pages | None = None,
    ready: torch.cuda.Event | None = None,
) -> None:
    """`prefill` for sequences with one new token each, or none. Its launches depend only on the shapes of the tensors.

    In a ring with n spare places, up to n of the sequences may share a slot: a token, and the drafts that follow it.

    Args:
        ready: From `fork_point`, once `sequences` and `pages` were complete. Closing a block needs no new token, so
            it can be done from then on, beside the earlier layers.
    """
    shape, capacity, count = shape_of(weights, pools, pages, settings), capacity_of(pools, pages), len(sequences.slots)
    memory, cores = memory_of(weights, pools, pages, settings, shape), hardware(output.device).cores
    heads, entries = shape.heads * shape.groups, sum(settings.counts)
    open_runs = max(min(_RUNS_A_CORE * cores // (count * shape.heads), _MOST_OPEN_RUNS), 1)
    # Each head's share of the runs is rounded up.
    filling = min(_RUNS_A_CORE * cores // count - shape.heads, capacity * entries // _FEWEST_ENTRIES.value)
    kept_runs = max(filling, capacity * entries // _MOST_ENTRIES, 1)
    kept_parts = sum(triton.cdiv(each * kept_runs, max(entries, 1)) for each in settings.counts)
    scratch = _scratch(memory, count, capacity, open_runs, kept_parts, shape)
    # With so few rows a product can take more channels at once, and waits for memory less often.
    wide = shape._replace(width=min(2 * shape.width, shape.channels))
    common = memory, sequences, scratch

    def close_blocks() -> None:
        closing = Closing(tokens, weights.write, memory, sequences, 1, shape, keeps_history=False)
        closing.keep_best(capacity)
        closing.write_states()

    def attend_to_open() -> None:
        if shape.ring > shape.span:
            _keep_token[shape.heads, count](tokens, memory, sequences, shape)
        _attend_to_open[shape.heads, open_runs, count](
            tokens, *common, shape._replace(keys=_OPEN_KEYS, stages=2), **_sharing(_RUNS_A_CORE, 1, shape)
        )

    def ask_states() -> None:
        _ask_states[heads, triton.cdiv(count, _ROWS.value)](tokens, weights.read, *common, count, wide, num_stages=1)

    def finish() -> None:
        # More warps shorten one program's wait, but fewer programs then fit on a core.
        tiles, options = wide, {"num_warps": 8}
        if count * shape.heads > cores:
            tiles = shape._replace(width=min(shape.width, _FINISH_WIDTH), keys=min(shape.keys, 16))
            options = _sharing(_FINISHES_A_CORE, _FINISH_WARPS, shape)
        _finish[shape.heads, count](
            tokens, weights.read, *common, output, open_runs, kept_runs, kept_parts, tiles, num_stages=2, **options
        )

    with torch.cuda.device_of(output):
        await_closing = branch(ready, "closing", close_blocks)
        has_token = fork_point(output)
        await_questions = branch(has_token, "questions", ask_states)
        await_open = branch(has_token, "window", attend_to_open)
        await_closing()
        if shape.bits < 16:
            grid = triton.cdiv(heads, _ROWS.value), triton.cdiv(capacity, _BLOCKS_AT_ONCE.value) + 1, count
            _prepare_queries[grid](tokens, *common, capacity, wide, num_stages=1)
        _attend_to_kept[kept_parts, count](tokens, *common, capacity, kept_runs, shape, **_run_options(shape))
        await_open()
        await_questions()
        finish()
