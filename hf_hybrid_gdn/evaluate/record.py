"""Keeps an evaluation in a student's report for as long as the weights are those that it measured."""

from typing import Any

from torch import Tensor

from ..training.workspace import identity
from .results import Evaluation


def _state(model: Any) -> str | None:
    weights = model.state_dict()
    if any(type(tensor) is not Tensor or tensor.is_meta for tensor in weights.values()):  # sharded or offloaded
        return None
    read = {"orthogonal": share} if (share := getattr(model.config, "orthogonal_share", 0)) else {}
    return identity({"window_only": model.config.window_only} | read, weights, None)


def record_evaluation(model: Any, result: Evaluation, own_text: bool) -> None:
    entry = {"result": result.to_dict(), "text": "given" if own_text else "sample", "weights": _state(model)}
    model.conversion_report = (model.conversion_report or {}) | {"evaluation": entry}


def recorded_evaluation(model: Any) -> Evaluation | None:
    entry = (model.conversion_report or {}).get("evaluation")
    if entry is None or entry["weights"] is None or entry["weights"] != _state(model):
        return None
    return Evaluation.from_dict(entry["result"])
