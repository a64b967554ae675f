"""Steps in behind the teacher's attention module, where its queries, keys and values are finished.

The module does all that is particular to its family, and then calls the function that its configuration names in
Transformers' `AttentionInterface`: https://huggingface.co/docs/transformers/attention_interface
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..layers.adoption import family_of
from ..ops.attention.reference import Heads
from ..ops.backends import may_flash, may_fuse_step

_INTERFACE = "hybrid_gdn"
# SDPA may choose cuDNN, which plans anew for each length and each count of kept heads. Only a long prompt repays that.
_WORTH_PLANNING = 65536


class _Overlay:
    """Another object, with a few attributes replaced."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # copying and pickling ask for these before there is a base
            raise AttributeError(name)
        return getattr(self._base, name)


def intercept(attention: Any, config: PreTrainedConfig) -> None:
    """Have `attention` attend through `_attend`. It then takes one more argument, `attend`."""
    attention.config = _Overlay(config.teacher_config, _attn_implementation=_INTERFACE, hybrid=config, attend=_attend)


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """Causal attention in which the last query sees the last key. SDPA would align the first ones."""
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=True, scale=scaling)[0]
    return output.transpose(1, 2).contiguous()


def softmax_attention(
    attention: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    continues: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The implementation that the user chose, or a faster stand-in for SDPA.

    `continues` says that the queries follow cached tokens, and that a missing mask is causal all the same.
    """
    config = cast(PreTrainedConfig, attention.config).hybrid
    implementation = config._attn_implementation
    scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
    _, heads, length, _ = query.shape
    if continues and mask is None:
        return _flash_attention(query, key, value, scaling), None
    if implementation == "sdpa" and not attention.training:
        is_padding_mask = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
        if is_padding_mask and may_fuse_step(config, query[:, 0]):
            from ..ops.attention.kernels import attend

            return attend(query, key, value, mask, scaling), None
        is_subset = heads < config.num_attention_heads
        if mask is None and is_subset and 1 < length < _WORTH_PLANNING and may_flash(config, query):
            # A static cache is longer than its first prompt.
            return _flash_attention(query, key[:, :, :length], value[:, :, :length], scaling), None
    function = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, family_of(attention).eager_attention_forward)
    # Flash attention looks its own name up in the module's configuration.
    return function(_Overlay(attention, config=config.teacher_config), query, key, value, mask, **kwargs)


def _attend(
    attention: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attend: Callable[[Heads], Tensor] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Softmax attention, or else `attend`, which must return [B, T, H, D]."""
    if attend is None:
        return softmax_attention(attention, query, key, value, attention_mask, **kwargs)

    def softmax(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return softmax_attention(attention, query, key, value, attention_mask, **kwargs)[0]

    scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
    heads = Heads(query, key, value, softmax, family_of(attention), scaling, kwargs.get("softcap"), kwargs.get("s_aux"))
    return attend(heads), None


# A process may hold several releases of this file, as remote code. Each model must reach the one that it was built by.
AttentionInterface.register(_INTERFACE, lambda module, *args, **kwargs: module.config.attend(module, *args, **kwargs))
