"""Which of a layer's heads each rank of a tensor-parallel group holds. None of it needs vLLM."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class Shard(NamedTuple):
    """Part `number` of `parts`, cut as vLLM cuts the projections. Where parts outnumber heads, those repeat."""

    number: int
    parts: int

    def heads(self, total: int) -> slice:
        first = self.number * total // self.parts
        return slice(first, first + max(total // self.parts, 1))

    def of(self, by_head: Tensor) -> Tensor:
        return by_head[self.heads(len(by_head))]


def _entries(counts: Sequence[int], ranks: int) -> list[int]:
    return [sum(counts[Shard(number, ranks).heads(len(counts))]) for number in range(ranks)]


def shards_in_order(counts: Mapping[int, Sequence[int]], ranks: int) -> list[dict[int, Shard]]:
    """For each rank, its shard of each layer that has these `Settings.counts`."""
    return [dict.fromkeys(counts, Shard(rank, ranks)) for rank in range(ranks)]


def balanced_shards(counts: Mapping[int, Sequence[int]], ranks: int) -> list[dict[int, Shard]]:
    """The same, dealt so that the ranks' caches grow about alike, since all have as many pages as the fullest.

    A layer's output is a sum over its shards, so any rank may hold any of them.
    """
    entries = {layer: _entries(own, ranks) for layer, own in counts.items()}
    shards: list[dict[int, Shard]] = [{} for _ in range(ranks)]
    loads = [0] * ranks
    # The most uneven layers go first, so that the others can even them out.
    for layer in sorted(counts, key=lambda layer: min(entries[layer]) - max(entries[layer])):
        emptiest_first = sorted(range(ranks), key=loads.__getitem__)
        largest_first = sorted(range(ranks), key=entries[layer].__getitem__, reverse=True)
        for rank, number in zip(emptiest_first, largest_first, strict=True):
            shards[rank][layer] = Shard(number, ranks)
            loads[rank] += entries[layer][number]
    return shards
