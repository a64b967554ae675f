"""A Triton kernel for the forward KL and its gradient, which makes no fp32 copy of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _log_sum_exp(Logits: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    peak, mass = -1e30, 0.0
    for start in range(0, SIZE, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(Logits + i, i < SIZE, float("-inf")).to(tl.float32) * scale
        higher = tl.maximum(peak, tl.max(x))
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    return peak + tl.log(mass)


@triton.jit
def _forward_kl(
    Own: tl.tensor, Teachers: tl.tensor, Each: tl.tensor, Gradient: tl.tensor, scale: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own, teachers = Own + row * SIZE, Teachers + row * SIZE
    own_norm, teachers_norm = _log_sum_exp(own, scale, SIZE, BLOCK), _log_sum_exp(teachers, scale, SIZE, BLOCK)
    terms = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        i = start + tl.arange(0, BLOCK)
        log_q = tl.load(own + i, i < SIZE, 0.0).to(tl.float32) * scale - own_norm
        log_p = tl.load(teachers + i, i < SIZE, 0.0).to(tl.float32) * scale - teachers_norm
        p = tl.exp(log_p)
        terms += tl.where(i < SIZE, p * (log_p - log_q), 0.0)
        tl.store(Gradient + row * SIZE + i, (tl.exp(log_q) - p) / scale, i < SIZE)
    tl.store(Each + row, tl.sum(terms))


def forward_kl(logits: Tensor, teacher_logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The summed KL of `logits` [N, V] at a temperature T, and the gradient of T^2 KL in the logits' precision."""
    logits, teacher_logits = logits.contiguous(), teacher_logits.contiguous()
    each, gradient = logits.new_empty(len(logits), dtype=torch.float32), torch.empty_like(logits)
    with torch.cuda.device_of(logits):
        _forward_kl[(len(logits),)](
            logits, teacher_logits, each, gradient, 1 / temperature, logits.shape[1], _BLOCK, num_warps=8
        )
    return each.sum(), gradient
