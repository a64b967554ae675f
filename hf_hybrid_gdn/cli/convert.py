"""`hybrid-gdn convert`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from ..capacity import resolve_device
from ..convert.options import INITS, SELECTIONS, resolve_recipe
from ..model import HybridGDNForCausalLM
from ..outputs import check_free
from ..publish.hub import check_destination
from .common import (
    Column,
    Debug,
    Delimiter,
    Device,
    Dtype,
    Encoding,
    Overwrite,
    Private,
    Push,
    Text,
    Token,
    integers,
    plain_errors,
    text_source,
)
from .finish import finish, is_first_rank, push_saved, resumable


def _keep(text: str) -> float | list[int]:
    try:
        return float(text)
    except ValueError:
        return integers(text, "--keep, unless it is a share such as 0.25,")


def convert(
    teacher: Annotated[str, typer.Argument(help="Hub id or folder of a decoder-only Transformer.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the student.")],
    init: Annotated[str, typer.Option(help=", ".join(INITS) + ".")] = "taylor",
    keep: Annotated[str, typer.Option(help="Layers that stay softmax: a share, or indices as in 0,16 or 3,")] = "0.25",
    selection: Annotated[str, typer.Option(help=", ".join(SELECTIONS) + ".")] = "kl",
    calibration: Annotated[
        str | None, typer.Option(help="File, folder, glob or Hub dataset.", show_default="the teacher writes it")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Hub id or folder.", show_default="the teacher's")] = None,
    recipe: Annotated[str, typer.Option(help="quick, standard or paper. auto is standard on a GPU.")] = "auto",
    steps: Annotated[int | None, typer.Option(help="Alignment steps per layer.", show_default="the recipe's")] = None,
    window: Annotated[int | None, typer.Option(help="Also attend exactly to this many recent tokens, e.g. 64.")] = None,
    seed: int = 0,
    device: Device = None,
    dtype: Dtype = None,
    text: Text = None,
    column: Column = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    revision: Annotated[str | None, typer.Option(help="The teacher's branch, tag or commit.")] = None,
    push: Push = None,
    private: Private = False,
    overwrite: Overwrite = False,
    token: Token = None,
    readout: Annotated[str, typer.Option(help="plain, or orthogonal to read states through Newton-Schulz.")] = "plain",
    debug: Debug = False,
) -> None:
    """Convert TEACHER, save the student in OUT, and compare the two. Run it again to go on after a stop."""
    with plain_errors(debug):
        check_free(out, folder=True)
        source, scored = (text_source(each, column, encoding, delimiter) for each in (calibration, text))
        place = resolve_device(device)
        budget = resolve_recipe(recipe, place)
        repo = push and check_destination(push, token, overwrite)
        # `from_teacher` checks these against its literals.
        choices: dict[str, Any] = {"init": init, "selection": selection, "readout": readout}
        with resumable(out) as workspace:
            student = HybridGDNForCausalLM.from_teacher(
                teacher,
                keep=_keep(keep),
                calibration=source,
                tokenizer=tokenizer,
                recipe=budget if steps is None else dataclasses.replace(budget, steps=steps),
                window=window,
                seed=seed,
                device=device,
                dtype=dtype,
                revision=revision,
                token=token,
                workspace=workspace,
                **choices,
            )
        if is_first_rank():
            finish(student, out, student.config.teacher_name_or_path or teacher, scored, token)
            if repo:
                push_saved(out, repo, token, private, overwrite)
