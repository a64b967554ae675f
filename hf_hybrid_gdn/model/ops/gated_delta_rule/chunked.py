"""The gated delta rule in PyTorch, a chunk of tokens at a time. The arguments are those of `reference`."""

from typing import cast

import torch
from torch import Tensor

from ..chunks import CHUNK, decays, from_chunks, to_chunks
from ..orthogonal_read.reference import faded, orthogonal_read
from .reference import unit_length

# A CPU takes a long sequence in parts with about this many numbers in q, whose temporaries stay in its caches.
_CPU_PART = 300_000


def chunk_updates(
    k: Tensor, v: Tensor, beta: Tensor, between: Tensor, from_start: Tensor, to_end: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(u, w, carry, add) for chunks [N, C, ...] with unit keys and these `decays`.

    If S is the state before a chunk, its tokens write u - w S, and the state after it is carry S + add.
    """
    overlap = (k * beta) @ k.mT * between
    identity = torch.eye(k.shape[1], dtype=k.dtype, device=k.device).expand_as(overlap)
    solver = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True) * beta.mT
    u, w = solver @ v, solver @ (k * from_start)

    keys_at_end = (k * to_end).mT
    kept = from_start[:, -1:] * torch.eye(k.shape[2], dtype=k.dtype, device=k.device)
    return u, w, torch.baddbmm(kept, keys_at_end, w, alpha=-1), keys_at_end @ u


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
        u, w, carry, add = chunk_updates(k, v, beta, between, from_start, to_end)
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
