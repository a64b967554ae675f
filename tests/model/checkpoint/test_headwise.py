"""The head-wise student of format 2. It also joins every test that takes the `kind` or the `model` fixture."""

import pytest
import torch

from tests import families, oracles, tiny

# No head of layer 0, both ends of layer 1, the middle of layer 2 and all of layer 3.
KEPT = [(1, 0), (1, 3), (2, 1), (2, 2), *((3, head) for head in range(4))]


def student(teacher, **options):
    return families.format_2_student(teacher, **{"keep_heads": KEPT, "window": 6} | options)


@pytest.fixture
def teacher():
    return tiny.teacher(num_attention_heads=8, num_key_value_heads=4)


@pytest.mark.parametrize("window", [1, 6, 70])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_any_count_of_kept_heads_equals_the_oracle(teacher, window, attention):
    model, ids = student(teacher, window=window), tiny.tokens(1, 100)
    model.set_attn_implementation(attention)
    assert model.config.layer_types == ["linear_attention", "hybrid", "hybrid", "full_attention"]
    tiny.close(model(ids).logits, oracles.logits(teacher, model, ids))


@torch.no_grad()
def test_the_far_score_stops_growing_at_its_limit(teacher):
    model, ids = student(teacher), tiny.tokens(1, 60)
    unlimited = model(ids).logits
    model.config.far_limit = 5
    limited = model(ids).logits
    tiny.close(limited, oracles.logits(teacher, model, ids))
    assert (limited - unlimited).abs().max() > 0.01


@torch.no_grad()
def test_it_is_the_teacher_until_a_token_leaves_the_window(teacher):
    model, ids = student(teacher), tiny.tokens(2, 11)
    ours, theirs = model(ids).logits, teacher(ids).logits
    tiny.close(ours[:, :10], theirs[:, :10], 1e-5)
    assert (ours[:, 10] - theirs[:, 10]).abs().max() > 0.01
    tiny.close({name: model.state_dict()[name] for name in teacher.state_dict()}, teacher.state_dict(), 0)


@torch.no_grad()
def test_the_cache_holds_keys_and_values_for_the_kept_heads_alone(teacher):
    ids = tiny.tokens(2, 50)
    layers = student(teacher)(ids).cache.layers
    assert not hasattr(layers[0], "keys") and [layer.keys.shape[1] for layer in layers[1:]] == [2, 2, 4]
    assert layers[1].keys.untyped_storage().nbytes() == 2 * 2 * 50 * 8 * 4
    first = student(teacher, keep_heads=[(0, 1), (0, 3)])(ids).cache.layers[0]
    tiny.close(first.values, teacher(ids).cache.layers[0].values[:, [1, 3]], 0)


def test_a_layers_type_must_agree_with_its_heads():
    with pytest.raises(ValueError, match="Layer 1 is of type 'hybrid' if and only if"):
        tiny.config(["full_attention", "linear_attention"], kept_heads=[[1, 0]], window=8)
