"""The options of a conversion, checked before anything is downloaded."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..data.sources import check_source
from ..model.configuration_hybrid_gdn import READOUTS
from ..model.options import check_choice
from ..utils.capacity import resolve_dtype
from ..utils.outputs import check_writable
from ..utils.quantities import check_seed
from ..utils.templates import Tokenizer
from .methods import choose_method
from .methods.base import Method
from .recipe import Recipe, recipe_name

INITS = ("taylor", "taylor_only", "align_only", "zero_gate", "small_gate", "copy")
SELECTIONS = ("kl", "uniform", "ppl", "ga_s2")


@dataclass(frozen=True)
class Options:
    """The arguments of `from_teacher`, which describes them."""

    keep_tokens: float | str | None = None
    cache_bits: int | None = None
    keep_heads: float | str | Sequence[Sequence[int]] | None = None
    keep: float | str | Sequence[int] | None = None
    window: int | None = None
    calibration: object = None
    recipe: str | Recipe = "auto"
    init: str = "taylor"
    selection: str = "kl"
    readout: str = "plain"
    tokenizer: str | os.PathLike | Tokenizer | None = None
    seed: int = 0
    device: str | int | torch.device | None = None
    output_device: str | int | torch.device | None = None
    dtype: str | torch.dtype | None = None
    revision: str | None = None
    token: str | bool | None = None
    workspace: str | os.PathLike | None = None
    distributed: bool = True
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("init", self.init, INITS)
        check_choice("selection", self.selection, SELECTIONS)
        check_choice("readout", self.readout, READOUTS)
        vars(self)["seed"] = check_seed(self.seed)
        self.method  # noqa: B018 (choosing it checks its options)
        self.recipe_on("cpu")
        resolve_dtype(self.dtype)
        if self.calibration is not None:
            check_source(self.calibration)
        if self.workspace is not None:
            check_writable(Path(self.workspace))

    @functools.cached_property
    def method(self) -> Method:
        return choose_method(self.keep_tokens, self.cache_bits, self.keep_heads, self.keep, self.window, self.selection)

    def recipe_on(self, device_type: str) -> Recipe:
        return self.recipe if isinstance(self.recipe, Recipe) else Recipe.named(recipe_name(self.recipe, device_type))

    @property
    def hub(self) -> dict[str, object]:
        """What Transformers needs to find the teacher."""
        return {"revision": self.revision, "token": self.token}
