import pytest
import torch

from hf_hybrid_gdn.experiments.noisy_recall.task import noisy_recall


@pytest.mark.parametrize(("vocab", "length"), [(80, 512), (96, 20), (18, 4)])
def test_sequences_follow_the_rules(vocab, length):
    keys = (vocab - 16) // 2
    tokens, scored = noisy_recall(200, vocab, length, torch.Generator().manual_seed(0))
    assert tokens.shape == (200, length) and scored[:, -1].all() and not scored[:, ::2].any()
    for row, marks in zip(tokens.view(200, -1, 2).tolist(), scored[:, 1::2].tolist(), strict=True):
        values = {}
        for (first, second), mark in zip(row, marks, strict=True):
            assert mark == (first in values)
            if first < keys:
                assert keys <= second < 2 * keys and values.setdefault(first, second) == second
            else:
                assert 2 * keys <= min(first, second) <= max(first, second) < vocab


def test_four_slots_in_five_are_noise_and_no_key_gives_its_value_away():
    tokens, _ = noisy_recall(500, 80, 512, torch.Generator().manual_seed(0))
    assert (tokens[:, :-2] >= 64).float().mean().item() == pytest.approx(0.8 * 254 / 255, abs=0.005)
    assert tokens.unique().tolist() == list(range(80)) and len(tokens[:, -2].unique()) == 32
    assert len(tokens[:, 1::2][tokens[:, ::2] == 0].unique()) == 32
