"""`hybrid-gdn serve`."""

from typing import Annotated

import typer

from ..serve import local
from .common import Debug, Device, Dtype, reporting_errors


def serve(
    student: Annotated[str, typer.Argument(help="Hub id or folder of a student, or of an adapter for one.")],
    host: Annotated[str, typer.Option(help="The address to listen on. Anyone who reaches it may ask.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 8000,
    device: Device = None,
    dtype: Dtype = None,
    debug: Debug = False,
) -> None:
    """Answer OpenAI-style requests for the model STUDENT, one at a time. For many at once, use vllm serve."""
    with reporting_errors(debug):
        local.serve(student, host, port, device, dtype)
