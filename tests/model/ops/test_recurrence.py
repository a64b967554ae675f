import math

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from hf_hybrid_gdn.model.ops.gated_delta_rule import dispatch, fla_kernels
from hf_hybrid_gdn.model.ops.gated_delta_rule.chunked import chunked_gated_delta_rule
from hf_hybrid_gdn.model.ops.gated_delta_rule.reference import reference_gated_delta_rule
from tests import tiny

CUDA = torch.device("cuda")


def test_token_loop_matches_a_hand_calculation():
    key = torch.tensor([[[[3.0, 0.0]], [[1.0, 0.0]]]])
    value = torch.tensor([[[[2.0, 4.0]], [[6.0, 0.0]]]])
    g, beta = torch.tensor([[[0.0], [math.log(0.5)]]]), torch.tensor([[[1.0], [0.5]]])
    output, state = reference_gated_delta_rule(key, key, value, g, beta)
    # (2, 4) is stored, halves to (1, 2), then moves half-way to (6, 0).
    tiny.close(state[0, 0], torch.tensor([[3.5, 1.0], [0.0, 0.0]]))
    tiny.close(output[0, :, 0] * math.sqrt(2), torch.tensor([[2.0, 4.0], [3.5, 1.0]]))


def assert_chunked_equals_loop(inputs):
    expected = tiny.with_gradients(reference_gated_delta_rule, [x.double() for x in inputs])
    for got, want in zip(tiny.with_gradients(chunked_gated_delta_rule, inputs), expected, strict=True):
        assert got.isfinite().all()
        assert (got - want).norm() <= 1e-5 * want.norm() + 1e-6


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 200])
def test_chunked_equals_token_loop(length):
    assert_chunked_equals_loop(tiny.recurrence_inputs(length))


@pytest.mark.parametrize("log_decay", [0.0, -30.0, -1e4])
@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("keys", ["random", "zero", "repeated"])
def test_extreme_decays_and_keys(log_decay, every, keys):
    inputs = tiny.recurrence_inputs(130)
    inputs[3][:, ::every] = log_decay
    inputs[1] = {"random": inputs[1], "zero": inputs[1] * 0, "repeated": inputs[1][:, :1].expand_as(inputs[1])}[keys]
    assert_chunked_equals_loop(inputs)


def test_layer_equals_stock_qwen3_5():
    ours = tiny.hybrid("G").model.layers[0].linear_attn
    config = Qwen3_5TextConfig(
        hidden_size=32,
        linear_num_key_heads=4,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    )
    stock = Qwen3_5GatedDeltaNet(config, 0)
    stock.load_state_dict(
        {
            "in_proj_qkv.weight": torch.cat([ours.q_proj.weight, ours.k_proj.weight, ours.v_proj.weight]),
            "in_proj_z.weight": ours.g_proj.weight,
            "in_proj_a.weight": ours.a_proj.weight,
            "in_proj_b.weight": ours.b_proj.weight,
            "out_proj.weight": ours.o_proj.weight,
            "conv1d.weight": ours.conv1d.weight,
            "norm.weight": ours.norm.weight,
            **ours.decay_bias.state_dict(),
        }
    )
    x = torch.randn(2, 70, 32, generator=torch.Generator().manual_seed(0))
    tiny.close(ours(x), stock(x))


@pytest.mark.parametrize(
    ("installed", "refuses", "device", "dtype", "length", "grad", "expected"),
    [
        (True, False, "cuda", torch.bfloat16, 100, True, "fla"),
        (True, False, "cuda", torch.float16, 1, False, "fla"),
        (True, False, "cuda", torch.float32, 100, False, "chunked"),
        (True, False, "cpu", torch.bfloat16, 100, False, "chunked"),
        (True, False, "cpu", torch.float32, 1, False, "reference"),
        (False, False, "cuda", torch.bfloat16, 100, False, "chunked"),
        (True, True, "cuda", torch.bfloat16, 100, True, "chunked"),
        (True, True, "cuda", torch.bfloat16, 100, False, "fla"),
    ],
)
def test_automatic_choice(monkeypatch, installed, refuses, device, dtype, length, grad, expected):
    monkeypatch.setattr(dispatch, "has_fla", lambda: installed)
    monkeypatch.setattr(dispatch, "fla_refuses_backward", lambda: refuses)
    assert dispatch.choose_backend("auto", torch.device(device), dtype, length, grad) == expected


def test_fla_without_triton_counts_as_absent(monkeypatch):
    import sys

    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.split(".")[0] == "fla"]:
        monkeypatch.delitem(sys.modules, name)
    assert fla_kernels._fla_ops.__wrapped__() is None


def test_impossible_requests_name_the_fix(monkeypatch, window):
    model = tiny.hybrid(window=window)
    model.config.recurrence_backend = "fla"
    with pytest.raises(RuntimeError, match=r"CUDA.*'auto'"):
        model(tiny.tokens(1, 4))
    monkeypatch.setattr(dispatch, "has_fla", lambda: True)
    monkeypatch.setattr(dispatch, "fla_refuses_backward", lambda: True)
    with pytest.raises(RuntimeError, match=r"triton>=3\.7\.1"):
        dispatch.choose_backend("fla", CUDA, torch.bfloat16, 100, True)


def test_the_choice_can_be_seen_and_overridden(window):
    model, ids = tiny.hybrid(window=window), tiny.tokens(1, 70)
    chunked = model(ids).logits
    assert model.last_backend == "chunked"
    model.config.recurrence_backend = "reference"
    tiny.close(model(ids).logits, chunked)
    assert model.last_backend == "reference"


@pytest.mark.parametrize("orthogonal", [0.0, 1.0])
def test_a_long_sequence_in_parts_equals_the_token_loop(monkeypatch, orthogonal):
    monkeypatch.setattr("hf_hybrid_gdn.model.ops.gated_delta_rule.chunked._CPU_PART", 1)
    inputs = [x.double() for x in tiny.recurrence_inputs(257)]
    parts, loop = (
        tiny.with_gradients(lambda *x, form=form: form(*x, orthogonal), inputs)
        for form in (chunked_gated_delta_rule, reference_gated_delta_rule)
    )
    tiny.close(parts, loop, 1e-9)
