"""`hybrid-gdn export` and `hybrid-gdn push`."""

from pathlib import Path
from typing import Annotated

import typer

from ..publish import export as export_model
from .common import Debug, Overwrite, Private, Token, console, plain_errors
from .finish import push_folder


def export(
    model: Annotated[str, typer.Argument(help="Hub id or folder of a student.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.", show_default="as saved")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The largest relative error of the logits.", show_default="0.001; half: 0.05")
    ] = None,
    debug: Debug = False,
) -> None:
    """Write MODEL as stock qwen3_5_text, which loads with no code of ours."""
    with plain_errors(debug):
        result = export_model(model, out, dtype=dtype, tolerance=tolerance)
        console.print(
            f"Exported to {out}. Read back, its logits differ from the student's by {result.error:.1e} of their "
            f"spread (tolerance {result.tolerance:g}), and the KL is {result.kl:.1e}."
        )


def push(
    folder: Annotated[Path, typer.Argument(help="A saved student or an export.")],
    repo: Annotated[str, typer.Argument(help="The repository, as in me/model.")],
    private: Private = False,
    overwrite: Overwrite = False,
    token: Token = None,
    debug: Debug = False,
) -> None:
    """Upload FOLDER to the Hub."""
    with plain_errors(debug):
        push_folder(folder, repo, token, private, overwrite)
