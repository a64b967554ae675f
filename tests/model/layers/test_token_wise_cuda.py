"""The token-wise layer on a GPU, against the token loop and against itself on the CPU."""

import copy

import pytest
import torch
from transformers import DynamicCache

from tests import families, oracles, tiny
from tests.gpu import batch_with, distance

pytestmark = pytest.mark.gpu


def pair(family, **budget):
    teacher = families.teacher(family, head_dim=16, hidden_size=64)
    return teacher, families.student(
        teacher, keep_tokens=0.4, window=16, device="cpu", calibration=tiny.tokens(4, 64), **budget
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize("bits", [4, 16])
@torch.no_grad()
def test_a_text_in_pieces_equals_the_token_loop(family, bits):
    (teacher, student), ids = pair(family, cache_bits=bits), tiny.tokens(1, 120)
    expected = oracles.logits(teacher, student, ids)
    student, cache = student.cuda(), DynamicCache(config=student.config)
    pieces = [student(piece, cache=cache).logits for piece in ids.cuda().split([47, 1, 1, 70, 1], 1)]
    assert distance(torch.cat(pieces, 1).cpu(), expected) < 0.01 < distance(teacher(ids).logits, expected) / 5


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_gradients_equal_those_on_the_cpu(layout):
    _, on_cpu = pair("llama", cache_bits=16)
    on_gpu, (ids, inputs) = copy.deepcopy(on_cpu).cuda(), batch_with(layout)
    for model in (on_cpu, on_gpu):
        given = {name: each.to(model.device) for name, each in inputs.items()}
        model(ids.to(model.device), use_cache=False, **given).logits[:, 9:].square().mean().backward()
    found, expected = (torch.cat([p.grad.flatten().cpu() for p in model.parameters()]) for model in (on_gpu, on_cpu))
    assert distance(found, expected) < 0.01
