"""Students with a window, through `generate` and the backward pass on a GPU, against the token loop in fp64."""

import copy
from unittest import mock

import pytest
import torch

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


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid", "phi3"])
def test_generation_equals_the_token_loop_and_runs_from_a_graph(family, replays):
    model, exact = pair(family)
    assert generation_error(model, exact) < 0.01 and not replays
    assert generation_error(model, exact, cache_implementation="static") < 0.01 and replays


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


@pytest.mark.parametrize("layout", ["plain", "packed", "padded"])
def test_gradients_equal_the_token_loops(layout):
    model, exact = pair("llama")
    model.config.recurrence_backend = "chunked"
    assert gradient_error(model, exact, *batch_with(layout)) < 0.1
