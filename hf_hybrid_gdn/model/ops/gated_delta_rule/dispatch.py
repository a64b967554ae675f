"""Chooses, call by call, which implementation runs the gated delta rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from ...options import check_choice
from ..backends import BACKENDS
from .chunked import chunked_gated_delta_rule
from .fla_kernels import fla_by_head, fla_gated_delta_rule, fla_refuses_backward, has_fla, requires_grad
from .reference import reference_gated_delta_rule

logger = logging.get_logger("transformers.hybrid_gdn")

_BACKWARD_REFUSED = "flash-linear-attention has no correct backward pass on Hopper GPUs with Triton 3.4 to 3.7.0"


IMPLEMENTATIONS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "reference": reference_gated_delta_rule,
    "chunked": chunked_gated_delta_rule,
    "fla": fla_gated_delta_rule,
}


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, length: int, needs_grad: bool) -> str:
    """The name of the implementation for one call. A request that cannot be met is an error."""
    check_choice("recurrence_backend", requested, BACKENDS)
    if requested == "fla":
        if device.type != "cuda" or not has_fla():
            raise RuntimeError(
                "recurrence_backend='fla' needs the model on a CUDA device, flash-linear-attention and Triton. "
                "Set config.recurrence_backend = 'auto' to run without them."
            )
        if needs_grad and fla_refuses_backward():
            raise RuntimeError(f"{_BACKWARD_REFUSED}. Install triton>=3.7.1, or use recurrence_backend='auto'.")
    if requested != "auto":
        return requested

    in_pytorch = "reference" if length == 1 else "chunked"
    # fla rounds fp32 products to TF32, and a compiler fuses a single step better than it calls a kernel.
    if device.type != "cuda" or dtype.itemsize != 2 or (length == 1 and torch.compiler.is_compiling()):
        return in_pytorch
    if not has_fla():
        return in_pytorch
    if needs_grad and fla_refuses_backward():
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
    those before it undo the last `rollback` tokens, one by one. `orthogonal` is as in `reference`.
    `heads_vary` says that other layers have other counts of heads.
    """
    v = inputs[2]
    length = v.shape[1]
    options: dict[str, Any] = {}
    if orthogonal:
        backend, options = _orthogonal_backend(requested, v, orthogonal)
    else:
        backend = choose_backend(requested, v.device, v.dtype, length, requires_grad(*inputs, state))
    if not rollback:
        implementation = fla_by_head if backend == "fla" and heads_vary else IMPLEMENTATIONS[backend]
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
