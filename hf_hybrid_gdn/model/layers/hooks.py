"""Tells whether a kernel or a CUDA graph may go around a module without changing what the model does."""

from typing import Any, TypeAlias

from torch import nn
from transformers.utils import output_capturing

# The keyword arguments of a module's call, as a hook sees them.
Keywords: TypeAlias = dict[str, Any]


class WiringHook:
    """A hook of this model's own. It only hands arguments on, so it does not count against a fast path."""


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` does more than its class says: someone has hooked it, or it is offloaded."""
    if "forward" in vars(module):
        return True
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        # Transformers leaves its own in place after `output_hidden_states`, and they change no result.
        is_recorder = getattr(hook, "__module__", None) == output_capturing.__name__
        if not (isinstance(hook, WiringHook) or is_recorder):
            return True
    return False


def is_unmodified(module: nn.Module, expected: type) -> bool:
    """Whether a kernel may read the weights of `module` rather than call it. peft, for one, wraps modules."""
    return type(module) is expected and not has_foreign_hooks(module)
