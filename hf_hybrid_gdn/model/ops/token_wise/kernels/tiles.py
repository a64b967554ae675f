"""The parts that the kernels share. Each works on a tile of tokens by channels.

A `sequence` is the tuple that `find_sequence` returns, and an `index` counts tokens from the start of their document.
"""

import math

import triton
import triton.language as tl

from ...attention.reference import MASKED
from .addresses import find_stored, window_places, window_rows

# A kernel can read a global only if it is marked as a constant.
LOWEST = tl.constexpr(MASKED)
LOG2_E = tl.constexpr(math.log2(math.e))
# The columns of a `HeadNet`'s tile: its hidden units, and behind them its outputs.
NET_COLUMNS, _HIDDEN = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def find_sequence(sequences: tl.tuple, number: tl.tensor) -> tuple:
    """Its slot, how many tokens it has had, how many it has now, and where those start."""
    slot, start = tl.load(sequences.slots + number).to(tl.int64), tl.load(sequences.starts + number).to(tl.int64)
    return slot, tl.load(sequences.seen + number).to(tl.int32), tl.load(sequences.lengths + number).to(tl.int32), start


@triton.jit
def closed_blocks(index: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """`Settings.closed`."""
    return tl.maximum(index // shape.block - shape.lag, 0)


@triton.jit
def dropped_tokens(blocks: tl.tensor, count: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """`Settings.dropped`."""
    only_sinks: tl.constexpr = shape.sinks // shape.block
    of_first = tl.where(blocks > only_sinks, tl.maximum(shape.block - shape.sinks % shape.block - count, 0), 0)
    return of_first + tl.maximum(blocks - only_sinks - 1, 0) * (shape.block - count)


@triton.jit
def head_entries(memory: tl.tuple, head: tl.tensor, shape: tl.constexpr) -> tuple:
    """Where the head's entries start in a block, how many they are, and how many all the heads have."""
    first = tl.load(memory.firsts + head)
    return first, tl.load(memory.firsts + head + 1) - first, tl.load(memory.firsts + shape.heads)


@triton.constexpr_function
def _row_alignment(size: int) -> int:
    """In bytes, of rows of `size` numbers in half precision or more."""
    return math.gcd(2 * size, 16)


@triton.jit
def token_rows(
    tokens: tl.tuple, memory: tl.tuple, sequence: tl.tuple, index: tl.tensor, head: tl.tensor, shape: tl.constexpr
) -> tuple:
    """Pointers to the keys, values and rotations of open tokens, be they this call's or in the window."""
    slot, seen, _, start = sequence
    new = start + (index - seen)
    new_entry = (new * shape.heads + head) * shape.size
    old_entry, old_rotations = window_rows(memory, slot, window_places(index, shape), head, shape)
    is_new = index >= seen
    # The compiler forgets a pointer's alignment when it is one of two, and would then load each channel by itself.
    alignment: tl.constexpr = _row_alignment(shape.size)
    return (
        tl.multiple_of(tl.where(is_new, tokens.key + new_entry, old_entry), alignment),
        tl.multiple_of(tl.where(is_new, tokens.value + new_entry, old_entry + shape.size), alignment),
        tl.multiple_of(tl.where(is_new, tokens.rotations + new * (shape.size // 2 * 2), old_rotations), alignment),
    )


@triton.jit
def load_rows(rows: tl.tensor, channel: tl.tensor, wanted: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Those channels of the vector at each of the pointers `rows`, or zeros where it is not `wanted`."""
    return tl.load(rows[:, None] + channel[None, :], wanted[:, None] & (channel < shape.size)[None, :], 0.0)


@triton.jit
def store_rows(rows: tl.tensor, channel: tl.tensor, tile: tl.tensor, wanted: tl.tensor, shape: tl.constexpr) -> None:
    tl.store(rows[:, None] + channel[None, :], tile, wanted[:, None] & (channel < shape.size)[None, :])


@triton.jit
def load_vector(
    vectors: tl.tensor, number: tl.tensor, channel: tl.tensor, beyond: tl.constexpr, shape: tl.constexpr
) -> tl.tensor:
    """[1, channels] in fp32, from `vectors` [..., D]."""
    return tl.load(vectors + number * shape.size + channel, channel < shape.size, beyond).to(tl.float32)[None, :]


@triton.jit
def product(left: tl.tensor, right: tl.tensor, memory: tl.tuple, total: tl.tensor = None) -> tl.tensor:
    """total + left @ right, summed in fp32."""
    dtype: tl.constexpr = memory.mixing.dtype.element_ty
    return tl.dot(left.to(dtype), right.to(dtype), total)


@triton.jit
def pairing(channel: tl.tensor, shape: tl.constexpr) -> tuple:
    """Whether each channel turns; its partner; its pair's place in a rotation; and 1 if it leads the pair, or -1."""
    run, place = channel // shape.reach, channel % shape.reach
    turns = channel < shape.size // (2 * shape.reach) * (2 * shape.reach)
    return turns, (run ^ 1) * shape.reach + place, run // 2 * shape.reach + place, 1 - 2 * (run % 2)


@triton.jit
def load_unrotated(
    rows: tl.tensor, rotations: tl.tensor, channel: tl.tensor, wanted: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """`rotation.unrotated`, in fp32."""
    x = load_rows(rows, channel, wanted, shape).to(tl.float32)
    if shape.reach:
        turns, partner, pair, sign = pairing(channel, shape)
        mask = wanted[:, None] & turns[None, :]
        other = tl.load(rows[:, None] + partner[None, :], mask, 0.0).to(tl.float32)
        cos = tl.load(rotations[:, None] + pair[None, :], mask, 1.0).to(tl.float32)
        sin = tl.load(rotations[:, None] + shape.size // 2 + pair[None, :], mask, 0.0).to(tl.float32)
        x = (x * cos + other * sin * sign[None, :]) / tl.maximum(cos * cos + sin * sin, 1e-12)
    return x


@triton.jit
def key_centres(
    memory: tl.tuple, head: tl.tensor, phases: tl.tensor, channel: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """`rounding.block_centres` for keys with RoPE. `phases` [blocks, channels] are those of the channels' pairs."""
    turns, partner, _, sign = pairing(channel, shape)
    centre = load_vector(memory.centre, 2 * head, channel, 0.0, shape)
    other = load_vector(memory.centre, 2 * head, partner, 0.0, shape)
    cos, sin = tl.load(memory.circle + 2 * phases), tl.load(memory.circle + 2 * phases + 1)
    return tl.where(turns[None, :], centre * cos - other * sin * sign[None, :], centre)


@triton.jit
def load_phases(
    memory: tl.tuple, found: tl.tuple, channel: tl.tensor, wanted: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """[blocks, channels]: those of the channels' pairs, in the blocks from `find_blocks`."""
    turns, _, pair, _ = pairing(channel, shape)
    rows = find_stored(memory.phases, found, 1, 0, shape.size // 2, shape)
    return tl.load(rows[:, None] + pair[None, :], wanted[:, None] & turns[None, :], 0).to(tl.int32)


@triton.jit
def add_net_inputs(
    sums: tl.tensor, x: tl.tensor, net: tl.tuple, inputs: tl.tensor, used: tl.tensor, memory: tl.tuple,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add some of a `HeadNet`'s inputs `x` to its `sums`. `inputs` are counted through all the heads."""
    column = tl.arange(0, NET_COLUMNS)[None, :]
    up = tl.load(net.up + inputs[:, None] * _HIDDEN + column, used[:, None] & (column < _HIDDEN), 0.0)
    weights = up.to(tl.float32)
    for output in tl.static_range(OUTPUTS):
        direct = tl.load(net.direct + inputs * OUTPUTS + output, used, 0.0).to(tl.float32)
        weights = tl.where(column == _HIDDEN + output, direct[:, None], weights)
    return product(x, weights, memory, sums)


@triton.jit
def net_output(
    sums: tl.tensor, net: tl.tuple, head: tl.tensor, OUTPUT: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, NET_COLUMNS)[None, :]
    unit, is_hidden = head * _HIDDEN + column, column < _HIDDEN
    hidden = sums + tl.load(net.up_bias + unit, is_hidden, 0.0).to(tl.float32)
    down = tl.load(net.down + unit * OUTPUTS + OUTPUT, is_hidden, 0.0).to(tl.float32)
    return tl.sum(tl.where(column == _HIDDEN + OUTPUT, sums, hidden * tl.sigmoid(hidden) * down), 1)


@triton.jit
def capped(scores: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The teacher's bound on scores that are scaled, and in base 2."""
    if shape.softcap > 0:
        bound: tl.constexpr = LOG2_E * shape.softcap
        scores = (2 * tl.sigmoid(scores * (2 / bound)) - 1) * bound
    return scores


@triton.jit
def empty_softmax(ROWS: tl.constexpr, shape: tl.constexpr) -> tuple:
    """A running softmax is its peak, in base 2, its mass and its sum of values."""
    peak, mass = tl.full([ROWS], LOWEST, tl.float32), tl.full([ROWS], 0, tl.float32)
    return peak, mass, tl.full([ROWS, shape.channels], 0, tl.float32)


@triton.jit
def with_sink(softmax: tl.tuple, tokens: tl.tuple, head: tl.tensor, shape: tl.constexpr) -> tuple:
    """Add the teacher's learned sink, if it has any: a logit with no value. `head` has the query head of each row."""
    if tokens.sink_logits is not None:
        peak, mass, total = softmax
        logit = tl.load(tokens.sink_logits + head, head < shape.heads * shape.groups, 0.0).to(tl.float32) * LOG2_E
        higher = tl.maximum(peak, logit)
        fade = tl.exp2(peak - higher)
        softmax = higher, mass * fade + tl.exp2(logit - higher), total * fade[:, None]
    return softmax


@triton.jit
def add_to_softmax(softmax: tl.tuple, scores: tl.tensor, FACTOR: tl.constexpr, value: tl.tensor) -> tuple:
    """`scores` times `FACTOR` are in base 2. That product is then part of the subtraction, and costs nothing."""
    peak, mass, total = softmax
    higher = tl.maximum(peak, tl.max(scores, 1) * FACTOR)
    weights, fade = tl.exp2(scores * FACTOR - higher[:, None]), tl.exp2(peak - higher)
    return higher, mass * fade + tl.sum(weights, 1), tl.dot(weights.to(value.dtype), value, total * fade[:, None])


@triton.jit
def store_part(softmax: tl.tuple, Contexts: tl.tensor, Masses: tl.tensor, shape: tl.constexpr) -> None:
    """For the G queries of one head: their means [G, D] over a part of the keys, and the logs [G] of its masses."""
    peak, mass, total = softmax
    group, mass = tl.arange(0, shape.group_rows), tl.maximum(mass, 1e-30)
    is_query = group < shape.groups
    store_rows(Contexts + group * shape.size, tl.arange(0, shape.channels), total / mass[:, None], is_query, shape)
    tl.store(Masses + group, peak + tl.log2(mass), is_query)


@triton.jit
def attend_tile(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, visible: tl.tensor, softmax: tl.tuple, shape: tl.constexpr
) -> tuple:
    """Add unrounded keys to a running `softmax`. `visible` may be None."""
    to_base_2: tl.constexpr = LOG2_E * shape.scaling
    scores = tl.dot(query, tl.trans(key))
    if shape.softcap > 0:
        scores = capped(scores * to_base_2, shape) / to_base_2
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    return add_to_softmax(softmax, scores, to_base_2, value)


@triton.jit
def attend_open(
    query: tl.tensor, index: tl.tensor, closed: tl.tensor, first: tl.tensor, end: tl.tensor, softmax: tl.tuple,
    tokens: tl.tuple, memory: tl.tuple, sequence: tl.tuple, head: tl.tensor, shape: tl.constexpr,
) -> tuple:  # fmt: skip
    """Add the open tokens from `first` to `end`, as `open_count` counts them, for the queries at `index`."""
    channel = tl.arange(0, shape.channels)
    skipped = tl.maximum(closed * shape.block - shape.sinks, 0)
    for start in range(first, end, shape.keys):
        number = start + tl.arange(0, shape.keys)
        key_index = tl.where(number < shape.sinks, number, number + skipped)
        keys, values, _ = token_rows(tokens, memory, sequence, key_index, head, shape)
        wanted = number < end
        visible = wanted[None, :] & (key_index[None, :] <= index[:, None])
        key, value = load_rows(keys, channel, wanted, shape), load_rows(values, channel, wanted, shape)
        softmax = attend_tile(query, key, value, visible, softmax, shape)
    return softmax


@triton.jit
def open_count(index: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """How many tokens the one at `index` sees exactly: the sinks, and then those of the open blocks."""
    return index + 1 - tl.maximum(closed_blocks(index, shape) * shape.block - shape.sinks, 0)


@triton.jit
def keep_in_window(
    tokens: tl.tuple, memory: tl.tuple, sequence: tl.tuple, index: tl.tensor, places: tl.tensor, wanted: tl.tensor,
    head: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Copy this call's tokens at `index` to those `places` of the window."""
    slot, seen, _, start = sequence
    channel = tl.arange(0, shape.channels)
    new = start + (index - seen)
    source = (new * shape.heads + head) * shape.size
    target, target_rotations = window_rows(memory, slot, places, head, shape)
    store_rows(target, channel, load_rows(tokens.key + source, channel, wanted, shape), wanted, shape)
    store_rows(target + shape.size, channel, load_rows(tokens.value + source, channel, wanted, shape), wanted, shape)
    table: tl.constexpr = shape.size // 2 * 2
    mask = wanted[:, None] & (channel < table)[None, :] & (head == 0)
    rotations = tl.load(tokens.rotations + new[:, None] * table + channel[None, :], mask)
    tl.store(target_rotations[:, None] + channel[None, :], rotations, mask)
