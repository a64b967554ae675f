"""What a device is, how much memory it has, and what to tell the user when it runs out."""

import contextlib
import math
from collections.abc import Iterator

import torch

_HOST_FULL = "DefaultCPUAllocator: can't allocate memory"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def device_memory(device: torch.device) -> float:
    """The bytes that this process may use. It does not depend on what is free, so that runs can be repeated."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)


@contextlib.contextmanager
def out_of_memory_advice(doing: str, advice: str) -> Iterator[None]:
    """Say what to change if an allocation fails. The opening words stay those that batch-size finders look for."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and _HOST_FULL not in str(error):
            raise
        cause = _HOST_FULL if _HOST_FULL in str(error) else "CUDA out of memory"
        raise torch.OutOfMemoryError(f"{cause}. There was no room for {doing}. {advice}") from error
