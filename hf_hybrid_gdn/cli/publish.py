"""`hybrid-gdn export` and `hybrid-gdn push`."""

from pathlib import Path
from typing import Annotated

import typer

from ..export import export as export_model
from .common import Debug, Overwrite, Private, Token, console, reporting_errors
from .finish import push_folder


def export(
    model: Annotated[str, typer.Argument(help="Hub id or folder of a student, or of an adapter for one.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder, or a new file NAME.gguf.")],
    dtype: Annotated[
        str | None, typer.Option(help="f32, bf16, f16 or, for GGUF, q8_0.", show_default="as saved")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The largest relative error of the logits.", show_default="by precision")
    ] = None,
    debug: Debug = False,
) -> None:
    """Write MODEL as stock qwen3_5_text or as GGUF, which run with no code of ours."""
    with reporting_errors(debug):
        result = export_model(model, out, dtype=dtype, tolerance=tolerance)
        console.print(
            f"Exported to {out}. Its logits differ from the student's by {result.error:.1e} of their "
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
    with reporting_errors(debug):
        push_folder(folder, repo, token, private, overwrite)
