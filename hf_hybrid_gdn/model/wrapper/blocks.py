"""Wires the teacher's own blocks up to the hybrid's masks and GDN layers."""

import functools
from collections.abc import Callable

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..cache.layer_types import FULL, HYBRID, LINEAR
from ..layers.hooks import Keywords, WiringHook
from ..layers.mixer import Mixer
from .attention import intercept
from .masks import CONTINUES


class MixerCall(nn.Module):
    """Stands at `self_attn`, where the block looks for its attention, and calls the `mixer` that it is handed."""

    def forward(self, hidden_states: Tensor, *, mixer: Callable[..., Tensor], **kwargs: object) -> tuple[Tensor, None]:
        return mixer(hidden_states, **kwargs), None


class _BlockInputs(WiringHook):
    """Gives a block the mask for its type and, if it has one, its mixer."""

    def __init__(self, layer_type: str) -> None:
        self.mask_type = FULL if layer_type == HYBRID else layer_type
        self.has_mixer = layer_type in (LINEAR, HYBRID)

    def __call__(self, block: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple, Keywords]:
        kwargs = dict(kwargs)
        masks = kwargs.pop("masks", None)
        if masks is not None:
            kwargs["attention_mask"] = masks[self.mask_type] if self.mask_type != LINEAR else None
            if self.mask_type == FULL and CONTINUES in masks:
                kwargs[CONTINUES] = True
        if self.has_mixer:
            # Looked up on every call, because peft and `nn.DataParallel` replace modules.
            kwargs["mixer"] = block.linear_attn
        else:
            kwargs.pop("layout", None)
        return args, kwargs


class _MixerAsSoftmax(WiringHook):
    """Has the teacher's attention module call the mixer in place of its softmax. Only the mixer gets the cache."""

    def __call__(self, attention: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple, Keywords]:
        kwargs = dict(kwargs)
        kwargs["attend"] = functools.partial(
            kwargs.pop("mixer"),
            x=args[0] if args else kwargs["hidden_states"],
            rope=kwargs.get("position_embeddings"),
            layout=kwargs.pop("layout", None),
            cache=kwargs.pop("cache", None),
        )
        return args, kwargs


def wire_block(block: nn.Module, config: PreTrainedConfig, layer_idx: int, mixer_class: type[Mixer]) -> None:
    """Turn one of the teacher's blocks, in place, into what `config.layer_types` says."""
    layer_type, attention = config.layer_types[layer_idx], block.get_submodule("self_attn")
    intercept(attention, config)
    block.register_forward_pre_hook(_BlockInputs(layer_type), with_kwargs=True)
    if layer_type not in (LINEAR, HYBRID):
        return
    block.linear_attn = mixer_class.for_attention(config, layer_idx, attention)
    if mixer_class.replaces_attention:
        block.self_attn = MixerCall()
    else:
        attention.register_forward_pre_hook(_MixerAsSoftmax(), with_kwargs=True)
