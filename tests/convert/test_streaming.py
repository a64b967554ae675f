"""A teacher that the device cannot hold is streamed, and gives the same student."""

import pytest
import torch
from transformers import AutoConfig

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, plan
from hf_hybrid_gdn.cli import comparison
from hf_hybrid_gdn.convert import end_to_end, room, stages
from hf_hybrid_gdn.convert.options import Options
from hf_hybrid_gdn.teachers import teacher as teachers
from hf_hybrid_gdn.teachers.streaming import block_homes
from tests import families, tiny

RECIPE = Recipe(
    steps=1, sequence_length=48, tokens=96, held_out_tokens=48, ranking_steps=1, gate_steps=2, polish_steps=2,
    polish_length=48,
)  # fmt: skip
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
OTHERS = ("qwen3_moe", "gpt_oss", "gemma4_text", "qwen3_5_text", "granite_mamba")


@pytest.mark.filterwarnings("ignore:The (teacher has no tokenizer|polish took)")
@pytest.mark.parametrize("family", ["llama", *(pytest.param(each, marks=pytest.mark.thorough) for each in OTHERS)])
def test_every_stage_gives_the_same(family, monkeypatch):
    teacher, options = families.teacher(family), {"window": 8, "recipe": RECIPE, "progress": False}
    monkeypatch.setattr(end_to_end, "device_memory", lambda device: 0)
    expected = HybridGDNForCausalLM.from_teacher(teacher, **options)

    residents, place = [], teachers.placed_but_for
    monkeypatch.setattr(teachers, "placed_but_for", lambda *given: residents.append(place(*given)) or residents[-1])
    for module in (teachers, stages):
        monkeypatch.setattr(module, "device_memory", lambda device: 0)
    found = HybridGDNForCausalLM.from_teacher(teacher, **options)

    tiny.close(found.state_dict(), expected.state_dict(), 0)
    polish = found.conversion_report["polish"]
    assert polish["memory_plan"] == "stream" and polish["losses"] == expected.conversion_report["polish"]["losses"]
    assert len(set(polish["losses"])) == 2 and min(polish["losses"]) > 0
    # Sampling, the survey and the polish have each given every matrix back.
    assert len(residents) == 3
    for model in residents:
        linears = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
        assert all(linear.weight.is_meta for linear in linears)


def test_other_gpus_are_filled_before_the_host():
    first, second, host = map(torch.device, ("cuda:1", "cuda:2", "cpu"))
    assert block_homes([10] * 6, 41, {first: 25, second: 10}) == {5: first, 4: first, 3: second, 2: host, 1: host}
    assert block_homes([10] * 6, 0, {first: 25}) == {}


def test_only_the_named_gpus_hold_blocks_and_within_their_limits(monkeypatch):
    monkeypatch.setattr(room, "get_max_memory", lambda: {0: 80, 1: 30, 2: 50, "cpu": 500})
    working, second, third = (torch.device("cuda", index) for index in range(3))
    assert room.other_gpus(Options(), working) == {}
    assert room.other_gpus(Options(device_map="auto"), working) == {second: 30, third: 50}
    assert room.other_gpus(Options(max_memory={0: 10, 2: 20}), working) == {third: 20}
    with pytest.raises(ValueError, match="GPU 3, which is not here"):
        room.other_gpus(Options(max_memory={0: 10, 3: 20}), working)


def test_plan_and_convert_agree_on_the_least_memory(tmp_path, monkeypatch):
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(tmp_path)
    found = plan(tmp_path, memory="16GB")
    assert found.least_bytes < 16e9 < found.teacher.parameters * 2
    assert "streamed during: sampling, survey, polish" in found.notes[0]
    (note,) = plan(tmp_path, max_memory=found.least_bytes - 1).notes

    monkeypatch.setattr(room, "working_dtype", lambda device: torch.bfloat16)
    monkeypatch.setattr(room, "device_memory", lambda device: found.least_bytes - 1)
    with pytest.raises(ValueError, match="even with the teacher streamed") as refusal:
        HybridGDNForCausalLM.from_teacher(tmp_path, recipe="standard", device="cpu")
    assert str(refusal.value) in note


def test_a_short_text_does_not_spare_a_streamed_teacher_its_writing(tmp_path, monkeypatch):
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(tmp_path)
    monkeypatch.setattr(room, "working_dtype", lambda device: torch.bfloat16)
    monkeypatch.setattr(room, "device_memory", lambda device: 16e9)
    options = {"calibration": ["A short text. " * 300], "tokenizer": tiny.tokenizer(), "device": "cpu"}
    with pytest.warns(UserWarning, match="can take hours"), pytest.raises(OSError, match="safetensors"):
        HybridGDNForCausalLM.from_teacher(tmp_path, recipe="standard", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"": 0}}, "give `max_memory`"),
        ({"max_memory": {1: 0}}, "`max_memory` is a size"),
        ({"max_memory": "much"}, "`max_memory` is a size"),
        ({"max_memory": {0: "8GB", "cpu": "64GB"}}, "numbers of GPUs"),
        ({"max_memory": "8GB", "device": "cpu"}, "runs on the CPU"),
    ],
)
def test_bad_limits_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        HybridGDNForCausalLM.from_teacher(tiny.teacher(), **options)


def test_the_closing_comparison_needs_no_room_for_a_second_teacher(monkeypatch):
    teacher, ids = tiny.teacher(), tiny.tokens(1, 60)
    student = families.student(teacher, keep_tokens=0.25, window=8)
    monkeypatch.setattr(comparison, "USABLE_MEMORY", 0)
    beside = comparison._teacher_beside(student, "no/such-model", None)
    assert beside.lm_head.weight.data_ptr() == student.lm_head.weight.data_ptr()
    tiny.close(beside(ids).logits, teacher(ids).logits)
