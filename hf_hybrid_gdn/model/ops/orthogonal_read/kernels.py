"""The orthogonalised read in Triton: one program walks one chunk, and no position's matrix leaves the chip.

Once normalised, every matrix has entries of at most about 1, so products take fp16 operands and sum in fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backends import sharing_a_core
from ..chunks import decays

# On y = x / sqrt(2), a Newton-Schulz step is -(y y^T - 1.5 I) y, which scales nothing between its products.
# The steps leave the minus out, so five of them give the read times -1 / sqrt(2).
_TO_READ = tl.constexpr(-(2**0.5))
_FORWARD_LAUNCH = {"num_stages": 1, **sharing_a_core(programs=4, warps=4)}


@triton.jit
def _factor(y: tl.tensor) -> tl.tensor:
    i = tl.arange(0, y.shape[0])
    return tl.dot(y, tl.trans(y)).to(tl.float16) - tl.where(i[:, None] == i[None, :], 1.5, 0.0).to(tl.float16)


@triton.jit
def _step(y: tl.tensor) -> tl.tensor:
    # A product's right side must be in shared memory. With the factor on the left, only y goes there.
    return tl.dot(_factor(y), y)


@triton.jit
def _step_back(y: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """The gradient in `y`, from that in `_step(y)`."""
    gradient = gradient.to(tl.float16)
    in_factor = tl.dot(gradient, tl.trans(y)).to(tl.float16)
    return tl.dot(in_factor + tl.trans(in_factor), y, tl.dot(_factor(y), gradient))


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
        y = state * tl.rsqrt(2 * tl.maximum(tl.sum(state * state), 1e-12))
        for _ in tl.static_range(5):
            y = _step(y.to(tl.float16))
        tl.store(Output + own, tl.sum(y * q[None, :], 1) * _TO_READ, used)


@triton.jit
def _backward(
    State: tl.tensor, Q: tl.tensor, K: tl.tensor, W: tl.tensor, G: tl.tensor, Between: tl.tensor,
    From_start: tl.tensor, DOutput: tl.tensor, Scale: tl.tensor,
    DState: tl.tensor, DQ: tl.tensor, DK: tl.tensor, DW: tl.tensor, DG: tl.tensor, length: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """`Q` and `DOutput`, the gradient in the reads, come divided by their largest entries, whose product is `Scale`."""
    chunk, i, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, CHUNK)
    used, first = i < SIZE, chunk * length
    cells, inside = chunk * SIZE * SIZE + (i[:, None] * SIZE + i[None, :]), used[:, None] & used[None, :]
    keys = tl.load(K + first * SIZE + (j[None, :] * SIZE + i[:, None]), used[:, None] & (j < length)[None, :], 0.0)
    writes = tl.load(W + first * SIZE + (j[:, None] * SIZE + i[None, :]), (j < length)[:, None] & used[None, :], 0.0)
    carried = tl.zeros((BLOCK, BLOCK), tl.float32)
    for back in tl.range(length, disable_licm=True):  # hoisted addresses would overflow the registers
        t = length - 1 - back
        token = first + t
        own = token * SIZE + i
        # A decay cannot be undone, so each state is built anew from the chunk's start.
        state = tl.dot(keys * tl.load(Between + token * length + j, j <= t, 0.0)[None, :], writes)
        state += tl.load(From_start + token) * tl.load(State + cells, inside, 0.0)
        tl.store(DG + token + 1, tl.sum(carried * state), back > 0)

        squares = tl.sum(state * state)
        shrink = tl.rsqrt(2 * tl.maximum(squares, 1e-12))
        y0 = (state * shrink).to(tl.float16)
        y1 = _step(y0).to(tl.float16)
        y2 = _step(y1).to(tl.float16)
        y3 = _step(y2).to(tl.float16)
        y4 = _step(y3).to(tl.float16)
        q, d_output = tl.load(Q + own, used, 0.0), tl.load(DOutput + own, used, 0.0)
        tl.store(DQ + own, tl.sum(_step(y4) * d_output[None, :], 1) * _TO_READ, used)

        gradient = _step_back(y3, _step_back(y4, q[:, None] * d_output[None, :]))
        gradient = _step_back(y0, _step_back(y1, _step_back(y2, gradient)))
        # Normalising takes out the gradient's part along y0, whose squares sum to a half.
        along = tl.where(squares > 1e-12, 2 * tl.sum(gradient * y0), 0.0)
        carried += (gradient - along * y0) * (shrink * tl.load(Scale + token) * _TO_READ)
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
            _forward[(chunks,)](*inputs, output, length, size, _block(size), **_FORWARD_LAUNCH)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        state, q, k, w, g = inputs = ctx.saved_tensors
        (chunks, length, size), gradients = q.shape, [torch.empty_like(x) for x in inputs]
        between, from_start, _ = decays(g)
        q_scale, d_output_scale = (x.abs().amax(-1, keepdim=True).clamp_min(1e-30) for x in (q, d_output))
        given = state, q / q_scale, k, w, g, between, from_start, d_output / d_output_scale, q_scale * d_output_scale
        with torch.cuda.device_of(q):
            _backward[(chunks,)](
                *(x.contiguous() for x in given), *gradients, length, size, _block(size), _block(length), num_stages=1
            )
        gradients[1] *= d_output_scale
        return tuple(gradients)
