"""The gated delta rule in plain PyTorch: a token loop that specifies it, and a chunked form.

    S' = exp(g_t) S_{t-1}        S_t = S' + beta_t k_t (v_t - S'^T k_t)^T        o_t = S_t^T q_t / sqrt(D)

Both take `q`, `k`, `v` as [B, T, H, D], `g` (the log of the decay) and `beta` as [B, T, H], and an optional
state [B, H, D, D]. They scale `q` and `k` to unit length, compute in at least fp32, and return the output
[B, T, H, D] in the dtype of `v` with the final state.

`orthogonal` is the share, from 0 to 1, of the read that goes through Newton-Schulz. It never changes the state.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .chunks import CHUNK, decays, from_chunks, to_chunks
from .orthogonal import faded, newton_schulz, orthogonal_read

# A CPU takes a long sequence in parts with about this many numbers in q, whose temporaries stay in its caches.
_CPU_PART = 300_000


def widened(x: Tensor) -> Tensor:
    """`x` in fp32, or left in fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit_length(x: Tensor, length: float = 1.0) -> Tensor:
    """Scale to `length`, with the epsilon that fla's kernels and Qwen3.5 use."""
    width = x.shape[-1]
    return F.rms_norm(x, (width,), x.new_full((width,), length * width**-0.5), 1e-6 / width)


def reference_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None, orthogonal: float = 0.0
) -> tuple[Tensor, Tensor]:
    """One token at a time."""
    dtype = v.dtype
    q, k, v, g, beta = map(widened, (q, k, v, g, beta))
    q, k = unit_length(q, q.shape[-1] ** -0.5), unit_length(k)
    if state is None:
        state = v.new_zeros(k.shape[0], *k.shape[2:], v.shape[-1])
    outputs = []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - (state * key).sum(-2)
        state = state + key * (beta[:, t, :, None] * error)[:, :, None]
        read = (state * q[:, t, :, :, None]).sum(-2)
        if orthogonal:
            turned = (newton_schulz(state) * q[:, t, :, :, None]).sum(-2)
            read = turned if orthogonal == 1 else faded(read, turned, orthogonal)
        outputs.append(read)
    return torch.stack(outputs, 1).to(dtype), state


def chunked_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    orthogonal: float = 0.0,
    form: str = "pytorch",
) -> tuple[Tensor, Tensor]:
    """All chunks at once, apart from one matrix product per chunk that carries the state forward.

    `form` is that of `orthogonal_read`.
    """
    (batch, length, heads, width), like = k.shape, v
    size, part = min(CHUNK, length), CHUNK * max(_CPU_PART // (CHUNK * batch * heads * width), 2)
    if q.device.type == "cpu" and length > part:
        outputs = []
        for q_, k_, v_, g_, beta_ in zip(*(x.split(part, 1) for x in (q, k, v, g, beta)), strict=True):
            output, state = chunked_gated_delta_rule(q_, k_, v_, g_, beta_, state, orthogonal, form)
            outputs.append(output)
        return torch.cat(outputs, 1), cast(Tensor, state)
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = (to_chunks(x, size) for x in (q, k, v, g[..., None], beta[..., None]))
        q, k = unit_length(q, width**-0.5), unit_length(k)
        between, from_start, to_end = decays(g)

        # A token writes u - w S, where S is the state at the start of its chunk.
        overlap = (k * beta) @ k.mT * between
        identity = torch.eye(size, dtype=g.dtype, device=g.device).expand_as(overlap)
        solver = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True) * beta.mT
        u, w = solver @ v, solver @ (k * from_start)

        keys_at_end = (k * to_end).mT
        kept = from_start[:, -1:] * torch.eye(width, dtype=g.dtype, device=g.device)
        carry, add = torch.baddbmm(kept, keys_at_end, w, alpha=-1), keys_at_end @ u
        states = [v.new_zeros(batch * heads, width, v.shape[-1]) if state is None else state.flatten(0, 1)]
        for chunk_carry, chunk_add in zip(carry.split(batch * heads), add.split(batch * heads), strict=True):
            states.append(torch.baddbmm(chunk_add, chunk_carry, states[-1]))
        starts = torch.cat(states[:-1])

        written = torch.baddbmm(u, w, starts, alpha=-1)
        if orthogonal < 1:
            output = torch.baddbmm((q * from_start) @ starts, (q @ k.mT * between).tril(), written)
        if orthogonal:
            turned = orthogonal_read(starts, q, k, written, g, form)
            output = turned if orthogonal == 1 else faded(output, turned, orthogonal)
    return from_chunks(output, like), states[-1].unflatten(0, (batch, heads))
