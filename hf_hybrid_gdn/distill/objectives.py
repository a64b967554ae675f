"""The two stages' losses on one batch, summed over its scored tokens.

Each runs inside the student's `forward`, and calls its modules, so that the hooks of DDP and FSDP see it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.packing import IGNORED
from ..model.recurrence import widened
from .divergence import Divergence, chunked_loss

Batch = Mapping[str, Any]


def scored_positions(batch: Batch) -> Tensor:
    """[B, T], true where the next token has a label."""
    return F.pad(batch["labels"][:, 1:] != IGNORED, (0, 1))


def _hidden_states(model: Any, batch: Batch) -> Tensor:
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return model.model(**inputs, use_cache=False).last_hidden_state


@contextlib.contextmanager
def _computing(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


def prediction_loss(student: Any, teacher: Any, batch: Batch, divergence: Divergence) -> Tensor:
    """[2]: the loss on the logits, and the KL in it."""
    # Finding the positions, and each model's first steps, wait for the GPU. The teacher comes last because the GPU
    # lags most behind it, and can catch up while the backward pass is being launched.
    scored, head = scored_positions(batch).flatten().nonzero()[:, 0], student.lm_head
    hidden = _hidden_states(student, batch).flatten(0, 1).index_select(0, scored)
    with torch.no_grad():
        target = _hidden_states(teacher, batch).flatten(0, 1)[scored]
    logits, labels = head.forward, batch["labels"].roll(-1, 1).flatten()[scored]

    def losses(hidden: Tensor) -> Tensor:
        trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
        return torch.stack(chunked_loss(divergence, logits, trained, hidden, teacher.lm_head, target, labels))

    # FSDP gathers the head's weights for one call, and reduces their gradient through that call's output.
    with _computing(head, losses):
        return head(hidden)


def _mixer_error(target: Tensor, scored: Tensor, mixed: Tensor) -> Tensor:
    return ((widened(mixed) - target).square().mean(-1) * scored).sum()


def alignment_loss(student: Any, teacher: Any, batch: Batch) -> Tensor:
    """[2]: the GDN layers' mean squared error on the teacher's inputs, as the loss and as the figure to log."""
    converted = [i for i, layer in enumerate(student.model.layers) if hasattr(layer, "linear_attn")]
    calls: list[tuple[Tensor, dict[str, Any]]] = []
    targets: list[Tensor] = []
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for block in (teacher.model.layers[i] for i in converted):
            hooks.enter_context(
                block.register_forward_pre_hook(lambda _, x, named: calls.append((x[0], named)), with_kwargs=True)
            )
            hooks.enter_context(block.self_attn.register_forward_hook(lambda _, x, y: targets.append(y[0])))
        _hidden_states(teacher, batch)

    scored, errors = scored_positions(batch), []
    for i, (hidden, named), target in zip(converted, calls, targets, strict=True):
        # Reentrant checkpointing, and FSDP's release of a layer, both wait for the input's gradient.
        hidden = hidden.detach().requires_grad_(student.training)
        errors.append(
            student.model.layers[i](
                hidden,
                position_embeddings=named["position_embeddings"],
                layout=named["layout"],
                mixer_loss=functools.partial(_mixer_error, target, scored),
            )
        )
    return torch.stack(errors).mean().repeat(2)
