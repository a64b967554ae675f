"""The options, messages and error handling that the commands share."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from huggingface_hub.errors import StrictDataclassError
from rich.console import Console
from safetensors import SafetensorError

from ..utils.terminal import printable


class PlainConsole(Console):
    """Prints paths, messages and generated text as they are: not as markup, and not as a terminal's commands."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)

    def print(self, *objects: object, **options: Any) -> None:
        super().print(*(printable(each) if isinstance(each, str) else each for each in objects), **options)


console, errors = PlainConsole(), PlainConsole(stderr=True)

_USER_ERRORS = (
    *(ValueError, OSError, FloatingPointError, ImportError),
    *(SafetensorError, StrictDataclassError, torch.OutOfMemoryError),
)
# The panels of the help.
MORE, FILES, HUB = "More options", "Reading text", "The Hub"
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ...", show_default="cuda if there is one")]
Dtype = Annotated[
    str | None,
    typer.Option(
        help="float32, bfloat16 or float16.", show_default="as saved; to run on a CPU: float32", rich_help_panel=MORE
    ),
]
Text = Annotated[
    str | None,
    typer.Option(help="Text to score: file, folder or Hub dataset.", show_default="a sample", rich_help_panel=MORE),
]
Private = Annotated[bool, typer.Option("--private", help="Make a new repository private.", rich_help_panel=HUB)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a repository's model.", rich_help_panel=HUB)]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.", rich_help_panel=MORE)]
Token = Annotated[str | None, typer.Option(help="A Hub token.", show_default="your login", rich_help_panel=HUB)]


@contextlib.contextmanager
def reporting_errors(debug: bool) -> Iterator[None]:
    """Show each warning and error as one message without source code, unless `debug` is set."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: errors.print(f"Warning: {message}", style="yellow")
            yield
    except _USER_ERRORS as error:
        if debug:
            raise
        advice = ". The weights are damaged, or the disk is full." if isinstance(error, SafetensorError) else ""
        errors.print(f"Error: {error}{advice}", style="red")
        raise typer.Exit(1) from None
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        if debug:
            raise
        advice = "Memory ran out." if isinstance(error, MemoryError) else "Run it again with --debug to see where."
        errors.print(f"Error: {error!r}. {advice}", style="red")
        raise typer.Exit(1) from None


def integers(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[]").split(",") if part.strip()]
    except ValueError:
        raise ValueError(f"{option} takes whole numbers with commas between them, not {text!r}.") from None
