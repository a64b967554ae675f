"""Chooses the size of vLLM's blocks so that little of them is padding. None of it needs vLLM.

vLLM puts its caches in groups, and hands each group blocks from one pool. A block has a page for each of the group's
caches, and is as large as the largest group needs. A student has three kinds of cache:

- An open cache for each converted layer: one page a sequence, with its window and its state.
- One closed cache, which grows. It holds the kept entries of all the layers, side by side.
- vLLM's own, for layers that were not converted and for a draft model.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Each group costs the scheduler time in every step.
_MOST_GROUPS = 20
# A group of open caches costs it most: with 18, it took three times as long as the GPU. Each is charged this share of
# a sequence's memory.
_OPEN_GROUP_COST = 0.005
# vLLM takes its own default, which is at most this, if a model asks for less.
FEWEST_TOKENS = 128
_MOST_TOKENS, _MOST_ATTENTION_TOKENS = 8192, 2048
# Every attention back end takes blocks that are multiples of this.
STEP = 32
# Beside sliding attention, prefixes are matched in whole pages. Smaller ones make for longer hits, which is worth this
# share of the memory.
_ALLOWANCE = 0.01


class Attention(NamedTuple):
    """Alike layers with vLLM's own cache, of which each holds up to `tokens` for a sequence."""

    layers: int
    token_bytes: int
    tokens: int


class Needs(NamedTuple):
    """One rank's, for a sequence of `length` tokens.

    Attributes:
        closed_bytes: Of one closed block of `block` tokens, over all the layers.
        shares_blocks: Whether a block may hold several pages. Not every attention back end can read such a layout.
    """

    length: int
    open_layers: int
    open_bytes: int
    closed_bytes: int
    block: int
    attention: Sequence[Attention]
    shares_blocks: bool


class PagePlan(NamedTuple):
    """A closed page stands for `tokens`, and one of vLLM's for `attention_tokens`. A block has about `block_bytes`."""

    tokens: int
    attention_tokens: int
    block_bytes: int


def group_count(layers: int, page_bytes: int, block_bytes: int, shares_blocks: bool) -> int:
    return math.ceil(layers / max(block_bytes // page_bytes, 1)) if shares_blocks else layers


def _full_blocks(needs: Needs, attention_tokens: int) -> set[int]:
    """The sizes of block that some group would fill exactly."""
    kinds = [(kind.layers, attention_tokens * kind.token_bytes) for kind in needs.attention]
    kinds.append((needs.open_layers, needs.open_bytes))
    least = max(page_bytes for _, page_bytes in kinds)
    if not needs.shares_blocks:
        return {least}
    sizes = {page_bytes * math.ceil(layers / groups) for layers, page_bytes in kinds for groups in range(1, layers + 1)}
    return {size for size in sizes if size >= least} | {least}


def _plans(needs: Needs) -> Iterator[PagePlan]:
    for attention_tokens in range(STEP, _MOST_ATTENTION_TOKENS + 1, STEP) if needs.attention else [STEP]:
        # A prefix hit must end on a block of every cache.
        fewest = attention_tokens * math.ceil(FEWEST_TOKENS / attention_tokens)
        for full in _full_blocks(needs, attention_tokens):
            fitting = min(full // needs.closed_bytes * needs.block, _MOST_TOKENS) if needs.closed_bytes else 0
            # The closed page either just fits in such a block, or makes it a little larger.
            below = max(fitting // attention_tokens * attention_tokens, fewest)
            for tokens in (below, below + attention_tokens * math.ceil(needs.block / attention_tokens)):
                closed = needs.closed_bytes * math.ceil(tokens / needs.block)
                yield PagePlan(tokens, attention_tokens, max(full, closed))


def _cost(needs: Needs, plan: PagePlan) -> tuple[int, float]:
    """The count of groups beyond the most, and the charged bytes of a sequence. Half of its last block is empty."""
    groups = group_count(needs.open_layers, needs.open_bytes, plan.block_bytes, needs.shares_blocks)
    charge = 1 + _OPEN_GROUP_COST * groups
    blocks = groups + (needs.length / plan.tokens + 0.5 if needs.closed_bytes else 0)
    for kind in needs.attention:
        count = group_count(
            kind.layers, plan.attention_tokens * kind.token_bytes, plan.block_bytes, needs.shares_blocks
        )
        # A sliding window leaves half of its first block empty too.
        spare = 1 if kind.tokens < needs.length else 0.5
        blocks += count * (min(kind.tokens, needs.length) / plan.attention_tokens + spare)
        groups += count
    return max(groups - _MOST_GROUPS, 0), charge * blocks * plan.block_bytes


def choose_plan(needs: Needs) -> PagePlan:
    costs = {plan: _cost(needs, plan) for plan in _plans(needs)}
    excess, least = min(costs.values())
    most = least * (1 + _ALLOWANCE) if needs.attention else least
    affordable = [plan for plan, cost in costs.items() if cost <= (excess, most)]
    return min(affordable, key=lambda plan: (plan.tokens, costs[plan], plan))
