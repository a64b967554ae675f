"""The closing comparison as a GPU makes it, here on a CPU at short lengths."""

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, evaluate
from hf_hybrid_gdn.cli import comparison
from hf_hybrid_gdn.publish.verdict import verdict
from tests import tiny


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(comparison, "_GPU_LENGTHS", (600, 2000))
    monkeypatch.setattr(comparison, "_GPU_EFFORT", {"tokens": 64, "trials": 1, "chats": 0, "progress": False})
    teacher = tiny.teacher(num_hidden_layers=1, max_position_embeddings=900)
    options = {"init": "copy", "calibration": tiny.tokens(4, 32), "tokenizer": tiny.tokenizer(), "progress": False}
    return HybridGDNForCausalLM.from_teacher(teacher, keep=0, **options), teacher


def test_recall_is_probed_up_to_the_teachers_context(pair):
    result = comparison.evaluate_far(*pair, None)
    assert set(result.probed()) == {
        (task, n) for task in ("passkey", "records", "copy", "multiquery") for n in (600, 900)
    }
    lost = dict(verdict(pair[0], result))["Lost"]
    assert "Three keys at once at 900 tokens" in lost and "Recall beyond" not in lost


def test_with_no_room_for_long_probes_the_verdict_says_how_far_it_looked(pair, capsys):
    student, teacher = pair

    def run_out(module, inputs):
        if inputs[0].shape[1] > 600:
            raise torch.OutOfMemoryError("CUDA out of memory")

    teacher.get_input_embeddings().register_forward_pre_hook(run_out)
    result = comparison.evaluate_far(student, teacher, None)
    assert "no room to probe recall at 900 tokens" in capsys.readouterr().err
    assert "Recall beyond 600 tokens was not measured" in dict(verdict(student, result))["Lost"]


def test_the_verdict_gives_the_perplexity_at_the_farthest_positions_measured(pair):
    student, teacher = pair
    text = tiny.tokens(1, 1024)
    ids = text[:, :900]
    labels = ids.masked_fill(torch.arange(900) < 512, -100)
    ratio = (student(ids, labels=labels).loss - teacher(ids, labels=labels).loss).exp().item()

    whole, part = (evaluate(student, teacher, text, lengths=[n], trials=0, chats=0) for n in (900, 600))
    assert dict(verdict(student, whole))["Lost"].endswith(f"and {ratio:.2f} times at positions 512 to 900.")
    assert dict(verdict(student, part))["Lost"].endswith("512 to 600. Later positions were not measured.")
