import copy
import dataclasses
import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert import end_to_end
from hf_hybrid_gdn.convert.align import alignment
from hf_hybrid_gdn.evaluation.measures import text_scores
from tests import tiny

RECIPE = Recipe(steps=12, batch_size=4, sequence_length=64, held_out_tokens=256)
POLISHED = dataclasses.replace(RECIPE, polish_steps=15, polish_length=128, polish_batch_size=2)


def convert(teacher=None, **options):
    options = {"recipe": RECIPE, "calibration": tiny.tokens(64, 64), "keep": [0], "progress": False} | options
    return HybridGDNForCausalLM.from_teacher(tiny.teacher() if teacher is None else teacher, **options)


def kl(student):
    return text_scores(student, tiny.tokens(8, 64, seed=9), tiny.teacher())["kl"]


def test_each_stage_brings_the_student_closer(window):
    started, aligned = convert(init="copy", window=window), convert(window=window)
    polished = convert(recipe=POLISHED, window=window)
    assert kl(polished) < kl(aligned) < kl(started)
    changed = {name for name, tensor in polished.state_dict().items() if not tensor.equal(aligned.state_dict()[name])}
    assert changed and all("linear_attn" in name for name in changed)


def test_same_seed_same_student():
    first, again, other = (
        convert(seed=s, calibration=None, keep=0.25, recipe=POLISHED).state_dict() for s in (1, 1, 2)
    )
    tiny.close(again, first, 0)
    assert any(not other[name].equal(first[name]) for name in first if "linear_attn" in name and name in other)


def test_a_layer_does_not_depend_on_which_others_are_converted():
    one, many = convert(keep=[0, 1, 3]), convert(keep=[])
    tiny.close(one.model.layers[2].state_dict(), many.model.layers[2].state_dict(), 0)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_teacher_and_the_random_state_are_left_alone(context):
    teacher = tiny.teacher(attention_dropout=0.5).train()
    weights, config = copy.deepcopy(teacher.state_dict()), teacher.config.to_dict()
    states = torch.get_rng_state(), random.getstate()
    with context():
        student = convert(teacher, calibration=None, keep=0.25, recipe=POLISHED)
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]
    for parameter in student.parameters():
        assert parameter.requires_grad and parameter.grad is None
        parameter.data.zero_()
    tiny.close(teacher.state_dict(), weights, 0)
    assert teacher.training and teacher.config.to_dict() == config and not student.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in teacher.parameters())


def test_a_rescaled_teacher_gives_the_same_student(window):
    teacher, ids = tiny.teacher().requires_grad_(False), tiny.tokens(2, 64, seed=5)
    expected = convert(teacher, window=window)(ids).logits
    for block in teacher.model.layers:
        block.input_layernorm.weight.mul_(8)
        for name in "qkv":
            getattr(block.self_attn, f"{name}_proj").weight.div_(8)
    assert (convert(teacher, window=window)(ids).logits - expected).norm() < 0.05 * expected.norm()


def test_the_papers_recipe_freezes_what_the_paper_does():
    recipe = Recipe.named("paper", steps=5)
    start, end = (
        convert(init=init, recipe=recipe, calibration=tiny.tokens(5, 256)).model.layers[1].linear_attn.state_dict()
        for init in ("copy", "align_only")
    )
    assert {name for name in start if start[name].equal(end[name])} == {"o_proj.weight", "norm.weight", "conv1d.weight"}
    # Adam moves a weight by at most about its rate per step, and the best step is the last one measured.
    assert (end["q_proj.weight"] - start["q_proj.weight"]).abs().max() == pytest.approx(4e-4, rel=0.05)
    assert (end["g_proj.weight"] - start["g_proj.weight"]).abs().max() == pytest.approx(4e-3, rel=0.05)


@pytest.mark.parametrize("paper", [False, True])
def test_layers_that_diverge_fall_back(paper):
    recipe = dataclasses.replace(POLISHED, tokens=1024, paper=paper, projection_rate=1e9, gate_rate=1e9)
    with pytest.warns(UserWarning, match=r"Layers \[1, 2, 3\] diverged"):
        student = convert(recipe=recipe, init="align_only")
    assert student.conversion_report["polish"]["reverted"]
    tiny.close(student.state_dict(), convert(recipe=recipe, init="copy").state_dict(), 0)
    json.dumps(student.conversion_report, allow_nan=False)


def test_a_late_failure_keeps_the_progress_made(monkeypatch):
    loss = alignment.Alignment._loss
    monkeypatch.setattr(
        alignment.Alignment, "_loss", lambda self, rows: loss(self, rows) * (torch.nan if self.stepper.taken > 9 else 1)
    )
    with pytest.warns(UserWarning, match="diverged"):
        layers = convert().conversion_report["layers"]
    assert all(layer["diverged"] and layer["error_after"] < layer["error_before"] for layer in layers)


@pytest.mark.parametrize(("first", "diverged"), [(0.002, False), (0.2, True)])
@pytest.mark.filterwarnings("ignore:Layers .* diverged")
def test_an_error_that_doubles_is_divergence_only_if_it_matters(first, diverged, monkeypatch):
    errors = {}
    monkeypatch.setattr(
        alignment, "held_out_error", lambda _, layer: next(errors.setdefault(layer.index, iter([first])), 2 * first)
    )
    assert {layer["diverged"] for layer in convert().conversion_report["layers"]} == {diverged}


def test_the_report_is_true_and_is_saved(tmp_path):
    teacher, text = tiny.teacher(), tiny.tokens(1, 64).expand(9, 64)
    student = convert(teacher, calibration=text, keep=[1, 2], recipe=dataclasses.replace(RECIPE, repeats=0))
    student.save_pretrained(tmp_path)
    report = AutoModelForCausalLM.from_pretrained(tmp_path).conversion_report
    assert report == student.conversion_report == json.loads((tmp_path / "conversion_report.json").read_text())
    assert report["backend"] == "chunked" and 0 < report["seconds"]["alignment"] < report["seconds"]["total"]
    assert [layer["index"] for layer in report["layers"]] == [0, 3]
    for name in ("distance", "entropy", "half_life", "half_life_after", "write_target", "value_scale"):
        assert len(report["layers"][0][name]) == 4

    outputs = []
    teacher.model.layers[0].self_attn.register_forward_hook(lambda *call: outputs.append(call[2][0]))
    student.model.layers[0].linear_attn.register_forward_hook(lambda *call: outputs.append(call[2]))
    teacher(text), student(text)
    error = (outputs[1] - outputs[0]).square().sum() / outputs[0].square().sum()
    assert report["layers"][0]["error_after"] == pytest.approx(error.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("saved", "asked", "expected"), [("bfloat16", None, "bfloat16"), ("float32", "float16", "float16")]
)
def test_precision(saved, asked, expected):
    student = convert(tiny.teacher().to(getattr(torch, saved)), dtype=asked)
    assert student.dtype == student.config.dtype == getattr(torch, expected)
    assert student.model.layers[1].linear_attn.decay_bias.A_log.dtype == torch.float32
    assert student.model.rotary_emb.inv_freq.dtype == torch.float32
    assert student(tiny.tokens(1, 70)).logits.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": "tailor"}, "taylor, taylor_only"),
        ({"selection": "best"}, "kl, uniform"),
        ({"recipe": "fast"}, "paper, quick, standard"),
        ({"keep": 8}, "share from 0 to 1"),
        ({"keep": "half"}, "share from 0 to 1"),
        ({"keep": [1, 1]}, "each layer once"),
        ({"window": 0}, "at least 1"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"device": "cuda:99"}, "not available"),
        ({"calibration": torch.zeros(3, 4)}, "integers"),
    ],
)
def test_options_are_checked_before_the_teacher_is_looked_for(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        convert(tmp_path / "absent", **options)


def test_calibration_sequences_outgrow_the_window():
    report = convert(window=100, calibration=None).conversion_report
    assert report["calibration"]["sequence_length"] > 200


def test_bad_recipes_and_layers_are_refused():
    for field, value in [("steps", -1), ("steps", 1.5), ("batch_size", 0), ("repeats", 2), ("gate_rate", float("nan"))]:
        with pytest.raises(ValueError, match=f"Recipe.{field}"):
            Recipe(**{field: value})
    with pytest.raises(ValueError, match="layers are 0 to 3"):
        convert(keep=[4])


def test_the_polish_recomputes_where_memory_is_short(monkeypatch):
    expected = convert(recipe=POLISHED)
    monkeypatch.setattr(end_to_end, "device_memory", lambda device: 0)
    found = convert(recipe=POLISHED)
    assert [each.conversion_report["polish"]["memory_plan"] for each in (expected, found)] == ["keep", "recompute"]
    tiny.close(found.state_dict(), expected.state_dict())
