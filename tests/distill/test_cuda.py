"""Distillation on a GPU."""

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM
from tests import tiny
from tests.distill import runs
from tests.gpu import generation_error, half_hybrid

pytestmark = pytest.mark.gpu


def test_a_loaded_student_is_distilled_and_then_decodes_from_a_graph(tmp_path, replays):
    runs.student(teacher=tiny.teacher(head_dim=64)).save_pretrained(tmp_path / "student")
    model = HybridGDNForCausalLM.from_pretrained(
        tmp_path / "student", dtype=torch.bfloat16, recurrence_backend="chunked"
    )
    options = {"use_cpu": False, "bf16": True, "max_steps": 8, "evaluation": runs.ROWS}
    trainer = runs.trainer(model, tmp_path, teacher=tiny.teacher(head_dim=64), **options)
    before = trainer.evaluate()["eval_kl"]
    trainer.train()
    assert trainer.evaluate()["eval_kl"] < before
    half_hybrid(None).save_pretrained(tmp_path / "other")
    loaded = HybridGDNForCausalLM.from_pretrained(tmp_path / "other", device_map="cuda")
    assert generation_error(loaded, half_hybrid(None).float(), cache_implementation="static") < 0.04 and replays


@pytest.mark.parametrize("stage", ["align", "kl"])
def test_a_fade_is_learnt_and_resumed(tmp_path, stage):
    def run(checkpoint):
        torch.manual_seed(0)
        model = runs.student(teacher=tiny.teacher(head_dim=64), readout="orthogonal", dtype="bfloat16")
        model.config.recurrence_backend = "chunked"
        options = {"use_cpu": False, "bf16": True, "max_steps": 8, "save_strategy": "steps", "save_steps": 4}
        options |= {"stage": stage, "fade_readout": True, "evaluation": runs.ROWS}
        trainer = runs.trainer(model, tmp_path, teacher=tiny.teacher(head_dim=64), **options)
        model.config.readout = "plain"
        untrained = trainer.evaluate()["eval_loss"]
        model.config.readout = "orthogonal"
        trainer.train(checkpoint)
        assert model.config.readout == "plain"
        return untrained, trainer.evaluate()["eval_loss"]

    (untrained, whole), (_, resumed) = run(None), run(tmp_path / "checkpoint-4")
    assert whole < untrained and abs(resumed - whole) < 0.2 * (untrained - whole)
