"""Decides which layers stay softmax attention."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.layers.mixer import Mixer
from ...teachers.capture import rows_per_pass
from ...teachers.teacher import Head, Teacher
from ...training.divergence import logit_chunks, mean_kl_of_each
from ..end_to_end import stand_in


def highest(scores: Sequence[float | None], count: int) -> list[int]:
    scored = {index: score for index, score in enumerate(scores) if score is not None}
    return sorted(sorted(scored, key=lambda index: -scored[index])[:count])


def _bypass(x: Tensor, **_: object) -> Tensor:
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
            stand_ins["gdn"] = stand_in(block, teacher.place(mixers[index])) if "gdn" in kinds else None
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
