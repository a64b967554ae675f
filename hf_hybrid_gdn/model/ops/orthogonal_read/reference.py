"""The orthogonalised read of a matrix memory (Tambde, 2026), which GDN and mLSTM share.

    S_t = exp(g_t) S_{t-1} + k_t w_t^T        o_t = NS(S_t)^T q_t

For GDN, w is the correction that the delta rule writes. NS(S) is only read: the state never holds it.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...options import check_choice
from ..backends import triton_runs
from ..chunks import decays

STEPS, SMALLEST_NORM = 5, 1e-6
FORMS = ("auto", "triton", "pytorch", "reference")
LARGEST_FUSED_HEAD = 64
_ENTRIES_AT_ONCE = {"cuda": 2**25, "cpu": 2**20}


def newton_schulz(state: Tensor) -> Tensor:
    """Push the singular values of each matrix in `state` [..., D, E] towards 1. Zero stays zero."""
    x = state * state.square().sum((-2, -1), keepdim=True).clamp_min(SMALLEST_NORM**2).rsqrt()
    x = x.reshape(-1, *state.shape[-2:])
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(STEPS):
            x = torch.baddbmm(x, x @ x.mT, x, beta=1.5, alpha=-0.5)
    return x.view(state.shape)


def _token_loop(state: Tensor, q: Tensor, k: Tensor, w: Tensor, g: Tensor) -> Tensor:
    states = []
    for t in range(q.shape[1]):
        state = g[:, t, :, None].exp() * state + k[:, t, :, None] * w[:, t, None]
        states.append(state)
    return (q[:, :, None] @ newton_schulz(torch.stack(states, 1)))[:, :, 0]


def _all_positions(state: Tensor, q: Tensor, k: Tensor, w: Tensor, g: Tensor) -> Tensor:
    between, from_start, _ = decays(g)
    keys = (between.tril()[:, :, None] * k.mT[:, None]).flatten(1, 2)
    states = (keys @ w).unflatten(1, (q.shape[1], -1)).addcmul(from_start[..., None], state[:, None])
    return (q[:, :, None] @ newton_schulz(states))[:, :, 0]


@torch.compiler.disable
def orthogonal_read(state: Tensor, q: Tensor, k: Tensor, w: Tensor, g: Tensor, form: str = "auto") -> Tensor:
    """The reads [N, C, D] in N short, independent chunks. All inputs are fp32 or fp64, and all get gradients.

    Args:
        state: [N, D, D], before each chunk.
        q, k, w: [N, C, D].
        g: [N, C, 1], the log of each token's decay.
        form: "reference" is the loop above, under plain autograd. "pytorch" takes a few chunks at a time and
            recomputes them for the backward pass. "triton" keeps the matrices on the chip, and rounds products as
            TF32 does. "auto" is "triton" where that can run, and otherwise "pytorch".

    Example:
        >>> q, k, w = torch.randn(3, 2, 16, 8)
        >>> orthogonal_read(torch.zeros(2, 8, 8), q, k, w, g=torch.full((2, 16, 1), -0.1)).shape
        torch.Size([2, 16, 8])
    """
    check_choice("form of the orthogonal read", form, FORMS)
    fits = q.is_cuda and q.dtype == torch.float32 and max(q.shape[1:]) <= LARGEST_FUSED_HEAD
    if form in ("auto", "triton") and fits and triton_runs():
        from .kernels import FusedRead

        return FusedRead.apply(state, q, k, w, g)
    if form == "triton":
        raise ValueError(
            f"The fused read needs Triton, a CUDA device, fp32, and heads and chunks of at most {LARGEST_FUSED_HEAD}. "
            "Use form='auto'."
        )
    with torch.autocast(q.device.type, enabled=False):
        if form == "reference":
            return _token_loop(state, q, k, w, g)
        size = max(_ENTRIES_AT_ONCE.get(q.device.type, 2**20) // (q.shape[1] * state[0].numel()), 1)
        parts = zip(*(x.split(size) for x in (state, q, k, w, g)), strict=True)
        return torch.cat([checkpoint(_all_positions, *x, use_reentrant=False, preserve_rng_state=False) for x in parts])


def faded(plain: Tensor, orthogonal: Tensor, share: float) -> Tensor:
    """A read that moves evenly from `plain` to `orthogonal` in both direction and size, which differ greatly."""
    first, second = (x.square().mean(-1, keepdim=True).add(1e-20).sqrt() for x in (plain, orthogonal))
    return torch.lerp(plain / first, orthogonal / second, share) * first ** (1 - share) * second**share
