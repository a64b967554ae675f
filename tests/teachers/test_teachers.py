import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from tests import tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
TEACHERS = [
    ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    ("llama", {"num_key_value_heads": 4, "head_dim": 16, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": LLAMA3 | SCALED}),
    ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED}),
    ("qwen2", SLIDING),
    ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    ("qwen3", {"attention_bias": True} | SLIDING),
    ("mistral", {"sliding_window": 9}),
    ("mistral", {"sliding_window": None}),
]


@pytest.mark.parametrize(("family", "options"), TEACHERS)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_keeping_every_layer_equals_the_teacher(tmp_path, family, options, attention):
    teacher, ids = tiny.teacher(family, **options), tiny.tokens(2, 70)
    HybridGDNForCausalLM.from_teacher(teacher, keep=1.0).save_pretrained(tmp_path)
    student = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=attention)
    tiny.close(student.state_dict(), teacher.state_dict(), 0)
    tiny.close(student(ids).logits, teacher(ids).logits)
    assert student.generate(ids, max_new_tokens=8).equal(teacher.generate(ids, max_new_tokens=8))


def test_a_teacher_whose_layers_all_slide_is_refused():
    with pytest.raises(ValueError, match="all its layers slide"):
        HybridGDNForCausalLM.from_teacher(tiny.teacher("mistral", sliding_window=9), keep=0.25)


@pytest.mark.parametrize(("family", "options"), [case for case in TEACHERS if case[1] != {"sliding_window": 9}])
def test_every_family_converts_on_its_own_text(family, options):
    recipe = Recipe(steps=15, sequence_length=32, batch_size=8, held_out_tokens=256)
    student = HybridGDNForCausalLM.from_teacher(tiny.teacher(family, **options), keep=0.25, recipe=recipe)
    assert student.config.layer_types.count("full_attention") == 1
    assert student.config.layer_types.count("sliding_attention") == (2 if options.get("sliding_window") else 0)
    layers = student.conversion_report["layers"]
    assert sum(layer["error_after"] for layer in layers) < sum(layer["error_before"] for layer in layers)
    assert student.generate(tiny.tokens(1, 12), max_new_tokens=3).shape == (1, 15)


@pytest.mark.parametrize(("family", "options"), [case for case in TEACHERS if not case[1].get("sliding_window")])
def test_a_window_that_covers_the_text_equals_the_teacher(family, options):
    teacher, ids = tiny.teacher(family, **options), tiny.tokens(2, 68)
    student = HybridGDNForCausalLM.from_teacher(teacher, init="copy", window=64, calibration=tiny.tokens(2, 160))
    tiny.close(student(ids).logits, teacher(ids).logits)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("recipe", ["paper", "quick"])
def test_only_the_papers_recipe_drops_biases_and_gains(family, recipe):
    teacher = tiny.teacher(family)
    student = HybridGDNForCausalLM.from_teacher(
        teacher, init="copy", keep=0, recipe=recipe, calibration=tiny.tokens(9, 256)
    )
    copied = student.model.layers[0].linear_attn.q_proj.weight.equal(teacher.model.layers[0].self_attn.q_proj.weight)
    assert copied == (recipe == "paper")


def test_a_student_is_no_teacher():
    with pytest.raises(ValueError, match="'hybrid_gdn'"):
        HybridGDNForCausalLM.from_teacher(tiny.hybrid())


def test_broken_teachers_are_refused(tmp_path):
    teacher = tiny.teacher()
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        HybridGDNForCausalLM.from_teacher(teacher.model)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        HybridGDNForCausalLM.from_teacher(tmp_path)
    teacher.model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lacks lm_head"):
        HybridGDNForCausalLM.from_teacher(tmp_path)
    teacher.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        HybridGDNForCausalLM.from_teacher(teacher)


def test_a_head_that_has_parted_from_its_embedding_is_kept():
    teacher, ids = tiny.teacher(), tiny.tokens(1, 9)
    teacher.config.tie_word_embeddings = True
    tiny.close(HybridGDNForCausalLM.from_teacher(teacher, keep=1.0)(ids).logits, teacher(ids).logits)


def test_a_generation_config_that_transformers_frowns_on_still_saves(teacher_folder, tmp_path):
    (teacher_folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    HybridGDNForCausalLM.from_teacher(teacher_folder, keep=1.0).save_pretrained(tmp_path / "out")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.temperature == 0.6
