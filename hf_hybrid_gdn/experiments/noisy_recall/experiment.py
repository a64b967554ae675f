"""Runs cells over paired seeds, and keeps the results in a file that a later run goes on from."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from tqdm.auto import tqdm

from ...utils.capacity import device_name, out_of_memory_advice
from ...utils.outputs import check_free, check_writable
from .cells import Cell
from .training import train_seeds

RESULTS_NAME = "results.jsonl"
Results: TypeAlias = dict[Cell, dict[int, dict[str, Any]]]


def read_results(folder: Path) -> Results:
    """The finished runs by cell and seed. A line that was cut short is passed over."""
    results: Results = {}
    path = folder / RESULTS_NAME
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            row = json.loads(line)
        except ValueError:
            continue
        try:
            cell = Cell(**{field.name: row[field.name] for field in dataclasses.fields(Cell)})
            results.setdefault(cell, {})[row["seed"]] = {"accuracy": row["accuracy"], "curve": row["curve"]}
        except (KeyError, TypeError):
            raise ValueError(f"Line {number} of {path} is not a recall result. Choose another folder.") from None
    return results


def _append(path: Path, rows: list[dict[str, Any]]) -> None:
    ended = path.read_bytes()[-1:] in (b"", b"\n")
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * (not ended) + "".join(json.dumps(row) + "\n" for row in rows))
        file.flush()
        os.fsync(file.fileno())


def run_experiment(
    cells: Sequence[Cell], seeds: int, folder: Path, device: torch.device, together: int = 1, compiled: bool = False
) -> Results:
    """Train seeds 0 to `seeds` - 1 of each cell, `together` at a time, unless `folder` has them already.

    Every cell gets a group of seeds before any gets the next, so a run that is stopped leaves whole pairs.
    """
    path, done = folder / RESULTS_NAME, read_results(folder)
    if not path.exists():
        check_free(folder, folder=True)
    groups = [
        (cell, missing)
        for start in range(0, seeds, together)
        for cell in dict.fromkeys(cells)
        if (missing := [seed for seed in range(start, min(start + together, seeds)) if seed not in done.get(cell, {})])
    ]
    if not groups:
        return done
    check_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    path.touch()
    with tqdm(total=sum(cell.steps * len(missing) for cell, missing in groups), unit="step") as bar:
        for cell, missing in groups:
            bar.set_description(f"{cell.vocab}/{cell.length} {cell.memory} {cell.readout}")
            with out_of_memory_advice("these seeds", "Lower `together` (--together) or the batch size."):
                rows = train_seeds(cell, missing, device, compiled, bar.update)
            _append(path, [dataclasses.asdict(cell) | {"device": device_name(device)} | row for row in rows])
    return read_results(folder)
