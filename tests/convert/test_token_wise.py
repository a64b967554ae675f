"""The default conversion: its start, its soft choice, and the whole call."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, plan
from hf_hybrid_gdn.convert import end_to_end, stages
from hf_hybrid_gdn.convert.align import relaxation
from hf_hybrid_gdn.convert.end_to_end import EndToEnd, behind_attention
from hf_hybrid_gdn.convert.findings import kept_tokens
from hf_hybrid_gdn.convert.methods import token_wise
from hf_hybrid_gdn.convert.options import Options
from hf_hybrid_gdn.convert.start import far, survey
from hf_hybrid_gdn.convert.start.sensitivity import fisher_information
from hf_hybrid_gdn.evaluation.measures import text_scores
from hf_hybrid_gdn.model.ops.layout import TokenLayout
from hf_hybrid_gdn.teachers.capture import capture_layers
from hf_hybrid_gdn.teachers.teacher import Teacher
from tests import families, tiny

CPU = torch.device("cpu")
NO_WORDS = {"lookups": 0, "chat_share": 0, "copy_share": 0}
RECIPE = Recipe(steps=12, batch_size=2, sequence_length=64, tokens=2048, held_out_tokens=256, gate_steps=30, **NO_WORDS)
WHOLE = dataclasses.replace(RECIPE, polish_steps=16, polish_batch_size=4, polish_length=64, polish_rate=0.3)


def convert(teacher=None, **options):
    usual = {"window": 8, "recipe": RECIPE, "calibration": tiny.tokens(40, 64), "progress": False}
    return HybridGDNForCausalLM.from_teacher(teacher or tiny.teacher(), **usual | options)


def kl(student):
    return text_scores(student, tiny.tokens(16, 64, seed=9), tiny.teacher())["kl"]


def relaxed_copy(mixer, counts):
    twin = relaxation.RelaxedMixer(mixer.config, mixer.layer_idx)
    twin.load_state_dict(mixer.state_dict(), strict=False)
    twin.own_counts = counts
    return twin


def test_the_bare_call_gives_a_token_wise_student_in_the_teachers_precision(tmp_path):
    tiny.teacher(num_hidden_layers=2).bfloat16().save_pretrained(tmp_path)
    student = HybridGDNForCausalLM.from_teacher(tmp_path, recipe=Recipe(steps=1, ranking_steps=1, gate_steps=1))
    assert (student.config.keep_tokens, student.config.cache_bits, student.config.window) == (0.25, 4, 256)
    assert student.dtype == torch.bfloat16 and student.config.far_limit == 512


@pytest.mark.parametrize(
    ("options", "polish_length", "expected"),
    [({}, 8192, 4096), ({}, 3000, 3000), ({"keep_heads": 0.25}, 8192, 2048), ({"keep": 0.25, "window": 8}, 8192, 2048)],
)
def test_the_usual_far_limit_is_later_with_learned_shares(options, polish_length, expected):
    recipe = Recipe(polish_steps=1, polish_length=polish_length)
    assert Options(**options).method.fitted_recipe(recipe).far_limit == expected


def test_each_stage_brings_the_student_closer_and_the_teacher_stays_bit_for_bit():
    copied, started, aligned, polished = (
        convert(init="copy"),
        convert(init="taylor_only"),
        convert(),
        convert(recipe=WHOLE),
    )
    assert max(kl(polished), kl(aligned)) < kl(started) < kl(copied)
    polish_report = polished.conversion_report["polish"]
    assert polish_report["kl_after"] < polish_report["kl_before"]
    layers = aligned.conversion_report["layers"]
    assert sum(layer["error_after"] for layer in layers) < sum(layer["error_before"] for layer in layers)
    weights = tiny.teacher().state_dict()
    tiny.close({name: polished.state_dict()[name] for name in weights}, weights, 0)
    assert not any(map(any, copied.config.share_logits))
    assert all(map(any, started.config.share_logits)) and aligned.config.share_logits != polished.config.share_logits


def test_one_student_serves_every_budget(tmp_path):
    convert(recipe=WHOLE).save_pretrained(tmp_path)
    found = [kl(AutoModelForCausalLM.from_pretrained(tmp_path, keep_tokens=share)) for share in (1 / 16, 0.25, 0.5, 1)]
    assert found == sorted(found, reverse=True) and found[-1] < found[0] / 5


def test_the_heads_that_matter_get_the_cache():
    teacher = tiny.teacher()
    for index, block in enumerate(teacher.model.layers):
        for head in range(2):
            if (index, head) not in ((0, 1), (2, 0)):
                block.self_attn.o_proj.weight.data[:, 16 * head : 16 * (head + 1)] *= 0.02
    shares = torch.tensor(convert(teacher, init="taylor_only").conversion_report["shares"])
    assert (shares > 0.7).nonzero().tolist() == [[0, 1], [2, 0]] and shares.mean() == 0.25


def test_the_students_shares_are_flatter_than_those_that_were_trained(monkeypatch):
    def counts():
        config = convert(init="taylor_only").config
        # Blocks of 8 are too coarse to show it.
        config.update({"window": 128})
        return torch.tensor(config.kept_counts())

    saved = counts()
    monkeypatch.setattr(token_wise, "SHARE_SPREAD", 1)
    trained = counts()
    assert trained.min() < saved.min() and saved.max() < trained.max() and saved.sum() == trained.sum()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_the_soft_layer_with_a_hard_choice_is_the_students(family, monkeypatch):
    teacher = families.teacher(family)
    mixer = families.student(teacher, keep_tokens=0.4, window=6, cache_bits=16).model.layers[1].linear_attn
    twin, block = relaxed_copy(mixer, (1, 2)), Teacher(teacher, CPU).block(1)
    x = torch.randn(2, 60, 32, generator=torch.Generator().manual_seed(0))
    heads, rope = block.tap(x), block.positions(60)["position_embeddings"]
    settings = twin.settings((1, 2), heads, rope)
    tokens = twin.tokens(heads, rope, settings)
    monkeypatch.setattr(relaxation, "soft_choice", lambda *_: torch.where(twin.kept(tokens, settings), 0.0, -1e4))
    soft = twin.relaxed(tokens, torch.tensor([1, 2]) / 6, torch.zeros(2, 60, 2), settings)
    tiny.close(soft, twin(heads, x, rope, TokenLayout()))


@torch.no_grad()
def test_the_fisher_information_predicts_the_kl_of_a_small_error():
    model, ids = EndToEnd(Teacher(tiny.teacher(), CPU), recompute=True), tiny.tokens(40, 48)
    fisher = fisher_information(model, ids, 0, torch.Generator().manual_seed(0))
    noise = 0.05 * torch.randn(40, 48, 4, 8, generator=torch.Generator().manual_seed(1))
    for index in (0, 3):
        noisy = behind_attention(model.blocks[index], lambda h, *_: h.softmax(h.query, h.key, h.value) + noise)
        predicted = 0.05**2 / 2 * fisher[index].diagonal(dim1=1, dim2=2).sum()
        assert float(model.kl(ids, {index: noisy})) == pytest.approx(float(predicted), rel=0.15)


@torch.no_grad()
def test_the_attention_to_dropped_tokens_equals_that_in_the_teachers_own_weights():
    teacher, ids = tiny.teacher("qwen3"), tiny.tokens(1, 45)
    mixer = relaxed_copy(families.student(teacher, keep_tokens=0.4, window=10).model.layers[0].linear_attn, (3, 3))
    (row,) = far.Row.each_of(mixer, next(capture_layers(Teacher(teacher, CPU), ids, 0, [0])), 1)
    is_kept = torch.arange(40) % 3 == 0
    found = far.dropped_attention(row, is_kept[:, None].expand(-1, 2))

    teacher.set_attn_implementation("eager")
    weights = teacher(ids, output_attentions=True).attentions[0][0]
    for place, t in enumerate(range(20, 45)):
        dropped = [j for j in range(4, (t // 10 - 1) * 10) if j % 3]
        own = weights[:, t, dropped]
        tiny.close(found.share[place], own.sum(-1))
        tiny.close(found.distance[place], (own * (t - 10 - torch.tensor(dropped))).sum(-1) / own.sum(-1))


def test_the_state_starts_from_the_attention_to_dropped_tokens():
    teacher = tiny.teacher()
    # With no queries, attention is even: the dropped tokens' mass is their count.
    teacher.model.layers[0].self_attn.q_proj.weight.data.zero_()
    student = convert(teacher, init="taylor_only")
    mixer, report = student.model.layers[0].linear_attn, student.conversion_report["layers"][0]
    assert report["half_life"] == pytest.approx(report["distance"], rel=1e-3)
    tiny.close(mixer.write_bias.bias.sigmoid(), torch.tensor(report["write_target"]))
    logit = mixer.state_bias(torch.zeros(4), torch.full((4,), 20.0), torch.zeros(4))
    tiny.close(logit, torch.full((4,), 20.0).log() - 1.25, 0.1)


def test_a_workspace_serves_a_stopped_run_and_another_budget(tmp_path, monkeypatch):
    options = {"recipe": dataclasses.replace(WHOLE, steps=3, polish_steps=3), "calibration": None}
    expected = convert(**options)
    with mock.patch.object(stages, "polish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        convert(workspace=tmp_path, **options)
    monkeypatch.delattr(token_wise, "write_long_rows")
    monkeypatch.delattr(token_wise, "survey_heads")
    assert convert(workspace=tmp_path, keep_tokens=0.5, **options).conversion_report["resumed_layers"] == [0, 1, 2, 3]
    resumed = convert(workspace=tmp_path, **options)
    tiny.close(resumed.state_dict(), expected.state_dict(), 0)
    assert resumed.config.share_logits == expected.config.share_logits


def test_recomputing_activations_changes_nothing(monkeypatch):
    recipe = dataclasses.replace(WHOLE, steps=1, polish_steps=4, polish_rate=0.1)
    expected = convert(recipe=recipe)
    assert not expected.conversion_report["polish"]["reverted"]
    monkeypatch.setattr(end_to_end, "device_memory", lambda device: 0)
    tiny.close(convert(recipe=recipe).state_dict(), expected.state_dict(), 1e-3)


def test_a_gate_that_is_not_finite_stops_the_conversion(monkeypatch):
    with pytest.raises(FloatingPointError, match="polish_rate"):
        convert(recipe=dataclasses.replace(WHOLE, steps=1, polish_steps=4, polish_rate=1e30))
    monkeypatch.setattr(survey, "missed", lambda row, fisher: far.missed(row, fisher) * torch.nan)
    with pytest.raises(FloatingPointError, match="Layer 0"):
        convert()


def test_the_report_and_the_card_show_the_shares_and_what_was_kept(tmp_path):
    tokenizer = tiny.tokenizer()
    student = convert(init="taylor_only", tokenizer=tokenizer, calibration=["My own secret text. " * 200])
    student.save_pretrained(tmp_path)
    report, card = json.loads((tmp_path / "conversion_report.json").read_text()), (tmp_path / "README.md").read_text()
    text = "".join(report["passage"]["tokens"])
    assert text.startswith("The ferry") and len(text) == len(report["passage"]["kept"]) == 256
    kept = kept_tokens(student, torch.tensor(tokenizer(text).input_ids))
    tiny.close(
        kept[:, 8:].unflatten(1, (-1, 8)).float().mean(2).T, torch.tensor(report["shares"]).flatten().expand(31, -1)
    )
    assert "".join(str(int(10 * layer[0])) if layer[0] else "." for layer in report["shares"]) in card
    assert all(f"({name})" in card and (tmp_path / name).exists() for name in ("shares.png", "passage.png"))


def test_a_large_teacher_takes_fewer_steps():
    standard = Recipe.named("standard_heads")
    assert standard.for_size(135_000_000) == standard
    assert standard.for_size(4_000_000_000).polish_steps == standard.polish_steps / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_tokens": 0.01}, "1/16 to 1"),
        ({"keep_tokens": "most"}, "1/16 to 1"),
        ({"cache_bits": 3}, "4, 8, or 16"),
        ({"window": 0}, "at least 1"),
        ({"window": 500}, "nothing to hold"),
        ({"keep_tokens": 0.5, "keep": 0.5}, "only one of the two"),
        ({"keep_tokens": 0.5, "keep_heads": 0.5}, "only one of the two"),
        ({"cache_bits": 4, "keep": 0.5}, "Leave one out"),
        ({"selection": "ppl"}, "needs `keep`"),
    ],
)
def test_bad_options_are_refused_before_weights_are_read(tmp_path, options, message):
    tiny.teacher().config.save_pretrained(tmp_path)
    for call in (convert, plan):
        with pytest.raises(ValueError, match=message):
            call(tmp_path, **options)
