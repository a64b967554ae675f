"""`hybrid-gdn plan`."""

import json
from typing import Annotated

import typer

from ..planning import plan as make_plan
from .common import Debug, Token, console, reporting_errors
from .flags import ConversionFlags, Teacher, TextFlags


def plan(
    teacher: Teacher,
    *,
    conversion: ConversionFlags,
    lengths: Annotated[
        str | None, typer.Option(help="Context lengths, as in 4096,32K.", show_default="1K,4K,32K,128K")
    ] = None,
    memory: Annotated[str, typer.Option(help="The size of your card, as in 24GB.")] = "80GB",
    gpus: Annotated[int, typer.Option(help="How many such cards serve it together.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    device: Annotated[str | None, typer.Option(help="cpu plans for a CPU.", show_default="cuda")] = None,
    reading: TextFlags,
    token: Token = None,
    debug: Debug = False,
) -> None:
    """Say what converting TEACHER would save and need. It takes seconds, and reads no weights."""
    with reporting_errors(debug):
        arguments = conversion.arguments(reading, "cpu" if device == "cpu" else "cuda")
        result = make_plan(teacher, lengths=lengths, memory=memory, gpus=gpus, device=device, token=token, **arguments)
        if as_json:
            typer.echo(json.dumps(result.to_dict(), indent=1))
        else:
            console.print(result, soft_wrap=False)
