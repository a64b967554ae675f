import copy
import functools
import math
import tempfile
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, TrainerCallback, TrainingArguments

from hf_hybrid_gdn import HybridDistillationArguments, HybridDistillationTrainer, evaluate
from tests import families, tiny
from tests.distill import runs
from tests.distill.runs import ROWS, SGD

stages = pytest.mark.parametrize("stage", ["kl", "align"])


def descended(model, loss):
    """The weights after one step of SGD."""
    loss.backward()
    return {n: p.detach() if p.grad is None else p.detach() - 0.5 * p.grad for n, p in model.named_parameters()}


@pytest.mark.parametrize("tied", [False, True])
def test_a_kl_step_is_the_dense_one(tmp_path, method, tied):
    teacher = tiny.teacher(tie_word_embeddings=tied)
    model, oracle = runs.student(teacher=teacher, **method), runs.student(teacher=teacher, **method)
    loss = runs.kl_per_token(oracle, teacher, reverse=True, temperature=2.0, weight=0.25)
    options = {"kl_direction": "reverse", "temperature": 2.0, "cross_entropy_weight": 0.25, "mixers_only": False}
    result = runs.trainer(model, tmp_path, teacher=teacher, **SGD | options).train()
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-4)
    tiny.close(dict(model.named_parameters()), descended(oracle, loss), 2e-5)


def test_an_align_step_fits_each_mixer_on_the_teachers_input(tmp_path):
    model, oracle, teacher, errors = runs.student(), runs.student(), tiny.teacher(), []
    for i in (0, 2, 3):
        mixer = oracle.model.layers[i].linear_attn

        def compare(_, args, named, output, mixer=mixer):
            mixed = mixer(named["hidden_states"], position_embeddings=named["position_embeddings"])
            errors.append((mixed - output[0])[0, :-1].square().mean(-1))

        teacher.requires_grad_(False).model.layers[i].self_attn.register_forward_hook(compare, with_kwargs=True)
    for row in ROWS:
        teacher(torch.tensor([row["input_ids"]]))
    runs.trainer(model, tmp_path, stage="align", **SGD).train()
    tiny.close(dict(model.named_parameters()), descended(oracle, torch.cat(errors).mean()), 2e-5)


@functools.cache
def weights_around_a_plain_update(stage, **method):
    student = runs.student(**method)
    with tempfile.TemporaryDirectory() as folder:
        runs.trainer(student, folder, stage=stage, **SGD).train()
    return runs.student(**method).state_dict(), student.state_dict()


@stages
@pytest.mark.parametrize(
    "variant",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"collator": DataCollatorWithFlattening()},
        {"collator": DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True)},
    ],
    ids=["accumulated", "checkpointed", "reentrant", "packed", "packed by lengths"],
)
def test_the_update_does_not_depend_on_how_it_is_computed(tmp_path, method, stage, variant):
    start, plain = weights_around_a_plain_update(stage, **method)
    other = runs.student(**method)
    runs.trainer(other, tmp_path, stage=stage, **SGD | variant).train()
    assert any(not tensor.allclose(start[name], atol=1e-3) for name, tensor in plain.items())
    tiny.close(other.state_dict(), plain, 2e-5)


@stages
def test_the_defaults_close_the_gap_and_leave_an_ordinary_student(tmp_path, method, stage):
    model, teacher, held_out = runs.student(**method), tiny.teacher().train(), tiny.tokens(8, 32, seed=5)
    trainer = runs.trainer(model, tmp_path, tiny.tokens(160, 32), teacher=teacher, stage=stage, tokens="5K")
    figure = "eval_kl" if stage == "kl" else "eval_mse"
    before = trainer.evaluate(held_out)[figure]
    trainer.train()
    assert trainer.evaluate(held_out)[figure] < 0.99 * before
    log = next(log for log in reversed(trainer.state.log_history) if "loss" in log)
    assert log[figure[5:]] == pytest.approx(log["loss"], rel=1e-3)
    assert log["num_input_tokens_seen"] == 40 * 4 * 32 and log["train_tokens_per_second"] > 0

    assert teacher.training and all(p.grad is None and p.requires_grad for p in teacher.parameters())
    tiny.close(teacher.state_dict(), tiny.teacher().state_dict(), 0)
    trainer.save_model(tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tiny.close(loaded.state_dict(), model.state_dict(), 0)
    assert loaded.config.use_cache and all(p.requires_grad for p in model.parameters())
    (run,) = loaded.conversion_report["distillation"]
    assert run == {"stage": stage, "steps": 40, "tokens": 5120, "fingerprints_name": mock.ANY}


def test_its_text_is_not_scored_even_if_a_resumed_run_never_read_it(tmp_path):
    used, other = tiny.tokens(4, 256), tiny.tokens(4, 256, seed=1)
    options = {"max_steps": 4, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 3}
    runs.trainer(runs.student(), tmp_path, other, **options | {"max_steps": 1}).train()
    runs.trainer(runs.student(), tmp_path, used, **options).train()
    model = runs.student()
    runs.trainer(model, tmp_path, used, **options).train(tmp_path / "checkpoint-3")

    quickly = {"tokenizer": tiny.tokenizer(), "trials": 0, "chats": 0, "lengths": [], "progress": False}
    with pytest.raises(ValueError, match="distilled on it: 4 of its 4"):
        evaluate(model, text=used, **quickly)
    assert evaluate(model, text=other, **quickly).overlapping_windows == 0


def test_the_kl_is_per_token_and_zero_for_the_teacher_itself(tmp_path):
    model, teacher = runs.student(), tiny.teacher()
    figures = runs.trainer(model, tmp_path, per_device_eval_batch_size=3, evaluation={"a": ROWS}).evaluate()
    assert figures["eval_a_kl"] == pytest.approx(runs.kl_per_token(model, teacher).item(), rel=1e-4)
    assert abs(runs.trainer(runs.student(keep=1.0), tmp_path).evaluate(ROWS)["eval_kl"]) < 1e-6
    assert abs(runs.trainer(model, tmp_path, teacher=model).evaluate(ROWS)["eval_kl"]) < 1e-6


@stages
def test_a_fully_masked_batch_changes_nothing(tmp_path, stage):
    model, rows = runs.student(), [row | {"labels": [-100] * len(row["input_ids"])} for row in ROWS]
    result = runs.trainer(model, tmp_path, rows, stage=stage, logging_nan_inf_filter=False, **SGD).train()
    assert result.training_loss == 0
    tiny.close(model.state_dict(), runs.student().state_dict(), 0)


def test_frozen_weights_are_held_once_and_never_corrupt_the_teacher(tmp_path):
    model, teacher = runs.student(), tiny.teacher()
    model.model.norm.weight.data += 1
    first = runs.trainer(model, tmp_path, teacher=teacher, mixers_only=True, **SGD)
    ours = {p.data_ptr() for p in model.parameters()}
    apart = {name for name, p in first.teacher.named_parameters() if p.data_ptr() not in ours}
    attention = {f"model.layers.{i}.self_attn.{x}_proj.weight" for i in (0, 2, 3) for x in "qkvo"}
    assert apart == attention | {"model.norm.weight"}
    first.train()
    runs.trainer(model, tmp_path, teacher=teacher, **SGD).train()
    assert not model.lm_head.weight.equal(teacher.lm_head.weight)
    first.train()
    tiny.close(first.teacher.state_dict(), tiny.teacher().state_dict(), 0)


@stages
@pytest.mark.parametrize("name", ["tokens", "heads"])
def test_unless_told_otherwise_a_frozen_teacher_stays_frozen(tmp_path, stage, name):
    model = families.of_kind(tiny.teacher(), **tiny.STUDENTS[name])
    start = copy.deepcopy(model)
    runs.trainer(model, tmp_path, stage=stage, max_steps=2, warmup_steps=0).train()
    for name, tensor in model.named_parameters():
        assert tensor.equal(start.state_dict()[name]) == ("linear_attn" not in name or "token_score" in name), name


def rates(trainer):
    groups = trainer.create_optimizer().param_groups
    return {
        n: (g["lr"], g["weight_decay"])
        for n, p in trainer.model.named_parameters()
        for g in groups
        if any(p is q for q in g["params"])
    }


def test_rates_are_separate_and_the_decay_gets_no_weight_decay(tmp_path):
    found = rates(
        runs.trainer(runs.student(), tmp_path, learning_rate=1e-5, mixer_learning_rate=1e-3, weight_decay=0.1)
    )
    assert all(rate == (1e-3 if "linear_attn" in name else 1e-5) for name, (rate, _) in found.items())
    assert {decay for name, (_, decay) in found.items() if name.endswith(("A_log", "dt_bias"))} == {0}
    assert found["model.layers.0.linear_attn.q_proj.weight"][1] == 0.1


def test_larger_steps_get_larger_rates_up_to_a_limit(tmp_path):
    def default(rows, **options):
        data = [{"input_ids": [1] * 512}]
        found = rates(runs.trainer(runs.student(), tmp_path, data, per_device_train_batch_size=rows, **options))
        return {name: rate for name, (rate, _) in found.items()}

    small, large = default(8), default(48)
    assert default(1) == small and default(500) == default(6, gradient_accumulation_steps=8) == large
    assert all(large[name] / rate in ((2,) if "linear_attn" in name else (2, 4)) for name, rate in small.items())
    assert default(48, stage="align") == default(1, stage="align")


def test_running_out_of_memory_names_the_settings(tmp_path, monkeypatch):
    trainer = runs.trainer(runs.student(), tmp_path)
    monkeypatch.setattr(trainer, "compute_loss", lambda *_, **__: torch.empty(2**58))
    with pytest.raises(torch.OutOfMemoryError, match="per_device_train_batch_size"):
        trainer.train()


def test_default_rates_follow_a_rescaled_model(tmp_path):
    model = runs.student()
    rescaled = copy.deepcopy(model)
    factors = {"input_layernorm": 8} | {f"linear_attn.{x}_proj": 1 / 8 for x in "qkvabg"}
    for name, factor in factors.items():
        rescaled.model.layers[0].get_submodule(name).weight.data *= factor
    before, after = (rates(runs.trainer(each, tmp_path)) for each in (model, rescaled))
    for name, factor in factors.items():
        assert after[f"model.layers.0.{name}.weight"][0] == factor * before[f"model.layers.0.{name}.weight"][0]


@stages
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_student_trains_on_fp32_weights(tmp_path, stage, dtype):
    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            seen.update(p.dtype for p in model.parameters() if p.requires_grad)

    seen, model = set(), runs.student(dtype=dtype)
    result = runs.trainer(model, tmp_path, stage=stage, max_steps=3, callbacks=[Watch()]).train()
    assert seen == {torch.float32} and math.isfinite(result.training_loss)
    assert all(p.dtype == (torch.float32 if "decay_bias" in n else dtype) for n, p in model.named_parameters())


@pytest.mark.parametrize("stage", ["kl", pytest.param("align", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "data", [ROWS * 3, ["Some text, " * n for n in range(1, 9)], None], ids=["ids", "text", "none"]
)
def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, stage, data):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                raise KeyboardInterrupt

    def run(model, folder, **options):
        options |= {"save_strategy": "steps", "save_steps": 2, "max_steps": 7, "sequence_length": 48}
        return runs.trainer(model, tmp_path / folder, data, stage=stage, **options)

    run(whole := runs.student(), "whole").train()
    with pytest.raises(KeyboardInterrupt):
        run(runs.student(), "stopped", callbacks=[Stop()]).train()
    (tmp_path / "stopped/checkpoint-6").mkdir()
    (tmp_path / "stopped/checkpoint-6/trainer_state.json").write_text('{"global_st')
    resumed = AutoModelForCausalLM.from_pretrained(tmp_path / "stopped/checkpoint-2")
    run(resumed, "stopped").train(resume_from_checkpoint=True)
    tiny.close(resumed.state_dict(), whole.state_dict(), 0)


def test_the_teacher_and_the_tokenizer_come_from_the_student(teacher_folder, tmp_path):
    runs.student(teacher=teacher_folder).save_pretrained(tmp_path / "student")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "student")
    args = HybridDistillationArguments(str(tmp_path), sequence_length=16, num_train_epochs=2, save_strategy="no")
    trainer = HybridDistillationTrainer(model=model, args=args, train_dataset=["x" * 127])
    assert trainer.train().global_step == 4
    tiny.close(trainer.teacher.state_dict(), tiny.teacher().state_dict(), 0)


def test_mistakes_are_named(teacher_folder, tmp_path):
    other = tiny.tokenizer()
    other.save_pretrained(teacher_folder)
    text = (teacher_folder / "tokenizer.json").read_text()
    (teacher_folder / "tokenizer.json").write_text(
        text.replace('"a":', '"?!":').replace('"b":', '"a":').replace('"?!":', '"b":')
    )
    for options, message in [
        ({"teacher": tiny.teacher(vocab_size=300)}, "vocabulary has 300"),
        ({"teacher": teacher_folder}, "other ids"),
        ({"teacher": tiny.teacher(hidden_size=16), "stage": "align"}, "layer for layer"),
        ({"stage": "logits"}, "kl, align"),
        ({"tokens": "lots"}, "20M"),
        ({"temperature": 0}, "above 0"),
        ({"cross_entropy_weight": 2}, "from 0 to 1"),
        ({"data": None}, "Set `tokens`"),
        ({"data": [[{"role": "user", "content": "Hi"}]], "max_steps": 1}, "no assistant turns"),
        ({"data": [{"input_ids": [1, 999]}]}, "260 entries"),
    ]:
        with pytest.raises(ValueError, match=message):
            runs.trainer(runs.student(), tmp_path, **options).train()
    with pytest.raises(ValueError, match="Nothing would be trained"):
        runs.trainer(runs.student(keep=1.0), tmp_path, stage="align")
    with pytest.raises(ValueError, match="does not record its teacher"):
        HybridDistillationTrainer(runs.student())
    with pytest.raises(TypeError, match="hybrid student"):
        HybridDistillationTrainer(tiny.teacher())
    with pytest.raises(TypeError, match="HybridDistillationArguments"):
        HybridDistillationTrainer(runs.student(), TrainingArguments(str(tmp_path)))


def test_a_larger_teacher_with_the_same_vocabulary_can_teach(tmp_path):
    model, teacher = runs.student(), tiny.teacher("qwen3", hidden_size=48, num_hidden_layers=2)
    found = runs.trainer(model, tmp_path, teacher=teacher).evaluate(ROWS)["eval_kl"]
    assert found == pytest.approx(runs.kl_per_token(model, teacher).item(), rel=1e-4)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"data": runs.ROWS[::-1]}, "train_dataset"),
        ({"teacher": tiny.teacher(seed=1)}, "teacher"),
        ({"temperature": 2.0}, "temperature"),
        ({"learning_rate": 0.1}, "learning_rate"),
    ],
)
def test_a_checkpoint_of_another_run_is_not_resumed(change, name, tmp_path):
    options = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    runs.trainer(runs.student(), tmp_path, **options).train()
    with pytest.raises(ValueError, match=f"had another `{name}`\\. "):
        runs.trainer(runs.student(), tmp_path, **options | change | {"max_steps": 2}).train(True)
