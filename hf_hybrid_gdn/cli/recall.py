"""`hybrid-gdn recall`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from ..experiments.noisy_recall.cells import BATCH_SIZE, PUBLISHED, PUBLISHED_SEEDS, STEPS, Cell, published_rate
from ..experiments.noisy_recall.experiment import run_experiment
from ..model.checkpoint.atomic import staged
from ..model.options import check_choice
from ..utils.capacity import resolve_device
from .common import Debug, Device, console, reporting_errors

_CURVES_NAME = "curves.png"


def _settings(text: str) -> list[tuple[int, int]]:
    if text == "published":
        return list(PUBLISHED)
    try:
        return [(int(vocab), int(length)) for vocab, length in (part.split("/") for part in text.split(","))]
    except ValueError:
        raise ValueError(
            f"--settings takes vocabulary/length, as in 80/512,96/768, or published: not {text!r}."
        ) from None


def recall(
    out: Annotated[Path, typer.Argument(help="A new folder for the results, or that of an earlier run.")],
    settings: Annotated[str, typer.Option(help="Vocabulary/length, as in 80/512,96/768, or published.")] = "80/512",
    memory: Annotated[str, typer.Option(help="mlstm, gdn, or both with a comma.")] = "mlstm",
    readout: Annotated[str, typer.Option(help="plain, orthogonal, or both with a comma.")] = "plain,orthogonal",
    seeds: Annotated[int, typer.Option(min=0, help="How many. 0 only prints the results so far.")] = PUBLISHED_SEEDS,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    learning_rate: Annotated[float | None, typer.Option(show_default="as published")] = None,
    together: Annotated[
        int | None, typer.Option(min=1, help="Seeds trained at once.", show_default="3; CPU: 1")
    ] = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Use torch.compile: a minute more for each cell, then faster.")
    ] = False,
    device: Device = None,
    debug: Debug = False,
) -> None:
    """Train small models on noisy recall with the plain and the orthogonal read. Run it again to go on."""
    from ..experiments.noisy_recall.report import COLUMNS, learning_curves, table_rows

    with reporting_errors(debug):
        cells = []
        for (vocab, length), kind, read in itertools.product(
            _settings(settings), memory.split(","), readout.split(",")
        ):
            rate = published_rate(vocab, length, kind, read) if learning_rate is None else learning_rate
            cells.append(Cell(vocab, length, kind, read, steps, batch_size, rate))
        place = resolve_device(device)
        check_choice("device for this experiment", place.type, ("cpu", "cuda"))
        results = run_experiment(cells, seeds, out, place, together or (3 if place.type == "cuda" else 1), compiled)
        if not results:
            raise ValueError(f"{out} holds no results yet. Give --seeds of 1 or more.")
        table = Table(*COLUMNS, box=None, pad_edge=False)
        for row in table_rows(results):
            table.add_row(*row)
        console.print(table, soft_wrap=False)
        with staged(out / _CURVES_NAME) as file:
            learning_curves(results).savefig(file, dpi=100)
        console.print(f"Learning curves: {out / _CURVES_NAME}")
