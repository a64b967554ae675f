"""The two stages' losses on one batch, summed over its scored tokens."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from transformers import PreTrainedModel

from ..data.packing import IGNORED
from ..model import HybridGDNForCausalLM
from ..model.layers.hooks import Keywords
from ..model.modeling_hybrid_gdn import scale_logits
from ..model.ops.precision import upcast
from ..training.divergence import Divergence, chunked_loss

Batch: TypeAlias = Mapping[str, Any]


class Objective(nn.Module):
    """A student that can also be called for a loss. A subclass of the trainer may still call it as the student."""

    def __init__(self, student: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.student = student
        self.loss = loss

    def forward(self, *args: object, loss_on: Batch | None = None, **kwargs: object) -> Any:
        return self.student(*args, **kwargs) if loss_on is None else self.loss(loss_on)


def gathered(module: Any, function: Callable[..., Tensor], *args: object) -> Tensor:
    """`function(*args)`, which uses the weights of `module` without calling it. FSDP treats it as such a call."""
    if not isinstance(module, FSDPModule):
        return function(*args)
    vars(module)["gathered_call"] = function
    register_fsdp_forward_method(module, "gathered_call")  # type: ignore[arg-type]
    return vars(module).pop("gathered_call")(*args)


def scored_positions(batch: Batch) -> Tensor:
    """[B, T], true where the next token has a label."""
    return F.pad(batch["labels"][:, 1:] != IGNORED, (0, 1))


def _hidden_states(model: HybridGDNForCausalLM, batch: Batch) -> Tensor:
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    if model.config.recurrent_layers:  # they cannot start anew within a row, so its documents are read as one text
        inputs = {name: inputs[name] for name in ("input_ids", "attention_mask") if name in inputs}
    return model.model(**inputs, use_cache=False).last_hidden_state


def prediction_loss(
    student: HybridGDNForCausalLM, teacher: PreTrainedModel, batch: Batch, divergence: Divergence
) -> Tensor:
    """[2]: the loss on the logits, and the KL in it."""
    # Finding the positions, and each model's first steps, wait for the GPU. The teacher comes last because the GPU
    # lags most behind it, and can catch up while the backward pass is being launched.
    scored = scored_positions(batch).flatten().nonzero()[:, 0]
    hidden_states = _hidden_states(student, batch).flatten(0, 1).index_select(0, scored)
    with torch.no_grad():
        target = _hidden_states(teacher, batch).flatten(0, 1)[scored]
    labels = batch["labels"].roll(-1, 1).flatten()[scored]

    def logits(rows: Tensor) -> Tensor:
        # Not a call of the module, after which FSDP would let go of the weights that the next rows need.
        return scale_logits(student.lm_head.forward(rows), student.config)

    def losses(rows: Tensor) -> Tensor:
        trained = [parameter for parameter in student.lm_head.parameters() if parameter.requires_grad]
        return torch.stack(chunked_loss(divergence, logits, trained, rows, teacher.logits, target, labels))

    return gathered(student.lm_head, losses, hidden_states)


@dataclass
class _AttentionCall:
    """What one of the teacher's attention layers was given, and what it gave."""

    arguments: Keywords = field(default_factory=dict)
    input: Any = None
    output: Any = None

    def note_block(self, block: nn.Module, args: Any, kwargs: Keywords) -> None:
        self.arguments = {"layout": kwargs.get("layout")}

    def note_attention(self, attention: nn.Module, args: Any, kwargs: Keywords, output: Any) -> None:
        self.input = args[0] if args else kwargs["hidden_states"]
        self.output = output[0]
        self.arguments |= {name: value for name, value in kwargs.items() if name != "hidden_states"}


def _mixer_error(block: Any, call: _AttentionCall, scored: Tensor, x: Tensor) -> Tensor:
    def error(x: Tensor) -> Tensor:
        mixed, _ = block.self_attn(x, mixer=block.linear_attn, **call.arguments)
        return ((upcast(mixed) - call.output).square().mean(-1) * scored).sum()

    if block.gradient_checkpointing and block.training:
        return block._gradient_checkpointing_func(error, x)
    return error(x)


def alignment_loss(student: HybridGDNForCausalLM, teacher: PreTrainedModel, batch: Batch) -> Tensor:
    """[2]: the GDN layers' mean squared error on the teacher's inputs, as the loss and as the figure to log."""
    calls = {index: _AttentionCall() for index in student.config.converted_layers}
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for index, call in calls.items():
            block = teacher.model.layers[index]
            hooks.enter_context(block.register_forward_pre_hook(call.note_block, with_kwargs=True, prepend=True))
            hooks.enter_context(block.self_attn.register_forward_hook(call.note_attention, with_kwargs=True))
        _hidden_states(teacher, batch)

    scored = scored_positions(batch)
    errors = []
    for index, call in calls.items():
        block = student.model.layers[index]
        # Reentrant checkpointing, and FSDP's release of a layer, both wait for the input's gradient.
        x = call.input.detach().requires_grad_(student.training)
        errors.append(gathered(block, functools.partial(_mixer_error, block, call, scored), x))
    return torch.stack(errors).mean().repeat(2)
