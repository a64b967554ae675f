"""Our Triton kernels: on a GPU or, with TRITON_INTERPRET=1, in Triton's interpreter, which has no bf16."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache, StaticCache

from hf_hybrid_gdn.model.layers import gated_delta_net
from hf_hybrid_gdn.model.wrapper import attention
from tests import families, tiny

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a GPU, Triton rounds fp32 products to TF32.
TOLERANCE = 2e-2 if DEVICE == "cuda" else 2e-4
pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def fuse_everywhere(monkeypatch):
    def may_fuse_step(config, x):
        return x.shape[1] == 1 and config.recurrence_backend == "auto"

    monkeypatch.setattr(gated_delta_net, "may_fuse_step", may_fuse_step)
    monkeypatch.setattr(attention, "may_fuse_step", may_fuse_step)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def stepwise(model, ids, cache, prompt):
    return torch.cat([model(x, cache=cache).logits for x in ids.split([prompt] + [1] * (ids.shape[1] - prompt), 1)], 1)


def token_loop(model, ids):
    model.config.recurrence_backend = "reference"
    return model.double()(ids, use_cache=False).logits.float()


@pytest.fixture
def launches(monkeypatch):
    """How often each decoding kernel ran."""
    from hf_hybrid_gdn.model.ops.attention import kernels
    from hf_hybrid_gdn.model.ops.gated_delta_rule import step_kernel

    spies = {}
    for module, name in ((kernels, "attend"), (step_kernel, "gated_delta_step")):
        spies[name] = mock.Mock(wraps=getattr(module, name))
        monkeypatch.setattr(module, name, spies[name])
    return lambda: {name: spy.call_count for name, spy in spies.items()}


@torch.no_grad()
@pytest.mark.parametrize(("size", "width", "bias"), [(8, 4, 0), (24, 3, -12), (64, 4, 40), (128, 4, 0)])
def test_the_step_equals_the_token_loop(size, width, bias, launches):
    model, ids = tiny.hybrid("GG", head_dim=size, conv_kernel_size=width).to(DEVICE), tiny.tokens(2, 8).to(DEVICE)
    for layer in model.model.layers:
        layer.linear_attn.decay_bias.dt_bias += bias
        layer.linear_attn.decay_bias.A_log -= min(bias, 0)
    cache = DynamicCache(config=model.config)
    logits = stepwise(model, ids[:, :6], cache, 2)
    assert launches()["gated_delta_step"] == 2 * 4 and cache.get_seq_length() == 6
    logits = torch.cat([logits, model(ids[:, 6:], cache=cache).logits], 1)
    tiny.close(logits, token_loop(model, ids))


@torch.no_grad()
def test_the_step_calls_a_module_that_is_watched(launches):
    model, ids = tiny.hybrid("G").to(DEVICE), tiny.tokens(1, 4).to(DEVICE)
    model.model.layers[0].linear_attn.norm.register_forward_hook(lambda module, inputs, output: -output)
    tiny.close(stepwise(model, ids, DynamicCache(config=model.config), 2), token_loop(model, ids))
    assert launches()["gated_delta_step"] == 0


@pytest.mark.parametrize(("heads", "kv_heads", "size", "length"), [(4, 2, 8, 1), (9, 3, 64, 200), (18, 1, 128, 2200)])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_equals_sdpa(heads, kv_heads, size, length, masked):
    from hf_hybrid_gdn.model.ops.attention.kernels import attend

    q = random(2, heads, 1, size).half()
    keys, values = random(2, 2, kv_heads, length + 3, size, seed=1).half()[..., :length, :]
    mask = None
    if masked:  # whole spans are hidden, before and after what is visible
        positions = torch.arange(length, device=DEVICE)
        mask = torch.stack([positions >= length * 3 // 4, positions <= length // 3])[:, None, None]
    expected = F.scaled_dot_product_attention(q.double(), keys.double(), values.double(), mask, enable_gqa=True)
    tiny.close(attend(q, keys, values, mask, size**-0.5).double(), expected.flatten(1)[:, None], 2e-3)


@torch.no_grad()
@pytest.mark.parametrize(
    ("layers", "family", "static"),
    [("AG", "llama", True), ("AG", "qwen3", False), ("SA", "qwen2", True), ("S", "mistral", False)],
)
def test_kept_layers_decode_as_in_one_pass(layers, family, static, launches):
    model, ids = tiny.hybrid(layers, family=family).to(DEVICE), tiny.tokens(2, 10).to(DEVICE)
    cache = StaticCache(config=model.config, max_cache_len=20) if static else DynamicCache(config=model.config)
    tiny.close(stepwise(model, ids, cache, 5), token_loop(model, ids), TOLERANCE)
    assert launches()["attend"] == 5 * len(model.config.kept_layers)


@torch.no_grad()
@pytest.mark.parametrize("family", ["granitemoehybrid", "gemma3_text", "phi3", "cohere"])
def test_other_families_decode_through_the_kernels(family, launches):
    model, ids = families.student(families.teacher(family)).to(DEVICE), tiny.tokens(2, 8).to(DEVICE)
    tiny.close(stepwise(model, ids, DynamicCache(config=model.config), 6), token_loop(model, ids), TOLERANCE)
    assert min(launches().values()) >= 2


@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_the_kl_equals_autograd(temperature):
    from hf_hybrid_gdn.training.kl_kernel import forward_kl

    logits, teachers = 4 * random(2, 3, 5001) - 100
    own = logits.double().requires_grad_()
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (own, teachers.double()))
    expected = F.kl_div(log_q, log_p, reduction="sum", log_target=True)
    kl, gradient = forward_kl(logits, teachers, temperature)
    tiny.close(kl.double(), expected.detach())
    tiny.close(gradient.double(), torch.autograd.grad(temperature**2 * expected, own)[0], 5e-5)


@pytest.mark.parametrize("case", tiny.READ_CASES)
@pytest.mark.parametrize(("length", "size"), [(64, 48), (64, 64), (5, 8)] if DEVICE == "cuda" else [(9, 48), (5, 8)])
def test_the_fused_read_equals_the_loop_in_fp64(case, length, size):
    from hf_hybrid_gdn.model.ops.orthogonal_read.kernels import FusedRead

    errors = tiny.read_errors(FusedRead.apply, case, length, size, DEVICE)
    print(f"{case}, heads of {size}: output, gradients", *(f"{error:.4f}" for error in errors))
    assert max(errors) < 0.01
