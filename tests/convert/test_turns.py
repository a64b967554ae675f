"""The rows that take turns in the polish, and the loss on those with a gap in their positions."""

import dataclasses
from unittest import mock

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert.align.gaps import GapLoss
from hf_hybrid_gdn.convert.end_to_end import EndToEnd, stand_in
from hf_hybrid_gdn.teachers.side_inputs import open_teacher
from tests import families, tiny

RECIPE = Recipe(
    steps=2,
    sequence_length=48,
    tokens=1500,
    held_out_tokens=192,
    polish_steps=7,
    polish_batch_size=2,
    polish_length=96,
    polish_short_length=24,
)
LONG, SHORT, WITH_GAP = (2, 96), (2, 24), (2, 48)
# In a row of 64 the gap comes before token 35, and two tokens after it are not scored.
LENGTH, PLACE, SCORED = 64, 35, [*range(35), *range(37, 64)]
SLIDING = [name for name, options in families.FAMILIES.items() if options.get("sliding_window")]
NOT_SLIDING = [name for name in [*families.FAMILIES, "qwen3_vl"] if name not in SLIDING]


def convert(recipe, **options):
    usual = {"keep_heads": [(1, 0)], "window": 8, "tokenizer": tiny.tokenizer(), "progress": False}
    return HybridGDNForCausalLM.from_teacher(tiny.teacher(), recipe=recipe, **usual | options)


def steps_taken(recipe, **options):
    """The token ids of each polishing step, and the gaps."""
    rows, gaps = [], []
    kl, gap_loss = EndToEnd.kl, GapLoss.__call__

    def noted_kl(self, ids, stand_ins):
        rows.append(ids)
        return kl(self, ids, stand_ins)

    def noted_gap_loss(self, ids, gap):
        rows.append(ids)
        gaps.append(int(gap))
        return gap_loss(self, ids, gap)

    with mock.patch.object(EndToEnd, "kl", noted_kl), mock.patch.object(GapLoss, "__call__", noted_gap_loss):
        convert(recipe, **options)
    # The first and the last pass are on the held-out rows.
    return rows[1:-1], gaps


def loss_of(teacher, student, recompute=False):
    model = EndToEnd(open_teacher(teacher, torch.device("cpu")), recompute)
    stand_ins = {
        block.index: stand_in(block, layer.linear_attn)
        for block, layer in zip(model.blocks, student.model.layers, strict=True)
        if hasattr(layer, "linear_attn")
    }
    return GapLoss(model, stand_ins, LENGTH, 512)


def kl_with_gap(teacher, student, ids, gap):
    """Through the two models' own `forward`."""
    positions = torch.arange(LENGTH)
    positions[PLACE:] += gap
    p = teacher(input_ids=ids).logits[:, SCORED]
    q = student(ids, position_ids=positions[None], attention_mask=torch.ones_like(ids)).logits[:, SCORED]
    return torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (p, q))).mean()


@pytest.mark.parametrize("calibration", [None, tiny.tokens(40, 48)], ids=["written", "given"])
@pytest.mark.parametrize(
    ("changes", "one_round"),
    [
        ({}, [LONG, SHORT]),
        ({"polish_reach": 200}, [LONG, SHORT, WITH_GAP, SHORT]),
        ({"polish_reach": 200, "polish_short_length": 0}, [LONG, WITH_GAP]),
        ({"polish_reach": 48}, [LONG, SHORT]),
    ],
    ids=["no reach", "all", "no short rows", "no room for a gap"],
)
def test_the_kinds_of_row_take_turns(changes, one_round, calibration):
    rows, _ = steps_taken(dataclasses.replace(RECIPE, **changes), calibration=calibration)
    assert [tuple(ids.shape) for ids in rows] == (4 * one_round)[:7]
    assert len({tuple(ids.flatten().tolist()) for ids in rows}) == 7
    assert all(ids.count_nonzero() > 0.9 * ids.numel() for ids in rows)


@pytest.mark.parametrize(("reach", "last"), [(200, 199), (100_000, 511)])
def test_the_gaps_spread_up_to_the_reach_or_the_teachers_context(reach, last):
    recipe = dataclasses.replace(RECIPE, polish_steps=24, polish_short_length=0, polish_length=48, polish_reach=reach)
    _, gaps = steps_taken(recipe, calibration=tiny.tokens(40, 48))
    ends = [gap + 47 for gap in gaps]
    assert min(ends) < last / 2 and 0.75 * last < max(ends) <= last


@pytest.mark.parametrize("family", NOT_SLIDING)
@torch.no_grad()
def test_the_student_has_the_gap_and_the_teacher_does_not(family):
    teacher, ids = families.teacher(family), tiny.tokens(2, LENGTH)
    student = families.student(teacher, keep_heads=0.5, window=8)
    loss = loss_of(teacher, student)
    expected = {gap: kl_with_gap(teacher, student, ids, gap).item() for gap in (0, 448)}
    assert expected[448] != pytest.approx(expected[0], rel=1e-3)
    assert {gap: loss(ids, torch.tensor([gap])).item() for gap in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_is_that_through_the_whole_student(recompute):
    teacher, ids = tiny.teacher().requires_grad_(False), tiny.tokens(2, LENGTH)
    student = families.student(teacher, keep_heads=0.5, window=8)
    weights = [weight for name, weight in student.named_parameters() if "linear_attn" in name]
    found = torch.autograd.grad(loss_of(teacher, student, recompute)(ids, torch.tensor([300])), weights)
    tiny.close(found, torch.autograd.grad(kl_with_gap(teacher, student, ids, 300), weights))


@pytest.mark.parametrize("family", ["ministral", "gemma3_text"])
@torch.no_grad()
def test_a_sliding_layer_sees_no_gap(family):
    teacher, ids = families.teacher(family), tiny.tokens(2, LENGTH)
    seeing = loss_of(teacher, families.student(teacher, keep_heads=0.5, window=8))
    assert seeing(ids, torch.tensor([400])) != pytest.approx(seeing(ids, torch.tensor([0])).item(), rel=1e-3)

    # With no queries, the other layers cannot tell where a token is.
    for block in teacher.model.layers[1:]:
        block.self_attn.q_proj.weight.zero_()
    blind = loss_of(teacher, families.student(teacher, keep_heads=0.5, window=8))
    tiny.close(blind(ids, torch.tensor([400])), blind(ids, torch.tensor([0])), 1e-6)
