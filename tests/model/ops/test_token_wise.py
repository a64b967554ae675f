"""The token-wise layer's operations, one by one."""

import random

import pytest
import torch

from hf_hybrid_gdn.convert.align.relaxed_attention import shifted, soft_choice
from hf_hybrid_gdn.model.ops.gated_delta_rule.reference import reference_gated_delta_rule
from hf_hybrid_gdn.model.ops.token_wise import attention, rounding
from hf_hybrid_gdn.model.ops.token_wise.settings import Settings, head_counts
from hf_hybrid_gdn.model.ops.token_wise.state import Writes, block_states
from tests import tiny


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("size", [5, 64, 80, 128])
@pytest.mark.parametrize(("bits", "error"), [(4, 0.12), (8, 0.012)])
def test_rounding_is_as_good_as_for_a_gaussian_even_with_outliers(size, bits, error):
    entries = normal(300, 2, size)
    entries[..., 1] *= 30
    codes, scales = rounding.encode(entries, bits, torch.float16)
    assert codes.dtype == torch.uint8 and codes.shape[-1] == -(-size * bits // 8)
    decoded = rounding.decode(codes, scales, bits, size, entries.dtype)
    assert (decoded - entries).norm() < error * entries.norm()
    keys = entries[:, 0]
    tiny.close((decoded[:, 0] * keys).sum(-1), keys.square().sum(-1), 1e-3)


def test_zeros_and_huge_entries_stay_finite():
    entries = torch.stack([torch.zeros(2, 8), torch.full((2, 8), 1e9)])
    decoded = rounding.decode(*rounding.encode(entries, 4, torch.float16), 4, 8, torch.float32)
    assert decoded.isfinite().all() and not decoded[0].any()


@pytest.mark.parametrize("seed", range(20))
def test_the_counts_fill_the_budget_in_the_order_of_the_logits(seed):
    rng = random.Random(seed)
    logits = [[rng.gauss(0, 3) for _ in range(4)] if layer != 1 else [] for layer in range(6)]
    share, window = rng.choice([1 / 16, 1 / 8, 0.25, 0.9, 1]), rng.choice([16, 128, 256])
    counts = head_counts(logits, share, window)
    ranked = [count for _, count in sorted(zip(sum(logits, []), sum(counts, ()), strict=True))]  # noqa: RUF017
    assert counts[1] == () and ranked == sorted(ranked) and ranked[0] >= 0 and ranked[-1] <= min(window, 128)
    assert sum(ranked) == int(share * 20 * min(window, 128))


def test_a_head_that_would_drop_only_a_few_tokens_keeps_them_all():
    shares = torch.tensor([0.99, 0.95, 0.03, 0.02, 0.01, 0.0001, 0.0001, 0.0001])
    (counts,) = head_counts([shares.logit().tolist()], 1 / 4 + 1 / 128, 256)
    assert counts[:2] == (128, 128) and sum(counts[2:]) == 8


@pytest.mark.parametrize("keep_tokens", [1 / 16, 15 / 16])
def test_heads_with_one_logit_keep_equal_counts(keep_tokens):
    assert head_counts([[2.0] * 4], keep_tokens, 256) == [(128 * keep_tokens,) * 4]


@pytest.mark.parametrize("blocks", [1, 2, 7])
@pytest.mark.parametrize("log_decay", [-0.1, -1e4])
def test_the_state_after_each_block_is_the_token_loops(blocks, log_decay):
    key, value, gates = normal(3, 2, 4 * blocks, 3, 6)
    first, beta, decay = normal(2, 3, 6, 6), gates[..., 0].sigmoid(), log_decay * gates[..., 1].abs()
    states = block_states(Writes(None, key, value, decay, beta), first, 4)
    for count in range(1, blocks + 1):
        inputs = (x[:, : 4 * count] for x in (key, key, value, decay, beta))
        tiny.close(states[:, count], reference_gated_delta_rule(*inputs, first)[1], 1e-9)


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_has_the_written_out_results_and_gradients(causal, monkeypatch):
    inputs = [normal(2, 20, 4, 6), normal(2, 19, 2, 2, 6), -normal(2, 19, 2).abs(), 3 * normal(2, 20, 4)]
    visible = None if causal else normal(2, 20, 19) > 0

    def far(*tensors):
        return [attention.attend_far(*tensors, visible, Settings(6, 4, 4, 16, (), scaling=0.3))]

    fused = tiny.with_gradients(far, inputs)
    monkeypatch.setattr(attention, "_FEWEST_FUSED", 99)
    tiny.close(fused, tiny.with_gradients(far, inputs), 1e-9)


def test_the_hand_written_gradients_equal_finite_differences():
    assert torch.autograd.gradcheck(
        attention._SoftmaxSum.apply, [normal(3, 5).requires_grad_(), normal(5, 2).requires_grad_()]
    )
    inputs = [normal(9).requires_grad_(), torch.tensor([0.3], dtype=torch.float64, requires_grad=True)]
    assert torch.autograd.gradcheck(shifted, inputs, eps=1e-2, atol=0.02)


def test_a_soft_choice_keeps_each_heads_share_of_every_block():
    noise = torch.rand(400, 64, 2, generator=torch.Generator().manual_seed(0)).logit()
    log_keep = soft_choice(3 * normal(1, 64, 2).expand(400, -1, -1), torch.tensor([0.1, 0.7]), noise, 32)
    kept = (log_keep.exp() > 0.5).double().unflatten(1, (2, 32)).mean((0, 2))
    tiny.close(kept, torch.tensor([[0.1, 0.7]] * 2, dtype=torch.float64), 0.01)
