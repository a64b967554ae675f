"""Conversion and distillation for every family, and the parity check that stands in place of a list of them."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, export
from hf_hybrid_gdn.convert import pipeline
from hf_hybrid_gdn.convert.start.projections import folded_projections
from hf_hybrid_gdn.model.wrapper.norms import RMSNorm
from hf_hybrid_gdn.teachers.parity import check_parity
from hf_hybrid_gdn.teachers.teacher import Teacher
from tests import families, tiny
from tests.distill import runs

pytestmark = pytest.mark.slow

RECIPE = Recipe(steps=8, sequence_length=24, batch_size=4, held_out_tokens=96, polish_steps=2, polish_length=48)
EVERY_FAMILY = families.FAMILIES | families.TOKEN_WISE_ONLY
# test_families.py holds every family to the oracles. Here CI takes one of those whose blocks are built alike.
DISTINCT = ("llama", "qwen3", "granite", "gemma2", "phi3", "olmo2", "cohere", "mixtral")
IN_CI = {"pure": DISTINCT, "tokens": (*DISTINCT, "smollm3", "glm4", "stablelm", *families.TOKEN_WISE_ONLY)}
CASES = [
    pytest.param(family, method, marks=() if family in IN_CI[method] else pytest.mark.thorough)
    for method, group in (("tokens", EVERY_FAMILY), ("pure", families.FAMILIES))
    for family in group
]


def convert(teacher, **options):
    return HybridGDNForCausalLM.from_teacher(teacher, **{"recipe": RECIPE, "progress": False} | options)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_with_nothing_converted_a_saved_student_is_its_teacher(family, tmp_path):
    teacher, ids = families.teacher(family), tiny.tokens(2, 30)
    teacher.save_pretrained(tmp_path / "teacher")
    convert(tmp_path / "teacher", keep=1.0).save_pretrained(tmp_path / "student")
    student = AutoModelForCausalLM.from_pretrained(tmp_path / "student")
    tiny.close(student.state_dict(), teacher.state_dict(), 0)
    tiny.close(student(ids).logits, teacher(ids).logits, 1e-5)


@pytest.mark.parametrize(("family", "method"), CASES, indirect=["method"])
def test_a_student_converts_on_its_own_text_and_distils(family, method, tmp_path):
    teacher = families.teacher(family)
    student = convert(teacher, **method)
    layers = student.conversion_report["layers"]
    assert sum(layer["error_after"] for layer in layers) < sum(layer["error_before"] for layer in layers)
    assert student.conversion_report["polish"]["kl_before"] > 0

    for stage, figure in (("align", "eval_mse"), ("kl", "eval_kl")):
        trainer = runs.trainer(student, tmp_path, teacher=teacher, stage=stage, max_steps=4, warmup_steps=0)
        before = trainer.evaluate(runs.ROWS)[figure]
        if stage == "kl":
            assert before == pytest.approx(runs.kl_per_token(student, teacher).item(), rel=1e-3)
        trainer.train()
        assert trainer.evaluate(runs.ROWS)[figure] < before


@pytest.mark.parametrize("family", ["gemma3_text", "olmo3", "ministral"])
def test_layers_that_slide_stay_and_are_not_counted(family):
    teacher = families.teacher(family)
    student = convert(teacher, keep=1 / 3)
    selection = student.conversion_report["selection"]
    assert len(selection["kept"]) == 1 and selection["scores"][0] is None
    assert student.config.layer_types[0] == "sliding_attention" and student.config.kept_layers == [
        0,
        *selection["kept"],
    ]
    assert convert(teacher, keep=0, init="copy").config.kept_layers == [0]


@pytest.mark.parametrize(("family", "reason"), [("lfm2", "a hybrid already"), ("gemma4_text", "share their keys")])
def test_whole_layers_cannot_be_kept_where_layers_differ_or_lend(family, reason):
    with pytest.raises(ValueError, match=reason):
        convert(families.teacher(family), keep=0.5)


def test_a_teacher_whose_layers_all_slide_converts_only_if_no_text_fills_its_window():
    with pytest.raises(ValueError, match="slide over 9 tokens"):
        convert(families.teacher("phi3", sliding_window=9))
    assert convert(families.teacher("phi3", sliding_window=1024), keep=0, init="copy").config.kept_layers == []


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3_text", "olmo2", "phi3", "glm4"])
@torch.no_grad()
def test_folding_reproduces_biases_norms_and_fused_projections(family):
    teacher = families.teacher(family, head_dim=64, hidden_size=256)
    x = torch.randn(4, 200, 256, generator=torch.Generator().manual_seed(0))
    x[..., 3] = 1  # real hidden states have such nearly constant channels
    attention = teacher.model.layers[1].self_attn
    expected = attention.qkv_proj(x)[..., :256] if family == "phi3" else attention.q_proj(x)
    if hasattr(attention, "q_norm"):
        expected = attention.q_norm(expected.unflatten(-1, (-1, len(attention.q_norm.weight)))).flatten(2)
    folded = x @ folded_projections(Teacher(teacher, torch.device("cpu")).block(1), x)[0].T
    assert torch.cosine_similarity(*(y.unflatten(-1, (4, 64)) for y in (folded, expected)), dim=-1).min() > 0.9995
    assert (folded.norm() / expected.norm()).item() == pytest.approx(1, rel=0.01)


def test_a_teacher_is_not_refused_for_the_fast_norms_rounding(monkeypatch):
    # Stands for the GPU's kernel, which moves a real teacher's logits by up to 0.15 of their spread in bf16.
    exact = LlamaRMSNorm.forward
    monkeypatch.setattr(RMSNorm, "forward", lambda norm, x: exact(norm, x).round(decimals=1))
    assert check_parity(tiny.teacher()) == []


def test_a_teacher_that_the_wrapper_does_not_match_is_refused_before_any_work(monkeypatch):
    class Sharpened(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = 1.1 * output.logits
            return output

    monkeypatch.delattr(pipeline, "sample_stage")
    with pytest.raises(ValueError, match=r"would differ from the teacher's by 0\.09.*Sharpened"):
        convert(tiny.scramble(Sharpened(tiny.teacher().config), 0))
    with pytest.raises(ValueError, match="attends 2 times"):
        convert(tiny.teacher("diffllama"))


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gpt2", "not a list of `layers`"),
        ("deepseek_v3", "latent attention"),
        ("mamba2", "no attention"),
        ("llama4_text", "chunked_attention layers"),
        ("t5", "not a decoder-only"),
    ],
)
def test_other_architectures_are_refused_before_their_weights_are_read(family, reason, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"'{family}'.*{reason}"):
        convert(tmp_path)


def test_a_subclass_converts_into_itself(tmp_path):
    class WithValueHead(HybridGDNForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value_head = torch.nn.Linear(config.hidden_size, 1)
            self.post_init()

    student = WithValueHead.from_teacher(tiny.teacher(), keep=1.0)
    assert type(student) is WithValueHead and 0.005 < student.value_head.weight.std() < 0.05
    student.save_pretrained(tmp_path)
    assert (tmp_path / "modeling_hybrid_gdn.py").exists()
    tiny.close(WithValueHead.from_pretrained(tmp_path).state_dict(), student.state_dict(), 0)


def test_a_family_that_the_stock_architecture_cannot_compute_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="of type 'granite'"):
        export(families.student(families.teacher("granite")), tmp_path / "out")
