"""Checks and completes the options of a conversion, before anything is downloaded."""

import dataclasses
import math
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..data.sources import check_source
from ..model.configuration_hybrid_gdn import READOUTS, check_choice
from ..outputs import check_writable
from ..quantities import parse_share
from .recipe import Recipe

INITS = ("taylor", "taylor_only", "align_only", "zero_gate", "small_gate", "copy")
ALIGNED_INITS = ("taylor", "align_only")
SELECTIONS = ("kl", "uniform", "ppl", "ga_s2")
_USUAL_KEEP, _USUAL_WINDOW, _SHORTEST_HEADWISE_ROW = 0.25, 256, 16
_KEEP_HEADS = (
    "`keep_heads` is a share from 0 to 1, such as 0.125, 12.5% or 1/8, or a list of (layer, head) pairs, such as "
    "[(7, 2), (8, 0)]"
)
_KEEP = "`keep` is a share from 0 to 1, such as 0.25, 25% or 1/4, or a list of layer indices, such as [0, 16]"


@dataclass(frozen=True)
class Options:
    """The arguments of `from_teacher`, which describes them and holds their defaults."""

    keep_heads: float | str | Sequence[Sequence[int]] | None
    keep: float | str | Sequence[int] | None
    window: int | None
    calibration: Any
    recipe: str | Recipe
    init: str
    selection: str
    readout: str
    tokenizer: Any
    seed: int
    device: str | int | torch.device | None
    output_device: str | int | torch.device | None
    dtype: str | torch.dtype | None
    revision: str | None
    token: str | bool | None
    workspace: str | os.PathLike | None
    distributed: bool
    progress: bool

    def __post_init__(self) -> None:
        check_choice("init", self.init, INITS)
        check_choice("selection", self.selection, SELECTIONS)
        check_choice("readout", self.readout, READOUTS)
        if self.keep is not None and self.keep_heads is not None:
            raise ValueError("`keep` chooses whole layers and `keep_heads` chooses heads. Give only one of the two.")
        if self.keep is not None:
            check_keep(self.keep)
        if self.heads_to_keep is not None:
            check_choice("selection for `keep_heads`", self.selection, ("kl", "uniform"))
        check_window(self.window)
        resolve_recipe(self.recipe, torch.device("cpu"))
        if self.calibration is not None:
            check_source(self.calibration)
        if self.workspace is not None:
            check_writable(Path(self.workspace))

    @property
    def layers_to_keep(self) -> float | list[int]:
        return _USUAL_KEEP if self.keep is None else check_keep(self.keep)

    @property
    def heads_to_keep(self) -> float | list[list[int]] | None:
        return None if self.keep_heads is None else check_keep_heads(self.keep_heads)

    @property
    def window_size(self) -> int | None:
        return _USUAL_WINDOW if self.window is None and self.keep_heads is not None else self.window

    @property
    def hub(self) -> dict[str, Any]:
        """What Transformers needs to find the teacher."""
        return {"revision": self.revision, "token": self.token}

    def budget(self, device: torch.device, parameters: int) -> Recipe:
        """The recipe, as far as these options use it, for a teacher with so many `parameters`."""
        recipe = resolve_recipe(self.recipe, device, headwise=self.keep_heads is not None)
        # A recipe that is given field by field is taken at its word.
        if isinstance(self.recipe, str):
            recipe = recipe.as_named_for(parameters)
        if self.init not in ALIGNED_INITS or not recipe.steps:
            recipe = dataclasses.replace(recipe, steps=0, polish_steps=0)
        if self.window_size is not None:  # the recurrence learns only from tokens that have left the window
            shortest = max(2 * self.window_size, 0 if self.keep_heads is None else _SHORTEST_HEADWISE_ROW)
            recipe = dataclasses.replace(recipe, sequence_length=max(recipe.sequence_length, shortest))
        return recipe


def resolve_recipe(recipe: str | Recipe, device: torch.device, headwise: bool = False) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    name = ("standard" if device.type == "cuda" else "quick") if recipe == "auto" else recipe
    return Recipe.named(f"{name}_heads" if headwise and name in ("quick", "standard") else name)


def check_keep(keep: float | str | Sequence[int]) -> float | list[int]:
    """A share, or sorted layer indices."""
    if (share := parse_share(keep)) is not None:
        if not 0 <= share <= 1:
            raise ValueError(f"{_KEEP}, not {keep}.")
        return share
    if isinstance(keep, str):
        raise ValueError(f"{_KEEP}, not {keep!r}.")
    try:
        layers = [operator.index(index) for index in keep]  # type: ignore[union-attr]
    except TypeError:
        raise ValueError(f"{_KEEP}, not {keep!r}.") from None
    if len(set(layers)) < len(layers) or min(layers, default=0) < 0:
        raise ValueError(f"`keep` lists each layer once, counting from 0, not {layers}.")
    return sorted(layers)


def check_keep_heads(keep_heads: Any) -> float | list[list[int]]:
    """A share, or sorted [layer, head] pairs."""
    if (share := parse_share(keep_heads)) is not None:
        if not 0 <= share <= 1:
            raise ValueError(f"{_KEEP_HEADS}, not {keep_heads}.")
        return share
    try:
        pairs = [(operator.index(layer), operator.index(head)) for layer, head in keep_heads]
    except (TypeError, ValueError):
        raise ValueError(f"{_KEEP_HEADS}, not {keep_heads!r}.") from None
    if len(set(pairs)) < len(pairs):
        raise ValueError(f"`keep_heads` lists each head once, not {pairs}.")
    return [list(pair) for pair in sorted(pairs)]


def kept_count(share: float, layers: int) -> int:
    """How many of `layers` stay softmax. A share is rounded up."""
    return math.ceil(round(share * layers, 9))


def check_window(window: int | None) -> None:
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"`window` is a number of tokens, such as 64, or None for pure GDN, not {window!r}.")
