"""The loss on the logits, computed from hidden states a few positions at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..model.ops.backends import triton_runs
from ..model.ops.precision import upcast

LOGITS_AT_ONCE = {"cuda": 2**27, "cpu": 2**25}
Head = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Divergence:
    """(1 - w) T^2 KL + w cross-entropy, where T is the `temperature` and w the `cross_entropy_weight`."""

    reverse: bool = False
    temperature: float = 1.0
    cross_entropy_weight: float = 0.0

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        precision = upcast(logits[:0]).dtype
        softened = logits if self.temperature == 1 else logits.to(precision) / self.temperature
        return softened.log_softmax(-1, dtype=precision)

    def terms(self, logits: Tensor, teacher_logits: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss and KL of `logits` [N, V], and the loss's gradient in them."""
        heat, weight = self.temperature, self.cross_entropy_weight
        if logits.is_cuda and logits.dtype != torch.float64 and not (self.reverse or weight) and triton_runs():
            from .kl_kernel import forward_kl

            kl, gradient = forward_kl(logits, teacher_logits, heat)
            return heat**2 * kl, kl, gradient
        log_q = self._log_probabilities(logits)
        log_p = self._log_probabilities(teacher_logits)
        log_ratio = log_q - log_p
        if self.reverse:
            q = log_q.exp_()
            each = (q * log_ratio).sum(-1)
            kl = each.sum()
            gradient = log_ratio.sub_(each[:, None]).mul_(q)
        else:
            p = log_p.exp_()
            kl = -log_ratio.mul_(p).sum()
            gradient = log_q.exp_().sub_(p)
        loss = (1 - weight) * heat**2 * kl
        if (1 - weight) * heat != 1:
            gradient.mul_((1 - weight) * heat)
        if weight:
            assert labels is not None
            log_probabilities = logits.log_softmax(-1, dtype=gradient.dtype)
            rows = torch.arange(len(labels), device=labels.device)
            loss = loss - weight * log_probabilities[rows, labels].sum()
            gradient.add_(log_probabilities.exp_(), alpha=weight)[rows, labels] -= weight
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


def logit_chunks(head: Head, hidden_states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few rows of `hidden_states` [N, C] at a time, with their logits, which carry no gradient."""
    with torch.no_grad():
        vocab_size = head(hidden_states[:0]).shape[-1]
    size = max(LOGITS_AT_ONCE.get(hidden_states.device.type, LOGITS_AT_ONCE["cpu"]) // vocab_size, 1)
    for start in range(0, len(hidden_states), size):
        rows = slice(start, start + size)
        with torch.no_grad():
            logits = head(hidden_states[rows])
        yield rows, logits


def chunked_loss(
    divergence: Divergence,
    head: Head,
    parameters: Sequence[Tensor],
    hidden: Tensor,
    teacher_head: Head,
    teacher_hidden: Tensor,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss and the KL, summed over `hidden` [N, C]. `parameters` are those of `head` that are trained.

    Each chunk's gradient is taken at once, so no logits are kept for the backward pass and none are made twice.
    """
    learning = torch.is_grad_enabled() and (hidden.requires_grad or len(parameters) > 0)
    totals = upcast(hidden.new_zeros(2))
    gradients = [upcast(torch.zeros_like(x)) for x in (hidden, *parameters)] if learning else []
    for rows, teacher_logits in logit_chunks(teacher_head, teacher_hidden):
        own = hidden[rows].detach().requires_grad_(learning)
        logits = head(own)
        with torch.no_grad():
            loss, kl, gradient = divergence.terms(logits, teacher_logits, None if labels is None else labels[rows])
            totals += torch.stack([loss, kl])
        if learning:
            parts = torch.autograd.grad(logits, [own, *parameters], gradient.to(logits.dtype))
            for total, part in zip([gradients[0][rows], *gradients[1:]], parts, strict=True):
                total += part
            del parts, part
        del logits, teacher_logits, gradient
    loss = _Precomputed.apply(totals[0], gradients, hidden, *parameters) if learning else totals[0]
    return loss, totals[1]


def mean_kl(head: Head, hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
    """KL(teacher || student) per token, from hidden states [B, T, C] and the frozen `head` that the two share."""
    loss, _ = chunked_loss(Divergence(), head, [], hidden.flatten(0, 1), head, teacher_hidden.flatten(0, 1))
    return loss / hidden[..., 0].numel()


@torch.no_grad()
def mean_kl_of_each(head: Head, variants: Sequence[Tensor], teacher_hidden: Tensor) -> Tensor:
    """`mean_kl` for several students, without gradients. The teacher's logits are made once."""
    totals = upcast(teacher_hidden.new_zeros(len(variants)))
    for rows, teacher_logits in logit_chunks(head, teacher_hidden.flatten(0, 1)):
        for total, hidden in zip(totals, variants, strict=True):
            total += Divergence().terms(head(hidden.flatten(0, 1)[rows]), teacher_logits, None)[1]
    return totals / teacher_hidden[..., 0].numel()
