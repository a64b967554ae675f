"""The model's fast paths on a GPU: fla's kernels, our own, and CUDA graphs."""

import time

import pytest
import torch
from peft import get_peft_model
from transformers import CompileConfig, DynamicCache

from hf_hybrid_gdn import lora_config
from hf_hybrid_gdn.model.ops.gated_delta_rule import dispatch
from hf_hybrid_gdn.model.ops.gated_delta_rule.chunked import chunked_gated_delta_rule
from hf_hybrid_gdn.model.ops.gated_delta_rule.reference import reference_gated_delta_rule
from tests import tiny
from tests.gpu import batch_with, distance, generation_error, gradient_error, half_hybrid

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("width", [64, 128])
def test_fla_equals_the_token_loop(width):
    if dispatch.fla_refuses_backward():
        pytest.skip("fla refuses the backward pass with this Triton")
    for log_decay in (None, 0.0, -30.0, -1e4):
        inputs = [x.cuda() for x in tiny.recurrence_inputs(200, width)]
        inputs[:3] = [x.bfloat16() for x in inputs[:3]]
        if log_decay is not None:
            inputs[3][:, 5::7] = log_decay
        expected = tiny.with_gradients(reference_gated_delta_rule, [x.double() for x in inputs])
        errors = list(map(distance, tiny.with_gradients(dispatch.fla_gated_delta_rule, inputs), expected))
        print(f"head size {width}, log-decay {log_decay}: output, state, gradients", *(f"{e:.4f}" for e in errors))
        assert all(error < 0.02 for error in errors)


def test_chunked_equals_the_token_loop():
    inputs = [x.cuda() for x in tiny.recurrence_inputs(200, 64)]
    expected = tiny.with_gradients(reference_gated_delta_rule, [x.double() for x in inputs])
    assert all(e < 1e-5 for e in map(distance, tiny.with_gradients(chunked_gated_delta_rule, inputs), expected))


@torch.no_grad()
def test_fla_follows_caches_pads_and_packing(window):
    model, exact, ids = half_hybrid(window), half_hybrid(window).float(), tiny.tokens(1, 130).cuda()
    cache = DynamicCache(config=model.config)
    pieces = torch.cat([model(piece, cache=cache).logits for piece in ids.split([1, 2, 61, 1, 65], 1)], 1)
    assert model.last_backend == "fla" and distance(pieces, exact(ids).logits) < 0.04

    padded = model(ids, (torch.arange(130) >= 9)[None].cuda()).logits
    assert distance(padded[:, 9:], exact(ids[:, 9:]).logits) < 0.04
    lengths = [1, 2, 70, 1, 56]
    packed = model(ids, position_ids=torch.cat([torch.arange(n) for n in lengths])[None].cuda()).logits
    assert distance(packed, torch.cat([exact(part).logits for part in ids.split(lengths, 1)], 1)) < 0.04


@torch.no_grad()
def test_fla_does_not_tune_again_for_a_new_length(monkeypatch):
    import triton.testing

    model = half_hybrid(None)
    model(tiny.tokens(1, 100).cuda())
    benchmarks = []
    monkeypatch.setattr(triton.runtime.Autotuner, "_bench", lambda *a, **k: benchmarks.append(a) or [0.0] * 3)
    for length in (65, 128, 333, 500):
        start = time.perf_counter()
        model(tiny.tokens(1, length).cuda()).logits.sum().item()
        print(f"length {length}: {time.perf_counter() - start:.3f} s")
    assert model.last_backend == "fla" and not benchmarks


@pytest.mark.parametrize("layout", ["plain", "packed", "padded"])
def test_fused_gradients_equal_the_token_loops(layout):
    if dispatch.fla_refuses_backward():
        pytest.skip("fla refuses the backward pass with this Triton")
    fused, exact = half_hybrid(None), half_hybrid(None).double()
    assert gradient_error(fused, exact, *batch_with(layout)) < 0.1 and fused.last_backend == "fla"


@pytest.mark.parametrize("chunk", [None, 32])
def test_a_static_cache_decodes_from_a_graph(window, chunk, replays):
    model, exact = half_hybrid(window), half_hybrid(window).float()
    assert generation_error(model, exact, prefill_chunk_size=chunk) < 0.04 and not replays
    for count in (10, 20):
        assert generation_error(model, exact, cache_implementation="static", prefill_chunk_size=chunk) < 0.04
        assert len(replays) == count


def test_the_orthogonal_read_is_fused_and_decodes_from_a_graph(window, replays):
    model, exact = half_hybrid(window, torch.float16), half_hybrid(window, torch.float32)
    model.config.readout = exact.config.readout = "orthogonal"
    assert generation_error(model, exact, cache_implementation="static") < 0.04 and replays


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_the_fused_orthogonal_read_has_the_token_loops_gradients(layout):
    fused, exact = half_hybrid(None), half_hybrid(None).double()
    fused.config.readout = exact.config.readout = "orthogonal"
    assert gradient_error(fused, exact, *batch_with(layout)) < 0.1


def test_adapters_reach_the_graph(replays):
    model, exact = (
        tiny.scramble(get_peft_model(half_hybrid(None, dtype), lora_config(r=2, lora_alpha=1)), 1)
        for dtype in (torch.float16, torch.float32)
    )
    assert generation_error(model, exact, cache_implementation="static") < 0.04 and replays


def test_torch_compile_is_still_there():
    options = {"cache_implementation": "static", "compile_config": CompileConfig(backend="eager", mode=None)}
    model = half_hybrid(None)
    assert generation_error(model, half_hybrid(None).float(), **options) < 0.04 and model.last_backend == "reference"


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_beams_and_drafts_work_beside_the_fused_step(options):
    model, ids = half_hybrid(None, torch.float16), tiny.tokens(1, 6).repeat(1, 3).cuda()
    expected = half_hybrid(None, torch.float32).generate(ids, max_new_tokens=6, **options)
    assert model.generate(ids, max_new_tokens=6, **options).equal(expected)
    if "num_beams" in options:
        assert model.generate(ids, max_new_tokens=6, cache_implementation="static", **options).equal(expected)


@torch.no_grad()
def test_a_decoding_step_does_not_wait_for_the_gpu(window):
    model, ids = half_hybrid(window), tiny.tokens(1, 70).cuda()
    cache = model(ids[:, -1:], cache=model(ids).cache).cache
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(ids[:, -1:], cache=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length() == 72


def test_gradients_fall_back_where_fla_refuses(monkeypatch):
    monkeypatch.setattr(dispatch, "fla_refuses_backward", lambda: True)
    model, ids = half_hybrid(None), tiny.tokens(1, 100).cuda()
    model(ids, labels=ids).loss.backward()
    assert model.last_backend == "chunked" and all(p.grad.isfinite().all() for p in model.parameters())


def test_a_model_on_the_cpu_ignores_fla():
    model = half_hybrid(None).cpu()
    assert model(tiny.tokens(1, 9)).logits.isfinite().all() and model.last_backend == "chunked"
