"""The polish: a short end-to-end fit of the GDN layers to the teacher's predictions."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..capacity import device_memory
from .calibration import Calibration
from .losses import kl_divergences, kl_surrogate
from .rates import by_parameter
from .recipe import Recipe
from .start import Mixer
from .stepping import Stepper, autocast, warm_up_then_decay
from .teacher import Teacher

_USABLE_MEMORY = 0.7
_LOGIT_BYTES = 2 * 2**30
_WAIT_EVERY = 10
_BETAS = (0.8, 0.95)


def memory_plan(teacher: Teacher, mixers: Mapping[int, Mixer], tokens: int, available: float) -> str:
    """Whether to "keep" activations, "recompute" them or "skip" the polish, given `available` bytes."""
    config = teacher.config
    trained = sum(parameter.numel() for mixer in mixers.values() for parameter in mixer.parameters())
    inner = max(config.hidden_size, next(iter(mixers.values())).o_proj.in_features)
    per_block = tokens * (160 * inner + 8 * config.intermediate_size)
    spare = available - teacher.bytes - 18 * trained - _LOGIT_BYTES
    if spare > per_block * (config.num_hidden_layers + 1):
        return "keep"
    return "recompute" if spare > 2 * per_block + 4 * tokens * config.hidden_size * config.num_hidden_layers else "skip"


def _parts(teacher: Teacher, text: Calibration, recipe: Recipe) -> int:
    """How many rows of the text make one of the polish."""
    return max(min(recipe.polish_length, teacher.config.max_position_embeddings) // text.plain.shape[1], 1)


def polish_plan(teacher: Teacher, mixers: Mapping[int, Mixer], text: Calibration, recipe: Recipe) -> str:
    """The `memory_plan` on the teacher's device. Only the shapes of `mixers` matter."""
    tokens = recipe.polish_batch_size * _parts(teacher, text, recipe) * text.plain.shape[1]
    return memory_plan(teacher, mixers, tokens, device_memory(teacher.device) * _USABLE_MEMORY)


def polish(
    teacher: Teacher,
    mixers: Mapping[int, Mixer],
    rates: Mapping[int, dict[str, float]],
    text: Calibration,
    recipe: Recipe,
    generator: torch.Generator,
    progress: Callable[[int], object],
) -> dict[str, Any]:
    """Train `mixers` in place. They are put back as they were unless the held-out KL falls."""
    device, steps, short = teacher.device, recipe.polish_steps, text.plain.shape[1]
    parts, plan = _parts(teacher, text, recipe), polish_plan(teacher, mixers, text, recipe)
    length = parts * short
    if plan == "skip":
        warnings.warn("The polish is skipped: it needs the whole teacher and more on this device.", stacklevel=4)
        return {"steps": 0, "memory_plan": plan}

    model, head = teacher.place(teacher.model.model), teacher.head()
    ropes = {size: teacher.rope(size) for size in (short, length)}
    before = {
        i: {name: tensor.to("cpu", copy=True) for name, tensor in mixer.state_dict().items()}
        for i, mixer in mixers.items()
    }
    trained: dict[nn.Parameter, float] = {}
    for index, mixer in mixers.items():
        trained |= by_parameter(mixer.to(device), rates[index], recipe.polish_rate)

    def student_block(index: int, hidden: Tensor) -> Tensor:
        block, rope = model.layers[index], ropes[hidden.shape[1]]
        if index not in mixers:
            return teacher.run(block, hidden, rope)
        x = block.input_layernorm(hidden)
        with autocast(x):
            mixed = mixers[index](x, position_embeddings=rope)
        return block.feed_forward(hidden + mixed)

    def both(ids: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's and the student's last hidden states."""
        hidden = target = model.embed_tokens(ids)
        for index, block in enumerate(model.layers):
            target = teacher.run(block, target, ropes[ids.shape[1]])
            if index < min(mixers):
                hidden = target
            elif plan == "recompute":
                hidden = checkpoint(student_block, index, hidden, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden = student_block(index, hidden)
        return target, hidden

    held_out = text.planted(text.plain[: text.held_out], generator).to(device)
    kl_before = float(kl_divergences(head, *both(held_out)))
    batches = text.long_rows(steps * recipe.polish_batch_size, parts, generator).view(steps, -1, length)
    stepper = Stepper(lambda ids: kl_surrogate(head, *both(ids)), trained, batches, warm_up_then_decay(steps), _BETAS)
    for step in range(steps):
        stepper.step()
        if step % _WAIT_EVERY == 0:  # so that the progress shown is real
            stepper.wait()
        progress(1)
    stepper.close()

    kl_after = float(kl_divergences(head, *both(held_out)))
    reverted = not kl_after < kl_before
    for index, mixer in mixers.items():
        mixer.cpu()
        if reverted:
            mixer.load_state_dict(before[index])
    kl_after = kl_before if reverted else kl_after
    return {"steps": steps, "memory_plan": plan, "kl_before": kl_before, "kl_after": kl_after, "reverted": reverted}
