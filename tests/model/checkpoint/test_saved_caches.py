"""A document is read once, and asked about later."""

import pytest
import torch
from transformers import AutoModelForCausalLM, StaticCache

from tests import families, tiny

IDS = tiny.tokens(2, 50)


def goes_on_after_loading(model, folder):
    model.save_pretrained(folder / "student")
    model.save_cache(model(IDS[:, :33], use_cache=True).cache, folder / "read.safetensors")
    other = AutoModelForCausalLM.from_pretrained(folder / "student")
    found = other.generate(
        IDS,
        cache=other.load_cache(folder / "read.safetensors"),
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tiny.close(found.logits[0], model(IDS).logits[:, -1])


@pytest.mark.parametrize("layers", ["GAG", "SG"])
def test_a_loaded_cache_goes_on_as_one_pass_does(layers, kind, tmp_path):
    goes_on_after_loading(tiny.hybrid(layers, **kind), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_so_does_that_of_a_teacher_with_layers_of_other_kinds(family, tmp_path):
    goes_on_after_loading(families.student(families.teacher(family), **tiny.STUDENTS["tokens"]), tmp_path)


@torch.no_grad()
def test_a_cache_is_refused_by_another_student_or_budget(tmp_path):
    kind, path = tiny.STUDENTS["tokens"], tmp_path / "read.safetensors"
    model = tiny.hybrid(**kind)
    cache = model(IDS).cache
    model.save_cache(cache, path)
    smaller, trained = tiny.hybrid(**kind | {"keep_tokens": 0.2}), tiny.hybrid(**kind)
    trained.model.layers[1].mlp.up_proj.weight += 0.01
    for other, message in ((smaller, "keep_tokens=0.4"), (trained, "another student")):
        with pytest.raises(ValueError, match=message):
            other.load_cache(path)
    with pytest.raises(ValueError, match="another budget"):
        smaller.save_cache(cache, tmp_path / "other")
    with pytest.raises(FileExistsError):
        model.save_cache(cache, path)
    with pytest.raises(ValueError, match="StaticCache"):
        model.save_cache(StaticCache(model.config, 9), tmp_path / "other")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        model.load_cache(path)
