"""CUDA streams for work that runs beside the rest."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def side_stream(device: torch.device, purpose: str, priority: int = 0) -> torch.cuda.Stream:
    """One stream for each purpose, since each new stream costs cuBLAS a workspace."""
    return torch.cuda.Stream(device, priority)


def fork_point(x: Tensor, only_in_graphs: bool = True) -> torch.cuda.Event | None:
    """Marks where work may branch off. Outside a CUDA graph that costs host time, which only long work repays."""
    if not x.is_cuda or (only_in_graphs and not torch.cuda.is_current_stream_capturing()):
        return None
    return torch.cuda.current_stream(x.device).record_event()


def branch(fork: torch.cuda.Event | None, purpose: str, work: Callable[[], object]) -> Callable[[], None]:
    """Do `work` beside whatever follows `fork`, and return the function that makes the current stream wait for it.

    What `work` writes must have been allocated before `fork`, or by `work` itself. With no `fork` it is done in line.
    """
    if fork is None:
        work()
        return lambda: None
    # A branch is a few programs with a long wait, which should not also queue behind a large grid.
    stream = side_stream(fork.device, purpose, priority=-1)
    stream.wait_event(fork)
    with torch.cuda.stream(stream):
        work()
    return functools.partial(torch.cuda.current_stream(fork.device).wait_event, stream.record_event())
