"""The options that `convert` and `plan` share. Those that most users need have no panel, and so come first."""

import dataclasses
from typing import Annotated

import torch
import typer

from ..convert.options import INITS, SELECTIONS, resolve_recipe
from ..convert.recipe import Recipe
from ..quantities import parse_share
from .common import HUB, MORE, integers

_ABLATIONS = "Ablations"
Teacher = Annotated[str, typer.Argument(help="Hub id or folder of a decoder-only Transformer.")]
KeepHeads = Annotated[
    str | None,
    typer.Option(help="Make a head-wise student, the best kind. Heads to keep: 1/8, 0.125, 12.5%, or 7:2,8:0."),
]
Keep = Annotated[
    str | None,
    typer.Option(
        help="Or replace whole layers. Those to keep: a share (0.25, 25%, 1/4), or indices (0,16 or 3,).",
        show_default="0.25",
    ),
]
Window = Annotated[
    int | None,
    typer.Option(help="Recent tokens that are attended to exactly.", show_default="256 with --keep-heads"),
]
Calibration = Annotated[
    str | None, typer.Option(help="Your text: file, folder, glob or Hub dataset.", show_default="the teacher writes it")
]
RecipeName = Annotated[str, typer.Option(help="quick, standard or paper. auto is standard on a GPU.")]
Steps = Annotated[
    int | None, typer.Option(help="Alignment steps per layer.", show_default="the recipe's", rich_help_panel=MORE)
]
Seed = Annotated[int, typer.Option(help="The same seed gives the same student.", rich_help_panel=MORE)]
Tokenizer = Annotated[
    str | None, typer.Option(help="Hub id or folder.", show_default="the teacher's", rich_help_panel=MORE)
]
Revision = Annotated[str | None, typer.Option(help="The teacher's branch, tag or commit.", rich_help_panel=HUB)]
Init = Annotated[str, typer.Option(help=", ".join(INITS) + ".", rich_help_panel=_ABLATIONS)]
Selection = Annotated[str, typer.Option(help=", ".join(SELECTIONS) + ".", rich_help_panel=_ABLATIONS)]
Readout = Annotated[
    str, typer.Option(help="plain, or orthogonal to read states through Newton-Schulz.", rich_help_panel=_ABLATIONS)
]


def keep_value(text: str | None) -> float | list[int] | None:
    if text is None:
        return None
    share = parse_share(text)
    return integers(text, "--keep, unless it is a share such as 0.25,") if share is None else share


def keep_heads_value(text: str | None) -> str | list[list[int]] | None:
    if text is None or ":" not in text:
        return text
    return [
        integers(pair.replace(":", ","), "Each layer:head of --keep-heads") for pair in text.split(",") if pair.strip()
    ]


def recipe_value(name: str, steps: int | None, on_cpu: bool, headwise: bool) -> str | Recipe:
    recipe = resolve_recipe(name, torch.device("cpu" if on_cpu else "cuda"), headwise)
    return name if steps is None else dataclasses.replace(recipe, steps=steps)
