"""One Triton kernel for all that a GDN layer does to a single token between its projections."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # A series for log(1 + small), where the sum would lose a slow head's digits.
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _convolve(new: tl.tensor, history: tl.tensor, taps: tl.tensor, used: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """SiLU of the filtered channels. `new` is shifted into their `history`."""
    tap = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    inside = used[:, None] & (tap < WIDTH)
    older = tl.load(history[:, None] + tap + 1, inside & (tap < WIDTH - 1), 0.0)
    recent = tl.where(tap == WIDTH - 1, tl.load(new, used, 0.0)[:, None], older)
    tl.debug_barrier()  # no thread may shift an entry that another has yet to read
    tl.store(history[:, None] + tap, recent, inside)
    y = tl.sum(recent.to(tl.float32) * tl.load(taps[:, None] + tap, inside, 0.0).to(tl.float32), 1)
    return y * tl.sigmoid(y)


@triton.jit
def _step(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Gate: tl.tensor, A: tl.tensor, B: tl.tensor,
    Taps: tl.tensor, A_log: tl.tensor, Dt_bias: tl.tensor, Gain: tl.tensor,
    History: tl.tensor, State: tl.tensor, Output: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row, head = program // HEADS, program % HEADS
    i = tl.arange(0, triton.next_power_of_2(SIZE))
    used, own = i < SIZE, program * SIZE + i
    cells, inside = State + own[:, None] * SIZE + i[None, :], used[:, None] & used[None, :]
    state = tl.load(cells, inside, 0.0)

    part = HEADS * SIZE * WIDTH
    taps, history = Taps + (head * SIZE + i) * WIDTH, History + row * 3 * part + (head * SIZE + i) * WIDTH
    q = _convolve(Q + own, history, taps, used, WIDTH)
    k = _convolve(K + own, history + part, taps + part, used, WIDTH)
    v = _convolve(V + own, history + 2 * part, taps + 2 * part, used, WIDTH)
    q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * SIZE)
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)

    a = tl.load(A + program).to(tl.float32) + tl.load(Dt_bias + head).to(tl.float32)
    state *= tl.exp(-tl.exp(tl.load(A_log + head).to(tl.float32)) * softplus(a))
    written = tl.sigmoid(tl.load(B + program).to(tl.float32)) * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * written[None, :]
    tl.store(cells, state, inside)

    read, gate = tl.sum(state * q[:, None], 0), tl.load(Gate + own, used, 0.0).to(tl.float32)
    read *= tl.rsqrt(tl.sum(read * read) / SIZE + eps) * tl.load(Gain + i, used, 0.0).to(tl.float32)
    tl.store(Output + own, read * gate * tl.sigmoid(gate), used)


def gated_delta_step(
    projections: list[Tensor], parameters: list[Tensor], history: Tensor, state: Tensor, eps: float
) -> Tensor:
    """The gated read [B, 1, H * D]. `history` [B, 3 * H * D, W] and `state` [B, H, D, D] advance in place.

    Args:
        projections: The token's q, k, v and output gate, each [B, 1, H * D], then its a and b, [B, 1, H].
        parameters: The convolution's weight, `A_log`, `dt_bias` and the norm's weight.
    """
    batch, heads, size, _ = state.shape
    inputs = [x.contiguous() for x in (*projections, *parameters)]
    output = torch.empty_like(inputs[0])
    shape = heads, size, history.shape[-1]
    with torch.cuda.device_of(state):
        _step[(batch * heads,)](*inputs, history, state, output, eps, *shape, num_warps=8 if size > 64 else 4)
    return output
