"""What works for a Llama: classification heads, subclasses, and peft's defaults."""

import json

import datasets
import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    Trainer,
    TrainingArguments,
)
from trl import RewardConfig, RewardTrainer

from hf_hybrid_gdn import HybridGDNForCausalLM
from tests import tiny
from tests.distill import runs


@pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_a_head_scores_the_students_hidden_states_and_survives_saving(model, auto, tmp_path):
    model.save_pretrained(tmp_path / "student")
    classifier = auto.from_pretrained(tmp_path / "student", num_labels=3)
    ids = tiny.tokens(2, 20)
    ids[0, 12:] = model.config.pad_token_id
    expected = classifier.score(model.model(ids).last_hidden_state)
    is_pooled = auto is AutoModelForSequenceClassification
    logits = classifier(ids, attention_mask=ids > 0).logits
    tiny.close(logits if is_pooled else logits[ids > 0], expected[[0, 1], [11, 19]] if is_pooled else expected[ids > 0])

    classifier.save_pretrained(tmp_path / "classifier")
    tiny.close(auto.from_pretrained(tmp_path / "classifier")(ids, attention_mask=ids > 0).logits, logits, 0)


def test_a_student_generates_once_accelerate_has_taken_its_mixed_precision_off(model, tmp_path):
    ids = tiny.tokens(1, 20)
    expected = model.generate(ids, max_new_tokens=5)
    # Unlike a new Accelerator, a Trainer's replaces the state that other tests have left.
    accelerator = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, bf16=True)).accelerator
    unwrapped = accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=False)
    assert unwrapped.generate(ids, max_new_tokens=5).equal(expected)


@pytest.mark.parametrize("lora", [None, LoraConfig(task_type="SEQ_CLS")], ids=["full", "lora"])
def test_reward_trainer_learns_a_preference(teacher_folder, tmp_path, lora):
    runs.student(teacher_folder, keep_tokens=0.4, window=5).save_pretrained(tmp_path / "student")
    pairs = datasets.Dataset.from_list([{"chosen": f"Good answer {n}", "rejected": f"Bad {n}!"} for n in range(8)])
    options = {"max_steps": 15, "learning_rate": 1e-2, "logging_steps": 1, "save_strategy": "no"}
    arguments = RewardConfig(str(tmp_path), use_cpu=True, bf16=False, **options)
    trainer = RewardTrainer(str(tmp_path / "student"), arguments, train_dataset=pairs, peft_config=lora)
    trainer.train()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < first / 3


class WithValueHead(HybridGDNForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value_head = nn.Linear(config.hidden_size, 1)
        self.post_init()


def test_a_subclass_saves_and_loads_as_itself_and_as_a_student(model, tmp_path):
    own, ids = tiny.scramble(WithValueHead(model.config), 1), tiny.tokens(1, 20)
    own.save_pretrained(tmp_path)
    tiny.close(WithValueHead.from_pretrained(tmp_path).state_dict(), own.state_dict(), 0)
    tiny.close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, own(ids).logits, 0)
    for name in json.loads((tmp_path / "config.json").read_text())["auto_map"].values():
        module, _, kind = name.partition(".")
        assert f"class {kind}(" in (tmp_path / f"{module}.py").read_text()


def test_a_bare_lora_config_adapts_every_layer(model):
    adapted, ids = get_peft_model(model, LoraConfig()), tiny.tokens(2, 20)
    adapted(input_ids=ids, labels=ids).loss.backward()
    moved = [name for name, p in adapted.named_parameters() if p.grad is not None and p.grad.any()]
    assert {(name.split(".")[4], name.split(".")[6]) for name in moved} == {
        (layer, target) for layer in "012" for target in ("q_proj", "v_proj")
    }


def test_what_cannot_work_is_refused_by_name(model):
    ids = tiny.tokens(1, 20)
    with pytest.raises(ValueError, match="assistant_early_exit"):
        model.generate(ids, max_new_tokens=4, assistant_early_exit=2)
    assert model.config.num_hidden_layers == 3
    prefixed = get_peft_model(model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(ValueError, match="prefix tuning"):
        prefixed(input_ids=ids, attention_mask=torch.ones_like(ids))
