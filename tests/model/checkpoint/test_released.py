"""Students and adapters of every released format. Each was saved, with its logits, by its own release."""

import json
from pathlib import Path

import pytest
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny

RELEASED = Path(__file__).parent / "released"
CHECKPOINTS = sorted(RELEASED.glob("v*"))


@pytest.fixture(autouse=True)
def beside_the_teacher(monkeypatch):
    """The memory that was saved alone names its teacher by a relative path."""
    monkeypatch.chdir(RELEASED)


def check_logits(model, folder):
    expected = load_file(folder / "expected.safetensors")
    tiny.close(model(expected["input_ids"]).logits[:, -16:], expected["logits"], 2e-5)


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_student_loads_whole_with_its_fields_and_logits_and_saves_again(folder, tmp_path):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    model.save_pretrained(tmp_path)
    (weights_file,) = folder.glob("m*.safetensors")
    stored, saved = load_file(weights_file), load_file(tmp_path / "model.safetensors")
    if weights_file.name == "memory.safetensors":
        stored |= load_file("teacher/model.safetensors")
    tiny.close(saved, stored, 0)
    fields = json.loads((folder / "config.json").read_text())
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        check_logits(each, folder)
        assert fields["auto_map"].items() <= each.config.auto_map.items()
        for name in fields.keys() - {"auto_map", "format_version", "dtype", "transformers_version", "teacher_config"}:
            assert getattr(each.config, name) == fields[name], name


@pytest.mark.parametrize("folder", [each for each in CHECKPOINTS if (each / "adapter").exists()], ids=lambda f: f.name)
def test_an_adapter_loads_with_its_logits(folder):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), folder / "adapter")
    check_logits(model, folder / "adapter")
    check_logits(model.merge_and_unload(), folder / "adapter")


def test_a_flat_field_reaches_the_decoder_and_the_saved_file(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    tiny.hybrid().save_pretrained(tmp_path)
    changed = AutoModelForCausalLM.from_pretrained(tmp_path, rope_parameters=rope)
    tiny.close(changed(tiny.tokens(1, 9)).logits, tiny.hybrid(rope_parameters=rope)(tiny.tokens(1, 9)).logits, 0)
    changed.resize_token_embeddings(300, mean_resizing=False)
    changed.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path)(tiny.tokens(1, 9)).logits.shape[-1] == 300
