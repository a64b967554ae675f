"""Chooses the size of vLLM's pages so that little of them is padding. None of it needs vLLM.

vLLM puts its caches in groups, and hands each group blocks from one pool. Every back end and connector can lay such
blocks out if each has the same count of pages, all of one size. A student has three kinds of cache:

- An open cache for each converted layer: one page a sequence, with its window and its state.
- Closed caches, which grow. Their one group holds the kept entries of all the layers, side by side.
- vLLM's own, for layers that were not converted and for a draft model.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .sharding import packed

# Each group costs the scheduler time in every step.
_MOST_GROUPS = 24
# vLLM's attention back ends take blocks that are multiples of the first, and its own default is at most the second.
_STEP, FEWEST_TOKENS = 32, 128
_MOST_TOKENS = 8192
# Smaller blocks make for longer prefix hits, which is worth this share of the memory.
_ALLOWANCE = 0.02


class Attention(NamedTuple):
    """Alike layers with vLLM's own cache, of which each holds up to `tokens` for a sequence."""

    layers: int
    token_bytes: int
    tokens: int


class Needs(NamedTuple):
    """One rank's, for a sequence of `length` tokens.

    Attributes:
        closed_bytes: For each token-wise layer, the bytes of one closed block of `block` tokens.
    """

    length: int
    open_layers: int
    open_bytes: int
    closed_bytes: Mapping[int, int]
    block: int
    attention: Sequence[Attention]


class PagePlan(NamedTuple):
    """A group has so many `pages`. A closed page stands for `tokens`, and one of vLLM's for `attention_tokens`."""

    pages: int
    tokens: int
    attention_tokens: int


def _groups(needs: Needs, pages: int) -> int:
    layers = needs.open_layers, *(kind.layers for kind in needs.attention)
    return sum(math.ceil(count / pages) for count in layers) + bool(needs.closed_bytes)


def _sequence_bytes(needs: Needs, plan: PagePlan, fullest_block_bytes: int) -> float:
    """On average, a sequence leaves half of its last block empty."""
    page_bytes = max(needs.open_bytes, fullest_block_bytes * math.ceil(plan.tokens / needs.block))
    blocks = math.ceil(needs.open_layers / plan.pages) + bool(needs.closed_bytes) * (needs.length / plan.tokens + 0.5)
    for kind in needs.attention:
        page_bytes = max(page_bytes, kind.token_bytes * plan.attention_tokens)
        # A sliding window leaves half of its first block empty too.
        spare = 1 if kind.tokens < needs.length else 0.5
        blocks += math.ceil(kind.layers / plan.pages) * (min(kind.tokens, needs.length) / plan.attention_tokens + spare)
    return blocks * plan.pages * page_bytes


def choose_plan(needs: Needs) -> PagePlan:
    fewest = next(pages for pages in itertools.count(1) if _groups(needs, pages) <= _MOST_GROUPS)
    costs = {}
    for pages in range(fewest, 2 * fewest + 3):
        fullest = max(sum(page.values()) for page in packed(needs.closed_bytes, pages))
        for attention_tokens in range(_STEP, _MOST_TOKENS + 1, _STEP) if needs.attention else [_STEP]:
            # A prefix hit must end on a block of every cache.
            first = attention_tokens * math.ceil(FEWEST_TOKENS / attention_tokens)
            for tokens in range(first, _MOST_TOKENS + 1, attention_tokens):
                plan = PagePlan(pages, tokens, attention_tokens)
                costs[plan] = _sequence_bytes(needs, plan, fullest)
    affordable = (1 + _ALLOWANCE) * min(costs.values())
    return min((plan for plan in costs if costs[plan] <= affordable), key=lambda plan: (plan.tokens, costs[plan]))
