"""`lora_config`, with our trainer and with TRL's."""

import datasets
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from hf_hybrid_gdn import lora_config
from tests import tiny
from tests.distill import runs
from tests.distill.test_trainer import rates


@pytest.mark.parametrize("stage", ["kl", "align"])
def test_lora_trains_all_of_a_mixer_and_survives_reload_and_merge(tmp_path, method, stage):
    start, ids = runs.student(**method), tiny.tokens(2, 30)
    model = get_peft_model(runs.student(**method), lora_config(r=4))
    trainer = runs.trainer(model, tmp_path, stage=stage, max_steps=8, weight_decay=0.1, gradient_checkpointing=True)
    assert {decay for name, (_, decay) in rates(trainer).items() if "decay_bias" in name} == {0}
    ours = {p.data_ptr() for p in model.parameters()}
    assert trainer.teacher.model.layers[1].self_attn.q_proj.weight.data_ptr() in ours
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    logits = model.eval()(ids).logits
    assert runs.kl_per_token(model, tiny.teacher()) < runs.kl_per_token(start, tiny.teacher())
    tiny.close(PeftModel.from_pretrained(runs.student(**method), tmp_path / "adapter")(ids).logits, logits)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tiny.close(merged(ids).logits, logits)
    same = {name for name, tensor in merged.state_dict().items() if tensor.equal(start.state_dict()[name])}
    assert all(".statistics." in name or ".token_score." in name for name in same if "linear_attn" in name)
    assert all(name in same for name in start.state_dict() if "_attn" not in name)


def test_a_stopped_lora_run_resumes_to_the_same_weights(tmp_path):
    models = []
    for checkpoint in (None, tmp_path / "checkpoint-2"):
        torch.manual_seed(0)
        models.append(get_peft_model(runs.student(), lora_config(r=4)))
        runs.trainer(models[-1], tmp_path, max_steps=4, save_strategy="steps", save_steps=2).train(checkpoint)
    tiny.close(models[1].state_dict(), models[0].state_dict(), 0)


@pytest.mark.parametrize("variant", ["full", "lora", "packed"])
def test_sft_trainer_fine_tunes_a_saved_student(teacher_folder, tmp_path, method, variant):
    runs.student(teacher=teacher_folder, **method).save_pretrained(tmp_path / "student")
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day to you."}]
    options = {"max_steps": 12, "learning_rate": 1e-2, "logging_steps": 1, "packing": variant == "packed"}
    trainer = SFTTrainer(
        str(tmp_path / "student"),
        SFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_length=100, save_strategy="no", **options),
        train_dataset=datasets.Dataset.from_list([{"messages": chat}] * 8),
        peft_config=lora_config(r=4) if variant == "lora" else None,
    )
    ids = tiny.tokenizer().apply_chat_template(chat, return_tensors="pt")["input_ids"]
    before = trainer.model(ids, labels=ids).loss.item()
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(before, rel=1e-4)
    trainer.save_model(tmp_path / "tuned")
    loader = AutoPeftModelForCausalLM if variant == "lora" else AutoModelForCausalLM
    assert loader.from_pretrained(tmp_path / "tuned")(ids, labels=ids).loss < 0.85 * before
