import pytest
import torch

from hf_hybrid_gdn.experiments.noisy_recall.cells import Cell
from hf_hybrid_gdn.experiments.noisy_recall.training import train_seeds
from hf_hybrid_gdn.training import stepping

pytestmark = pytest.mark.gpu


def test_a_recall_run_from_graphs_learns_as_an_eager_one(monkeypatch):
    cell, device = Cell(32, 32, "gdn", "orthogonal", steps=120), torch.device("cuda", 0)
    together = train_seeds(cell, [0, 1], device)
    monkeypatch.setattr(stepping, "_EAGER_STEPS", 1000)
    assert train_seeds(cell, [1], device) == together[1:] and together[0]["curve"] != together[1]["curve"]
