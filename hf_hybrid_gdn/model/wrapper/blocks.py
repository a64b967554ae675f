"""Wires the teacher's own blocks up to the hybrid's masks and GDN layers."""

import dis
import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..cache.layer_types import FULL, HYBRID, LINEAR
from ..layers.hooks import Keywords, WiringHook
from ..layers.mixer import Mixer
from .attention import intercept
from .masks import CONTINUES, PADDING


class _Parcel:
    """Arguments for the attention of a block that passes on only those it knows. They travel as its mask."""

    def __init__(self, arguments: Keywords) -> None:
        self.arguments = arguments

    def to(self, device: torch.device, **_: object) -> "_Parcel":
        """Accelerate moves a block's arguments to its device."""
        mask = self.arguments["attention_mask"]
        return _Parcel(self.arguments | {"attention_mask": mask.to(device) if isinstance(mask, Tensor) else mask})


def _unpacked(kwargs: Keywords) -> Keywords:
    mask = kwargs.get("attention_mask")
    return kwargs | mask.arguments if isinstance(mask, _Parcel) else dict(kwargs)


@functools.cache
def _passes_arguments_on(forward: Callable[..., object]) -> bool:
    """StableLM's and Nemotron's blocks take `**kwargs`, and never read them."""
    return any(step.argval == "kwargs" for step in dis.get_instructions(inspect.unwrap(forward)))


class MixerCall(nn.Module):
    """Stands at `self_attn`, where the block looks for its attention, and calls the `mixer` that it is handed."""

    def forward(self, hidden_states: Tensor, **kwargs: object) -> tuple[Tensor, None]:
        arguments = _unpacked(kwargs)
        return arguments.pop("mixer")(hidden_states, **arguments), None


class _BlockInputs(WiringHook):
    """Gives a block the mask for its type and, if it has one, its mixer."""

    def __init__(self, mask_type: str | None, has_mixer: bool, needs_parcel: bool = False) -> None:
        self.mask_type, self.has_mixer, self.needs_parcel = mask_type, has_mixer, needs_parcel

    def __call__(self, block: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple, Keywords]:
        kwargs = dict(kwargs)
        masks = kwargs.pop("masks", None)
        if masks is not None:
            kwargs["attention_mask"] = None if self.mask_type is None else masks[self.mask_type]
            if self.mask_type == FULL and CONTINUES in masks:
                kwargs[CONTINUES] = True
        if self.has_mixer:
            # Looked up on every call, because peft and `nn.DataParallel` replace modules.
            kwargs["mixer"] = block.linear_attn
        else:
            kwargs.pop("layout", None)
        if self.needs_parcel:
            ours = {name: kwargs.pop(name) for name in ("mixer", "layout", CONTINUES) if name in kwargs}
            kwargs["attention_mask"] = _Parcel(ours | {"attention_mask": kwargs.get("attention_mask")})
        return args, kwargs


class _OpenParcel(WiringHook):
    def __call__(self, attention: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple, Keywords]:
        return args, _unpacked(kwargs)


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
    if layer_idx in config.recurrent_layers:
        block.register_forward_pre_hook(_BlockInputs(PADDING, has_mixer=False), with_kwargs=True)
        return
    layer_type, attention = config.layer_types[layer_idx], block.get_submodule("self_attn")
    mask_type, has_mixer = {HYBRID: FULL, LINEAR: None}.get(layer_type, layer_type), layer_type in (LINEAR, HYBRID)
    needs_parcel = not _passes_arguments_on(type(block).forward)
    intercept(attention, config)
    block.register_forward_pre_hook(_BlockInputs(mask_type, has_mixer, needs_parcel), with_kwargs=True)
    if needs_parcel:
        attention.register_forward_pre_hook(_OpenParcel(), with_kwargs=True)
    if not has_mixer:
        return
    block.linear_attn = mixer_class.for_attention(config, layer_idx, attention)
    if mixer_class.replaces_attention:
        block.self_attn = MixerCall()
    else:
        attention.register_forward_pre_hook(_MixerAsSoftmax(), with_kwargs=True)
