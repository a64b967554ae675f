"""Runs a server in another process, on the loopback address."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def client_of(command, log, environment=None, patience=400):
    """An OpenAI client, once the server answers. `command` gets the `--port` option."""
    import openai

    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    options = {"env": os.environ | (environment or {}), "stderr": subprocess.STDOUT, "start_new_session": True}
    with log.open("w") as file, subprocess.Popen([*command, "--port", str(port)], stdout=file, **options) as server:
        try:
            for _ in range(10 * patience):
                with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
                    client.get(f"http://127.0.0.1:{port}/health", cast_to=bytes)
                    break
                if server.poll() is not None:
                    pytest.fail(f"The server stopped:\n{log.read_text()[-6000:]}")
                time.sleep(0.1)
            yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
