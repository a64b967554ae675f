"""What follows from a student's holding its teacher's weights as they are."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

from tests import families, oracles, tiny


def student(teacher):
    return families.student(teacher, keep_tokens=0.4, window=6)


@pytest.fixture
def teacher():
    return tiny.teacher()


@pytest.fixture
def folder(teacher, tmp_path):
    teacher.generation_config.update(do_sample=True, temperature=0.3)
    teacher.save_pretrained(tmp_path / "teacher")
    return tmp_path / "teacher"


def test_an_adapter_trained_for_the_teacher_loads(teacher, tmp_path):
    model, ids = student(teacher), tiny.tokens(1, 30)
    adapted = get_peft_model(teacher, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    expected = oracles.logits(adapted.merge_and_unload(), model, ids)
    assert (expected - model(ids).logits).abs().max() > 0.1
    tiny.close(PeftModel.from_pretrained(model, tmp_path)(ids).logits, expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral"])
def test_the_memory_alone_loads_on_top_of_its_teacher(family, tmp_path):
    source = families.teacher(family)
    source.generation_config.update(do_sample=True, temperature=0.3)
    source.save_pretrained(tmp_path / "teacher")
    model, small = student(tmp_path / "teacher"), tmp_path / "small"
    model.save_pretrained(small, memory_only=True)
    (file,) = small.glob("*.safetensors")
    assert load_file(file).keys() == model.state_dict().keys() - source.state_dict().keys()

    loaded, info = AutoModelForCausalLM.from_pretrained(small, output_loading_info=True)
    assert not any(info.values()) and loaded.conversion_report == model.conversion_report
    assert loaded.generation_config.temperature == 0.3 and loaded.name_or_path == str(small)
    tiny.close(loaded.state_dict(), model.state_dict(), 0)
    tiny.close(loaded(tiny.tokens(1, 20)).logits, model(tiny.tokens(1, 20)).logits, 0)
    tiny.close(AutoModel.from_pretrained(small).state_dict(), model.model.state_dict(), 0)
    assert type(model).from_pretrained(small, dtype=torch.bfloat16).dtype == torch.bfloat16

    loaded.lm_head.weight.data += 1
    loaded.save_pretrained(small)
    tiny.close(AutoModelForCausalLM.from_pretrained(small).state_dict(), loaded.state_dict(), 0)


def test_a_memory_is_refused_on_a_teacher_that_differs_in_one_number(folder, tmp_path):
    student(folder).save_pretrained(tmp_path / "small", memory_only=True)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(OSError, match="pass teacher_name_or_path"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "small", teacher_name_or_path=str(moved)).config.window == 6

    weights = load_file(moved / "model.safetensors")
    weights["model.layers.2.mlp.up_proj.weight"][17, 5] += 1e-6
    save_file(weights, moved / "model.safetensors", {"format": "pt"})
    moved.rename(folder)
    with pytest.raises(ValueError, match="differ from those that this memory was trained on"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "small")


def test_a_memory_is_not_saved_alone_if_anything_would_be_lost(teacher, folder, tmp_path):
    trained = student(folder)
    trained.model.norm.weight.data[3] += 1e-6
    for model, message in [
        (trained, r"model\.norm\.weight is not that of its teacher"),
        (student(teacher), "does not record its teacher"),
        (families.student(folder), "attention in place"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(tmp_path / "small", memory_only=True)
    assert not (tmp_path / "small").exists()
    with pytest.raises(FileExistsError, match="holds a whole model"):
        student(folder).save_pretrained(folder, memory_only=True)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "llama"


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("memory_only", [False, True])
@torch.no_grad()
def test_it_loads_in_4_and_8_bits_with_its_memory_unrounded(bits, memory_only, tmp_path):
    tiny.teacher(hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path / "teacher")
    model, ids = student(tmp_path / "teacher"), tiny.tokens(1, 30)
    model.save_pretrained(tmp_path / "student", memory_only=memory_only)
    options = {"quantization_config": BitsAndBytesConfig(**{f"load_in_{bits}bit": True}), "device_map": "cpu"}
    small, teacher = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, **options) for name in ("student", "teacher")
    )
    assert small.model.layers[0].self_attn.q_proj.weight.dtype.itemsize == 1
    tiny.close(small.model.layers[0].linear_attn.state_dict(), model.model.layers[0].linear_attn.state_dict(), 0)
    expected = oracles.logits(teacher, model, ids)
    assert (small(ids).logits - expected).norm() < 0.1 * expected.norm() < (teacher(ids).logits - expected).norm()
