"""The head-wise student. It also joins every test that takes the `kind` or the `model` fixture."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

from tests import families, oracles, tiny

# No head of layer 0, both ends of layer 1, the middle of layer 2 and all of layer 3.
KEPT = [(1, 0), (1, 3), (2, 1), (2, 2), *((3, head) for head in range(4))]


def student(teacher, **options):
    return families.student(teacher, **{"keep_heads": KEPT, "window": 6} | options)


@pytest.fixture
def teacher():
    return tiny.teacher(num_attention_heads=8, num_key_value_heads=4)


@pytest.fixture
def folder(teacher, tmp_path):
    teacher.generation_config.update(do_sample=True, temperature=0.3)
    teacher.save_pretrained(tmp_path / "teacher")
    return tmp_path / "teacher"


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
    model, small = student(tmp_path / "teacher", keep_heads=[(2, 1)]), tmp_path / "small"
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
        (families.student(folder), "made with `keep_heads`"),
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
    model, ids = student(tmp_path / "teacher", keep_heads=[(2, 1)]), tiny.tokens(1, 30)
    model.save_pretrained(tmp_path / "student", memory_only=memory_only)
    options = {"quantization_config": BitsAndBytesConfig(**{f"load_in_{bits}bit": True}), "device_map": "cpu"}
    small, teacher = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, **options) for name in ("student", "teacher")
    )
    assert small.model.layers[0].self_attn.q_proj.weight.dtype.itemsize == 1
    tiny.close(small.model.layers[0].linear_attn.state_dict(), model.model.layers[0].linear_attn.state_dict(), 0)
    expected = oracles.logits(teacher, model, ids)
    assert (small(ids).logits - expected).norm() < 0.1 * expected.norm() < (teacher(ids).logits - expected).norm()
