"""What stays the same throughout one conversion."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from tqdm.auto import tqdm

from ..model import HybridGDNConfig
from ..teachers.teacher import Teacher
from ..training.ranks import Ranks
from ..training.stepping import seeded
from ..training.workspace import Result, Workspace
from ..utils.capacity import out_of_memory_advice
from ..utils.templates import Tokenizer
from .recipe import Recipe

# Random streams beside the layers' own, which are 0 and up.
PICTURES, RELAXATION, SURVEY, TEXT, PLANTING, PROBES, POLISH = range(-7, 0)
LESS_MEMORY = {
    "sampling": "Give your own text as `calibration`.",
    "survey": "Lower the recipe's `sequence_length` or `ranking_steps`.",
    "alignment": "Lower the recipe's `batch_size`, `sequence_length` or `tokens`, or use recipe='quick'.",
    "selection": "Lower the recipe's `held_out_tokens` or `sequence_length`, use recipe='quick', or list what to keep.",
    "polish": "Lower the recipe's `polish_length` or `polish_batch_size`, or set `polish_steps` to 0.",
}


@dataclass(frozen=True)
class Job:
    """The givens of a conversion. Each stage is a function of these and of earlier stages' results.

    Attributes:
        config: What the GDN layers are built from while they are trained.
        dtype: The finished student's precision.
        survey: What the method has found out about all the layers.
    """

    teacher: Teacher
    tokenizer: Tokenizer
    config: HybridGDNConfig
    init: str
    recipe: Recipe
    seed: int
    dtype: torch.dtype
    ranks: Ranks
    workspace: Workspace
    show_progress: bool
    survey: Result = Result({})  # noqa: RUF009

    @property
    def settings(self) -> dict[str, object]:
        """The options that the aligned layers depend on."""
        return {
            "init": self.init,
            "recipe": dataclasses.asdict(self.recipe),
            "window": self.config.window,
            "cache_bits": self.config.cache_bits,
            "seed": self.seed,
            "readout": self.config.readout,
        }

    def random(self, stream: int) -> torch.Generator:
        return seeded(self.seed, stream)

    @contextlib.contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[[int], object]]:
        with tqdm(desc=title, total=total, disable=not self.show_progress) as bar:
            yield bar.update


class Stopwatch:
    """The seconds that each stage took."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a stage and, if memory runs out in it, name the settings to lower."""
        start = time.perf_counter()
        advice = LESS_MEMORY.get(name)
        with out_of_memory_advice(f"the {name}", advice) if advice else contextlib.nullcontext():
            yield
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start
