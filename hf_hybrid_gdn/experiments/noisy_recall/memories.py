"""The two matrix memories, with one signature.

Each takes `q`, `k`, `v` as [B, T, H, D], the input and forget gates `i`, `f` as [B, T, H] before any activation,
and `form`, which is None for the plain read or else that of `orthogonal_read`. Each returns [B, T, H, D].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.ops.chunks import CHUNK, decays, from_chunks, to_chunks
from ...model.ops.gated_delta_rule.chunked import chunked_gated_delta_rule
from ...model.ops.orthogonal_read.reference import orthogonal_read


@torch.compiler.disable  # PyTorch 2.11 fails to compile these long scans for CUDA
def stabilised_gates(i: Tensor, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """log a, b and m of mLSTM, where m_t = max(logsigmoid(f_t) + m_{t-1}, i_t) and m_0 = 0."""
    total = F.logsigmoid(f).mT.cumsum(2)
    excess = i.mT - total
    lead = excess.cummax(2).values.clamp_min(0)  # m less the running total
    return -F.pad(lead, (1, 0)).diff().mT, (excess - lead).exp().mT, (total + lead).mT


def mlstm(q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor, form: str | None = None) -> Tensor:
    """Beck et al.'s mLSTM (2024), a chunk at a time."""
    (batch, length, heads, width), like = q.shape, v
    gates = (x[..., None] for x in stabilised_gates(i, f))
    q, k, v, g, b, m = (to_chunks(x, min(CHUNK, length)) for x in (q, k * width**-0.5, v, *gates))
    between, from_start, to_end = decays(g)

    # The normaliser n rides along as a last column of the memory C.
    w, keys = v * b, k * to_end
    added = torch.cat([keys.mT @ w, (keys * b).sum(1)[..., None]], 2).split(batch * heads)
    states = [torch.zeros_like(added[0])]
    for kept, add in zip(from_start[:, -1:].split(batch * heads)[:-1], added, strict=False):
        states.append(add.addcmul(kept, states[-1]))
    memory, normaliser = torch.cat(states).split([width, 1], 2)

    scores, early = (q @ k.mT * between).tril(), q * from_start
    size = (scores * b.mT).sum(2, keepdim=True) + (early * normaliser.mT).sum(2, keepdim=True)
    read = torch.baddbmm(early @ memory, scores, w) if form is None else orthogonal_read(memory, q, k, w, g, form)
    return from_chunks(read / (size.abs().maximum((-m).clamp_max(60).exp()) + 1e-6), like)


def gdn(q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor, form: str | None = None) -> Tensor:
    """The gated delta rule, with the input gate as its beta and the forget gate as its decay."""
    gates = F.logsigmoid(f), i.sigmoid()
    return chunked_gated_delta_rule(q, k, v, *gates, None, float(form is not None), form or "auto")[0]


MEMORIES = {"mlstm": mlstm, "gdn": gdn}
