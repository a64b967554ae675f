"""Devices and precisions: which one is meant, how much memory it has, and what to say when that runs out."""

import contextlib
import math
from collections.abc import Iterator

import torch

_HOST_FULL = "DefaultCPUAllocator: can't allocate memory"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def resolve_device(device: str | int | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
        return torch.empty(0, device=resolved).device
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"Device {str(device)!r} is not available. Use 'cpu', or 'cuda' if there is a GPU.") from None


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"Unknown dtype {name!r}. Choose one of: {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def working_dtype(device: torch.device) -> torch.dtype:
    """bf16 where that is fast, and otherwise fp32."""
    return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def device_memory(device: torch.device) -> float:
    """The bytes that this process may use. It does not depend on what is free, so that runs can be repeated."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)


@contextlib.contextmanager
def memory_capped(device: torch.device, most_bytes: int | None) -> Iterator[None]:
    """Hold this process to so many bytes of a GPU, unless it has a lower limit already."""
    if most_bytes is None or most_bytes >= device_memory(device):
        yield
        return
    share = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(share * most_bytes / device_memory(device), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(share, device)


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
