"""The state as one more entry of the softmax: `TokenWiseWeights.state_entry`."""

import triton
import triton.language as tl

from ..state import READ_EPSILON, TYPICAL_COUNT
from .tiles import (
    LOG2_E,
    LOWEST,
    NET_COLUMNS,
    add_net_inputs,
    dropped_tokens,
    head_entries,
    load_rows,
    load_unrotated,
    load_vector,
    net_output,
    product,
)

_READ_EPSILON, _TYPICAL_COUNT = tl.constexpr(READ_EPSILON), tl.constexpr(TYPICAL_COUNT)


@triton.jit
def standardised_query(
    tokens: tl.tuple, weights: tl.tuple, token: tl.tensor, head: tl.tensor, channel: tl.tensor, wanted: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    rows = tokens.query + (token * (shape.heads * shape.groups) + head) * shape.size
    query = load_unrotated(rows, tokens.rotations + token * (shape.size // 2 * 2), channel, wanted, shape)
    mean = load_vector(weights.query_mean, head, channel, 0.0, shape)
    return (query - mean) / load_vector(weights.query_deviation, head, channel, 1.0, shape)


@triton.jit
def _logit_bias(
    weights: tl.tuple, memory: tl.tuple, head: tl.tensor, closed: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """`StateBias`."""
    count = head_entries(memory, head // shape.groups, shape)[1]
    dropped = dropped_tokens(tl.minimum(closed, shape.counted_blocks), count, shape)
    by_count = tl.load(weights.growth + head) * tl.log((dropped + 1.0) / _TYPICAL_COUNT)
    by_share = tl.load(weights.by_share + head) * tl.log(count * (4 / shape.block) + 0.04)
    return tl.where(dropped > 0, tl.load(weights.bias + head) + by_count + by_share, LOWEST)


@triton.jit
def query_gates(
    tokens: tl.tuple, weights: tl.tuple, memory: tl.tuple, token: tl.tensor, wanted: tl.tensor, head: tl.tensor,
    closed: tl.tensor, shape: tl.constexpr,
) -> tuple:  # fmt: skip
    """The state's logit, in base 2, and its output gate, for one query `head` and the call's tokens `token`."""
    sums = tl.full([token.shape[0], NET_COLUMNS], 0, tl.float32)
    for first in range(0, shape.size, shape.width):
        channel = first + tl.arange(0, shape.width)
        x = standardised_query(tokens, weights, token, head, channel, wanted, shape)
        inputs = head * shape.size + channel
        sums = add_net_inputs(sums, x, weights.query_gates, inputs, channel < shape.size, memory, 2)
    logit = net_output(sums, weights.query_gates, head, 0, 2) + _logit_bias(weights, memory, head, closed, shape)
    return logit * LOG2_E, 2 * tl.sigmoid(net_output(sums, weights.query_gates, head, 1, 2))


@triton.jit
def mapped_query(
    query: tl.tensor, weights: tl.tuple, memory: tl.tuple, head: tl.tensor, row: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """What a `standardised_query` asks of those rows of the state."""
    channel = tl.arange(0, shape.channels)
    q_map = load_rows(weights.q_map + (head * shape.size + row) * shape.size, channel, row < shape.size, shape)
    return product(query, tl.trans(q_map), memory)


@triton.jit
def state_value(read: tl.tensor, gate: tl.tensor, weights: tl.tuple, head: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """`StateValue`, in the teacher's units. `head` has the query head of each row, or one for them all."""
    channel, exists = tl.arange(0, shape.channels), head < shape.heads * shape.groups
    read *= (gate * tl.rsqrt(tl.sum(read * read, 1) / shape.size + _READ_EPSILON))[:, None]
    value = read * load_rows(weights.gain + head * shape.size, channel, exists, shape)
    value += load_rows(weights.constant + head * shape.size, channel, exists, shape)
    of_values = (2 * (head // shape.groups) + 1) * shape.size
    value *= load_rows(weights.entry_deviation + of_values, channel, exists, shape)
    return value + load_rows(weights.entry_mean + of_values, channel, exists, shape)
