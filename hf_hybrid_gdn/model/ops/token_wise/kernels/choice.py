"""Scores a closing block's tokens, and stores the best as codes."""

import math

import triton
import triton.language as tl

from ..reference import TIE_BREAK
from ..rounding import PHASES, STEPS
from .addresses import find_stored
from .tiles import (
    LOWEST,
    NET_COLUMNS,
    add_net_inputs,
    key_centres,
    load_rows,
    load_unrotated,
    load_vector,
    net_output,
    pairing,
    product,
    store_rows,
    token_rows,
)

_TIE_BREAK, _STEP_4, _STEP_8 = map(tl.constexpr, (TIE_BREAK, STEPS[4], STEPS[8]))
_PHASES, _PHASE_BITS, _PHASE_ANGLE = map(tl.constexpr, (PHASES, PHASES.bit_length() - 1, 2 * math.pi / PHASES))
_LARGEST_HALF = tl.constexpr(65504.0)


@triton.jit
def standardised(
    rows: tl.tuple, weights: tl.tuple, head: tl.tensor, channel: tl.tensor, wanted: tl.tensor, PART: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keys without RoPE (`PART` 0) or values (1), from `token_rows`."""
    if PART == 0:
        x = load_unrotated(rows[0], rows[2], channel, wanted, shape)
    else:
        x = load_rows(rows[1], channel, wanted, shape).to(tl.float32)
    mean = load_vector(weights.entry_mean, 2 * head + PART, channel, 0.0, shape)
    return (x - mean) / load_vector(weights.entry_deviation, 2 * head + PART, channel, 1.0, shape)


@triton.jit
def entry_net_sums(
    net: tl.tuple, rows: tl.tuple, weights: tl.tuple, memory: tl.tuple, head: tl.tensor, wanted: tl.tensor,
    OUTPUTS: tl.constexpr, shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For `net_output`, from a net that takes each token's key and value."""
    sums = tl.full([shape.rows, NET_COLUMNS], 0, tl.float32)
    for part in tl.static_range(2):
        for first in range(0, shape.size, shape.width):
            channel = first + tl.arange(0, shape.width)
            x = standardised(rows, weights, head, channel, wanted, part, shape)
            inputs = (2 * head + part) * shape.size + channel
            sums = add_net_inputs(sums, x, net, inputs, channel < shape.size, memory, OUTPUTS)
    return sums


@triton.jit
def rank_tokens(
    own_chunk: tl.tensor, block: tl.tensor, tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, sequence: tl.tuple,
    head: tl.tensor, shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each token of one chunk of `block`, how many of the block's are better. Each chunk scores them all."""
    chunks: tl.constexpr = (shape.block + shape.rows - 1) // shape.rows
    row = tl.arange(0, shape.rows)
    own_place, own_score = own_chunk * shape.rows + row, tl.full([shape.rows], 0, tl.float32)
    rank = tl.full([shape.rows], 0, tl.int32)
    # The chunk's own turn is the first, so that the others can be compared with it.
    for turn in range(chunks):
        place = (own_chunk + turn) % chunks * shape.rows + row
        index, wanted = block * shape.block + place, place < shape.block
        rows = token_rows(tokens, memory, sequence, index, head, shape)
        sums = entry_net_sums(weights.token_score, rows, weights, memory, head, wanted, 1, shape)
        score = net_output(sums, weights.token_score, head, 0, 1) + place * _TIE_BREAK
        score = tl.where(index < shape.sinks, LOWEST, score)
        own_score = tl.where(turn == 0, score, own_score)

        wins_tie = (score[None, :] == own_score[:, None]) & (place[None, :] < own_place[:, None])
        is_better = wanted[None, :] & ((score[None, :] > own_score[:, None]) | wins_tie)
        rank += tl.sum(is_better.to(tl.int32), 1)
    return rank


@triton.jit
def _phases(rotation: tl.tensor, pair: tl.tensor, wanted: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """`rounding.block_phases`, by bisection, since Triton has no arctangent that runs everywhere."""
    cos = tl.load(rotation + pair, wanted, 1.0).to(tl.float32)
    sin = tl.load(rotation + shape.size // 2 + pair, wanted, 0.0).to(tl.float32)
    phase = tl.zeros(pair.shape, tl.int32)
    step = tl.full([], _PHASES, tl.int32)
    for _bit in range(_PHASE_BITS):
        step //= 2
        higher = phase + step
        border = (higher - 0.5) * _PHASE_ANGLE
        phase = tl.where(sin * tl.cos(border) > cos * tl.sin(border), higher, phase)
    return phase


@triton.jit
def _mixed(
    rows: tl.tensor, middle: tl.tensor, memory: tl.tuple, head: tl.tensor, kept: tl.tensor, PART: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keys or values as they are rounded. `middle` points to the rotation of their block's middle token."""
    column = tl.arange(0, shape.channels)
    mixed = tl.full([shape.rows, shape.channels], 0, tl.float32)
    for first in range(0, shape.size, shape.width):
        channel = first + tl.arange(0, shape.width)
        if PART == 0 and shape.reach:
            turns, _, pair, _ = pairing(channel, shape)
            centre = key_centres(memory, head, _phases(middle, pair, turns, shape)[None, :], channel, shape)
        else:
            centre = load_vector(memory.centre, 2 * head + PART, channel, 0.0, shape)
        x = load_rows(rows, channel, kept, shape).to(tl.float32) - centre
        x /= load_vector(memory.unit, 2 * head + PART, channel, 1.0, shape)
        matrix = tl.load(memory.mixing + channel[:, None] * shape.channels + column[None, :])
        mixed = product(x, matrix, memory, mixed)
    return mixed


@triton.jit
def _store_codes(
    mixed: tl.tensor, memory: tl.tuple, entry: tl.tuple, kept: tl.tensor, PART: tl.constexpr, shape: tl.constexpr
) -> None:
    """`rounding.encode`."""
    middle: tl.constexpr = 1 << (shape.bits - 1)
    step: tl.constexpr = _STEP_4 if shape.bits == 4 else _STEP_8
    used = (tl.arange(0, shape.channels) < shape.size)[None, :]

    power = tl.sum(mixed * mixed, 1) / shape.size
    codes = tl.floor(mixed / tl.maximum(tl.sqrt(power) * step, 1e-12)[:, None])
    codes = tl.minimum(tl.maximum(codes, -middle), middle - 1)
    levels = tl.where(used, codes + 0.5, 0.0)
    overlap = tl.maximum(tl.sum(levels * mixed, 1) / shape.size, 1e-12)
    scale = power / overlap if PART == 0 else overlap / (tl.sum(levels * levels, 1) / shape.size)
    tl.store(find_stored(memory.scales, *entry, 2, shape) + PART, tl.minimum(scale, _LARGEST_HALF), kept)

    packed = (codes + middle).to(tl.int32)
    if shape.bits == 4:
        low, high = tl.split(tl.reshape(packed, [shape.rows, shape.channels // 2, 2]))
        packed = low | high << 4
    byte_count: tl.constexpr = shape.size * shape.bits // 8
    byte = tl.arange(0, packed.shape[1])[None, :]
    rows = find_stored(memory.codes, *entry, 2 * byte_count, shape) + PART * byte_count
    tl.store(rows[:, None] + byte, packed, kept[:, None] & (byte < byte_count))


@triton.jit
def store_kept(
    rows: tl.tuple, middle: tl.tensor, memory: tl.tuple, head: tl.tensor, entry: tl.tuple, kept: tl.tensor,
    shape: tl.constexpr,
) -> None:  # fmt: skip
    """Store the tokens at `rows` that are `kept`. `entry` tells `find_stored` their block, its rows, and theirs."""
    channel = tl.arange(0, shape.channels)
    for part in tl.static_range(2):
        if shape.bits == 16:
            target = find_stored(memory.codes, *entry, 2 * shape.size, shape) + part * shape.size
            store_rows(target, channel, load_rows(rows[part], channel, kept, shape), kept, shape)
        else:
            _store_codes(_mixed(rows[part], middle, memory, head, kept, part, shape), memory, entry, kept, part, shape)


@triton.jit
def store_phases(middle: tl.tensor, memory: tl.tuple, found: tl.tuple, shape: tl.constexpr) -> None:
    pair = tl.arange(0, shape.channels // 2)
    wanted = pair < shape.size // 2
    stored = find_stored(memory.phases, found, 1, 0, shape.size // 2, shape)
    tl.store(stored + pair, _phases(middle, pair, wanted, shape), wanted)
