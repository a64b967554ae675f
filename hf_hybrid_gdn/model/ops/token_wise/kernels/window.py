"""One token's attention over the open tokens, in runs that each take a single warp.

As in `codes`, the keys are the rows of every product, and a head's few queries are the columns.
"""

import triton
import triton.language as tl

from .tiles import LOG2_E, LOWEST, capped, closed_blocks, load_rows, token_rows


@triton.jit
def attend_window(
    Contexts: tl.tensor, Masses: tl.tensor, first: tl.tensor, end: tl.tensor, tokens: tl.tuple, memory: tl.tuple,
    sequence: tl.tuple, head: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to the open tokens from `first` to `end`, as `open_count` counts them, with each of a head's G queries.

    `Contexts` is room [G, D] for the means, and `Masses` [G] for the logs of their masses.
    """
    _, index, _, token = sequence
    channel, group = tl.arange(0, shape.channels), tl.arange(0, shape.columns)
    is_channel, is_query = channel < shape.size, group < shape.groups
    cells, used = channel[:, None] + group[None, :] * shape.size, is_channel[:, None] & is_query[None, :]
    query = tl.load(tokens.query + (token * shape.heads + head) * (shape.groups * shape.size) + cells, used, 0.0)

    skipped = tl.maximum(closed_blocks(index, shape) * shape.block - shape.sinks, 0)
    peak, total = tl.full(group.shape, LOWEST, tl.float32), tl.zeros(cells.shape, tl.float32)
    # It is summed over its rows only at the end.
    mass = tl.full([shape.keys, shape.columns], 0, tl.float32)
    for start in tl.range(first, end, shape.keys, num_stages=shape.stages):
        number = start + tl.arange(0, shape.keys)
        wanted, key_index = number < end, tl.where(number < shape.sinks, number, number + skipped)
        keys, values, _rotations = token_rows(tokens, memory, sequence, key_index, head, shape)
        key = load_rows(keys, channel, wanted, shape)
        value = tl.load(values[None, :] + channel[:, None], is_channel[:, None] & wanted[None, :], 0.0)

        scores = capped(tl.dot(key, query) * (LOG2_E * shape.scaling), shape)
        scores = tl.where(wanted[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)[None, :]
        peak, mass = higher, mass * fade + weights
        total = tl.dot(value, weights.to(value.dtype), total * fade)

    whole = tl.maximum(tl.sum(mass, 0), 1e-30)
    tl.store(Contexts + cells, total / whole[None, :], used)
    tl.store(Masses + group, peak + tl.log2(whole), is_query)
