"""The orthogonal read from conversion, through distillation, to a plain student."""

import pytest
from peft import get_peft_model
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from hf_hybrid_gdn import FadeReadout, Recipe, export, lora_config
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.model.ops.gated_delta_rule import chunked
from tests import tiny
from tests.distill import runs


def test_alignment_fits_the_read_that_was_asked_for(monkeypatch):
    reads, read = [], chunked.orthogonal_read
    monkeypatch.setattr(chunked, "orthogonal_read", lambda *x: reads.append(x[1].requires_grad) or read(*x))
    recipe = Recipe(steps=15, batch_size=4, sequence_length=64, polish_steps=4, polish_length=64)
    options = {"recipe": recipe, "calibration": tiny.tokens(64, 64), "readout": "orthogonal"}
    started, aligned = (runs.student(init=init, **options) for init in ("copy", "taylor"))
    assert aligned.config.readout == aligned.conversion_report["readout"] == "orthogonal"
    assert sum(reads) == 3 * (15 + 4)
    assert runs.kl_per_token(aligned, tiny.teacher()) < runs.kl_per_token(started, tiny.teacher())


@pytest.mark.parametrize("stage", ["align", "kl"])
def test_both_stages_train_through_the_read(tmp_path, stage):
    model = runs.student(readout="orthogonal")
    trainer = runs.trainer(model, tmp_path, stage=stage, max_steps=6, evaluation=runs.ROWS, gradient_checkpointing=True)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before and model.config.readout == "orthogonal"


def test_each_checkpoint_holds_its_fade_and_can_be_resumed(tmp_path):
    options = {"fade_readout": True, "max_steps": 8, "save_strategy": "steps", "save_steps": 1}
    runs.trainer(whole := runs.student(readout="orthogonal"), tmp_path, **options).train()
    saved = [AutoModelForCausalLM.from_pretrained(tmp_path / f"checkpoint-{step}") for step in range(1, 9)]
    assert [model.config.orthogonal_share for model in saved] == [1, 1, 0.75, 0.5, 0.25, 0, 0, 0]
    for model, step in ((saved[0], 4), (saved[6], 7), (saved[2], 8)):
        runs.trainer(model, tmp_path / "again", **options).train(tmp_path / f"checkpoint-{step}")
        tiny.close(model.state_dict(), whole.state_dict(), 0)
        assert model.config.readout == whole.config.readout == "plain"


@pytest.mark.thorough
def test_the_commands_end_in_a_student_that_can_be_exported(teacher_folder, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for command in (
        ["convert", teacher_folder, first, "--readout", "orthogonal", "--steps", 1, "--keep", "1,"],
        ["distill", first, second, "--fade-readout", "--tokens", 256, "--sequence-length", 16],
    ):
        result = CliRunner().invoke(app, [*map(str, command), "--device", "cpu"])
        assert result.exit_code == 0, result.output
    assert "--readout orthogonal" in (first / "README.md").read_text()
    with pytest.raises(ValueError, match="fade_readout"):
        export(first, tmp_path / "refused")
    assert export(second, tmp_path / "exported").error < 1e-3


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="nothing to fade"):
        runs.trainer(runs.student(), tmp_path, fade_readout=True).train()
    with pytest.raises(ValueError, match="start < end"):
        FadeReadout(0.5, 0.5)
    with pytest.raises(ValueError, match="plain, orthogonal"):
        runs.student(readout="svd")


def test_a_fade_that_an_adapter_could_not_save_is_refused(tmp_path):
    model = get_peft_model(runs.student(readout="orthogonal"), lora_config(r=2))
    for options in ({"fade_readout": True}, {"callbacks": [FadeReadout()]}):
        with pytest.raises(ValueError, match="adapter cannot save a fade"):
            runs.trainer(model, tmp_path, max_steps=2, **options).train()
