"""The `hybrid-gdn` command."""

import typer

from . import convert, distill, evaluate, publish, recall

app = typer.Typer(
    help="Turn a pretrained Transformer into a Gated DeltaNet hybrid.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (convert.convert, evaluate.evaluate, distill.distill, publish.export, publish.push, recall.recall):
    app.command()(command)
