"""The orthogonalised read in Triton: one program walks one chunk, and no position's matrix leaves the chip.

Once normalised, every matrix has entries of at most about 1, so products take fp16 operands and sum in fp32.
"""

from typing import Any

import torch
from torch import Tensor

from .chunks import decays

try:  # remote code may not import an optional package outside `try`
    import triton
    import triton.language as tl
except ImportError:
    raise


@triton.jit
def _factor(x: tl.tensor) -> tl.tensor:
    """One Newton-Schulz step is x times this."""
    i = tl.arange(0, x.shape[1])
    return (tl.where(i[:, None] == i[None, :], 1.5, 0.0) - 0.5 * tl.dot(tl.trans(x), x)).to(tl.float16)


@triton.jit
def _step(x: tl.tensor) -> tl.tensor:
    return tl.dot(x, _factor(x)).to(tl.float16)


@triton.jit
def _step_back(x: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """The gradient in `x`, from that in `_step(x)`."""
    gradient = gradient.to(tl.float16)
    # Written without x^T, whose five copies would overflow the registers.
    half = (-0.5 * tl.dot(tl.trans(gradient), x)).to(tl.float16)
    return tl.dot(x, tl.trans(half), tl.dot(x, half, tl.dot(gradient, _factor(x))))


@triton.jit
def _forward(
    State: tl.tensor, Q: tl.tensor, K: tl.tensor, W: tl.tensor, G: tl.tensor, Output: tl.tensor, length: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    chunk, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    used = i < SIZE
    # Held transposed, so that the read sums along rows, which stay within a warp.
    state = tl.load(State + (chunk * SIZE + i[None, :]) * SIZE + i[:, None], used[:, None] & used[None, :], 0.0)
    for t in range(length):
        token = chunk * length + t
        own = token * SIZE + i
        q, k, w = tl.load(Q + own, used, 0.0), tl.load(K + own, used, 0.0), tl.load(W + own, used, 0.0)
        state = tl.exp(tl.load(G + token)) * state + w[:, None] * k[None, :]
        x = (state * tl.rsqrt(tl.maximum(tl.sum(state * state), 1e-12))).to(tl.float16)
        x = _step(_step(_step(_step(x))))
        tl.store(Output + own, tl.sum(tl.dot(x, _factor(x)) * q[None, :], 1), used)


@triton.jit
def _backward(
    State: tl.tensor, Q: tl.tensor, K: tl.tensor, W: tl.tensor, G: tl.tensor, Between: tl.tensor,
    From_start: tl.tensor, Pull: tl.tensor, Scale: tl.tensor,
    DState: tl.tensor, DQ: tl.tensor, DK: tl.tensor, DW: tl.tensor, DG: tl.tensor, length: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """`Q` and `Pull`, the gradient in the reads, come divided by their largest entries, whose product is `Scale`."""
    chunk, i, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, CHUNK)
    used, first = i < SIZE, chunk * length
    cells, inside = chunk * SIZE * SIZE + (i[:, None] * SIZE + i[None, :]), used[:, None] & used[None, :]
    carried = tl.zeros((BLOCK, BLOCK), tl.float32)
    for back in tl.range(length, disable_licm=True):  # hoisted addresses would overflow them too
        t = length - 1 - back
        token = first + t
        own = token * SIZE + i
        # A decay cannot be undone, so each state is built anew from the chunk's start.
        keys = tl.load(K + first * SIZE + (j[None, :] * SIZE + i[:, None]), used[:, None] & (j <= t)[None, :], 0.0)
        writes = tl.load(W + first * SIZE + (j[:, None] * SIZE + i[None, :]), (j <= t)[:, None] & used[None, :], 0.0)
        state = tl.dot(keys * tl.load(Between + token * length + j, j <= t, 0.0)[None, :], writes)
        state += tl.load(From_start + token) * tl.load(State + cells, inside, 0.0)
        tl.store(DG + token + 1, tl.sum(carried * state), back > 0)

        squares = tl.sum(state * state)
        shrink = tl.rsqrt(tl.maximum(squares, 1e-12))
        x0 = (state * shrink).to(tl.float16)
        x1 = _step(x0)
        x2 = _step(x1)
        x3 = _step(x2)
        x4 = _step(x3)
        q, pull = tl.load(Q + own, used, 0.0), tl.load(Pull + own, used, 0.0)
        tl.store(DQ + own, tl.sum(tl.dot(x4, _factor(x4)) * pull[None, :], 1), used)

        gradient = _step_back(x3, _step_back(x4, q[:, None] * pull[None, :]))
        gradient = _step_back(x0, _step_back(x1, _step_back(x2, gradient)))
        along = tl.where(squares > 1e-12, tl.sum(gradient * x0), 0.0)
        carried += (gradient - along * x0) * (shrink * tl.load(Scale + token))
        tl.store(DK + own, tl.sum(carried * tl.load(W + own, used, 0.0)[None, :], 1), used)
        tl.store(DW + own, tl.sum(carried * tl.load(K + own, used, 0.0)[:, None], 0), used)
        carried *= tl.exp(tl.load(G + token))
    tl.store(DState + cells, carried, inside)
    tl.store(DG + first, tl.sum(carried * tl.load(State + cells, inside, 0.0)))


def _block(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


class FusedRead(torch.autograd.Function):
    """`orthogonal_read`, on (state, q, k, w, g)."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, q: Tensor, k: Tensor, w: Tensor, g: Tensor) -> Tensor:
        inputs = [x.contiguous() for x in (state, q, k, w, g)]
        ctx.save_for_backward(*inputs)
        (chunks, length, size), output = q.shape, torch.empty_like(inputs[1])
        with torch.cuda.device_of(q):
            _forward[(chunks,)](*inputs, output, length, size, _block(size), num_stages=2)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        state, q, k, w, g = inputs = ctx.saved_tensors
        (chunks, length, size), gradients = q.shape, [torch.empty_like(x) for x in inputs]
        between, from_start, _ = decays(g)
        q_scale, pull_scale = (x.abs().amax(-1, keepdim=True).clamp_min(1e-30) for x in (q, pull))
        given = state, q / q_scale, k, w, g, between, from_start, pull / pull_scale, q_scale * pull_scale
        with torch.cuda.device_of(q):
            _backward[(chunks,)](
                *(x.contiguous() for x in given), *gradients, length, size, _block(size), _block(length), num_stages=1
            )
        gradients[1] *= pull_scale
        return tuple(gradients)
