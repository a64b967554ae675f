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


def generated_logits(student, ids, **options):
    """With the same tokens forced every time, so that a close choice of token cannot part two runs."""
    forced, logits = tiny.tokens(1, 512, seed=1)[0].tolist(), []

    def note(ids, scores):
        logits.append(scores.clone())
        return scores.index_fill(1, ids.new_tensor([forced[ids.shape[1]]]), 1e4)

    sequences = student.generate(ids, max_new_tokens=40, logits_processor=[note], **options)
    return sequences, torch.stack(logits, 1)


@pytest.mark.parametrize("family", ["llama", "phi3", "granitemoehybrid"])
@torch.no_grad()
def test_rows_that_close_blocks_at_different_steps_decode_from_one_graph(family, replays):
    (teacher, student), ids = pair(family), tiny.tokens(2, 70).cuda()
    fused, mask = copy.deepcopy(student).to("cuda", torch.float16), (torch.arange(140).view(2, -1) >= 9).long().cuda()
    _, launched = generated_logits(fused, ids, attention_mask=mask, disable_compile=True)
    assert not replays and fused.last_backend == "triton"
    sequences, replayed = generated_logits(fused, ids, attention_mask=mask)
    assert len(replays) == 38 and distance(replayed, launched) < 0.005

    rows = sequences[:1, 9:].cpu(), sequences[1:].cpu()
    expected = torch.cat([oracles.logits(teacher, student, row)[:, -41:-1] for row in rows])
    of_teacher = torch.cat([teacher(row).logits[:, -41:-1] for row in rows])
    assert distance(replayed.cpu(), expected) < distance(of_teacher, expected) / 4


@torch.no_grad()
def test_a_step_that_closes_a_block_does_not_wait_for_the_gpu():
    student, ids = pair("llama")[1].to("cuda", torch.bfloat16), tiny.tokens(1, 63).cuda()
    cache = student(ids[:, -1:], cache=student(ids).cache).cache
    torch.cuda.set_sync_debug_mode("error")
    try:
        student(ids[:, -1:], cache=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.layers[0].pools.codes.shape[1] == 3
