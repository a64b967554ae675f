"""The gated delta rule as a token loop, which specifies the other forms.

    S' = exp(g_t) S_{t-1}        S_t = S' + beta_t k_t (v_t - S'^T k_t)^T        o_t = S_t^T q_t / sqrt(D)

All take `q`, `k`, `v` as [B, T, H, D], `g` (the log of the decay) and `beta` as [B, T, H], and an optional
state [B, H, D, D]. They scale `q` and `k` to unit length, compute in at least fp32, and return the output
[B, T, H, D] in the dtype of `v` with the final state.

`orthogonal` is the share, from 0 to 1, of the read that goes through Newton-Schulz. It never changes the state.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..orthogonal_read.reference import faded, newton_schulz
from ..precision import upcast


def unit_length(x: Tensor, length: float = 1.0) -> Tensor:
    """Scale to `length`, with the epsilon that fla's kernels and Qwen3.5 use."""
    width = x.shape[-1]
    return F.rms_norm(x, (width,), x.new_full((width,), length * width**-0.5), 1e-6 / width)


def reference_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None, orthogonal: float = 0.0
) -> tuple[Tensor, Tensor]:
    """One token at a time."""
    dtype = v.dtype
    q, k, v, g, beta = map(upcast, (q, k, v, g, beta))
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
