"""One token's attention over kept entries, straight from their codes.

The query is mixed as the keys were, and the sum of values is unmixed at the end, so no entry is ever decoded.
The entries are the rows of every product here, since a head has too few queries to fill the rows of a tensor core.
"""

import triton
import triton.language as tl

from .addresses import find_blocks, find_stored
from .tiles import (
    LOG2_E,
    LOWEST,
    attend_tile,
    capped,
    empty_softmax,
    head_entries,
    load_phases,
    load_rows,
    pairing,
    product,
    store_part,
)

# A code's bits, read as fp16, are a subnormal number: the code times 2^-24. That costs no conversion.
_CODE_UNIT = tl.constexpr(2.0**24)


@triton.jit
def mixed_query(
    queries: tl.tensor, head: tl.tensor, wanted: tl.tensor, memory: tl.tuple, shape: tl.constexpr
) -> tl.tensor:
    """The queries of the key-value heads `head`, such that a product with a key's levels is its score in base 2."""
    column = tl.arange(0, shape.channels)
    mixed = tl.full([queries.shape[0], shape.channels], 0, tl.float32)
    for first in range(0, shape.size, shape.width):
        channel = first + tl.arange(0, shape.width)
        unit = load_rows(memory.unit + 2 * head * shape.size, channel, wanted, shape)
        query = load_rows(queries, channel, wanted, shape) * unit * (LOG2_E * shape.scaling)
        matrix = tl.load(memory.mixing + channel[:, None] * shape.channels + column[None, :])
        mixed = product(query, matrix, memory, mixed)
    return mixed


@triton.jit
def centre_scores(
    queries: tl.tensor, head: tl.tensor, wanted: tl.tensor, found: tl.tuple, is_closed: tl.tensor, memory: tl.tuple,
    shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same queries' scores for the keys' centre in the blocks from `find_blocks`.

    A pair of channels adds one multiple of the block's cosine and one of its sine, which all the heads share.
    """
    channel, centres = tl.arange(0, shape.channels), memory.centre + 2 * head * shape.size
    query, centre = load_rows(queries, channel, wanted, shape), load_rows(centres, channel, wanted, shape)
    multiples = query * centre
    waves = tl.full([is_closed.shape[0], shape.channels], 1, tl.float32)
    if shape.reach:
        turns, partner, _, sign = pairing(channel, shape)
        other_query = load_rows(queries, partner, wanted, shape)
        other_centre = load_rows(centres, partner, wanted, shape)
        of_cosine, of_sine = multiples + other_query * other_centre, query * other_centre - other_query * centre
        multiples = tl.where(turns[None, :], tl.where(sign[None, :] > 0, of_cosine, of_sine), multiples)
        phases = load_phases(memory, found, channel, is_closed, shape)
        waves = tl.load(memory.circle + 2 * phases + (turns & (sign < 0))[None, :])
    return product(multiples * (LOG2_E * shape.scaling), tl.trans(waves), memory)


@triton.jit
def _find_entries(
    number: tl.tensor, end: tl.tensor, home: tl.tensor, memory: tl.tuple, head: tl.tensor, shape: tl.constexpr
) -> tuple:
    """A head's entries by their `number`: their block, what `find_stored` asks for, and whether they exist."""
    first, count, entries = head_entries(memory, head, shape)
    # The loads then need no mask.
    within = tl.minimum(number, end - 1)
    # A GPU has no integer division. This is exact for up to 2^23 entries.
    reciprocal = tl.full([], 2**31, tl.uint32) // count.to(tl.uint32)
    block = tl.umulhi((2 * within + 1).to(tl.uint32), reciprocal).to(tl.int32)
    rank = within - block * count
    exists = (number < end) & (rank < (block + 1) * shape.block - shape.sinks)
    return block, (find_blocks(home, block, None, shape), entries, first + rank), exists


@triton.constexpr_function
def _unpacking(shift: int, mask: int) -> str:
    return f"shr.b32 $0, $1, {shift}; and.b32 $0, $0, {mask * 0x10001};"


@triton.jit
def _codes_in(words: tl.tensor, PLACE: tl.constexpr, memory: tl.tuple, shape: tl.constexpr) -> tl.tensor:
    """The codes at one `PLACE` of the 16-bit `words`, times 2^-24. A byte's high code is 16 times too large."""
    shift: tl.constexpr = PLACE * shape.bits // 8 * 8
    mask: tl.constexpr = ((1 << shape.bits) - 1) << (PLACE * shape.bits % 8)
    if shape.has_ptx:  # two words share a register, which the compiler would take apart
        return tl.inline_asm_elementwise(_unpacking(shift, mask), "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        return (words >> shift & mask).to(tl.float16, bitcast=True).to(memory.mixing.dtype.element_ty)


@triton.jit
def attend_codes(
    Queries: tl.tensor, CentreScores: tl.tensor, Contexts: tl.tensor, Masses: tl.tensor, memory: tl.tuple,
    home: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one head's entries from `first` to `end`, with each of its G queries.

    Args:
        Queries, CentreScores: [G, D] from `mixed_query`, and [blocks, G] from `centre_scores`.
        Contexts, Masses: Room [G, D] for the means, which are left mixed, and [G] for the logs of their masses.
        home: From `find_home`.
    """
    dtype: tl.constexpr = memory.mixing.dtype.element_ty
    places: tl.constexpr = 16 // shape.bits
    word_count: tl.constexpr = shape.size // places
    middle: tl.constexpr = (1 << (shape.bits - 1)) - 0.5
    word, group = tl.arange(0, shape.channels // places), tl.arange(0, shape.columns)
    is_word, is_query = word < word_count, group < shape.groups
    cells, used = word[:, None] * places + group[None, :] * shape.size, is_word[:, None] & is_query[None, :]

    # A level is its code less `middle`. That is taken off the sums, with the factors just as they were rounded.
    queries, totals, query_offset = (), (), tl.zeros(group.shape, tl.float32)
    for place in tl.static_range(places):
        query = (tl.load(Queries + cells + place, used, 0.0) / (1 << (place * shape.bits % 8))).to(dtype)
        query_offset += tl.sum(query.to(tl.float32), 0) * (middle * (1 << (place * shape.bits % 8)))
        queries += (query,)  # type: ignore[assignment]
        totals += (tl.zeros(cells.shape, tl.float32),)  # type: ignore[assignment]

    Words = memory.codes.to(tl.pointer_type(tl.int16))
    peak = tl.full(group.shape, LOWEST, tl.float32)
    # These are summed over their rows only at the end.
    mass = tl.full([shape.codes, shape.columns], 0, tl.float32)
    scaled_mass = tl.zeros(mass.shape, tl.float32)
    for start in tl.range(first, end, shape.codes, num_stages=shape.code_stages):
        block, entry, exists = _find_entries(start + tl.arange(0, shape.codes), end, home, memory, head, shape)
        rows = find_stored(Words, *entry, 2 * word_count, shape)
        key_words = tl.load(rows[:, None] + word[None, :], is_word[None, :])
        # Loaded on its side: a tile that is turned afterwards would be unpacked through shared memory.
        value_words = tl.load(rows[None, :] + (word_count + word)[:, None], is_word[:, None])
        scales = find_stored(memory.scales, *entry, 2, shape)
        key_scale, value_scale = tl.split(tl.load(scales[:, None] + tl.arange(0, 2)[None, :]))
        centre = tl.load(CentreScores + block[:, None] * shape.groups + group[None, :], is_query[None, :], 0.0)

        scores = tl.zeros(mass.shape, tl.float32)
        for place in tl.static_range(places):
            scores = tl.dot(_codes_in(key_words, place, memory, shape), queries[place], scores)
        scores = (scores * _CODE_UNIT - query_offset[None, :]) * key_scale[:, None] + centre
        scores = tl.where(exists[:, None], capped(scores, shape), float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)[None, :]
        scaled = tl.where(exists[:, None], weights * value_scale[:, None], 0.0).to(dtype)
        peak, mass, scaled_mass = higher, mass * fade + weights, scaled_mass * fade + scaled
        earlier, totals = totals, ()
        for place in tl.static_range(places):
            total = tl.dot(_codes_in(value_words, place, memory, shape), scaled, earlier[place] * fade)
            totals += (total,)  # type: ignore[assignment]

    whole = tl.maximum(tl.sum(mass, 0), 1e-30)
    value_offset = tl.sum(scaled_mass, 0) * middle
    for place in tl.static_range(places):
        summed = totals[place] * (_CODE_UNIT / (1 << (place * shape.bits % 8))) - value_offset[None, :]
        tl.store(Contexts + cells + place, summed / whole[None, :], used)
    tl.store(Masses + group, peak + tl.log2(whole), is_query)


@triton.jit
def attend_unrounded(
    Queries: tl.tensor, Contexts: tl.tensor, Masses: tl.tensor, memory: tl.tuple, home: tl.tensor,
    first: tl.tensor, end: tl.tensor, head: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """The same for entries of 16 bits, with the queries as they came."""
    group, channel = tl.arange(0, shape.group_rows), tl.arange(0, shape.channels)
    query = load_rows(Queries + group * shape.size, channel, group < shape.groups, shape)
    softmax = empty_softmax(shape.group_rows, shape)
    for start in range(first, end, shape.keys):
        _, entry, exists = _find_entries(start + tl.arange(0, shape.keys), end, home, memory, head, shape)
        rows = find_stored(memory.codes, *entry, 2 * shape.size, shape)
        key, value = load_rows(rows, channel, exists, shape), load_rows(rows + shape.size, channel, exists, shape)
        softmax = attend_tile(query, key, value, exists[None, :], softmax, shape)
    store_part(softmax, Contexts, Masses, shape)
