"""CUDA streams for work that runs beside the rest."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One stream for each purpose, since each new stream costs cuBLAS a workspace."""
    return torch.cuda.Stream(device)


def fork_point(x: Tensor) -> torch.cuda.Event | None:
    """Marks where a CUDA graph that is being recorded may fork. Outside one, a second stream would cost host time."""
    if not x.is_cuda or torch.compiler.is_compiling() or not torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.current_stream(x.device).record_event()


def run_from(fork: torch.cuda.Event | None, device: torch.device, work: Callable[[], Tensor]) -> Tensor:
    """Do `work`, on the device beside whatever has been launched since `fork`."""
    if fork is None:
        return work()
    branch = side_stream(device, "branch")
    branch.wait_event(fork)
    with torch.cuda.stream(branch):
        result = work()
    torch.cuda.current_stream(device).wait_stream(branch)
    return result
