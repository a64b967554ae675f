"""Says when a layer may use fused GPU kernels in place of its PyTorch modules."""

import functools
import subprocess

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import logging

logger = logging.get_logger("transformers.hybrid_gdn")

BACKENDS = ("auto", "fla", "chunked", "reference")
LARGEST_HEAD = 128


@functools.cache
def triton_runs() -> bool:
    """Whether Triton is installed and finds a GPU and the C compiler that it needs."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    # No Triton; no GPU or no compiler; no libcuda; a compiler that cannot be started, or that fails.
    except (ImportError, RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        logger.warning(f"Triton cannot run here ({error}), so the GDN layers use their slower PyTorch form.")
        return False
    return True


def may_fuse(config: PreTrainedConfig, x: Tensor, largest_head: int = LARGEST_HEAD) -> bool:
    """Whether activations like `x` may go to Triton kernels. Under `torch.compile`, the compiler does the fusing."""
    if not x.is_cuda or torch.compiler.is_compiling() or config.recurrence_backend not in ("auto", "fla"):
        return False
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else x.dtype
    return dtype.itemsize == 2 and x.dtype != torch.float64 and config.head_dim <= largest_head and triton_runs()


def may_fuse_step(config: PreTrainedConfig, x: Tensor) -> bool:
    """The same for a single token. Those kernels have no backward pass, and take one precision throughout."""
    return x.shape[1] == 1 and not (torch.is_grad_enabled() or torch.is_autocast_enabled()) and may_fuse(config, x)


def has_flash(device: torch.device, head_dim: int) -> bool:
    """Whether PyTorch's own FlashAttention runs on this device, given half precision."""
    if device.type != "cuda" or torch.version.hip or torch.compiler.is_compiling():
        return False
    fits = head_dim % 8 == 0 and head_dim <= LARGEST_HEAD
    return fits and torch.backends.cuda.is_flash_attention_available() and _capability(device) >= 8


@functools.cache
def _capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def may_flash(config: PreTrainedConfig, x: Tensor) -> bool:
    """Whether FlashAttention may stand in for SDPA at inference, for activations like `x`."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled() or config._attn_implementation != "sdpa":
        return False
    return x.dtype.itemsize == 2 and config.recurrence_backend != "reference" and has_flash(x.device, config.head_dim)


def sharing_a_core(programs: int, warps: int) -> dict[str, int]:
    """Launch options that leave registers for `programs` programs, so that one works while another waits."""
    registers = {} if torch.version.hip else {"maxnreg": 2**16 // (programs * warps * 32)}
    return {"num_warps": warps, **registers}


@functools.cache
def on_device(indices: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copied once, by a prefill: a CUDA graph cannot record a copy from the host."""
    return torch.tensor(indices, dtype=dtype, device=device)
