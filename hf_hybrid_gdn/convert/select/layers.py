"""Decides which layers stay softmax attention."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model import HybridGDNConfig
from ...teachers.capture import rows_per_pass
from ...teachers.loading import refusal
from ...teachers.teacher import Head, Teacher
from ...teachers.wrapping import convertible_layers
from ...training.divergence import logit_chunks, mean_kl_of_each
from ..options import kept_count
from ..start.layer import Mixer


@dataclass(frozen=True)
class LayerChoice:
    """The layers to keep, of those that could be converted. Until they are scored, `kept` says only how many."""

    policy: str
    kept: list[int]
    scores: list[float | None] | None = None

    @property
    def needs_scores(self) -> bool:
        return self.policy not in ("list", "uniform") and bool(self.kept)


def evenly_spaced(layers: int, count: int) -> list[int]:
    """`count` layers from layer 0 on, a whole step apart where that reaches to the last step: 0, 4, ... 28 of 30."""
    if count and (count - 1) * (step := -(-layers // count)) < layers:
        return list(range(0, count * step, step))
    return [i * layers // count for i in range(count)]


def planned_layers(config: HybridGDNConfig, keep: float | list[int], selection: str) -> LayerChoice:
    """What can be said of the choice from the teacher's configuration alone."""
    candidates = convertible_layers(config)
    if not candidates and keep != 1:
        reason = f"all its layers slide over {config.sliding_window:,} tokens, so its cache is bounded already"
        raise refusal(config.teacher_model_type, reason)
    if not isinstance(keep, list):
        places = evenly_spaced(len(candidates), kept_count(keep, len(candidates)))
        return LayerChoice(selection, [candidates[place] for place in places])
    if keep and keep[-1] >= config.num_hidden_layers:
        last = config.num_hidden_layers - 1
        raise ValueError(f"`keep` names layer {keep[-1]}, but the teacher's layers are 0 to {last}.")
    return LayerChoice("list", keep)


def highest(scores: Sequence[float | None], count: int) -> list[int]:
    scored = {index: score for index, score in enumerate(scores) if score is not None}
    return sorted(sorted(scored, key=lambda index: -scored[index])[:count])


def _bypass(x: Tensor, **_: Any) -> Tensor:
    return torch.zeros_like(x)


def _one_layer_changed(
    teacher: Teacher,
    ids: Tensor,
    usual: str,
    changed: str,
    mixers: Mapping[int, Mixer],
    progress: Callable[[int], object],
) -> list[Tensor]:
    """Last hidden states with every convertible layer `usual`, then with each of them in turn `changed`.

    A layer is "attention", "gdn" or "bypass". Each variant branches off the usual activations at its own layer.
    """
    rows = rows_per_pass(teacher.device, ids.shape[1])
    variants = [teacher.embed(ids)]
    for index in range(teacher.config.num_hidden_layers):
        block = teacher.block(index)
        kinds = ["attention"] * len(variants)
        stand_ins = {"attention": None, "bypass": _bypass}
        if index in teacher.convertible:
            kinds = [usual] * len(variants) + [changed]
            variants.append(variants[0].clone())
            stand_ins["gdn"] = teacher.place(mixers[index]) if "gdn" in kinds else None
        for variant, kind in zip(variants, kinds, strict=True):
            for hidden_states in variant.split(rows):
                hidden_states.copy_(block(hidden_states, stand_ins[kind]))
        progress(1)
    return variants


def _cross_entropy(head: Head, hidden_states: Tensor, ids: Tensor) -> Tensor:
    labels = ids[:, 1:].flatten().to(hidden_states.device)
    chunks = logit_chunks(head, hidden_states[:, :-1].flatten(0, 1))
    losses = [F.cross_entropy(logits.float(), labels[rows], reduction="sum") for rows, logits in chunks]
    return torch.stack(losses).sum() / len(labels)


def score_layers(
    policy: str, teacher: Teacher, mixers: Mapping[int, Mixer], ids: Tensor, progress: Callable[[int], object]
) -> list[float | None]:
    """For each layer, what keeping it is worth on the text `ids`, in nats per token. None if it is not convertible."""
    head = teacher.head()
    if policy == "kl":
        target, *variants = _one_layer_changed(teacher, ids, "attention", "gdn", mixers, progress)
        scores = mean_kl_of_each(head, variants, target)
    elif policy == "ppl":
        variants = _one_layer_changed(teacher, ids, "attention", "bypass", mixers, progress)
        losses = torch.stack([_cross_entropy(head, hidden_states, ids) for hidden_states in variants])
        scores = losses[1:] - losses[0]
    else:
        target = teacher.embed(ids)
        for index in range(teacher.config.num_hidden_layers):
            target = teacher.block(index)(target)
        losses = mean_kl_of_each(head, _one_layer_changed(teacher, ids, "gdn", "attention", mixers, progress), target)
        scores = losses[0] - losses[1:]
    scores = scores.nan_to_num(nan=torch.finfo(scores.dtype).max)
    by_layer = dict(zip(teacher.convertible, scores.tolist(), strict=True))
    return [by_layer.get(index) for index in range(teacher.config.num_hidden_layers)]
