"""How heads are dealt to ranks, and how large vLLM's blocks are. Neither needs vLLM."""

import random

import pytest
import torch

from hf_hybrid_gdn.model.ops.token_wise.settings import head_counts
from hf_hybrid_gdn.serve.vllm.page_plan import Attention, Needs, choose_plan
from hf_hybrid_gdn.serve.vllm.sharding import balanced_shards, shards_in_order


def loads(counts, shards):
    return [sum(int(shard.of(torch.tensor(counts[layer])).sum()) for layer, shard in own.items()) for own in shards]


@pytest.mark.parametrize(("heads", "ranks"), [(8, 2), (8, 8), (4, 8), (2, 8)])
@pytest.mark.parametrize("keep_tokens", [1 / 4, 1 / 16])
def test_every_head_has_its_ranks_and_their_caches_are_within_15_percent(heads, ranks, keep_tokens):
    spreads = {balanced_shards: [], shards_in_order: []}
    for rng in map(random.Random, range(10)):
        logits = [[rng.gauss(0, 2) for _ in range(heads)] for _ in range(36)]
        counts = dict(enumerate(head_counts(logits, keep_tokens, 256)))
        for deal, found in spreads.items():
            shards = deal(counts, ranks)
            held = [head for own in shards for head in own[5].of(torch.arange(heads)).tolist()]
            assert sorted(held) == sorted(list(range(heads)) * max(ranks // heads, 1))
            found.append(max(loads(counts, shards)) / min(loads(counts, shards)))
    assert max(spreads[balanced_shards]) < 1.15 < max(spreads[shards_in_order])


@pytest.mark.parametrize("shares_blocks", [True, False])
def test_every_page_fits_in_a_block_and_a_prefix_can_end_on_all_of_them(shares_blocks):
    for rng in map(random.Random, range(30)):
        attention = [Attention(rng.randint(1, 50), 2 ** rng.randint(8, 14), 1024) for _ in range(rng.randint(0, 2))]
        closed_bytes, block = rng.choice([0, rng.randint(100, 3 * 10**6)]), rng.choice([5, 128])
        needs = Needs(
            2**16, rng.randint(1, 80), rng.randint(10**4, 10**7), closed_bytes, block, attention, shares_blocks
        )
        plan = choose_plan(needs)
        pages = [needs.open_bytes, closed_bytes * len(range(0, plan.tokens, block))]
        pages += [kind.token_bytes * plan.attention_tokens for kind in attention]
        assert max(pages) <= plan.block_bytes and plan.tokens % plan.attention_tokens == 0 and plan.tokens >= 128


def test_a_real_students_open_pages_make_few_groups():
    needs = Needs(2**16, 36, 2_212_000, 1_254_000, 128, [], shares_blocks=True)  # Qwen3-8B's
    plan = choose_plan(needs)
    assert 36 * needs.open_bytes <= 4 * plan.block_bytes
