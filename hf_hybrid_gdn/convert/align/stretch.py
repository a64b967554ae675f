"""The stretch: a few more steps of the polish, on rows as long as the teacher's context.

A head that spreads its attention gives more of it to the far past the longer the row is. A memory that has seen only
short rows must guess how much, and its errors blur what the kept heads look up.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ...capacity import device_memory
from ...teachers.teacher import Teacher
from ..budget import USABLE_MEMORY
from ..calibration import Calibration
from ..head_text import add_lookups
from ..recipe import Recipe
from ..start.layer import Mixer
from .polish import memory_plan

# As shares of the polish's.
_RATE, _LOOKUPS = 0.4, 0.5


def stretch_recipe(teacher: Teacher, mixers: Mapping[int, Mixer], recipe: Recipe) -> Recipe | None:
    """The polish that makes the stretch, on the longest rows that fit. None if they are no longer than the polish's."""
    available = device_memory(teacher.device) * USABLE_MEMORY
    length = min(recipe.stretch_length, teacher.config.max_position_embeddings)
    while length > recipe.polish_length and memory_plan(teacher, mixers, length, available) == "skip":
        length //= 2
    if length <= recipe.polish_length:
        return None
    return dataclasses.replace(
        recipe,
        polish_steps=recipe.stretch_steps,
        polish_length=length,
        polish_batch_size=1,
        polish_rate=_RATE * recipe.polish_rate,
        lookups=_LOOKUPS * recipe.lookups,
    )


def stretched_text(text: Calibration, tokenizer: Any, recipe: Recipe, generator: torch.Generator) -> Calibration:
    """Rows of the `recipe`'s polish, joined from those of `text`, with further look-ups that span them.

    There is too little held-out text to fill such a row, so the one that judges only begins with it.
    """
    length = recipe.polish_length
    parts = -(-length // text.plain.shape[1])
    rows = text.long_rows(recipe.polish_steps + 1, parts, generator)[:, :length].clone()
    held_out = text.plain[: text.held_out].flatten()[:length]
    rows[0, : len(held_out)] = held_out
    joined = add_lookups(Calibration(rows, 1, text.repeats, text.alphabets), tokenizer, recipe, generator)
    return dataclasses.replace(joined, short=text.short)
