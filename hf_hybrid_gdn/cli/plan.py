"""`hybrid-gdn plan`."""

import json
from typing import Annotated

import typer

from ..planning import plan as make_plan
from . import conversion_options as shared
from .common import Column, Debug, Delimiter, Dtype, Encoding, Token, console, plain_errors, text_source


def plan(
    teacher: shared.Teacher,
    keep_heads: shared.KeepHeads = None,
    keep: shared.Keep = None,
    window: shared.Window = None,
    lengths: Annotated[
        str | None, typer.Option(help="Context lengths, as in 4096,32K.", show_default="1K,4K,32K,128K")
    ] = None,
    memory: Annotated[str, typer.Option(help="The size of your card, as in 24GB.")] = "80GB",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    calibration: shared.Calibration = None,
    recipe: shared.RecipeName = "auto",
    device: Annotated[str | None, typer.Option(help="cpu plans for a CPU.", show_default="cuda")] = None,
    dtype: Dtype = None,
    steps: shared.Steps = None,
    seed: shared.Seed = 0,
    tokenizer: shared.Tokenizer = None,
    init: shared.Init = "taylor",
    selection: shared.Selection = "kl",
    readout: shared.Readout = "plain",
    column: Column = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    revision: shared.Revision = None,
    token: Token = None,
    debug: Debug = False,
) -> None:
    """Say what converting TEACHER would save and need. It takes seconds, and reads no weights."""
    with plain_errors(debug):
        result = make_plan(
            teacher,
            lengths=lengths,
            memory=memory,
            keep_heads=shared.keep_heads_value(keep_heads),
            keep=shared.keep_value(keep),
            window=window,
            calibration=text_source(calibration, column, encoding, delimiter),
            recipe=shared.recipe_value(recipe, steps, on_cpu=device == "cpu", headwise=keep_heads is not None),
            device=device,
            dtype=dtype,
            seed=seed,
            tokenizer=tokenizer,
            init=init,
            selection=selection,
            readout=readout,
            revision=revision,
            token=token,
        )
        if as_json:
            typer.echo(json.dumps(result.to_dict(), indent=1))
        else:
            console.print(result, soft_wrap=False)
