"""The polish: a short end-to-end fit of the GDN layers to the teacher's predictions."""

import functools
import math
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
from ..end_to_end import EndToEnd, stand_in
from ..recipe import Recipe
from ..text.calibration import Calibration
from .relaxation import Relaxation
from .turns import Turn, polish_turns, rows_joined

_WAIT_EVERY = 10
_BETAS = (0.8, 0.95)
# A student that is close already has tiny gradients, which Adam's usual epsilon would swamp.
_EPSILON = 1e-12


def polish(
    teacher: Teacher,
    mixers: Mapping[int, Mixer],
    rates: Mapping[int, dict[str, float]],
    text: Calibration,
    recipe: Recipe,
    generator: torch.Generator,
    progress: Callable[[int], object],
    relax: Callable[[list[Mixer]], Relaxation],
) -> tuple[dict[int, Mixer], Report]:
    """Trained copies of `mixers` or, unless the held-out KL falls, `mixers` themselves; and the report."""
    tokens = recipe.polish_batch_size * rows_joined(teacher.config, text, recipe) * text.length
    count = sum(parameter.numel() for mixer in mixers.values() for parameter in mixer.parameters())
    model = EndToEnd.fitting(teacher, count, tokens)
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
    report = {"steps": steps, "memory_plan": model.memory_plan, "kl_before": kl_before}
    report["losses"] = [float(f"{loss:.4g}") if math.isfinite(loss) else None for loss in stepper.history.tolist()]
    if not kl_after < kl_before:
        warnings.warn(
            f"The polish took the held-out KL from {kl_before:.4f} to {kl_after:.4f}, so it was undone. "
            "A lower `polish_rate` in the recipe, or more text, may let it help.",
            stacklevel=5,
        )
        return dict(mixers), report | {"kl_after": kl_before, "reverted": True}
    return {index: mixer.cpu() for index, mixer in copies.items()}, report | {"kl_after": kl_after, "reverted": False}
