"""The options of a conversion, checked before anything is downloaded."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..data.sources import check_source
from ..model.configuration_hybrid_gdn import READOUTS
from ..model.options import check_choice
from ..utils.capacity import resolve_dtype
from ..utils.outputs import check_writable
from ..utils.quantities import check_seed, parse_bytes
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
    device_map: str | None = None
    max_memory: str | Mapping[int, int | str] | None = None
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
        self._check_memory_limits()
        if self.calibration is not None:
            check_source(self.calibration)
        if self.workspace is not None:
            check_writable(Path(self.workspace))

    def _check_memory_limits(self) -> None:
        if self.device_map not in (None, "auto"):
            raise ValueError('`device_map` is "auto" or None. To say how much each GPU may hold, give `max_memory`.')
        for gpu in self.max_memory if isinstance(self.max_memory, Mapping) else [0]:
            if not isinstance(gpu, int):
                raise ValueError(
                    f"`max_memory` takes the numbers of GPUs, not {gpu!r}. The host holds all the teacher."
                )
            self.memory_cap(gpu)

    @functools.cached_property
    def method(self) -> Method:
        return choose_method(self.keep_tokens, self.cache_bits, self.keep_heads, self.keep, self.window, self.selection)

    def recipe_on(self, device_type: str) -> Recipe:
        return self.recipe if isinstance(self.recipe, Recipe) else Recipe.named(recipe_name(self.recipe, device_type))

    def memory_cap(self, gpu: int) -> int | None:
        """The bytes that `max_memory` allows on that GPU. A lone size is for each."""
        size = self.max_memory.get(gpu) if isinstance(self.max_memory, Mapping) else self.max_memory
        # As in Transformers, a whole number is in bytes.
        if size is None or (isinstance(size, int) and size > 0):
            return size
        return parse_bytes(size, "max_memory")

    @property
    def hub(self) -> dict[str, object]:
        """What Transformers needs to find the teacher."""
        return {"revision": self.revision, "token": self.token}
