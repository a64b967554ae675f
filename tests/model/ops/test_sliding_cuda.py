"""Students with a window, through `generate` and the backward pass on a GPU, against the token loop in fp64."""

import copy
from unittest import mock

import pytest
import torch

from hf_hybrid_gdn.model.layers import sliding_call
from hf_hybrid_gdn.model.ops.sliding import window_attention
from hf_hybrid_gdn.model.wrapper import attention
from tests import families, tiny
from tests.gpu import batch_with, distance, generation_error, gradient_error

pytestmark = pytest.mark.gpu
# Layers with no kept head, with two that are apart, with one, and with all.
KEPT = [(1, 0), (1, 3), (2, 2), *((3, head) for head in range(4))]
SHAPE = {"head_dim": 32, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}


def pair(family):
    student = families.format_2_student(families.teacher(family, **SHAPE), keep_heads=KEPT, window=16, device="cpu")
    student = student.to("cuda", torch.float16)
    # From the rounded one, since rounding RoPE's frequencies alone makes an error that grows with the length.
    return student, copy.deepcopy(student).double()


@pytest.fixture
def spies(monkeypatch):
    operations = sliding_call.Operations(*(mock.Mock(wraps=function) for function in sliding_call.kernels()))
    monkeypatch.setattr(sliding_call, "kernels", lambda: operations)
    return operations


@pytest.mark.parametrize("family", ["llama", "qwen3", "granitemoehybrid", "phi3", "cohere", "smollm3", "olmo2"])
def test_generation_runs_on_the_kernels_and_from_a_graph(family, spies):
    model, exact = pair(family)
    assert generation_error(model, exact) < 0.01
    assert (spies.prefill.call_count, spies.step.call_count) == (3, 3 * 11)
    spies.step.reset_mock()
    assert generation_error(model, exact, cache_implementation="static") < 0.01
    # One step runs as usual and one is recorded. The rest are replayed, with no Python.
    assert spies.step.call_count == 3 * 2


def test_plain_generation_takes_a_graph_unless_it_must_return_its_cache(spies):
    (model, _), ids = pair("llama"), tiny.tokens(2, 30).cuda()
    replayed = model.generate(ids, max_new_tokens=20)
    assert spies.step.call_count == 3 * 2
    launched = model.generate(ids, max_new_tokens=20, return_dict_in_generate=True)
    assert spies.step.call_count == 3 * (2 + 19) and launched.sequences.equal(replayed)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_a_prefill_in_chunks_needs_no_mask(family, monkeypatch):
    (model, exact), ids = pair(family), tiny.tokens(2, 200).cuda()
    expected = exact(ids).logits
    flash = mock.Mock(wraps=attention._flash_attention)
    monkeypatch.setattr(attention, "_flash_attention", flash)
    cache, logits = None, []
    for piece in ids.split([70, 5, 125], 1):
        output = model(piece, cache=cache)
        cache = output.cache
        logits.append(output.logits)
    assert distance(torch.cat(logits, 1), expected) < 0.01 and flash.call_count == 2 + 3 + 3


@torch.no_grad()
def test_a_prompt_waits_for_the_gpu_in_no_layer():
    (model, _), ids = pair("llama"), tiny.tokens(1, 70).cuda()
    model(ids)
    model.model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    try:
        cache = model(ids).cache
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length() == 70


@pytest.mark.parametrize("layout", ["plain", "packed", "padded"])
def test_training_holds_no_scores_of_the_window(layout, monkeypatch):
    model, exact = pair("llama")
    model.config.recurrence_backend = "chunked"
    blocks = mock.Mock(wraps=window_attention._in_blocks)
    monkeypatch.setattr(window_attention, "_in_blocks", blocks)
    assert gradient_error(model, exact, *batch_with(layout)) < 0.1
    assert all(call.args[0].dtype == torch.float64 for call in blocks.call_args_list)
