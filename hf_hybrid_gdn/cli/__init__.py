"""The `hybrid-gdn` command."""

from typing import Annotated

import typer

from ..utils.version import __version__
from . import convert, distill, evaluate, plan, publish, recall, serve
from .flags import with_flag_groups

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"hybrid-gdn {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Turn a pretrained Transformer into a Gated DeltaNet hybrid."""


for command in (
    plan.plan,
    convert.convert,
    evaluate.evaluate,
    distill.distill,
    serve.serve,
    publish.export,
    publish.push,
    recall.recall,
):
    app.command()(with_flag_groups(command))
