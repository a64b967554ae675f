import json

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5ForCausalLM
from typer.testing import CliRunner

from hf_hybrid_gdn import HybridGDNForCausalLM, export, lora_config
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.export import qwen3_5
from tests import tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ("GAAGG", {"family": "qwen3"}),
        ("AGG", {"family": "qwen3", "attention_bias": True, "rope_parameters": YARN}),
        ("GAGA", {"family": "qwen2", "tie_word_embeddings": True}),
        ("AGGA", {"head_dim": 16, "num_key_value_heads": 1, "rope_parameters": LLAMA3}),
        ("GS", {"family": "mistral", "sliding_window": 512}),
        ("AA", {"attention_bias": True}),
        ("GG", {}),
    ],
)
def test_the_stock_model_gives_the_students_logits_and_tokens(tmp_path, layers, options):
    student, ids = tiny.hybrid(layers, **options), tiny.tokens(2, 90)
    result = export(student, tmp_path / "out")
    tiny.close(student.state_dict(), tiny.hybrid(layers, **options).state_dict(), 0)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(stock) is Qwen3_5ForCausalLM and not list((tmp_path / "out").glob("*.py"))
    assert [kind == "linear_attention" for kind in stock.config.layer_types] == [letter == "G" for letter in layers]
    tiny.close(stock(ids, use_cache=False).logits, student(ids).logits)
    assert result.error < 1e-4 and abs(result.kl) < 1e-8
    if layers != "GG":  # the stock model counts tokens by an attention layer
        assert stock.generate(ids, max_new_tokens=8).equal(student.generate(ids, max_new_tokens=8))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_bf16_keeps_small_negative_and_zero_gains(tmp_path, family):
    student, ids = tiny.hybrid(family=family, rms_norm_eps=1e-5), tiny.tokens(2, 90)
    for name, gain in student.named_parameters():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            gain.data[:3] = torch.tensor([0.0013, -0.7, 0.0])
        elif name.endswith(("A_log", "dt_bias")):  # the stock model rounds these as it loads them
            gain.data = gain.data.bfloat16().float()
    student.model.layers[1].mlp.up_proj.weight.data[:, 0] *= 1000
    export(student, tmp_path / "out", dtype="bfloat16")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    for parameter in student.parameters():
        parameter.data = parameter.data.bfloat16().float()
    tiny.close(stock(ids).logits, student(ids).logits, 1e-3)


@pytest.mark.parametrize(("layers", "interval"), [("GGAGGA", 3), ("GGAGG", 3), ("AGGAGG", None), ("GAGG", None)])
def test_only_a_regular_layout_is_described_as_one(tmp_path, recwarn, layers, interval):
    caveats = export(tiny.hybrid(layers, family="qwen3"), tmp_path / "out").caveats
    assert set(caveats) <= {str(warning.message) for warning in recwarn}
    assert json.loads((tmp_path / "out/config.json").read_text()).get("full_attention_interval") == interval
    assert any("evenly spaced" in caveat for caveat in caveats) == (interval is None)


@pytest.mark.parametrize(
    ("layers", "options", "dtype", "message"),
    [
        ("GA", {"window": 5}, None, "keeps a window.*keep=0.25"),
        ("GS", {}, None, "sliding-window"),
        ("GA", {"mlp_bias": True}, None, "MLPs have biases"),
        ("GA", {"hidden_act": "gelu"}, None, "use gelu"),
        ("GA", {}, "float16", "bfloat16 or float32"),
    ],
)
def test_what_cannot_be_expressed_is_refused(tmp_path, layers, options, dtype, message):
    with pytest.raises(ValueError, match=message):
        export(tiny.hybrid(layers, **options), tmp_path / "out", dtype=dtype)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_export_is_caught_and_leaves_nothing(tmp_path, monkeypatch, dtype):
    monkeypatch.setitem(qwen3_5._RENAMED, "a_proj.weight", "in_proj_b.weight")
    monkeypatch.setitem(qwen3_5._RENAMED, "b_proj.weight", "in_proj_a.weight")
    with pytest.raises(ValueError, match="above the tolerance"):
        export(tiny.hybrid(), tmp_path / "out", dtype=dtype)
    assert not list(tmp_path.iterdir())


def test_the_command_exports_a_whole_folder_and_prints_the_caveats(tmp_path, teacher_folder):
    student = tiny.hybrid()
    student.teacher_tokenizer = tiny.tokenizer()
    student.generation_config.update(do_sample=True, temperature=0.3)
    student.save_pretrained(tmp_path / "student")
    command = ["export", str(tmp_path / "student"), str(tmp_path / "out")]
    result, card = CliRunner().invoke(app, command), (tmp_path / "out/README.md").read_text()
    assert result.exit_code == 0 and "float32 only" in result.stderr and "float32 only" in card and "trust" not in card
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.tokenizer().chat_template
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.temperature == 0.3
    assert "already exists" in CliRunner().invoke(app, command).stderr
    assert "not a student" in CliRunner().invoke(app, ["export", str(teacher_folder), str(tmp_path / "no")]).stderr


def test_an_adapters_folder_is_merged_and_the_card_says_so(tmp_path, teacher_folder):
    options = {"keep": [1, 3], "init": "copy", "calibration": tiny.tokens(8, 32), "progress": False}
    HybridGDNForCausalLM.from_teacher(teacher_folder, **options).save_pretrained(tmp_path / "student")
    assert "trained further" not in (tmp_path / "student/README.md").read_text()
    student = HybridGDNForCausalLM.from_pretrained(tmp_path / "student")
    adapted, ids = get_peft_model(student, lora_config(r=2, init_lora_weights=False)), tiny.tokens(1, 30)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(ids).logits
    # As peft's own recipe saves it: with no tokenizer.
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")

    for source in ("adapter", "merged"):
        out = export(tmp_path / source, tmp_path / f"{source}-export").path
        tiny.close(AutoModelForCausalLM.from_pretrained(out)(ids).logits, expected)
        assert AutoTokenizer.from_pretrained(out).chat_template == tiny.tokenizer().chat_template
        assert "trained further" in (out / "README.md").read_text()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_an_export_without_a_tokenizer_says_so(name, tmp_path):
    with pytest.warns(UserWarning, match="has no tokenizer"):
        export(tiny.hybrid("GA", family="qwen3"), tmp_path / name)


def test_what_other_tools_would_lose_is_stated(tmp_path):
    for name, options in {"bias": {"family": "qwen2"}, "rope": {"rope_parameters": LLAMA3}}.items():
        assert any("llama.cpp's converter" in note for note in export(tiny.hybrid(**options), tmp_path / name).caveats)
        assert json.loads((tmp_path / name / "config.json").read_text())["mamba_ssm_dtype"] == "float32"
