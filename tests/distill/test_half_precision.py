"""In fp16 and bf16 every trained tensor moves and stays finite, and the decay stays fp32."""

import copy

import pytest
import torch
from peft import get_peft_model
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_hybrid_gdn import lora_config
from hf_hybrid_gdn.model.layers.modules import FullPrecision
from tests import tiny
from tests.distill import runs

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scaled", [False, True])
def test_lora_moves_all_that_it_trains_and_merges(model, dtype, scaled):
    adapted, ids = get_peft_model(model.to(dtype), lora_config(r=4)), tiny.tokens(2, 30)
    trained = {name: parameter for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    before = copy.deepcopy(trained)
    optimizer = torch.optim.AdamW(trained.values(), 1e-4, weight_decay=0)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, enabled=scaled)
    for _ in range(3):
        with torch.autocast("cpu", dtype, enabled=scaled):
            loss = adapted(input_ids=ids, labels=ids).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert [name for name, parameter in trained.items() if parameter.equal(before[name])] == []
    assert all(parameter.isfinite().all() for parameter in trained.values())

    if model.config.keep_tokens:  # or half precision could tip the choice of a token
        model.config.update({"keep_tokens": 1, "cache_bits": 16})
    expected = adapted(ids).logits
    with torch.no_grad():
        merged = adapted.merge_and_unload()
        found = merged(ids[:, -1:], cache=merged(ids[:, :-1]).cache).logits
    tiny.close(found, expected[:, -1:], 0.15)


def test_a_copy_of_a_whole_student_keeps_its_precision(model):
    tiny.close(copy.deepcopy(model.half()).state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_student_runs_before_and_after_its_trainer_has(method, dtype, tmp_path):
    student, ids = runs.student(dtype=dtype, **method), tiny.tokens(1, 20)
    expected = student(ids).logits
    trainer = runs.trainer(student, tmp_path, mixers_only=True, max_steps=3)
    tiny.close(student(ids).logits, expected, 0)
    trainer.train()
    assert student(ids).logits.dtype == dtype and not student(ids).logits.equal(expected)


def test_a_bf16_student_is_sharded_with_its_fp32_modules_apart(model, monkeypatch):
    """As docs/distilling.md shows. FSDP2 wants one precision among the trained parameters of a group."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, ids = model.bfloat16(), tiny.tokens(2, 20)
    plain = copy.deepcopy(model)
    plain(ids, labels=ids, use_cache=False).loss.backward()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        exact = [module for module in model.modules() if isinstance(module, FullPrecision)]
        for module in (*exact, *model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        model(ids, labels=ids, use_cache=False).loss.backward()
        found = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    finally:
        distributed.destroy_process_group()
    tiny.close(found, {name: parameter.grad for name, parameter in plain.named_parameters()}, 0)
