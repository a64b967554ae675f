"""The polish: a short end-to-end fit of the GDN layers to the teacher's predictions."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...capacity import device_memory
from ...model.headwise import HeadwiseMemory
from ...teachers.teacher import Teacher
from ...teachers.wrapping import placed
from ...training.rates import by_parameter
from ...training.stepping import Stepper, warm_up_then_decay
from ..budget import USABLE_MEMORY, fitting_plan, polish_bytes
from ..calibration import Calibration
from ..end_to_end import EndToEnd, stand_in
from ..recipe import Recipe
from ..start.layer import Mixer

_WAIT_EVERY = 10
_BETAS = (0.8, 0.95)
Loss: TypeAlias = Callable[[Tensor], Tensor]


def memory_plan(teacher: Teacher, mixers: Mapping[int, Mixer], tokens: int, available: float) -> str:
    """Whether to "keep" activations, "recompute" them or "skip" the polish, given `available` bytes."""
    trained = sum(parameter.numel() for mixer in mixers.values() for parameter in mixer.parameters())
    return fitting_plan(polish_bytes(teacher.config, teacher.bytes, trained, tokens), available)


def _parts(teacher: Teacher, text: Calibration, recipe: Recipe) -> int:
    """How many rows of the text make one of the polish."""
    return max(min(recipe.polish_length, teacher.config.max_position_embeddings) // text.plain.shape[1], 1)


def polish_plan(teacher: Teacher, mixers: Mapping[int, Mixer], text: Calibration, recipe: Recipe) -> str:
    """The `memory_plan` on the teacher's device. Only the shapes of `mixers` matter."""
    tokens = recipe.polish_batch_size * _parts(teacher, text, recipe) * text.plain.shape[1]
    plan = memory_plan(teacher, mixers, tokens, device_memory(teacher.device) * USABLE_MEMORY)
    # Heads cannot be chosen without such passes, so a memory is always tried.
    headwise = any(isinstance(mixer, HeadwiseMemory) for mixer in mixers.values())
    return "recompute" if headwise and plan == "skip" else plan


def _batches(
    loss: Loss,
    teacher: Teacher,
    mixers: Mapping[int, Mixer],
    text: Calibration,
    recipe: Recipe,
    generator: torch.Generator,
) -> tuple[Tensor, list[Loss]]:
    """The token ids of each step, and the losses that take turns on them.

    Long rows teach a memory what holds far out, and short ones what holds in a chat that has only just begun.
    """
    steps, length = recipe.polish_steps, recipe.polish_short_length
    config = next(iter(mixers.values())).config
    alternating = (config.window or 0) + config.window_sinks < length <= text.plain.shape[1]
    long_steps = -(-steps // 2) if alternating else steps
    rows = text.long_rows(long_steps * recipe.polish_batch_size, _parts(teacher, text, recipe), generator)
    batches = rows.unflatten(0, (long_steps, -1))
    if not alternating:
        return batches, [loss]

    count = text.plain.shape[1] // length
    short = torch.zeros_like(batches)
    short[:, 0, : count * length] = text.short_rows(long_steps * count, length, generator).view(long_steps, -1)
    in_turn = torch.stack([batches, short], 1).flatten(0, 1)[:steps]
    return in_turn, [loss, lambda ids: loss(ids[0, : count * length].view(count, length))]


def polish(
    teacher: Teacher,
    mixers: Mapping[int, Mixer],
    rates: Mapping[int, dict[str, float]],
    text: Calibration,
    recipe: Recipe,
    generator: torch.Generator,
    progress: Callable[[int], object],
) -> tuple[dict[int, Mixer], dict[str, Any]]:
    """Trained copies of `mixers` or, unless the held-out KL falls, `mixers` themselves; and the report."""
    plan = polish_plan(teacher, mixers, text, recipe)
    if plan == "skip":
        warnings.warn("The polish is skipped: it needs the whole teacher and more on this device.", stacklevel=6)
        return dict(mixers), {"steps": 0, "memory_plan": plan}

    model = EndToEnd(teacher, recompute=plan == "recompute")
    copies = {index: placed(mixer, teacher.device, torch.float32, copy_tensors=True) for index, mixer in mixers.items()}
    trained: dict[nn.Parameter, float] = {}
    for index, mixer in copies.items():
        trained |= by_parameter(mixer, rates[index], recipe.polish_rate)

    stand_ins = {index: stand_in(model.blocks[index], mixer) for index, mixer in copies.items()}
    loss = functools.partial(model.kl, stand_ins=stand_ins)

    held_out = text.planted(text.plain[: text.held_out], generator).to(teacher.device)
    kl_before = float(loss(held_out))
    steps = recipe.polish_steps
    batches, losses = _batches(loss, teacher, mixers, text, recipe, generator)
    stepper = Stepper(losses, trained, batches, warm_up_then_decay(steps), _BETAS, record=model.recordable)
    for step in range(steps):
        stepper.step()
        if step % _WAIT_EVERY == 0:  # so that the progress shown is real
            stepper.wait()
        progress(1)
    stepper.close()

    kl_after = float(loss(held_out))
    report = {"steps": steps, "memory_plan": plan, "kl_before": kl_before}
    if not kl_after < kl_before:
        return dict(mixers), report | {"kl_after": kl_before, "reverted": True}
    return {index: mixer.cpu() for index, mixer in copies.items()}, report | {"kl_after": kl_after, "reverted": False}
