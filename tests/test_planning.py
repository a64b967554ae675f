import json

import pytest
import torch
from transformers import AutoConfig
from typer.testing import CliRunner

from hf_hybrid_gdn import HybridGDNForCausalLM, plan
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.convert.recipe import Recipe
from hf_hybrid_gdn.evaluation.cache_size import cache_bytes
from tests import families, tiny

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16"}


def memory(model, length):
    return sum(p.nbytes for p in model.parameters()) + cache_bytes(model, tiny.tokens(1, length)[0])


CASES = [(family, method) for family in ("llama", "gemma3_text", "phi3", "mixtral") for method in ("pure", "tokens")]
CASES += [(family, "tokens") for family in ("qwen3_5_text", "granite_mamba", "lfm2", "gemma4_text")]


@pytest.mark.parametrize(("family", "method"), CASES, indirect=["method"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_byte_counts_are_those_of_real_models(family, dtype, method, tmp_path):
    teacher = families.teacher(family).to(dtype)
    teacher.config.dtype = dtype
    teacher.config.save_pretrained(tmp_path)
    options = {"init": "copy", "calibration": tiny.tokens(8, 32), "progress": False}
    options |= method | {"recipe": Recipe(ranking_steps=1)}
    found = plan(tmp_path, lengths=[3, 100], **options)
    for footprint, model in (
        (found.teacher, teacher),
        (found.student, HybridGDNForCausalLM.from_teacher(teacher, **options)),
    ):
        assert footprint.parameters == model.num_parameters()
        assert footprint.weight_bytes == sum(p.nbytes for p in model.parameters())
        assert footprint.cache_bytes == {n: cache_bytes(model, tiny.tokens(1, n)[0]) for n in (3, 100)}


def test_the_student_saves_memory_from_the_stated_length_on(method):
    teacher = tiny.teacher()
    student = families.student(teacher, **method)
    length = plan(teacher, **method).break_even
    assert memory(student, length) < memory(teacher, length) and memory(student, length - 1) >= memory(
        teacher, length - 1
    )
    assert plan(teacher, keep="100%").break_even is None


@pytest.mark.thorough
def test_a_70b_model_is_planned_from_its_config_alone(tmp_path):
    AutoConfig.for_model("llama", **LLAMA_70B).save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["plan", str(tmp_path), "--keep", "25%", "--memory", "320GB", "--json"])
    figures = json.loads(result.stdout)
    assert figures["teacher"]["parameters"] == 70_553_706_496
    assert figures["teacher"]["cache_bytes"]["131072"] == 40 * 2**30
    # 288 GB, less 141.1 of weights, hold three caches of 42.9. Less 163.3, they hold eleven of 11.0.
    assert figures["teacher"]["sequences"]["131072"] == 3 and figures["student"]["sequences"]["131072"] == 11
    assert list(figures["engines"].values()) == [None] * 4 and "cannot be converted on this card" in figures["notes"][0]

    table = (
        CliRunner().invoke(app, ["plan", str(tmp_path), "--keep", "25%", "--window", "64", "--lengths", "32K"]).stdout
    )
    assert all(part in " ".join(table.split()) for part in ("10.74 GB", "keeps a window", "give your own text"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "120%"}, "share from 0 to 1"),
        ({"keep": "1/0"}, "share from 0 to 1"),
        ({"memory": "big"}, "80GB"),
        ({"lengths": ["1K"]}, "context is 512"),
    ],
)
def test_bad_requests_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        plan(tiny.teacher(), **options)


def test_several_cards_and_an_fp8_cache(tmp_path):
    AutoConfig.for_model("llama", **LLAMA_70B).save_pretrained(tmp_path)
    four, sixteen = (plan(tmp_path, lengths=["128K"], gpus=gpus) for gpus in (4, 16))
    assert four.teacher_fp8.cache_bytes[131072] == 20 * 2**30
    assert (four.teacher.sequences[131072], four.teacher_fp8.sequences[131072]) == (3, 6)
    # 1,152 GB, less 141.1 of weights, hold eleven caches of 42.9, each twice: there are eight heads.
    assert sixteen.teacher.sequences[131072] == 11


@pytest.mark.parametrize(
    ("family", "reason"),
    [("phi", "head has a bias"), ("diffllama", "attends 2 times"), ("nanochat", "computes something beyond")],
)
def test_what_only_a_run_can_show_is_refused_too(family, reason, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=reason):
        plan(tmp_path)
