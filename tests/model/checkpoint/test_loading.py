import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig, pipeline

from hf_hybrid_gdn import HybridGDNConfig, HybridGDNForCausalLM, HybridGDNModel
from hf_hybrid_gdn.model.layers.hooks import has_foreign_hooks
from tests import families, tiny

WITHOUT_THE_PACKAGE = """
import sys
from pathlib import Path
sys.modules["hf_hybrid_gdn"] = sys.modules["fla"] = sys.modules["numba"] = None
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM

for folder in sys.argv[1:]:
    AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).save_pretrained(folder + "_again")
    model = AutoModelForCausalLM.from_pretrained(folder + "_again", trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules") and model.conversion_report == {"seed": 3}
    assert type(AutoModel.from_pretrained(folder, trust_remote_code=True)).__name__ == "HybridGDNModel"
    code = [sorted(path.name for path in Path(each).glob("*.py")) for each in (folder, folder + "_again")]
    assert code[0] == code[1] and "ops_attention_kernels.py" in code[0]
    generated = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12)
    found = {**model.state_dict(), **dict(model.named_buffers()), "generated": generated}
    save_file({name: tensor.clone() for name, tensor in found.items()}, folder + ".safetensors")
"""


def tensors(model):
    return {**model.state_dict(), **dict(model.named_buffers())}


def decay_parameters(model):
    found = {name: p.detach() for name, p in model.named_parameters() if name.endswith(("A_log", "dt_bias"))}
    assert found
    return found


@pytest.mark.parametrize("loader", [HybridGDNForCausalLM, AutoModelForCausalLM])
@pytest.mark.parametrize("tied", [False, True])
def test_reload_is_bit_equal(tmp_path, kind, loader, tied):
    model = tiny.hybrid(**kind, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    loaded = loader.from_pretrained(tmp_path)
    assert type(loaded) is HybridGDNForCausalLM and loaded.conversion_report is None
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    tiny.close(tensors(loaded), tensors(model), 0)
    base = AutoModel.from_pretrained(tmp_path)
    assert type(base) is HybridGDNModel
    tiny.close(tensors(base), tensors(model.model), 0)


def test_a_loaded_model_keeps_its_own_kernels(tmp_path):
    tiny.hybrid().save_pretrained(tmp_path)
    for loader in (AutoModel, AutoModelForCausalLM):
        loaded = loader.from_pretrained(tmp_path)
        assert not loaded.use_kernels and not any(map(has_foreign_hooks, loaded.modules()))


def test_remote_code_survives_two_saves_without_the_package(tmp_path):
    models = {tmp_path / "pure": tiny.hybrid(), tmp_path / "window": tiny.hybrid(window=5)}
    models[tmp_path / "heads"] = tiny.hybrid(**tiny.STUDENTS["heads"])
    models[tmp_path / "orthogonal"] = tiny.hybrid(readout="orthogonal")
    for family in ("qwen2", "granite", "gemma2", "phi3", "smollm3", "cohere", "mixtral", "stablelm"):
        kind = list(tiny.STUDENTS.values())[len(models) % 4]
        models[tmp_path / family] = families.of_kind(families.teacher(family), **kind)
    for folder, model in models.items():
        model.conversion_report = {"seed": 3}
        model.save_pretrained(folder)
    tiny.teacher().save_pretrained(tmp_path / "teacher")
    models[tmp_path / "memory"] = small = families.student(tmp_path / "teacher", window=5, keep_tokens=0.4)
    small.conversion_report = {"seed": 3}
    small.save_pretrained(tmp_path / "memory", memory_only=True)
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, *models], check=True, env=environment)
    for folder, model in models.items():
        generated = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12)
        tiny.close(load_file(f"{folder}.safetensors"), {**tensors(model), "generated": generated}, 0)


def test_a_newer_format_is_refused(tmp_path, model):
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["format_version"] == 3
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 4, "window": {"new": "type"}}))
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_folder_that_is_no_student_is_refused(tmp_path):
    tiny.teacher().save_pretrained(tmp_path / "teacher")
    for folder in (tmp_path / "teacher", tmp_path):
        with pytest.raises(ValueError, match=r"no config\.json of a student.*from_teacher"):
            HybridGDNForCausalLM.from_pretrained(folder)


def test_a_far_limit_given_at_loading_is_checked(tmp_path, model):
    model.save_pretrained(tmp_path)
    for limit in (8192, None):
        assert AutoModelForCausalLM.from_pretrained(tmp_path, far_limit=limit).config.far_limit == limit
    for bad in (0, -5, "8K"):
        with pytest.raises(ValueError, match="`far_limit` is a count of tokens"):
            AutoModelForCausalLM.from_pretrained(tmp_path, far_limit=bad)


def test_a_far_limit_set_after_loading_is_checked(model):
    # As vLLM applies --hf-overrides.
    config = copy.deepcopy(model.config)
    config.update({"far_limit": 0})
    with pytest.raises(ValueError, match="`far_limit` is a count of tokens"):
        HybridGDNForCausalLM(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hidden_layers": 1, "layer_types": ["mamba"]}, "linear_attention"),
        ({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "sliding_window"),
        ({"recurrence_backend": "fast"}, "chunked"),
        ({"teacher_config": None, "hidden_size": 64}, "teacher_config=LlamaConfig"),
        ({"window": 0}, "at least 1"),
        ({"window_only": True}, "set `window`"),
    ],
)
def test_bad_configurations_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        HybridGDNConfig(**{"teacher_config": LlamaConfig()} | options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_the_decay_in_fp32(tmp_path, model, dtype):
    ids, decay = tiny.tokens(2, 70), decay_parameters(model)
    expected = model(ids).logits
    model.save_pretrained(tmp_path / "full")
    model.to(dtype).save_pretrained(tmp_path / "half")
    for half in (
        model,
        AutoModelForCausalLM.from_pretrained(tmp_path / "full", dtype=dtype),
        AutoModelForCausalLM.from_pretrained(tmp_path / "half"),
    ):
        tiny.close(decay_parameters(half), decay, 0)
        logits = half(ids).logits
        assert half.dtype == logits.dtype == dtype
        # Half precision tips some near ties between tokens the other way, so the median token is judged.
        assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1


def test_a_fresh_model_starts_as_documented():
    config = HybridGDNConfig(teacher_config=tiny.teacher().config)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layer = model.model.layers[1].linear_attn
    assert config.kept_layers == [0]
    assert layer.conv1d.weight[:, 0].unique(dim=0).tolist() == [[0, 0, 0, 1]]
    rate, step = layer.decay_bias.A_log.exp(), torch.nn.functional.softplus(layer.decay_bias.dt_bias)
    assert rate.dtype == torch.float32 and ((rate > 0) & (rate <= 16) & (step >= 0.00099) & (step <= 0.1)).all()


def test_device_map_with_layers_on_disk(tmp_path, model):
    model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= {"model.layers.0": "disk", "model.layers.2": "disk"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path / "o")
    ids = tiny.tokens(2, 20)
    tiny.close(loaded(ids).logits, model(ids).logits)
    assert loaded.generate(ids, max_new_tokens=5).equal(model.generate(ids, max_new_tokens=5))


def test_pipeline_generates_what_the_model_does(tmp_path, model):
    model.teacher_tokenizer = tokenizer = tiny.tokenizer()
    model.save_pretrained(tmp_path)
    generator = pipeline("text-generation", tmp_path, device="cpu")
    result = generator("Hello", max_new_tokens=8, do_sample=False, return_tensors=True)
    expected = model.generate(tokenizer("Hello", return_tensors="pt").input_ids, max_new_tokens=8)
    assert result[0]["generated_token_ids"] == expected[0].tolist()


def test_hidden_states_and_attentions_are_reported(kind):
    model = tiny.hybrid(**kind, attn_implementation="eager")
    output = model(tiny.tokens(1, 6), output_hidden_states=True, output_attentions=True)
    assert len(output.hidden_states) == 4
    assert [weights.shape for weights in output.attentions] == [(1, 4, 6, 6)]
