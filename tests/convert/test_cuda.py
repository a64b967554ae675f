"""Conversion on a GPU, under CUDA graphs."""

import copy
import dataclasses

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert import end_to_end
from hf_hybrid_gdn.teachers import capture
from hf_hybrid_gdn.teachers import teacher as teachers
from hf_hybrid_gdn.teachers.sampling import sample_text
from hf_hybrid_gdn.training import stepping
from tests import families, tiny
from tests.gpu import distance, generation_error

pytestmark = pytest.mark.gpu
RECIPE = Recipe(steps=12, batch_size=2, sequence_length=128, polish_steps=8, polish_length=256)


def convert(**options):
    if "keep_tokens" not in options:
        options["keep"] = 0.25
    options = {"recipe": RECIPE, "calibration": tiny.tokens(40, 128), "progress": False} | options
    return HybridGDNForCausalLM.from_teacher(tiny.teacher(head_dim=64), **options)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_a_token_wise_conversion_repeats_and_decodes(family, replays, monkeypatch):
    teacher = families.teacher(family, head_dim=16, hidden_size=64).to("cuda", torch.bfloat16)
    recipe = dataclasses.replace(RECIPE, tokens=4096, ranking_steps=4, gate_steps=8, polish_short_length=64)
    # Enough steps for the graph of each kind of row to be replayed.
    recipe = dataclasses.replace(recipe, polish_steps=16, polish_reach=512)
    options = {"window": 16, "recipe": recipe, "progress": False}
    student = HybridGDNForCausalLM.from_teacher(teacher, **options)
    assert student.conversion_report["polish"]["steps"] == 16 and replays
    if family == "llama":
        monkeypatch.setattr(stepping, "_EAGER_STEPS", 1000)
        tiny.close(HybridGDNForCausalLM.from_teacher(teacher, **options).state_dict(), student.state_dict(), 0)
    # With every token kept unrounded, half precision cannot tip a choice.
    student.config.update({"keep_tokens": 1, "cache_bits": 16})
    exact = copy.deepcopy(student).float()
    assert all(generation_error(student.half(), exact, cache_implementation=mode) < 0.04 for mode in (None, "static"))


def test_the_teacher_writes_the_same_text_from_a_graph(replays):
    texts = [
        sample_text(tiny.hybrid("AA").to("cuda", dtype), None, 64, 8, torch.Generator().manual_seed(0))
        for dtype in (torch.float32, torch.float16)
    ]
    assert replays and (texts[0] == texts[1]).all(1).float().mean() > 0.7


def test_conversion_repeats_and_graphs_change_nothing(monkeypatch):
    state, student = torch.cuda.get_rng_state(), convert()
    assert student.device.type == "cuda" and torch.cuda.get_rng_state().equal(state)
    assert not torch.are_deterministic_algorithms_enabled() and not torch.backends.cuda.matmul.allow_tf32
    assert all(layer["error_after"] < layer["error_before"] for layer in student.conversion_report["layers"])
    tiny.close(convert().state_dict(), student.state_dict(), 0)
    with monkeypatch.context() as spilling:
        spilling.setattr(capture, "MOST_ON_DEVICE", 0)
        tiny.close(convert(output_device="cpu").state_dict(), student.cpu().state_dict(), 0)
    student.cuda()
    monkeypatch.setattr(stepping, "_EAGER_STEPS", 1000)
    tiny.close(convert().state_dict(), student.state_dict(), 0)


def test_conversion_with_little_memory(monkeypatch):
    expected = convert()
    monkeypatch.setattr(end_to_end, "device_memory", lambda device: 0)
    student, ids = convert(), tiny.tokens(1, 100).cuda()
    assert student.conversion_report["polish"]["memory_plan"] == "recompute"
    assert distance(student(ids).logits, expected(ids).logits) < 0.02


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_streamed_teacher_gives_the_same_student(family, monkeypatch):
    teacher = families.teacher(family, head_dim=16, hidden_size=64).bfloat16()
    recipe = dataclasses.replace(RECIPE, ranking_steps=4, gate_steps=8)
    options = {"window": 16, "recipe": recipe, "calibration": tiny.tokens(40, 128), "progress": False}
    monkeypatch.setattr(end_to_end, "device_memory", lambda device: 0)
    expected = HybridGDNForCausalLM.from_teacher(teacher, **options)
    monkeypatch.setattr(teachers, "device_memory", lambda device: 0)
    found = HybridGDNForCausalLM.from_teacher(teacher, max_memory="8GB", device_map="auto", **options)
    assert found.conversion_report["polish"]["memory_plan"] == "stream"
    assert torch.cuda.get_per_process_memory_fraction() == 1
    tiny.close(found.state_dict(), expected.state_dict(), 0)


def test_a_cap_that_is_too_low_is_refused():
    with pytest.raises(ValueError, match=r"the device has 100\.0 MB"):
        convert(max_memory={0: "100MB"})
    with pytest.raises(ValueError, match="names GPU 99"):
        convert(max_memory={99: "1GB"})


@pytest.mark.parametrize(
    "family", ["granitemoehybrid", "gemma2", "gemma3_text", "phi3", "olmo2", "mixtral", "qwen3_moe"]
)
def test_other_families_convert_and_decode(family):
    teacher = families.teacher(family, head_dim=16, hidden_size=64).to("cuda", torch.bfloat16)
    student = HybridGDNForCausalLM.from_teacher(teacher, keep=0.25, recipe=RECIPE, progress=False)
    layers = student.conversion_report["layers"]
    assert sum(layer["error_after"] for layer in layers) < sum(layer["error_before"] for layer in layers)
    assert student.conversion_report["polish"]["steps"] == RECIPE.polish_steps
    student.config.recurrence_backend = "chunked"
    assert generation_error(student.half(), copy.deepcopy(student).float()) < 0.04


@pytest.mark.parametrize("selection", ["ppl", "ga_s2"])
def test_conversion_by_the_papers_recipe(selection):
    student = convert(recipe=Recipe.named("paper", steps=20), calibration=None, selection=selection)
    assert all(layer["error_after"] < layer["error_before"] for layer in student.conversion_report["layers"])


def test_alignment_fits_the_orthogonal_read(method):
    layers = convert(readout="orthogonal", **method).conversion_report["layers"]
    assert sum(layer["error_after"] for layer in layers) < sum(layer["error_before"] for layer in layers)
