import math

import pytest
import torch
import torch.nn.functional as F

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.convert.start import taylor
from hf_hybrid_gdn.convert.start.statistics import head_statistics
from hf_hybrid_gdn.teachers.teacher import Teacher
from tests import tiny


def test_the_state_halves_in_its_half_life():
    rates = F.softplus(taylor.half_life_to_dt_bias(torch.tensor([1.0, 71.0, 1e6, 0.01])))
    tiny.close(rates, torch.tensor([0.693147, 0.00976264, 0.001, 5.0]), 1e-5)
    assert taylor.log_decay_to_half_life(torch.tensor(math.log(0.25))) == pytest.approx(0.5)


def test_sharp_heads_write_hardest():
    tiny.close(taylor.entropy_to_write_target(torch.tensor([1.0, 2.5, 3.0])), torch.tensor([0.7, 0.4, 0.3]))
    tiny.close(taylor.entropy_to_write_target(torch.tensor([2.0, 2.0])), torch.tensor([0.3, 0.3]))


def test_write_rows_keep_their_direction_and_take_the_logits_sign():
    rows = taylor.rescale_write_rows(torch.tensor([[1.0, -3.0, 2.0, 2.0]] * 2), torch.tensor([0.7, 0.3]))
    expected = torch.tensor([0.5, -1.5, 1.0, 1.0]) * 0.8472979 / 2
    tiny.close(rows, torch.stack([expected, -expected]))


def test_value_scale_is_a_clipped_least_squares_fit():
    read = torch.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 1.0], [0.0, 0.0]])[None, None]
    context = torch.tensor([[3.0, 9.0], [-1.0, -1.0], [50.0, 50.0], [1.0, 1.0]])[None, None]
    tiny.close(taylor.value_scale(context, read), torch.tensor([3.0, 0.1, 10.0, 0.1]))


def test_output_gate_scale():
    assert taylor.output_gate_scale(torch.tensor([3.0, -3.0]), torch.ones(2)) == pytest.approx(0.03 / 0.7310586)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
@torch.no_grad()
def test_statistics_equal_those_of_the_teachers_own_attention_weights(family):
    teacher, ids = tiny.teacher(family, sliding_window=None), tiny.tokens(2, 300)
    teacher.set_attn_implementation("eager")
    block, seen = teacher.model.layers[0], []
    block.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    weights = teacher(ids, output_attentions=True).attentions[0]
    x, positions = block.input_layernorm(teacher.model.embed_tokens(ids)), torch.arange(300)
    heads = head_statistics(Teacher(teacher, torch.device("cpu")).block(0).tap(x))
    tiny.close(heads.distance, (weights * (positions[:, None] - positions)).sum(-1).mean((0, 2)))
    tiny.close(heads.entropy, torch.special.entr(weights).sum(-1).mean((0, 2)))
    tiny.close(heads.context.flatten(2), seen[0])


def test_each_arm_changes_what_it_should():
    teacher, arms = tiny.teacher(), {}
    for init in ("copy", "zero_gate", "small_gate", "taylor_only"):
        student = HybridGDNForCausalLM.from_teacher(
            teacher, init=init, recipe="paper", keep=[0], calibration=tiny.tokens(5, 256)
        )
        arms[init] = student.model.layers[1].linear_attn.state_dict()
    copy, source, report = arms["copy"], teacher.model.layers[1].self_attn, student.conversion_report["layers"][0]

    assert copy["q_proj.weight"].equal(source.q_proj.weight) and copy["o_proj.weight"].equal(source.o_proj.weight)
    assert copy["k_proj.weight"].view(4, 8, 32).equal(source.k_proj.weight.view(2, 8, 32)[[0, 0, 1, 1]])
    assert copy["g_proj.weight"].std() == pytest.approx(0.02, rel=0.1)
    tiny.close(arms["zero_gate"], copy | {"g_proj.weight": 0 * copy["g_proj.weight"]}, 0)
    tiny.close(arms["small_gate"], copy | {"g_proj.weight": 0.02 * copy["g_proj.weight"]}, 0)

    phase_1 = arms["taylor_only"]
    assert not phase_1["decay_bias.A_log"].any() and report["half_life"] == pytest.approx(report["distance"], rel=1e-3)
    tiny.close(phase_1["b_proj.weight"].abs().mean(1), torch.tensor(report["write_target"]).logit().abs() / 32**0.5)
    scales = torch.tensor(report["value_scale"]).repeat_interleave(8)[:, None]
    tiny.close(phase_1["v_proj.weight"], copy["v_proj.weight"] * scales)
    alpha = phase_1["g_proj.weight"] / phase_1["v_proj.weight"]
    assert alpha.std() < 1e-6 and 0 < alpha.mean() < 0.1
