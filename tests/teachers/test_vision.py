"""Vision-language teachers, whole."""

import functools

import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    pipeline,
)

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, evaluate, plan
from tests import families, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The teacher has no processor")]
seeing = pytest.mark.parametrize("family", ["gemma3", "idefics3", "qwen3_vl"])


def prompts(family):
    """Two rows, the first padded, each with two pictures of four tokens."""
    ids, mask = tiny.tokens(2, 40).clamp_max(200), torch.ones(2, 40, dtype=torch.long)
    ids[:, 8:12] = ids[:, 17:21] = families.PICTURE
    mask[0, :3] = 0
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    is_picture = (ids == families.PICTURE).long()
    own = {
        "gemma3": {"pixel_values": noise(4, 3, 32, 32), "token_type_ids": is_picture},
        "idefics3": {"pixel_values": noise(2, 2, 3, 32, 32)},
        "qwen3_vl": {
            "pixel_values": noise(64, 24),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 4),
            "mm_token_type_ids": is_picture,
        },
    }
    return {"input_ids": ids, "attention_mask": mask} | own[family]


def generated(model, inputs, **options):
    usual = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **usual | options).logits)


@seeing
@pytest.mark.parametrize("memory_only", [False, True])
@torch.no_grad()
def test_with_nothing_dropped_the_student_sees_what_its_teacher_does(family, memory_only, tmp_path):
    teacher, inputs = families.teacher(family), prompts(family)
    teacher.save_pretrained(tmp_path / "teacher")
    made = families.student(tmp_path / "teacher", **tiny.STUDENTS["tokens"])
    made.save_pretrained(tmp_path / "student", memory_only=memory_only)
    student = AutoModelForImageTextToText.from_pretrained(tmp_path / "student", keep_tokens=1, cache_bits=16)

    real = inputs["attention_mask"].bool()
    tiny.close(student(**inputs).logits[real], teacher(**inputs).logits[real])
    tiny.close(generated(student, inputs), generated(teacher, inputs))
    assert plan(tmp_path / "teacher", **tiny.STUDENTS["tokens"]).student.parameters == student.num_parameters()


@seeing
@torch.no_grad()
def test_a_cache_goes_on_after_pictures_as_one_pass_does(family):
    teacher, inputs = families.teacher(family), prompts(family)
    student = families.student(teacher, **tiny.STUDENTS["tokens"])
    inputs["attention_mask"].fill_(1)
    whole = student(**inputs, use_cache=False).logits
    assert (whole - teacher(**inputs).logits).abs().max() > 0.05

    start = {name: x[:, :30] if x.shape == (2, 40) else x for name, x in inputs.items()}
    cache = student(**start, use_cache=True).cache
    tiny.close(student(inputs["input_ids"][:, 30:], cache=cache).logits, whole[:, 30:])
    tiny.close(generated(student, inputs, num_beams=2), generated(student, inputs, num_beams=2, use_cache=False))


@pytest.mark.parametrize("family", families.VISION_LANGUAGE)
def test_pure_layers_take_the_text_model_alone(family, tmp_path):
    teacher, ids = families.teacher(family), tiny.tokens(1, 9)
    teacher.save_pretrained(tmp_path / "teacher")
    with pytest.warns(UserWarning, match=r"\(vision\) is left out"):
        HybridGDNForCausalLM.from_teacher(tmp_path / "teacher", keep=1.0).save_pretrained(tmp_path / "student")
    student = AutoModelForCausalLM.from_pretrained(tmp_path / "student")
    assert "takes text alone" in (tmp_path / "student/README.md").read_text()
    assert evaluate(student, tmp_path / "teacher", ids, trials=0, lengths=[]).kl < 1e-6
    with pytest.raises(ValueError, match="takes text alone"):
        student(ids, pixel_values=torch.zeros(1, 3, 32, 32))


def test_a_teacher_with_a_processor_is_calibrated_on_pictures_and_answers_through_a_pipeline(tmp_path):
    families.save_teacher_with_processor(tmp_path / "teacher")

    recipe = Recipe(steps=2, sequence_length=256, tokens=2048, held_out_tokens=256, ranking_steps=4, polish_steps=2)
    student = HybridGDNForCausalLM.from_teacher(tmp_path / "teacher", window=8, recipe=recipe, progress=False)
    assert student.conversion_report["calibration"]["picture_tokens"] >= 8
    student.save_pretrained(tmp_path / "student")

    def answer(folder, **options):
        content = [{"type": "image", "image": Image.new("RGB", (32, 32), "red")}, {"type": "text", "text": "What?"}]
        ask = pipeline("image-text-to-text", str(tmp_path / folder), model_kwargs=options)
        return ask([{"role": "user", "content": content}], max_new_tokens=8)[0]["generated_text"][-1]

    assert answer("student", keep_tokens=1, cache_bits=16) == answer("teacher")
