"""Decides which key-value heads keep full attention, from gradients: one backward pass scores them all.

Each head gets a gate z, and its output is y_memory + z (y_full - y_memory).
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ...model import HybridGDNConfig
from ...model.layers.mixer import Mixer
from ...model.ops.attention.reference import Heads
from ...model.ops.rotation import Rope
from ...training.stepping import Steps
from ..end_to_end import EndToEnd, behind_attention
from .selection import Selection

# Learning starts with this many times the budget half open, and reaches the budget after this share of its steps.
_SHORTLIST, _NARROWING = 2.5, 0.7
_GATE_RATE, _LARGEST_MOVE = 0.04, 0.15


@dataclass(frozen=True)
class HeadSelection(Selection):
    """The heads to keep, as [layer, key-value head]. Until they are scored, `kept_heads` says only how many.

    Attributes:
        head_scores: For each layer and head, what keeping it is worth in nats per token. None for a sliding layer.
        held_out_kl: Of the choice by those scores and, if gates were learned, by the gates. The lower one is taken.
    """

    kept_heads: list[list[int]] = field(default_factory=list)
    head_scores: list[list[float] | None] | None = None
    held_out_kl: dict[str, float] | None = None

    @classmethod
    def of(cls, policy: str, kept_heads: list[list[int]], config: HybridGDNConfig) -> Self:
        counts = collections.Counter(layer for layer, _ in kept_heads)
        whole = [layer for layer, count in counts.items() if count == config.num_key_value_heads]
        return cls(policy, whole, kept_heads=kept_heads)

    @property
    def needs_scores(self) -> bool:
        return self.policy == "kl" and bool(self.kept_heads)


def _gated(memory: Mixer, gates: Tensor, heads: Heads, x: Tensor, rope: Rope) -> Tensor:
    remembered = memory(heads, x, rope)
    assert heads.softmax is not None
    full = heads.softmax(heads.query, heads.key, heads.value)
    per_query_head = gates[:, None].expand(-1, memory.heads // len(gates)).reshape(-1, 1)
    return (remembered + per_query_head * (full - remembered)).to(remembered.dtype)


class GatedStudent:
    """The KL as a function of the gates, [layers with a memory, key-value heads]."""

    def __init__(self, model: EndToEnd, memories: Mapping[int, Mixer]) -> None:
        self.model = model
        self.memories = memories
        self.shape = len(memories), model.teacher.config.num_key_value_heads

    def kl(self, ids: Tensor, gates: Tensor) -> Tensor:
        stand_ins = {
            index: behind_attention(self.model.blocks[index], functools.partial(_gated, memory, row))
            for (index, memory), row in zip(self.memories.items(), gates, strict=True)
        }
        return self.model.kl(ids, stand_ins)

    @torch.enable_grad()
    def gradient(self, ids: Tensor, gates: Tensor) -> Tensor:
        gates = gates.detach().requires_grad_()
        return torch.autograd.grad(self.kl(ids, gates), gates)[0].nan_to_num(0.0, 0.0, 0.0)


class Gradients(Steps):
    """The gradient in the gates, on one row after another. The pass is recorded once, for both ways of choosing."""

    def __init__(self, student: GatedStudent, rows: Tensor, progress: Callable[[int], object]) -> None:
        device = student.model.teacher.device
        super().__init__(device, student.model.recordable)
        self.student = student
        self.rows = rows.to(device)
        self.progress = progress
        self.row = self.rows[:1].clone()
        self.gates, self.result = torch.zeros(2, *student.shape, device=device)

    def _step(self) -> None:
        self.result.copy_(self.student.gradient(self.row, self.gates))

    def __call__(self, gates: Tensor) -> Tensor:
        self.row.copy_(self.rows[self.taken])
        self.gates.copy_(gates)
        self.step()
        self.wait()
        self.progress(1)
        return self.result.to("cpu", copy=True)


def integrated_gradients(gradient: Callable[[Tensor], Tensor], shape: tuple[int, int], steps: int) -> Tensor:
    """Each head's part in the fall of the KL as all gates open together. The parts sum to that fall."""
    return -torch.stack([gradient(torch.full(shape, (step + 0.5) / steps)) for step in range(steps)]).mean(0)


def top(scores: Tensor, count: int) -> Tensor:
    """Gates of 1 for the `count` highest scores, and 0 elsewhere."""
    best = scores.flatten().argsort(descending=True, stable=True)[:count]
    return torch.zeros(scores.numel()).index_fill(0, best, 1).view_as(scores)


def within_budget(gates: Tensor, budget: float) -> Tensor:
    """The nearest gates from 0 to 1 that sum to `budget`. They all move by one amount, found by bisection."""
    low, high = float(gates.min()) - 1, float(gates.max())
    for _ in range(30):
        shift = (low + high) / 2
        low, high = (shift, high) if (gates - shift).clamp(0, 1).sum() > budget else (low, shift)
    return (gates - high).clamp(0, 1)


def learned_gates(
    gradient: Callable[[Tensor], Tensor], scores: Tensor, count: int, steps: int, generator: torch.Generator
) -> Tensor:
    """Gates that compete for a falling budget. Of two heads that do one job, scores keep both and gates keep one."""
    gates = 0.25 + 0.5 * top(scores, round(_SHORTLIST * count))
    first_budget = float(gates.sum())
    for step in range(steps):
        # Nearly open or shut, as in the student, with the gate as the chance.
        drawn = (2 * (gates - torch.rand(gates.shape, generator=generator)) + 0.5).clamp(0, 1)
        slope = gradient(drawn)
        # One scale for all. Adam would give a head that matters and one that does not the same step.
        move = (_GATE_RATE * slope / slope.abs().mean().clamp_min(1e-30)).clamp(-_LARGEST_MOVE, _LARGEST_MOVE)
        remaining = max(1 - (step + 1) / (_NARROWING * steps), 0)
        gates = within_budget(gates - move, count + remaining * (first_budget - count))
    return gates


def choose_heads(
    student: GatedStudent,
    rows: Tensor,
    held_out: Tensor,
    count: int,
    ranking_steps: int,
    generator: torch.Generator,
    progress: Callable[[int], object],
) -> HeadSelection:
    """The first `ranking_steps` of `rows` score the heads, and any others train the gates."""
    gradient = Gradients(student, rows, progress)
    scores = integrated_gradients(gradient, student.shape, ranking_steps)
    choices = {"scores": top(scores, count)}
    if len(rows) > ranking_steps:
        gates = learned_gates(gradient, scores, count, len(rows) - ranking_steps, generator)
        # Gates that end level are told apart by their scores.
        choices["gates"] = top(gates + 1e-3 * scores / scores.abs().max().clamp_min(1e-30), count)
    gradient.close()

    device = student.model.teacher.device
    held_out_kl = None
    if len(choices) > 1:
        held_out_kl = {name: float(student.kl(held_out.to(device), each.to(device))) for name, each in choices.items()}
    chosen = choices[min(held_out_kl, key=held_out_kl.__getitem__) if held_out_kl else "scores"]
    layers = list(student.memories)
    by_layer = dict(zip(layers, scores.tolist(), strict=True))
    kept_heads = [[layers[row], head] for row, head in chosen.nonzero().tolist()]
    return dataclasses.replace(
        HeadSelection.of("kl", kept_heads, student.model.teacher.config),
        head_scores=[by_layer.get(index) for index in range(len(student.model.blocks))],
        held_out_kl=held_out_kl,
    )
