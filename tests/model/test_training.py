"""The model under plain Trainer and peft."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from tests import tiny

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "a_proj", "b_proj", "g_proj"]


def trainer(model, folder, **options):
    rows = [tiny.tokens(1, n, n)[0].tolist() for n in (5, 40, 17, 70)]
    arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, save_strategy="no", report_to=[], **options)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(model, arguments, DataCollatorForSeq2Seq(tiny.tokenizer()), dataset)


def lora(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules=TARGETS, modules_to_save=["decay_bias"]))


def test_accumulation_gives_the_update_of_one_batch(tmp_path, model):
    start, other = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    options = {"optim": "sgd", "learning_rate": 1.0}
    trainer(model, tmp_path, per_device_train_batch_size=4, **options).train()
    trainer(other, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4, **options).train()
    assert not model.lm_head.weight.allclose(start["lm_head.weight"], atol=1e-3)
    tiny.close(other.state_dict(), model.state_dict(), 1e-5)


@pytest.mark.parametrize("wrap", [lambda model: model, lora], ids=["plain", "peft"])
def test_the_decay_parameters_get_no_weight_decay(tmp_path, model, wrap):
    model = wrap(model)
    run = trainer(model, tmp_path, weight_decay=0.1)
    run.create_optimizer()
    decay = {id(p): group["weight_decay"] for group in run.optimizer.param_groups for p in group["params"]}
    found = [decay[id(p)] for n, p in model.named_parameters() if n.endswith(("A_log", "dt_bias")) and p.requires_grad]
    assert found == [0.0] * 4 and 0.1 in decay.values()


def test_every_lora_target_counts_and_survives_reload_and_merge(tmp_path, kind):
    model, ids = lora(tiny.hybrid("GA", **kind)).eval(), tiny.tokens(2, 30)
    logits, generator = model(ids).logits, torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
            before, logits = logits, model(ids).logits
            assert (logits - before).abs().max() > 1e-3, name
    model.save_pretrained(tmp_path)
    tiny.close(PeftModel.from_pretrained(tiny.hybrid("GA", **kind), tmp_path)(ids).logits, logits)
    tiny.close(model.merge_and_unload()(ids).logits, logits)


def test_the_decay_stays_fp32_through_peft(tmp_path, model):
    expected = model.model.layers[0].linear_attn.decay_bias.state_dict()
    lora(model.bfloat16()).merge_and_unload().save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    tiny.close(loaded.model.layers[0].linear_attn.decay_bias.state_dict(), expected, 0)
