"""An OpenAI-compatible endpoint for a student, from Transformers' own server."""

import os
import socket

import torch
from transformers.utils import is_serve_available

from ...utils.capacity import resolve_device, resolve_dtype


def _listen(host: str, port: int) -> socket.socket:
    if not 0 < port < 2**16:
        raise ValueError(f"--port is a number from 1 to 65535, not {port}.")
    try:
        return socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0])
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host.") from None


def serve(
    name: str | os.PathLike, host: str, port: int, device: str | None = None, dtype: str | torch.dtype | None = None
) -> None:
    """Answer requests for the model `name` until interrupted. It is a student, or an adapter of one."""
    if not is_serve_available():
        raise ModuleNotFoundError('Serving needs more packages. Run pip install "hf-hybrid-gdn[serve]".')
    from .server import StudentServer

    place = resolve_device(device)
    precision = resolve_dtype(dtype) or (torch.float32 if place.type == "cpu" else "auto")
    # Taken first, so that a busy port is reported before the weights are read.
    with _listen(host, port) as listener:
        StudentServer(os.fspath(name), listener, str(place), str(precision).removeprefix("torch."))
