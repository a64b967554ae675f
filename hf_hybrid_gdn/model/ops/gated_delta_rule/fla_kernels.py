"""flash-linear-attention's Triton kernels, behind the signature of `reference`."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from ..backends import triton_runs


@functools.cache
def _fla_ops() -> ModuleType | None:
    """fla's kernels, or None. `import fla` alone proves nothing: it succeeds without Triton."""
    try:
        import fla.ops.gated_delta_rule as ops
    except ImportError:
        return None
    return ops


def has_fla() -> bool:
    """Whether fla's kernels can run."""
    return triton_runs() and _fla_ops() is not None


@functools.cache
def fla_refuses_backward() -> bool:
    try:
        from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_4_0, TRITON_ABOVE_3_7_1
    except ImportError:  # a release that has dropped these flags no longer checks them
        return False
    return IS_NVIDIA_HOPPER and TRITON_ABOVE_3_4_0 and not TRITON_ABOVE_3_7_1


def requires_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def fla_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The recurrent kernel for a decoding step, and the chunked one otherwise."""
    ops = _fla_ops()
    assert ops is not None
    decoding = q.shape[1] == 1 and not requires_grad(q, k, v, g, beta, state)
    kernel = ops.fused_recurrent_gated_delta_rule if decoding else ops.chunk_gated_delta_rule
    # The kernels subtract running sums of g, which a huge term would swamp. exp(-30) is already nothing.
    g = g.float().clamp_min(-30.0)
    return kernel(
        q, k, v, g=g, beta=beta.float(), initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def fla_by_head(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The same with each head as a row of the batch, since fla tunes its kernels anew for each count of heads."""
    batch = len(q)
    q, k, v, g, beta = (x.transpose(1, 2).flatten(0, 1)[:, :, None] for x in (q, k, v, g, beta))
    output, final = fla_gated_delta_rule(q, k, v, g, beta, None if state is None else state.flatten(0, 1)[:, None])
    return output[:, :, 0].unflatten(0, (batch, -1)).transpose(1, 2), final[:, 0].unflatten(0, (batch, -1))


def fla_convolution(x: Tensor, weight: Tensor, past: Tensor | None, boundaries: Tensor | None) -> Tensor:
    """SiLU of `x` [B, T, C] filtered by `weight` [C, 1, W], after `past` [B, C, W] or within documents."""
    try:
        from fla.modules.causal_conv1d import causal_conv1d
    except ImportError as error:
        raise ImportError("This flash-linear-attention is too old. Install version 0.6.2 or later.") from error
    rows = x if boundaries is None else x.flatten(0, 1)[None]
    return causal_conv1d(rows, weight[:, 0], initial_state=past, activation="silu", cu_seqlens=boundaries)[0].view_as(x)
