"""Keeps an evaluation in a student's report for as long as the weights are those that it measured."""

import hashlib
import json

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..utils.identity import identity, whole_weights
from .results import Evaluation

_VERSION_1_NAME_LENGTH = 16
_VERSION_1_SAMPLE = 4096


def _version_1_identity(settings: dict[str, object], weights: dict[str, Tensor]) -> str:
    """The first release named weights by a sample of each, and its reports can be checked no better."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for _, weight in sorted(weights.items()):
        sample = weight.flatten()[:: max(weight.numel() // _VERSION_1_SAMPLE, 1)]
        digest.update(sample.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()[:_VERSION_1_NAME_LENGTH]


def _state(model: PreTrainedModel, as_version_1: bool = False) -> str | None:
    weights = whole_weights(model)
    if weights is None:
        return None
    read = {"orthogonal": share} if (share := getattr(model.config, "orthogonal_share", 0)) else {}
    settings = {"window_only": model.config.window_only} | read
    if model.config.keep_tokens is not None:  # figures hold only for the budget that they were measured at
        settings |= {name: getattr(model.config, name) for name in ("keep_tokens", "cache_bits", "window")}
    return _version_1_identity(settings, weights) if as_version_1 else identity(settings, weights)


def record_evaluation(model: PreTrainedModel, result: Evaluation, own_text: bool) -> None:
    entry = {"result": result.to_dict(), "text": "given" if own_text else "sample", "weights": _state(model)}
    model.conversion_report = (model.conversion_report or {}) | {"evaluation": entry}


def recorded_evaluation(model: PreTrainedModel) -> Evaluation | None:
    entry = (model.conversion_report or {}).get("evaluation")
    if entry is None or entry["weights"] is None:
        return None
    if entry["weights"] != _state(model, len(entry["weights"]) == _VERSION_1_NAME_LENGTH):
        return None
    return Evaluation.from_dict(entry["result"])
