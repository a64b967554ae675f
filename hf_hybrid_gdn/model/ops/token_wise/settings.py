"""Which tokens a query sees exactly, and how many of the others each head keeps.

Tokens fall in blocks, counted from the start of their document. A query sees its own block, the `lag` blocks before
it and the sinks exactly. An older block has been closed: each key-value head has kept a fixed count of its tokens.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)
BLOCK = 128
# A head whose share logit is this, or minus this, keeps all of its tokens or none.
FIXED_LOGIT = 30.0
# A copy fails at the first token that the heads which recall have dropped, and a plain sigmoid always drops a few.
_STRETCH = 1.1


class Settings(NamedTuple):
    """What is the same for every call of a layer.

    Attributes:
        counts: How many tokens of a block each key-value head keeps. A block's entries lie in this order.
        reach: The distance between the channels that RoPE pairs; 0 without RoPE.
        scaling, softcap: The teacher's factor on the scores, and its bound on them.
    """

    head_dim: int
    window: int
    sinks: int
    bits: int
    counts: tuple[int, ...]
    reach: int = 0
    scaling: float = 1.0
    softcap: float | None = None

    @property
    def block(self) -> int:
        return min(BLOCK, self.window)

    @property
    def lag(self) -> int:
        return -(-self.window // self.block)

    @property
    def span(self) -> int:
        """The most tokens that are open at once. The arrival of one more closes a block."""
        return (self.lag + 1) * self.block

    def closed(self, index: Tensor) -> Tensor:
        """How many blocks are closed for the token with this index in its document."""
        return (index // self.block - self.lag).clamp_min(0)

    def blocks_after(self, tokens: int) -> int:
        """How many blocks a document of so many tokens has closed."""
        return max((tokens - 1) // self.block - self.lag, 0)

    def is_plain_step(self, seen: list[int]) -> bool:
        """Whether no row's next token is a sink or closes a block, after `seen` tokens."""
        return all(n >= self.sinks and self.blocks_after(n) == self.blocks_after(n + 1) for n in seen)

    def dropped(self, blocks: Array, counts: Array) -> Array:
        """How many tokens of the first `blocks` blocks a head has written to its state. Sinks never are."""
        only_sinks, sinks_in_next = divmod(self.sinks, self.block)
        of_first = (blocks > only_sinks) * (self.block - sinks_in_next - counts).clip(min=0)
        return of_first + (blocks - only_sinks - 1).clip(min=0) * (self.block - counts)


def threshold(
    logits: Tensor, share: Tensor | float, steps: int = 18, squash: Callable[[Tensor], Tensor] = torch.sigmoid
) -> Tensor:
    """What to subtract from `logits` for their `squash` to have the mean `share` along the last dimension."""
    low, high = logits.amin(-1, keepdim=True) - 12, logits.amax(-1, keepdim=True) + 12
    for _ in range(steps):
        middle = (low + high) / 2
        keeps_too_many = squash(logits - middle).mean(-1, keepdim=True) > share
        low, high = middle.where(keeps_too_many, low), high.where(keeps_too_many, middle)
    return (low + high) / 2


def _stretched_sigmoid(logits: Tensor) -> Tensor:
    return (_STRETCH * logits.sigmoid()).clamp_max(1)


@functools.lru_cache(maxsize=64)
def _apportioned(logits: tuple[float, ...], keep_tokens: float, block: int) -> list[int]:
    exact = torch.tensor(logits, dtype=torch.float64, device="cpu")
    offset = threshold(exact, keep_tokens, steps=60, squash=_stretched_sigmoid)
    wanted = block * _stretched_sigmoid(exact - offset)
    counts = wanted.floor().clamp_max(block - 1)
    # By largest remainder, so that the cache's size does not depend on how the shares are spread.
    spare = math.floor(keep_tokens * block * len(logits) + 1e-6) - int(counts.sum())
    counts[(counts - wanted).argsort(stable=True)[:spare]] += 1
    return counts.long().tolist()


def head_counts(share_logits: Sequence[Sequence[float]], keep_tokens: float, window: int) -> list[tuple[int, ...]]:
    """`Settings.counts` for each layer.

    A head's share is the stretched sigmoid of (its logit - t), with one t for all heads that gives `keep_tokens`.
    """
    logits = tuple(itertools.chain.from_iterable(share_logits))
    counts = iter(_apportioned(logits, keep_tokens, min(BLOCK, window)) if logits else ())
    return [tuple(itertools.islice(counts, len(layer))) for layer in share_logits]
