"""The window's and the memory's kernels: on a GPU or, with TRITON_INTERPRET=1, in Triton's interpreter."""

from unittest import mock

import pytest
import torch
from transformers import DynamicCache, StaticCache

from hf_hybrid_gdn.model.cuda_graphs import prompts
from hf_hybrid_gdn.model.layers import sliding_call
from hf_hybrid_gdn.model.ops.sliding import reference
from tests import families, oracles, tiny
from tests.model.ops import sliding_cases as cases

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.kernels
# The relative error allowed: two of the format's own rounding steps. The interpreter has no bf16, and a GPU rounds
# fp32 products.
PRECISIONS = {torch.float16: 2**-9, torch.bfloat16: 2**-6} if DEVICE == "cuda" else {torch.float32: 1e-5}
MODEL_DTYPE, MODEL_ERROR = (torch.float16, 0.01) if DEVICE == "cuda" else (torch.float32, 1e-4)
CASES = {
    "usual": (cases.settings(), {}),
    "SmolLM2's heads": (cases.settings(64, 3, 40), {}),
    "Qwen3's heads": (cases.settings(128, 4, 70), {}),
    "odd sizes, partial RoPE": (cases.settings(24, 3, 1, sinks=1, reach=6, far_limit=9), {}),
    "interleaved RoPE, capped": (cases.settings(groups=1, reach=1, softcap=1.5, sinks=17), {}),
    "version 1": (cases.settings(epsilon=1e-3), {"channel_gated": True}),
    "repeated keys": (cases.settings(reach=None), {"repeated": True}),
}


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.fixture(params=["few sequences", "many sequences"])
def step_form(request, monkeypatch):
    """Sends every step to the single kernel, or to the three that share their reads."""

    is_batched = request.param == "many sequences"
    from hf_hybrid_gdn.model.ops.sliding import step_kernel

    batched_step = mock.Mock(wraps=step_kernel.batched_step)
    monkeypatch.setattr(step_kernel, "batched_step", batched_step)
    if is_batched:
        monkeypatch.setattr(step_kernel, "_MOST_PROGRAMS", 0)
    yield
    assert batched_step.called == is_batched


@pytest.mark.usefixtures("step_form")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
def test_the_kernels_equal_their_reference_in_fp64(case, dtype):
    settings, options = CASES[case]
    output, states = cases.run(sliding_call.kernels(), settings, dtype, DEVICE, **options)
    exact_output, exact_states = cases.run(reference, settings, torch.float64, "cpu", **options)
    # Token by token, so that one wrong token cannot hide among the right ones.
    errors = (output.cpu() - exact_output).flatten(1).norm(dim=1) / exact_output.flatten(1).norm(dim=1)
    state_error = distance(states.cpu(), exact_states)
    print(f"{case}, {dtype}: mean {errors.mean():.5f}, worst {errors.max():.5f}, state {state_error:.5f}")
    assert max(errors.mean(), errors.max() / 10, state_error) < PRECISIONS[dtype]


def test_a_large_batch_of_every_age_equals_the_reference():
    settings, dtype, count = cases.settings(), next(iter(PRECISIONS)), 35
    results = []
    for operations, precision, device in [(sliding_call.kernels(), dtype, DEVICE), (reference, torch.float64, "cpu")]:
        torch.manual_seed(0)
        rings = torch.randn(2 * count, 11, 64).bfloat16().to(device, precision)
        states = torch.randn(2 * count, 2, 16, 16).to(device, torch.promote_types(precision, torch.float32))
        seen = torch.arange(count, device=device)
        # A state is all zeros until a token has left the window.
        states[: 2 * 11] = 0
        tokens = cases.random_tokens(count, settings, False, precision, device)
        weights = cases.random_weights(settings, False, precision, device)
        output = torch.zeros(tokens.query.shape, dtype=precision, device=device)
        operations.step(tokens, weights, reference.Pools(rings, states), seen, output, settings)
        results.append([x.cpu().double() for x in (output, rings, states)])
    assert max(map(distance, *results)) < PRECISIONS[dtype]


@pytest.mark.usefixtures("step_form")
def test_a_sequence_without_a_slot_is_skipped():
    settings, dtype = cases.settings(), next(iter(PRECISIONS))
    tokens = cases.random_tokens(2, settings, False, dtype, DEVICE)
    weights = cases.random_weights(settings, False, dtype, DEVICE)
    slots = torch.tensor([[-1, -1], [1, 2]], device=DEVICE)
    for operations in (sliding_call.kernels(), reference):
        rings = torch.zeros(4, 11, 64, dtype=dtype, device=DEVICE)
        pools = reference.Pools(rings[1:], torch.zeros(3, 2, 16, 16, device=DEVICE), slots)
        output = torch.zeros(tokens.query.shape, dtype=dtype, device=DEVICE)
        operations.step(tokens, weights, pools, torch.tensor([0, 0], device=DEVICE), output, settings)
        assert rings.flatten(1).any(1).tolist() == [False, False, True, True]
        assert output.flatten(1).any(1).tolist() == [False, True]


@pytest.fixture
def launches(monkeypatch):
    """Sends even a CPU's tensors to the kernels, and counts the steps and the prefills."""
    spies = sliding_call.Operations(*(mock.Mock(wraps=function) for function in sliding_call.kernels()))
    monkeypatch.setattr(sliding_call, "kernels", lambda: spies)
    monkeypatch.setattr(sliding_call, "may_fuse", lambda config, x: x.dtype == MODEL_DTYPE)
    return lambda: (spies.step.call_count, spies.prefill.call_count)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2", {"keep": [0, 1, 2]})]
    + [(name, {"keep_heads": [(0, 0), (0, 1), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1)]}) for name in ("smollm3", "glm4")]
    + [(name, {"keep_heads": [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1)]}) for name in ("gemma2", "phi3", "cohere")],
)
def test_a_student_equals_the_oracle_through_the_kernels(family, options, launches):
    teacher, ids = families.teacher(family), tiny.tokens(1, 30)
    student = families.format_2_student(teacher, window=6, device="cpu", **options)
    expected = oracles.logits(teacher, student, ids)
    student.to(DEVICE, MODEL_DTYPE)
    cache = DynamicCache(config=student.config)
    logits = [student(piece, cache=cache).logits for piece in ids.to(DEVICE).split([9, 1, 1, 18, 1], 1)]
    assert distance(torch.cat(logits, 1).cpu(), expected) < MODEL_ERROR
    mixers = sum(hasattr(block, "linear_attn") for block in student.model.layers)
    assert launches() == (3 * mixers, 2 * mixers) and cache.get_seq_length() == 30


@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
def test_pads_and_the_modules_share_a_cache_with_the_kernels(static, launches):
    exact, ids = tiny.hybrid("G", window=5, keep_heads=0.5).double(), tiny.tokens(2, 40)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[0, :3] = real[1, 14:17] = False
    positions = real.cumsum(1) - 1
    model = tiny.hybrid("G", window=5, keep_heads=0.5).to(DEVICE, MODEL_DTYPE)
    cache = StaticCache(config=model.config, max_cache_len=50) if static else DynamicCache(config=model.config)
    logits = []
    for start, end, watched in [(0, 12, False), (12, 20, False), (20, 30, True), (30, 31, False), (31, 40, False)]:
        hook = model.model.layers[0].linear_attn.norm.register_forward_hook(lambda *_: None)
        if not watched:
            hook.remove()
        inputs = ids[:, start:end], real[:, :end], positions[:, start:end]
        logits.append(model(*(x.to(DEVICE) for x in inputs), cache=cache).logits.cpu())
        hook.remove()
    assert launches() == (1, 3)
    for row, own, kept in zip(ids, torch.cat(logits, 1), real, strict=True):
        assert distance(own[kept], exact(row[None, kept]).logits[0]) < MODEL_ERROR


@torch.no_grad()
@pytest.mark.parametrize("options", [{"keep_heads": 0.4}, {}], ids=["heads", "window"])
@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_that_ends_in_pads_hands_over_the_cache_of_its_real_tokens(static, options, launches):
    ids = tiny.tokens(1, 24)
    expected = tiny.hybrid(window=5, **options).double()(ids).logits[:, 20:]
    model, ids = tiny.hybrid(window=5, **options).to(DEVICE, MODEL_DTYPE), ids.to(DEVICE)
    recording = prompts._Recording(model, 32)
    recording.ids[:, :21] = ids[:, :21]
    recording.length.fill_(21)
    recording.run(model)
    assert recording.skipped_the_pads()

    cache = StaticCache(config=model.config, max_cache_len=30) if static else DynamicCache(config=model.config)
    recording.copy_to(cache, 21)
    logits = [recording.logits, *(model(token, cache=cache).logits for token in ids[:, 21:].split(1, 1))]
    assert distance(torch.cat(logits, 1).cpu(), expected) < MODEL_ERROR and cache.get_seq_length() == 24

    model.config.window_only = True
    recording.run(model)
    assert not recording.skipped_the_pads()
