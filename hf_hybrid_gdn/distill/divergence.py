"""The loss on the logits, computed from hidden states a few positions at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..model.fused import triton_runs
from ..model.recurrence import widened

LOGITS_AT_ONCE = {"cuda": 2**27, "cpu": 2**25}
Head = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Divergence:
    """(1 - w) T^2 KL + w cross-entropy, where T is the `temperature` and w the `cross_entropy_weight`."""

    reverse: bool = False
    temperature: float = 1.0
    cross_entropy_weight: float = 0.0

    def terms(self, logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss and KL of `logits` [N, V], and the loss's gradient in them."""
        heat, weight = self.temperature, self.cross_entropy_weight
        if logits.is_cuda and logits.dtype != torch.float64 and not (self.reverse or weight) and triton_runs():
            from .kl_kernel import forward_kl

            kl, gradient = forward_kl(logits, teacher_logits, heat)
            return heat**2 * kl, kl, gradient
        precision = widened(logits[:0]).dtype
        log_q, log_p = (
            (x if heat == 1 else x.to(precision) / heat).log_softmax(-1, dtype=precision)
            for x in (logits, teacher_logits)
        )
        log_ratio = log_q - log_p
        if self.reverse:
            q = log_q.exp_()
            each = (q * log_ratio).sum(-1)
            kl, gradient = each.sum(), log_ratio.sub_(each[:, None]).mul_(q)
        else:
            p = log_p.exp_()
            kl, gradient = -log_ratio.mul_(p).sum(), log_q.exp_().sub_(p)
        loss = (1 - weight) * heat**2 * kl
        if (1 - weight) * heat != 1:
            gradient.mul_((1 - weight) * heat)
        if weight:
            plain, rows = logits.log_softmax(-1, dtype=precision), torch.arange(len(labels), device=labels.device)
            loss = loss - weight * plain[rows, labels].sum()
            gradient.add_(plain.exp_(), alpha=weight)[rows, labels] -= weight
        return loss, kl, gradient


class _Precomputed(torch.autograd.Function):
    """A value whose gradients in some tensors are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)


def chunked_loss(
    divergence: Divergence,
    head: Head,
    parameters: Sequence[Tensor],
    hidden: Tensor,
    teacher_head: Head,
    teacher_hidden: Tensor,
    labels: Tensor,
) -> tuple[Tensor, Tensor]:
    """The loss and the KL, summed over `hidden` [N, C]. `parameters` are those of `head` that are trained.

    Each chunk's gradient is taken at once, so no logits are kept for the backward pass and none are made twice.
    """
    learning = torch.is_grad_enabled() and (hidden.requires_grad or len(parameters) > 0)
    with torch.no_grad():
        vocab_size = teacher_head(teacher_hidden[:0]).shape[-1]
    size = max(LOGITS_AT_ONCE.get(hidden.device.type, LOGITS_AT_ONCE["cpu"]) // vocab_size, 1)
    totals = widened(hidden.new_zeros(2))
    gradients = [widened(torch.zeros_like(x)) for x in (hidden, *parameters)] if learning else []
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        own = hidden[rows].detach().requires_grad_(learning)
        logits = head(own)
        with torch.no_grad():
            loss, kl, gradient = divergence.terms(logits, teacher_head(teacher_hidden[rows]), labels[rows])
            totals += torch.stack([loss, kl])
        if learning:
            parts = torch.autograd.grad(logits, [own, *parameters], gradient.to(logits.dtype))
            for total, part in zip([gradients[0][rows], *gradients[1:]], parts, strict=True):
                total += part
            del parts, part
        del logits, gradient
    loss = _Precomputed.apply(totals[0], gradients, hidden, *parameters) if learning else totals[0]
    return loss, totals[1]
