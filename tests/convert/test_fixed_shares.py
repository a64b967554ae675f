"""`keep_heads`, and `keep` with `window`: the token-wise layer with fixed shares."""

import dataclasses
import json
from unittest import mock

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, plan
from hf_hybrid_gdn.convert import stages
from hf_hybrid_gdn.convert.methods import token_wise
from hf_hybrid_gdn.evaluation.measures import text_scores
from tests import families, tiny

RECIPE = Recipe(steps=10, batch_size=2, sequence_length=48, tokens=1500, held_out_tokens=192, ranking_steps=3)
WHOLE = dataclasses.replace(RECIPE, gate_steps=6, polish_steps=12, polish_batch_size=2, polish_length=48)


def convert(teacher=None, **options):
    usual = {"keep_heads": 0.25, "window": 8, "recipe": RECIPE, "calibration": tiny.tokens(40, 48), "progress": False}
    return HybridGDNForCausalLM.from_teacher(teacher or tiny.teacher(), **usual | options)


def kl(student):
    return text_scores(student, tiny.tokens(8, 48, seed=9), tiny.teacher())["kl"]


@pytest.mark.thorough
def test_each_stage_brings_the_student_closer_and_the_teacher_stays_bit_for_bit():
    options = {"keep_heads": [(1, 0), (2, 1)]}
    copied, started = convert(init="copy", **options), convert(init="taylor_only", **options)
    aligned, polished = convert(**options), convert(recipe=WHOLE, **options)
    assert kl(polished) < kl(aligned) < min(kl(started), kl(copied))
    weights = tiny.teacher().state_dict()
    tiny.close({name: polished.state_dict()[name] for name in weights}, weights, 0)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_heads_that_matter_are_kept_and_shown(seed, tmp_path):
    teacher = tiny.teacher()
    for index, block in enumerate(teacher.model.layers):
        for head in range(2):
            if (index, head) not in ((0, 1), (2, 0)):
                block.self_attn.o_proj.weight.data[:, 16 * head : 16 * (head + 1)] *= 0.02
    student = convert(teacher, recipe=WHOLE, seed=seed, keep_heads="30%")
    selection = json.loads(json.dumps(student.conversion_report, allow_nan=False))["selection"]
    assert student.config.kept_heads == selection["kept_heads"] == [[0, 1], [2, 0]]
    assert torch.tensor(selection["head_scores"]).flatten().topk(2).indices.sort().values.tolist() == [1, 4]
    if seed == 0:
        student.save_pretrained(tmp_path)
        card = (tmp_path / "README.md").read_text()
        assert "..A.\nA..." in card and "(heads.png)" in card and "keep_heads='2/8'" in card


@pytest.mark.thorough
def test_a_workspace_serves_a_stopped_run_and_another_budget(tmp_path, monkeypatch):
    options = {"recipe": WHOLE, "calibration": None}
    expected = convert(**options)
    with mock.patch.object(stages, "polish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        convert(workspace=tmp_path, **options)
    monkeypatch.delattr(token_wise, "write_long_rows")
    assert convert(workspace=tmp_path, keep_heads=0.5, **options).conversion_report["resumed_layers"] == [0, 1, 2, 3]
    monkeypatch.delattr(token_wise, "survey_heads")
    tiny.close(convert(workspace=tmp_path, **options).state_dict(), expected.state_dict(), 0)


def test_the_recipes_far_limit_is_saved(tmp_path):
    convert(recipe=dataclasses.replace(RECIPE, far_limit=7)).save_pretrained(tmp_path)
    assert HybridGDNForCausalLM.from_pretrained(tmp_path).config.far_limit == 7


def test_all_heads_or_none():
    ids = tiny.tokens(1, 40)
    tiny.close(convert(keep_heads=1)(ids).logits, tiny.teacher()(ids).logits, 0)
    with pytest.warns(UserWarning, match=r"keeps 0 of the teacher's 8 heads \(0\.0%\).*keeps 1"):
        assert convert(keep_heads=0.1).config.layer_types == ["linear_attention"] * 4


def test_layers_that_slide_are_not_counted():
    student = convert(families.teacher("gemma3_text"), keep_heads=0.5, init="copy")
    assert len(student.config.kept_heads) == 3 and student.config.layer_types[0] == "sliding_attention"


def test_rows_always_reach_beyond_the_window():
    for calibration in (tiny.tokens(60, 16), None):
        report = convert(
            window=None, calibration=calibration, recipe=Recipe(steps=2, ranking_steps=1)
        ).conversion_report
        assert report["window"] == 256 and report["calibration"]["sequence_length"] >= 396
    with pytest.raises(ValueError, match="takes two rows of 396"):
        convert(window=None, calibration=tiny.tokens(8, 32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_heads": 1.5}, "share from 0 to 1"),
        ({"keep_heads": "some"}, "share from 0 to 1"),
        ({"keep_heads": [1, 2]}, "pairs"),
        ({"keep_heads": [(1, 0), (1, 0)]}, "each head once"),
        ({"keep_heads": [(1, 2)]}, "head 2 of layer 1"),
        ({"keep_heads": [(-1, 0)]}, "head 0 of layer -1"),
        ({"keep": 0.25}, "only one of the two"),
        ({"selection": "ppl"}, "kl, uniform"),
        ({"window": 510}, "nothing to hold"),
        ({"config": {"sliding_window": 9}}, "no full-attention layer"),
    ],
)
def test_bad_options_are_refused_before_weights_are_read(tmp_path, options, message):
    options = {"keep_heads": 0.25} | options
    tiny.teacher("mistral", **options.pop("config", {"sliding_window": None})).config.save_pretrained(tmp_path)
    for call in (convert, plan):
        with pytest.raises(ValueError, match=message):
            call(tmp_path, **options)


def test_the_shares_are_all_or_nothing_and_nothing_is_rounded():
    by_head = convert(keep_heads=[(1, 0), (2, 0), (2, 1)], init="copy")
    assert by_head.config.kept_counts() == [(0, 0), (8, 0), (), (0, 0)] and by_head.config.kept_layers == [2]
    by_layer = convert(keep_heads=None, keep=[1], init="copy")
    assert by_layer.config.kept_counts() == [(0, 0), (), (0, 0), (0, 0)] and by_layer.config.kept_layers == [1]
    assert by_head.config.cache_bits == by_layer.config.cache_bits == 16
