"""The token-wise layer's kernels: on a GPU or, with TRITON_INTERPRET=1, in Triton's interpreter."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache

from hf_hybrid_gdn.model.cuda_graphs import prompts, steps
from hf_hybrid_gdn.model.layers import token_wise_call
from tests import families, oracles, tiny
from tests.gpu import distance
from tests.model.ops.token_wise_cases import PAGED, Case, side_by_side, through_pages

pytest.importorskip("triton")
pytestmark = pytest.mark.kernels
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter has no bf16, and a GPU rounds fp32 products.
USUAL, OTHER = (torch.bfloat16, torch.float16) if ON_GPU else (torch.float32, torch.float16)
ERRORS = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-7}
# Each call's lengths: onto an empty cache, steps at which the rows close a block one after the other, and a chunk.
SHORT = [[39, 24], [1, 1], [1, 1], [20, 3]]
LONG = [[5119, 1], [1, 1], [1, 1], [300, 600], [1, 1]]
CASES = {
    "usual": (Case(), SHORT),
    "8 bits, interleaved RoPE, capped": (Case(20, 1, counts=(5, 2), bits=8, reach=1, softcap=3.0, far_limit=8), SHORT),
    "two tiles of channels, partial RoPE, many sinks": (Case(80, 3, counts=(6,), reach=16, sinks=11), SHORT),
    "16 bits, no RoPE, no sinks": (Case(window=5, counts=(5, 2), bits=16, reach=0, sinks=0), SHORT[:3]),
    "from the first token": (Case(window=2, counts=(1,), sinks=1), [[1]] * 7),
    "whole blocks": (Case(64, 3, 256, (127,)), [[896], [1]]),
}
PAGED_CASES = {
    "chunks and steps": (Case(counts=(3,)), 20, PAGED["chunks and steps"]),
    "drafts": (Case(counts=(3,)), 20, PAGED["drafts"]),
}
if ON_GPU:
    LONG_WITH_DRAFTS = [[(2561, 2), (1, 0)], [(4, 3), (4, 0)], [(4, 0), (1, 0)], [(300, 0), (700, 0)], [(2, 0), (1, 0)]]
    PAGED_CASES["Qwen3's heads"] = Case(128, 4, 256, (3, 100, 1, 40)), 640, (3, LONG_WITH_DRAFTS)
    PAGED_CASES["16 bits"] = Case(counts=(5, 2), bits=16), 20, PAGED["drafts"]
    CASES |= {
        "SmolLM2's heads": (Case(64, 3, 256, (9, 0, 128)), LONG),
        "Qwen3's heads": (Case(128, 4, 256, (3, 100, 1, 40)), LONG),
        "Gemma's heads": (Case(256, 2, 256, (20, 70), softcap=50.0), LONG),
        "many rows": (Case(128, 4, 256, (3, 100, 1, 40)), [list(range(500, 535)), [1] * 35, [1] * 35]),
    }


def check_outputs(output, expected):
    """In half precision a few close choices and roundings go the other way, and change a few tokens' outputs."""
    error, is_exact = ERRORS[output.dtype], output.dtype == torch.float32
    by_token = (output - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    print(f"{len(output)} tokens: median error {by_token.median():.1e}, largest {by_token.max():.1e}")
    assert by_token.median() < (error if is_exact else 4 * error)
    assert by_token.max() < error if is_exact else by_token.quantile(0.99) < 0.15


def check(case, calls, dtype, **options):
    error, is_exact = ERRORS[dtype], dtype == torch.float32
    for output, pools, expected, expected_pools in side_by_side(case, calls, dtype, DEVICE, **options):
        check_outputs(output, expected)
        assert pools.window.double().equal(expected_pools.window)
        assert pools.rotations.double().equal(expected_pools.rotations)
        assert (pools.states - expected_pools.states).norm() <= (error if is_exact else 0.1) * pools.states.norm()
        for name in ("codes", "phases"):
            differs = getattr(pools, name) != getattr(expected_pools, name)
            assert differs.sum() <= (1e-4 if is_exact else 0.08) * differs.numel()


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_kernels_equal_pytorch_in_fp64(case):
    check(*CASES[case], USUAL)


@pytest.mark.parametrize("repeats", [False, True], ids=["random keys", "repeated keys"])
@torch.no_grad()
def test_so_they_do_in_fp16(repeats):
    check(Case(counts=(3, 0)), SHORT[:3], OTHER, repeats=repeats)


@pytest.mark.parametrize("case", PAGED_CASES)
@torch.no_grad()
def test_in_pages_they_equal_one_pass_over_the_accepted_tokens(case):
    case, page_tokens, (drafts, calls) = PAGED_CASES[case]
    check_outputs(*through_pages("with_kernels", case, calls, USUAL, DEVICE, page_tokens, drafts))


@pytest.mark.parametrize("size", [pytest.param(128, marks=pytest.mark.thorough), 256])
def test_they_fit_in_a_t4s_shared_memory(size):
    command = [sys.executable, "-m", "tests.model.ops.compile_for", "75", str(2**16), str(size), "4"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    needs = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    assert len(needs) == 13 and max(bytes for _, bytes in needs) <= 2**16


@pytest.fixture
def student(monkeypatch):
    """One converted layer on its kernels, and a function that gives the token loop's logits for a document."""
    monkeypatch.setattr(token_wise_call, "may_fuse", lambda config, x, _: x.device.type == DEVICE)
    teacher = families.teacher("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
    model = families.student(teacher, keep_tokens=0.4, window=8, device="cpu", calibration=tiny.tokens(4, 64))
    fused = copy.deepcopy(model).to("cuda", torch.float16) if ON_GPU else model
    return fused, lambda ids: oracles.logits(teacher, model, ids.cpu()).to(DEVICE)


MODEL_ERROR = 0.02 if ON_GPU else 1e-4


@torch.no_grad()
def test_pads_and_packed_documents_reach_the_kernels(student):
    (model, expected), ids = student, tiny.tokens(1, 60).to(DEVICE)
    positions = torch.cat([torch.arange(27), torch.arange(33)])[None].to(DEVICE)
    packed = model(ids, position_ids=positions, use_cache=False).logits
    assert distance(packed, torch.cat([expected(ids[:, :27]), expected(ids[:, 27:])], 1)) < MODEL_ERROR
    mask, cache = (torch.arange(60) >= 27)[None].to(DEVICE), DynamicCache(config=model.config)
    model(ids[:, :59], mask[:, :59], position_ids=positions[:, :59], cache=cache)
    last = model(ids[:, 59:], mask, position_ids=positions[:, 59:], cache=cache).logits
    assert distance(last, expected(ids[:, 27:])[:, -1:]) < MODEL_ERROR and model.last_backend == "triton"


@torch.no_grad()
def test_what_a_graph_would_record_reads_the_lengths_from_the_device(student):
    (model, expected), ids = student, tiny.tokens(1, 33).to(DEVICE)
    recording, cache = prompts._Recording(model, 48), DynamicCache(config=model.config)
    recording.ids[:, :32] = ids[:, :32]
    recording.length.fill_(32)
    recording.run(model)
    prompts.fit_cache(cache, model.config, model.mixer_class.cache_layer)
    recording.copy_to(cache, 32)
    arguments = steps._with_counts({"input_ids": ids[:, 32:]}, cache.layers[0].seen, model.device)
    found = torch.cat([recording.logits, model(cache=cache, **arguments).logits], 1)
    assert distance(found, expected(ids)[:, -2:]) < MODEL_ERROR and cache.get_seq_length() == 33


@torch.no_grad()
def test_learned_sinks_join_the_kernels_softmax(monkeypatch):
    shape = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 2}
    teacher = families.teacher("gpt_oss", num_key_value_heads=1, **shape)
    teacher.model.layers[0].self_attn.sinks.copy_(torch.tensor([3.0, -1.0]))
    model = families.student(teacher, keep_tokens=0.4, window=8, device="cpu", calibration=tiny.tokens(4, 64))
    ids = tiny.tokens(1, 31)
    expected = model(ids, use_cache=False).logits

    monkeypatch.setattr(token_wise_call, "may_fuse", lambda config, x, _: x.device.type == DEVICE)
    model, cache = model.to("cuda", torch.float16) if ON_GPU else model, DynamicCache(config=model.config)
    pieces = []
    for piece in ids.to(DEVICE).split([30, 1], 1):
        pieces.append(model(piece, cache=cache).logits.cpu())
        assert model.last_backend == "triton"
    assert distance(torch.cat(pieces, 1), expected) < MODEL_ERROR
