"""Quantised checkpoints as teachers."""

import copy

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from typer.testing import CliRunner

from hf_hybrid_gdn import HybridGDNForCausalLM, plan
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.teachers.quantised import plain_copy
from tests import families, tiny
from tests.serve.quantised import quantised_copy

pytestmark = pytest.mark.slow
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 2}


def with_bitsandbytes(folder, bits):
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def save_compressed(teacher, folder):
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    apply_quantization_config(teacher, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in teacher.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.unflatten(1, (-1, 128)).abs().amax(2) / 7
    compressor = ModelCompressor.from_pretrained_model(teacher)
    compressor.compress_model(teacher)
    teacher.save_pretrained(folder)
    compressor.update_config(folder)


def quantised(tmp_path, kind):
    teacher, plain, folder = tiny.teacher(**SHAPE), tmp_path / "plain", tmp_path / "teacher"
    teacher.save_pretrained(plain)
    if kind == "fp8":
        quantised_copy(plain, folder, kind)
    elif kind == "compressed":
        save_compressed(teacher, folder)
    else:
        with_bitsandbytes(plain, kind).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("model*.safetensors"))


@pytest.mark.parametrize("kind", [4, 8, "fp8", "compressed"])
@torch.no_grad()
def test_the_student_is_its_quantised_teacher_and_stays_small(kind, tmp_path):
    folder, ids = quantised(tmp_path, kind), tiny.tokens(2, 30)
    made = families.student(folder, **tiny.STUDENTS["tokens"])
    expected = made(ids).logits
    made.save_pretrained(tmp_path / "out")
    memory = sum(tensor.nbytes for name, tensor in made.state_dict().items() if "linear_attn" in name)
    assert stored_bytes(tmp_path / "out") < stored_bytes(folder) + 1.1 * memory
    tiny.close(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, expected, 1e-5)

    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "out", keep_tokens=1, cache_bits=16)
    teacher, original = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("teacher", "plain"))
    # At 8 bits the activations are rounded too, so round-off grows.
    assert (whole(ids).logits - teacher(ids).logits).norm() < 0.5 * (original(ids).logits - teacher(ids).logits).norm()


@pytest.mark.parametrize("method", ["gptq", "awq"])
@torch.no_grad()
def test_a_student_of_gptq_or_awq_is_saved_as_its_memory_and_loads_the_same(method, tmp_path):
    pytest.importorskip("gptqmodel")
    teacher, folder, ids = tiny.teacher(**SHAPE, attention_bias=True), tmp_path / "teacher", tiny.tokens(2, 30)
    teacher.save_pretrained(tmp_path / "plain")
    teacher.load_state_dict(quantised_copy(tmp_path / "plain", folder, method), strict=False)
    made = families.student(folder, **tiny.STUDENTS["tokens"])
    made.save_pretrained(tmp_path / "out")
    assert not stored_bytes(tmp_path / "out")
    tiny.close(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, made(ids).logits, 1e-5)
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "out", keep_tokens=1, cache_bits=16)
    # The weights are unpacked in fp16.
    tiny.close(whole(ids).logits, teacher(ids).logits, 0.02)
    with pytest.raises(ValueError, match="Hub id or folder"):
        HybridGDNForCausalLM.from_teacher(AutoModelForCausalLM.from_pretrained(folder))


@torch.no_grad()
def test_gpt_oss_converts_from_mxfp4_as_it_is_published(tmp_path):
    folder, ids = tmp_path / "teacher", tiny.tokens(2, 30)
    teacher = families.teacher("gpt_oss", intermediate_size=32)
    teacher.config.quantization_config = {"quant_method": "mxfp4"}
    teacher.save_pretrained(folder)
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs), generator=generator, dtype=torch.uint8)
        weights[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).unflatten(-1, (-1, 16))
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 4, dtype=torch.uint8)
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        teacher.get_parameter(name).copy_(torch.cat([levels, -levels])[codes.long()].mT / 2**4)
    save_file(weights, folder / "model.safetensors")

    families.student(folder, **tiny.STUDENTS["tokens"]).save_pretrained(tmp_path / "out")
    assert not stored_bytes(tmp_path / "out")
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "out", keep_tokens=1, cache_bits=16)
    tiny.close(whole(ids).logits, teacher(ids).logits)


@torch.no_grad()
def test_a_loaded_teacher_is_only_read_and_its_plain_copy_computes_the_same(tmp_path):
    tiny.teacher(**SHAPE, attention_bias=True).save_pretrained(tmp_path)
    teacher, ids = with_bitsandbytes(tmp_path, 4), tiny.tokens(1, 30)
    before = copy.deepcopy(teacher.state_dict())
    # In training mode bitsandbytes computes in fp32 on every CPU.
    tiny.close(plain_copy(teacher)(ids).logits, teacher.train()(ids).logits)
    teacher.eval()
    student = families.student(teacher, **tiny.STUDENTS["tokens"])
    assert student.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    tiny.close(teacher.state_dict(), before, 0)

    teacher.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ValueError, match="repacked"):
        plain_copy(teacher)


@pytest.mark.parametrize("kind", [4, "compressed"])
def test_the_command_converts_and_compares(kind, tmp_path):
    words = ["convert", str(quantised(tmp_path, kind)), str(tmp_path / "out"), "--window", "8", "--steps", "1"]
    result = CliRunner().invoke(app, [*words, "--debug"], catch_exceptions=False)
    assert result.exit_code == 0 and "Lost:" in result.stdout


def test_pure_layers_need_the_plain_teacher(tmp_path):
    folder = quantised(tmp_path, "fp8")
    for attempt in (plan, HybridGDNForCausalLM.from_teacher):
        with pytest.raises(ValueError, match=r"it is quantised.*Leave `keep` out"):
            attempt(folder, keep=0.5)
