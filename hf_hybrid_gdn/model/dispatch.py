"""Chooses, call by call, which implementation runs the gated delta rule."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from .configuration_hybrid_gdn import BACKENDS, check_choice
from .fused import triton_runs
from .recurrence import chunked_gated_delta_rule, reference_gated_delta_rule

logger = logging.get_logger("transformers.hybrid_gdn")

_BACKWARD_REFUSED = "flash-linear-attention has no correct backward pass on Hopper GPUs with Triton 3.4 to 3.7.0"


@functools.cache
def _fla_ops() -> ModuleType | None:
    """fla's kernels, or None. `import fla` alone proves nothing: it succeeds without Triton."""
    try:
        import fla.ops.gated_delta_rule as ops
    except ImportError:
        return None
    return ops


@functools.cache
def _fla_refuses_backward() -> bool:
    try:
        from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_4_0, TRITON_ABOVE_3_7_1
    except ImportError:  # a release that has dropped these flags no longer checks them
        return False
    return IS_NVIDIA_HOPPER and TRITON_ABOVE_3_4_0 and not TRITON_ABOVE_3_7_1


def fla_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """fla's Triton kernels, with the signature of the functions in `recurrence`."""
    ops = _fla_ops()
    assert ops is not None
    decoding = q.shape[1] == 1 and not _needs_grad(q, k, v, g, beta, state)
    kernel = ops.fused_recurrent_gated_delta_rule if decoding else ops.chunk_gated_delta_rule
    # The kernels subtract running sums of g, which a huge term would swamp. exp(-30) is already nothing.
    g = g.float().clamp_min(-30.0)
    return kernel(
        q, k, v, g=g, beta=beta.float(), initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def _fla_by_head(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The same with each head as a row of the batch, since fla tunes its kernels anew for each count of heads."""
    batch = len(q)
    q, k, v, g, beta = (x.transpose(1, 2).flatten(0, 1)[:, :, None] for x in (q, k, v, g, beta))
    output, final = fla_gated_delta_rule(q, k, v, g, beta, None if state is None else state.flatten(0, 1)[:, None])
    return output[:, :, 0].unflatten(0, (batch, -1)).transpose(1, 2), final[:, 0].unflatten(0, (batch, -1))


def has_fla() -> bool:
    """Whether fla's kernels can run."""
    return triton_runs() and _fla_ops() is not None


def fla_convolution(x: Tensor, weight: Tensor, past: Tensor | None, boundaries: Tensor | None) -> Tensor:
    """SiLU of `x` [B, T, C] filtered by `weight` [C, 1, W], after `past` [B, C, W] or within documents."""
    try:
        from fla.modules.causal_conv1d import causal_conv1d
    except ImportError as error:
        raise ImportError("This flash-linear-attention is too old. Install version 0.6.2 or later.") from error
    rows = x if boundaries is None else x.flatten(0, 1)[None]
    return causal_conv1d(rows, weight[:, 0], initial_state=past, activation="silu", cu_seqlens=boundaries)[0].view_as(x)


IMPLEMENTATIONS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "reference": reference_gated_delta_rule,
    "chunked": chunked_gated_delta_rule,
    "fla": fla_gated_delta_rule,
}


def _needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, length: int, needs_grad: bool) -> str:
    """The name of the implementation for one call. A request that cannot be met is an error."""
    check_choice("recurrence_backend", requested, BACKENDS)
    if requested == "fla":
        if device.type != "cuda" or not has_fla():
            raise RuntimeError(
                "recurrence_backend='fla' needs the model on a CUDA device, flash-linear-attention and Triton. "
                "Set config.recurrence_backend = 'auto' to run without them."
            )
        if needs_grad and _fla_refuses_backward():
            raise RuntimeError(f"{_BACKWARD_REFUSED}. Install triton>=3.7.1, or use recurrence_backend='auto'.")
    if requested != "auto":
        return requested

    in_pytorch = "reference" if length == 1 else "chunked"
    # fla rounds fp32 products to TF32, and a compiler fuses a single step better than it calls a kernel.
    if device.type != "cuda" or dtype.itemsize != 2 or (length == 1 and torch.compiler.is_compiling()):
        return in_pytorch
    if not has_fla():
        return in_pytorch
    if needs_grad and _fla_refuses_backward():
        logger.warning_once(f"{_BACKWARD_REFUSED}, so gradients use the PyTorch form. triton>=3.7.1 is faster.")
        return in_pytorch
    return "fla"


def _orthogonal_backend(requested: str, v: Tensor, share: float) -> tuple[str, dict[str, Any]]:
    """The implementation and its options. fla cannot serve, since its kernels do not expose each token's state."""
    check_choice("recurrence_backend", requested, BACKENDS)
    if requested == "reference" or (requested != "chunked" and v.shape[1] == 1):
        return "reference", {"orthogonal": share}
    may_round = v.dtype.itemsize == 2 or requested == "fla"
    return "chunked", {"orthogonal": share, "form": "auto" if may_round else "pytorch"}


def rollback_ends(length: int, rollback: int) -> range:
    """After how many of a call's tokens the state is kept, so that its last `rollback` tokens can be undone."""
    return range(max(length - rollback, 1), length + 1)


def gated_delta_rule(
    inputs: tuple[Tensor, ...],
    state: Tensor | None,
    requested: str,
    rollback: int = 0,
    orthogonal: float = 0.0,
    heads_vary: bool = False,
) -> tuple[Tensor, list[Tensor], str]:
    """Run the recurrence on `inputs`, which is (q, k, v, g, beta).

    Returns the output, the states, and the name of the implementation used. The last state is the final one;
    those before it undo the last `rollback` tokens, one by one. `orthogonal` is as in `recurrence`.
    `heads_vary` says that other layers have other counts of heads.
    """
    v = inputs[2]
    length = v.shape[1]
    options: dict[str, Any] = {}
    if orthogonal:
        backend, options = _orthogonal_backend(requested, v, orthogonal)
    else:
        backend = choose_backend(requested, v.device, v.dtype, length, _needs_grad(*inputs, state))
    if not rollback:
        implementation = _fla_by_head if backend == "fla" and heads_vary else IMPLEMENTATIONS[backend]
        output, final = implementation(*inputs, state, **options)  # type: ignore[call-arg]
        return output, [final], backend

    outputs, states, start = [], [], 0
    for end in rollback_ends(length, rollback):
        part = tuple(x[:, start:end] for x in inputs)
        output, (state,), _ = gated_delta_rule(part, state, requested, 0, orthogonal, heads_vary)
        outputs.append(output)
        states.append(state)
        start = end
    return torch.cat(outputs, 1), states, backend
