"""The token-wise layer and its cache. The tests that every kind of student must pass have it too."""

import copy
import json
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from hf_hybrid_gdn.evaluation.cache_size import bytes_held
from hf_hybrid_gdn.model.layers import token_wise
from hf_hybrid_gdn.model.ops.token_wise import reference
from tests import families, oracles, tiny


def student(family="llama", teacher_options=None, **budget):
    teacher = families.teacher(family, num_hidden_layers=2, **teacher_options or {})
    model = families.student(teacher, keep_tokens=0.4, window=5)
    model.config.update(budget)
    return teacher, model


@pytest.mark.parametrize(
    ("budget", "length"),
    [
        ({"cache_bits": 16}, 45),
        ({"cache_bits": 8}, 45),
        ({"cache_bits": 4, "far_limit": 10}, 45),
        ({"keep_tokens": 1}, 30),
        ({"keep_tokens": 1 / 16}, 30),
        ({"window": 3}, 30),
        ({"window": 1}, 12),
        ({"window": 20}, 90),
        ({"window": 200, "cache_bits": 16, "far_limit": None}, 530),
        ({"window_only": True}, 30),
    ],
    ids=str,
)
@torch.no_grad()
def test_logits_equal_a_token_loop_with_explicit_sets(budget, length):
    teacher, model = student(**budget)
    ids = tiny.tokens(1, length)
    expected = oracles.logits(teacher, model, ids)
    for backend in ("chunked", "reference"):
        model.config.recurrence_backend = backend
        tiny.close(model(ids).logits, expected)
        assert model.last_backend == backend
        cache = DynamicCache(config=model.config)
        pieces = [model(piece, cache=cache).logits for piece in ids.split([length - 7] + [1] * 7, 1)]
        tiny.close(torch.cat(pieces, 1), expected)
    assert (expected - teacher(ids).logits).abs().max() > 0.02


@pytest.mark.parametrize("size", [6, 12, 20])
@torch.no_grad()
def test_a_head_size_need_not_be_a_power_of_two(size):
    teacher, model = student(teacher_options={"head_dim": size})
    ids = tiny.tokens(1, 30)
    tiny.close(model(ids).logits, oracles.logits(teacher, model, ids))


@torch.no_grad()
def test_it_is_the_teacher_within_the_window_and_with_everything_kept(tmp_path):
    teacher, model = student("qwen2")
    ids = tiny.tokens(2, 90)
    expected = teacher(ids).logits
    tiny.close(model(ids).logits[:, :10], expected[:, :10], 1e-5)
    model.save_pretrained(tmp_path)
    tiny.close(AutoModelForCausalLM.from_pretrained(tmp_path, window=64)(ids).logits, expected, 1e-5)
    tiny.close(AutoModelForCausalLM.from_pretrained(tmp_path, keep_tokens=1, cache_bits=16)(ids).logits, expected, 1e-5)


@pytest.mark.parametrize("backend", ["chunked", "reference"])
@torch.no_grad()
def test_a_long_call_is_taken_in_pieces_to_the_same_result(backend, monkeypatch):
    (_, model), ids = student(recurrence_backend=backend), tiny.tokens(2, 100)
    expected = model(ids).logits
    monkeypatch.setattr(token_wise, "_TOKENS_AT_ONCE_ON_CPU", 34)
    monkeypatch.setitem(token_wise._SCORES_AT_ONCE, "cpu", 2500)
    monkeypatch.setitem(reference._QUERIES_AT_ONCE, "cpu", 17)
    tiny.close(model(ids).logits, expected)


@torch.no_grad()
def test_rows_of_unequal_length_take_a_cpus_step_together(monkeypatch):
    (teacher, model), ids, cache = student(), tiny.tokens(2, 44), None
    mask = torch.arange(44) >= torch.tensor([[0], [34]])
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    spy = mock.Mock(wraps=token_wise.cpu_step())
    monkeypatch.setattr(token_wise, "cpu_step", lambda: spy)
    for new in (slice(0, 43), slice(43, 44)):
        output = model(ids[:, new], mask[:, : new.stop], position_ids=positions[:, new], cache=cache)
        cache = output.cache
    expected = [oracles.logits(teacher, model, row)[:, -1:] for row in (ids[:1], ids[1:, 34:])]
    tiny.close(output.logits, torch.cat(expected))
    assert spy.call_count == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_a_cpus_step_in_half_precision_equals_the_reference(dtype):
    model, ids = student()[1].to(dtype), tiny.tokens(2, 44)
    cache = model(ids[:, :-1]).cache
    found = model(ids[:, -1:], cache=copy.deepcopy(cache)).logits
    model.config.recurrence_backend = "reference"
    tiny.close(found, model(ids[:, -1:], cache=cache).logits, 4 * torch.finfo(dtype).eps)


@torch.no_grad()
def test_a_step_needs_no_numba(monkeypatch):
    (_, model), ids = student(), tiny.tokens(1, 44)
    monkeypatch.setitem(sys.modules, "hf_hybrid_gdn.model.ops.token_wise.cpu_step", None)
    monkeypatch.setattr(token_wise, "cpu_step", token_wise.cpu_step.__wrapped__)
    assert token_wise.cpu_step() is None
    tiny.close(model(ids[:, -1:], cache=model(ids[:, :-1]).cache).logits, model(ids).logits[:, -1:])


@pytest.mark.parametrize(("bits", "growth"), [(4, 0.067), (8, 0.13), (16, 0.25)])
@pytest.mark.parametrize("recording", [False, True])
@torch.no_grad()
def test_the_cache_holds_packed_codes_and_no_more(bits, growth, recording):
    shape = {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48}
    model = tiny.hybrid("GG", keep_tokens=0.25, cache_bits=bits, window=256, **shape).bfloat16()
    sizes = []
    for length in (512, 1024):
        cache = DynamicCache(config=model.config)
        if recording:
            cache.activate_past_recording(recurrent_states_to_keep=3)
        model(tiny.tokens(1, length), cache=cache)
        sizes.append(bytes_held(cache))
        for layer in cache.layers:
            tensors = [each for each in vars(layer.pools).values() if each is not None]
            assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
        assert recording or sizes[-1] == model.model.cache_sizes(torch.bfloat16)(length)
    assert 0.98 * growth < (sizes[1] - sizes[0]) / (512 * 2 * 3 * 2 * 64 * 2) <= growth


@torch.no_grad()
def test_a_closed_blocks_entries_never_change():
    (_, model), ids = student(), tiny.tokens(1, 60)
    cache = model(ids[:, :31]).cache
    before = copy.deepcopy(cache.layers[1].pools)
    model(ids[:, 31:], cache=cache)
    assert before.codes.shape[1] == 5 and before.codes.dtype == torch.uint8
    for name in ("codes", "scales", "phases"):
        assert getattr(cache.layers[1].pools, name)[:, :5].equal(getattr(before, name))


@torch.no_grad()
def test_a_word_that_repeats_is_kept_at_the_same_places_however_the_text_is_fed():
    (_, model), ids = student(window=20), torch.tensor([[7, 8, 7] * 30])
    cache = DynamicCache()
    tiny.close(torch.cat([model(x, cache=cache).logits for x in ids.split(1, 1)], 1), model(ids).logits)


def test_gradients_go_straight_through_the_rounding():
    def gradient(bits):
        _, model = student(cache_bits=bits, keep_tokens=0.8)
        embeds = model.get_input_embeddings()(tiny.tokens(1, 40)).detach().requires_grad_()
        model(inputs_embeds=embeds).logits[0, -1].square().sum().backward()
        # These are far from the last token, even through both layers.
        return embeds.grad[0, 4:15]

    exact, rounded = gradient(16), gradient(8)
    assert exact.norm() > 0 and 0 < (rounded - exact).norm() < 0.1 * exact.norm()


def test_a_row_that_closes_no_block_still_gives_every_weight_a_gradient():
    _, model = student()
    model(tiny.tokens(1, 4), labels=tiny.tokens(1, 4)).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@torch.no_grad()
def test_a_cache_of_another_budget_is_refused():
    _, model = student()
    cache = model(tiny.tokens(1, 20)).cache
    model.config.keep_tokens = 1.0
    with pytest.raises(ValueError, match="another `keep_tokens`"):
        model(tiny.tokens(1, 1), cache=cache)


def test_the_budget_is_set_at_loading_and_saved_again(tmp_path):
    student()[1].save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, keep_tokens="1/8", cache_bits=8, window=16)
    assert sum(map(sum, loaded.config.kept_counts())) == 4 * 16 / 8
    loaded.save_pretrained(tmp_path / "again")
    fields = json.loads((tmp_path / "again/config.json").read_text())
    assert (fields["keep_tokens"], fields["cache_bits"], fields["window"]) == (0.125, 8, 16)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        *(("tokens", {"keep_tokens": bad}, "1/16 to 1") for bad in (0, 0.05, 1.5, True, "some", float("nan"))),
        ("tokens", {"keep_tokens": "1e999999999"}, "1/16 to 1"),
        *(("tokens", {"cache_bits": bad}, "4, 8, or 16") for bad in (2, 32, "4", 4.5)),
        *(("tokens", {"window": bad}, "at least 1") for bad in (0, -4, 2.5, True)),
        ("tokens", {"window": 10**12}, "context only 512"),
        ("pure", {"keep_tokens": 0.5}, "token-wise students"),
        ("pure", {"window": 64}, "have no window"),
        ("heads", {"keep_tokens": 0.5}, "shares were fixed"),
    ],
    ids=str,
)
def test_a_bad_budget_is_refused_before_weights_are_read(kind, options, message, tmp_path):
    families.student(tiny.teacher(), **tiny.STUDENTS[kind]).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)
