"""One token for each row on a CPU, straight from the codes, in loops that Numba compiles.

In PyTorch a layer's step is a few hundred small operations, which take longer than the teacher's whole attention.
G query heads share a key-value head. A part of a softmax is its context [G, D] and the log [G] of its mass.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from ..attention.reference import MASKED
from .arguments import Net, ReadWeights, Weights
from .pools import Pools, Tokens
from .rounding import PHASES, mixing_matrix
from .settings import Settings
from .state import READ_EPSILON, TYPICAL_COUNT

# Sums may be reordered, which lets them use vector instructions.
_compiled = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
_ANGLES = np.arange(PHASES) * (2 * math.pi / PHASES)
_COSINES, _SINES = np.cos(_ANGLES), np.sin(_ANGLES)


class _Row(NamedTuple):
    """One row's `Pools` and the layer's `Codec`, as arrays. Entries are numbered through each pool: [N, 2, ...].

    Attributes:
        cos, sin: [blocks, D // 2], of the phases.
        closed: The count of closed blocks.
        open_places: The places of the window that the token sees.
    """

    window: np.ndarray
    states: np.ndarray
    codes: np.ndarray
    scales: np.ndarray
    cos: np.ndarray
    sin: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    mixing: np.ndarray
    closed: int
    open_places: np.ndarray


class _Sizes(NamedTuple):
    """As in `Settings`. `dropped` [KV] is the count of tokens for which each head's state answers."""

    block: int
    sinks: int
    bits: int
    reach: int
    scaling: float
    counts: np.ndarray
    dropped: np.ndarray


@_compiled
def _times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """rows @ matrix. BLAS would start threads that compete with PyTorch's."""
    product = np.zeros((len(rows), matrix.shape[1]), matrix.dtype)
    for row in range(len(rows)):
        for inner in range(len(matrix)):
            for column in range(matrix.shape[1]):
                product[row, column] += rows[row, inner] * matrix[inner, column]
    return product


@_compiled
def _dots(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """rows @ others.T."""
    products = np.empty((len(rows), len(others)), others.dtype)
    for row in range(len(rows)):
        for other in range(len(others)):
            total = others.dtype.type(0)
            for channel in range(others.shape[1]):
                total += rows[row, channel] * others[other, channel]
            products[row, other] = total
    return products


@_compiled
def _turned(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, reach: int) -> np.ndarray:
    """`rotation.rotated`, for one vector."""
    turned = x.copy()
    for run in range(len(x) // (2 * reach) if reach else 0):
        for place in range(reach):
            pair, first, second = run * reach + place, 2 * run * reach + place, (2 * run + 1) * reach + place
            turned[first] = x[first] * cos[pair] - x[second] * sin[pair]
            turned[second] = x[first] * sin[pair] + x[second] * cos[pair]
    return turned


@_compiled
def _unpack(pool: np.ndarray, number: int, part: int, bits: int, levels: np.ndarray) -> None:
    """An entry's key (`part` 0) or value (1), into `levels`."""
    width, middle = pool.shape[2], np.float32(0 if bits == 16 else 2 ** (bits - 1) - 0.5)
    if bits == 4:
        for byte in range(width):
            levels[byte] = np.float32(np.uint8(pool[number, part, byte]) & np.uint8(15)) - middle
        high = levels[width:]
        for byte in range(len(high)):
            high[byte] = np.float32(np.uint8(pool[number, part, byte]) >> np.uint8(4)) - middle
    else:
        for channel in range(width):
            levels[channel] = pool[number, part, channel] - middle


@_compiled
def _scores(query: np.ndarray, pool: np.ndarray, numbers: np.ndarray, bits: int) -> np.ndarray:
    """[G, entries], before their scales."""
    scores, key = np.empty((len(query), len(numbers)), query.dtype), np.empty(query.shape[1], query.dtype)
    for entry in range(len(numbers)):
        _unpack(pool, numbers[entry], 0, bits, key)
        for group in range(len(query)):
            score = query.dtype.type(0)
            for channel in range(len(key)):
                score += query[group, channel] * key[channel]
            scores[group, entry] = score
    return scores


@_compiled
def _weighted_sum(weights: np.ndarray, pool: np.ndarray, numbers: np.ndarray, bits: int, size: int) -> np.ndarray:
    total, value = np.zeros((len(weights), size), weights.dtype), np.empty(size, weights.dtype)
    for entry in range(len(numbers)):
        _unpack(pool, numbers[entry], 1, bits, value)
        for group in range(len(weights)):
            weight = weights[group, entry]
            for channel in range(size):
                total[group, channel] += weight * value[channel]
    return total


@_compiled
def _softmax(scores: np.ndarray) -> np.ndarray:
    """Turns each row of `scores` into weights, in place, and returns the logs of their masses."""
    log_mass = np.full(len(scores), MASKED, scores.dtype)
    for group in range(len(scores) if scores.size else 0):
        row = scores[group]
        peak = row.max()
        for entry in range(len(row)):
            row[entry] = math.exp(row[entry] - peak)
        mass = row.sum()
        row /= mass
        log_mass[group] = peak + math.log(mass)
    return log_mass


@_compiled
def _attend_unrounded(query: np.ndarray, pool: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weights = _scores(query, pool, numbers, 16)
    log_mass = _softmax(weights)
    return _weighted_sum(weights, pool, numbers, 16, query.shape[1]), log_mass


@_compiled
def _attend_to_kept(query: np.ndarray, head: int, row: _Row, sizes: _Sizes) -> tuple[np.ndarray, np.ndarray]:
    first, count, entries = sizes.counts[:head].sum(), sizes.counts[head], sizes.counts.sum()
    numbers, ends = np.empty(row.closed * count, np.int64), np.zeros(row.closed + 1, np.int64)
    for block in range(row.closed):
        # A block of sinks may have fewer tokens to choose from than the head has places.
        filled = max(min(count, (block + 1) * sizes.block - sizes.sinks), 0)
        for rank in range(filled):
            numbers[ends[block] + rank] = block * entries + first + rank
        ends[block + 1] = ends[block] + filled
    numbers = numbers[: ends[-1]]
    if sizes.bits == 16:
        return _attend_unrounded(query, row.codes, numbers)

    # The query is mixed as the keys were, and the sum of values is unmixed, so no entry is decoded.
    weights = _scores(_times(query * row.unit[head, 0], row.mixing), row.codes, numbers, sizes.bits)
    for block in range(row.closed):
        centre = _turned(row.centre[head, 0], row.cos[block], row.sin[block], sizes.reach)
        of_centre = _dots(query, centre.reshape(1, -1))
        for group in range(len(query)):
            for entry in range(ends[block], ends[block + 1]):
                weights[group, entry] = weights[group, entry] * row.scales[numbers[entry], 0] + of_centre[group, 0]
    log_mass = _softmax(weights)
    for group in range(len(query)):
        for entry in range(len(numbers)):
            weights[group, entry] *= row.scales[numbers[entry], 1]
    mixed = _weighted_sum(weights, row.codes, numbers, sizes.bits, query.shape[1])
    return _dots(mixed, row.mixing) * row.unit[head, 1] + row.centre[head, 1], log_mass


@_compiled
def _state_entry(
    query: np.ndarray, own: int, head: int, weights: ReadWeights, row: _Row, sizes: _Sizes
) -> tuple[np.ndarray, float]:
    """`TokenWiseWeights.state_entry`, for the `query` [D] of query head `own`, without RoPE."""
    net, x = weights.query_gates, ((query - weights.query_mean[own]) / weights.query_deviation[own]).reshape(1, -1)
    hidden = _times(x, net.up[own])
    for unit in range(hidden.shape[1]):
        level = hidden[0, unit] + net.up_bias[own, unit]
        hidden[0, unit] = level / (1 + math.exp(-level))
    logit, gate = (_times(x, net.direct[own]) + _times(hidden, net.down[own]))[0]
    logit += weights.bias[own] + weights.growth[own] * math.log((sizes.dropped[head] + 1) / TYPICAL_COUNT)
    logit += weights.by_share[own] * math.log(4 * sizes.counts[head] / sizes.block + 0.04)

    read = _times(_dots(x, weights.q_map[own]), row.states[head])[0]
    read *= 2 / (1 + math.exp(-gate)) / math.sqrt((read * read).mean() + READ_EPSILON)
    value = (weights.constant[own] + read * weights.gain[own]) * weights.entry_deviation[head, 1]
    return value + weights.entry_mean[head, 1], logit if sizes.dropped[head] else MASKED


@_compiled
def _attend(queries: np.ndarray, rotation: np.ndarray, weights: ReadWeights, row: _Row, sizes: _Sizes) -> np.ndarray:
    """The output for one token's `queries` [KV, G, D]."""
    heads, groups, size = queries.shape
    stretch = np.maximum(rotation[0] ** 2 + rotation[1] ** 2, 1e-12)
    cos, sin = rotation[0] / stretch, -rotation[1] / stretch
    output = np.empty_like(queries)
    for head in range(heads):
        query = queries[head] * queries.dtype.type(sizes.scaling)
        near, near_mass = _attend_unrounded(query, row.window, row.open_places * heads + head)
        far, far_mass = _attend_to_kept(query, head, row, sizes)
        for group in range(groups):
            plain = _turned(queries[head, group], cos, sin, sizes.reach)
            of_state, logit = _state_entry(plain, head * groups + group, head, weights, row, sizes)
            shares = np.array([[near_mass[group], far_mass[group], logit]]).astype(queries.dtype)
            _softmax(shares)
            for channel in range(size):
                of_keys = shares[0, 0] * near[group, channel] + shares[0, 1] * far[group, channel]
                output[head, group, channel] = of_keys + shares[0, 2] * of_state[channel]
    return output


def take_step(tokens: Tokens, weights: Weights, pools: Pools, seen: list[int], settings: Settings) -> Tensor:
    """The output [B, 1, H, D] for `tokens` [B, 1, ...] that go into `pools`, if `Settings.is_plain_step`."""
    assert tokens.query is not None
    dtype, counts = pools.states.dtype, np.array(settings.counts)

    def array(x: Tensor) -> np.ndarray:
        return (x if x.dtype in (dtype, torch.uint8) else x.to(dtype)).numpy(force=True)

    def by_entry(pool: Tensor, slot: int) -> np.ndarray:
        return array(pool[slot].flatten(0, 1))

    read = ReadWeights._make(Net._make(map(array, x)) if isinstance(x, Net) else array(x) for x in weights.read)
    mixing = mixing_matrix(settings.head_dim, pools.states.device, dtype)
    codec = array(weights.code_centre), array(weights.code_unit), array(mixing)
    queries = array(tokens.query.contiguous()).reshape(len(seen), len(counts), -1, settings.head_dim)
    rotations, outputs = array(tokens.rotations.contiguous()), []
    for slot, index in enumerate(seen):
        place = settings.sinks + index % settings.span
        pools.window[slot, place], pools.rotations[slot, place] = tokens.entries[slot, 0], tokens.rotations[slot, 0]
        closed = settings.blocks_after(index + 1)
        in_ring = np.arange(max(closed * settings.block, settings.sinks), index + 1) % settings.span
        open_places = np.concatenate([np.arange(settings.sinks), settings.sinks + in_ring])
        phases = pools.phases.numpy()[slot]
        turns = _COSINES.take(phases), _SINES.take(phases)
        window, codes, scales = (by_entry(pool, slot) for pool in (pools.window, pools.codes, pools.scales))
        row = _Row(window, array(pools.states)[slot], codes, scales, *turns, *codec, closed, open_places)
        dropped = settings.dropped(np.array(min(closed, weights.counted_blocks)), counts)
        sizes = _Sizes(settings.block, settings.sinks, settings.bits, settings.reach, settings.scaling, counts, dropped)
        outputs.append(_attend(queries[slot], rotations[slot, 0], read, row, sizes))
    return torch.from_numpy(np.stack(outputs)).reshape(tokens.query.shape)
