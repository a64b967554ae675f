"""Decides which layers stay softmax attention."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .capture import rows_per_pass
from .losses import cross_entropy, kl_divergences
from .start import Mixer
from .teacher import Teacher


def evenly_spaced(layers: int, count: int) -> list[int]:
    """`count` layers from layer 0 on, a whole step apart where that reaches to the last step: 0, 4, ... 28 of 30."""
    if count and (count - 1) * (step := -(-layers // count)) < layers:
        return list(range(0, count * step, step))
    return [i * layers // count for i in range(count)]


def highest(scores: list[float], count: int) -> list[int]:
    return sorted(sorted(range(len(scores)), key=lambda i: -scores[i])[:count])


def _one_layer_changed(
    teacher: Teacher,
    ids: Tensor,
    usual: str,
    changed: str,
    mixers: Mapping[int, Mixer],
    progress: Callable[[int], object],
) -> list[Tensor]:
    """Last hidden states with every layer `usual`, then with each layer in turn `changed`.

    A layer is "attention", "gdn" or "bypass". Each variant branches off the usual activations at its own layer.
    """
    rope, variants = teacher.rope(ids.shape[1]), [teacher.embed(ids)]
    for index in range(teacher.config.num_hidden_layers):
        block = teacher.block(index)
        mixer = teacher.place(mixers[index]) if "gdn" in (usual, changed) else None
        variants.append(variants[0].clone())
        rows = rows_per_pass(teacher.device, ids.shape[1])
        for position, variant in enumerate(variants):
            kind = changed if position == index + 1 else usual
            for h in variant.split(rows):
                if kind == "attention":
                    h.copy_(teacher.run(block, h, rope))
                elif kind == "gdn" and mixer is not None:
                    h.copy_(block.feed_forward(h + mixer(block.input_layernorm(h), position_embeddings=rope)))
                else:
                    h.copy_(block.feed_forward(h))
        progress(1)
    return variants


def score_layers(
    policy: str, teacher: Teacher, mixers: Mapping[int, Mixer], ids: Tensor, progress: Callable[[int], object]
) -> list[float]:
    """For each layer, how much keeping it is worth on the text `ids`, in nats per token."""
    head = teacher.head()
    if policy == "kl":
        scores = kl_divergences(head, *_one_layer_changed(teacher, ids, "attention", "gdn", mixers, progress))
    elif policy == "ppl":
        variants = _one_layer_changed(teacher, ids, "attention", "bypass", mixers, progress)
        losses = torch.stack([cross_entropy(head, hidden, ids) for hidden in variants])
        scores = losses[1:] - losses[0]
    else:
        target, rope = teacher.embed(ids), teacher.rope(ids.shape[1])
        for index in range(teacher.config.num_hidden_layers):
            target = teacher.run(teacher.block(index), target, rope)
        losses = kl_divergences(head, target, *_one_layer_changed(teacher, ids, "gdn", "attention", mixers, progress))
        scores = losses[0] - losses[1:]
    return scores.nan_to_num(nan=torch.finfo(scores.dtype).max).tolist()
