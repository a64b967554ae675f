"""The polish: a short end-to-end fit of the GDN layers to the teacher's predictions."""

import functools
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ...model.checkpoint.files import Report
from ...model.layers.mixer import Mixer
from ...teachers.teacher import Teacher
from ...teachers.wrapping import placed
from ...training.rates import by_parameter
from ...training.stepping import Stepper, warm_up_then_decay
from ...utils.capacity import device_memory
from ..budget import USABLE_MEMORY, fitting_plan, polish_bytes
from ..end_to_end import EndToEnd, stand_in
from ..recipe import Recipe
from ..text.calibration import Calibration
from .relaxation import Relaxation
from .turns import Turn, polish_turns, rows_joined

_WAIT_EVERY = 10
_BETAS = (0.8, 0.95)
# A student that is close already has tiny gradients, which Adam's usual epsilon would swamp.
_EPSILON = 1e-12


def memory_plan(teacher: Teacher, mixers: Mapping[int, Mixer], tokens: int, available: float) -> str:
    """Whether to "keep" activations, "recompute" them or "skip" the polish, given `available` bytes."""
    trained = sum(parameter.numel() for mixer in mixers.values() for parameter in mixer.parameters())
    return fitting_plan(polish_bytes(teacher.config, teacher.bytes, trained, tokens), available)


def polish_plan(teacher: Teacher, mixers: Mapping[int, Mixer], text: Calibration, recipe: Recipe) -> str:
    """The `memory_plan` on the teacher's device. Only the shapes of `mixers` matter."""
    tokens = recipe.polish_batch_size * rows_joined(teacher.config, text, recipe) * text.length
    return memory_plan(teacher, mixers, tokens, device_memory(teacher.device) * USABLE_MEMORY)


def polish(
    teacher: Teacher,
    mixers: Mapping[int, Mixer],
    rates: Mapping[int, dict[str, float]],
    text: Calibration,
    recipe: Recipe,
    generator: torch.Generator,
    progress: Callable[[int], object],
    may_skip: bool,
    relax: Callable[[list[Mixer]], Relaxation],
) -> tuple[dict[int, Mixer], Report]:
    """Trained copies of `mixers` or, unless the held-out KL falls, `mixers` themselves; and the report."""
    plan = polish_plan(teacher, mixers, text, recipe)
    if plan == "skip" and not may_skip:
        plan = "recompute"
    if plan == "skip":
        warnings.warn("The polish is skipped: it needs the whole teacher and more on this device.", stacklevel=5)
        return dict(mixers), {"steps": 0, "memory_plan": plan}

    model = EndToEnd(teacher, recompute=plan == "recompute")
    copies = {index: placed(mixer, teacher.device, torch.float32, copy_tensors=True) for index, mixer in mixers.items()}
    trained: dict[nn.Parameter, float] = {}
    for index, mixer in copies.items():
        trained |= by_parameter(mixer, rates[index], recipe.polish_rate)

    stand_ins = {index: stand_in(model.blocks[index], mixer) for index, mixer in copies.items()}

    held_out = text.planted(text.ids[: text.held_out], generator).to(teacher.device)
    relaxation = relax(list(copies.values()))
    held_out_kl = functools.partial(model.kl, held_out, stand_ins)
    kl_before = relaxation.judge(held_out_kl)
    steps = recipe.polish_steps
    turns = polish_turns(model, stand_ins, next(iter(mixers.values())).config, text, recipe, generator)
    round_of_step = torch.arange(steps)[:, None] // len(turns)

    def drawn(turn: Turn, number: Tensor) -> Tensor:
        relaxation.draw()
        return turn(number)

    losses = [functools.partial(drawn, turn) for turn in turns]
    stepper = Stepper(
        losses, trained, round_of_step, warm_up_then_decay(steps), _BETAS, record=model.recordable, epsilon=_EPSILON
    )
    for step in range(steps):
        stepper.step()
        if step % _WAIT_EVERY == 0:  # so that the progress shown is real
            stepper.wait()
        progress(1)
    stepper.close()

    kl_after = relaxation.judge(held_out_kl)
    report = {"steps": steps, "memory_plan": plan, "kl_before": kl_before}
    if not kl_after < kl_before:
        return dict(mixers), report | {"kl_after": kl_before, "reverted": True}
    return {index: mixer.cpu() for index, mixer in copies.items()}, report | {"kl_after": kl_after, "reverted": False}
