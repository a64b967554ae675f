"""Keeps the finished results of a conversion on disk, so that a stopped one can go on."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..model.checkpoint.atomic import staged
from .ranks import Ranks


class Result(NamedTuple):
    """What a stage leaves: tensors, and whatever else JSON can hold."""

    tensors: dict[str, Tensor]
    facts: Any = None


class Workspace:
    """Results by name. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def load(self, name: str) -> Result | None:
        """The result, or None if it is missing or damaged."""
        if self.folder is None:
            return None
        try:
            with safe_open(self.folder / f"{name}.safetensors", "pt") as file:
                return Result(
                    {key: file.get_tensor(key).clone() for key in file.keys()},  # noqa: SIM118
                    json.loads(file.metadata()["facts"]),
                )
        except (FileNotFoundError, SafetensorError):
            return None

    def once(self, name: str, compute: Callable[[], Result], ranks: Ranks) -> Result:
        """A result that the first rank finds here or computes, and gives to the others."""
        result = None
        if ranks.rank == 0 and (result := self.load(name)) is None:
            self.save(name, result := compute())
        return ranks.broadcast(result)

    def save(self, name: str, result: Result) -> None:
        if self.folder is None:
            return
        try:
            with staged(self.folder / f"{name}.safetensors") as file:
                save_file(result.tensors, file, {"facts": json.dumps(result.facts)})
        except SafetensorError as error:
            raise OSError(f"Cannot write in {self.folder} ({error}). Free some space, and run this again.") from None
