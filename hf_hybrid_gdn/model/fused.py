"""Says when a layer may use fused GPU kernels in place of its PyTorch modules."""

import functools
import subprocess

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from .configuration_hybrid_gdn import HybridGDNConfig

LARGEST_HEAD = 128
# Where the hooks come from that change no result: those that wire a block up, and those that Transformers leaves in
# place after `output_hidden_states`.
_OWN_HOOKS = (f"{__package__}.blocks", output_capturing.__name__)


@functools.cache
def triton_runs() -> bool:
    """Whether Triton is installed and finds a GPU and the C compiler that it needs."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    # No Triton; no GPU or no compiler; no libcuda; a compiler that cannot be started, or that fails.
    except (ImportError, RuntimeError, AssertionError, OSError, subprocess.CalledProcessError):
        return False
    return True


def may_fuse(config: HybridGDNConfig, x: Tensor) -> bool:
    """Whether activations like `x` may go to Triton kernels. Under `torch.compile`, the compiler does the fusing."""
    if not x.is_cuda or torch.compiler.is_compiling() or config.recurrence_backend not in ("auto", "fla"):
        return False
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else x.dtype
    return dtype.itemsize == 2 and x.dtype != torch.float64 and config.head_dim <= LARGEST_HEAD and triton_runs()


def may_fuse_step(config: HybridGDNConfig, x: Tensor) -> bool:
    """The same for a single token. Those kernels have no backward pass, and take one precision throughout."""
    return x.shape[1] == 1 and not (torch.is_grad_enabled() or torch.is_autocast_enabled()) and may_fuse(config, x)


def is_watched(module: nn.Module) -> bool:
    """Whether a call of `module` does more than its class says: it has hooks, or is offloaded."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return "forward" in vars(module) or any(getattr(hook, "__module__", None) not in _OWN_HOOKS for hook in hooks)


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether a kernel may read the weights of `module` rather than call it. peft, for one, wraps modules."""
    return type(module) is kind and not is_watched(module)
