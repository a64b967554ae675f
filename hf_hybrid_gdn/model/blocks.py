"""Wires the teacher's own blocks up to the hybrid's masks and GDN layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from .attention import intercept
from .configuration_hybrid_gdn import FULL, HYBRID, LINEAR, HybridGDNConfig
from .gated_delta_net import GatedDeltaNet
from .headwise import HeadwiseMemory
from .masks import CONTINUES
from .window import WindowedGatedDeltaNet


class RMSNorm(LlamaRMSNorm):
    """The standard RMS norm in one GPU kernel rather than eight. It rounds once, where Llama's rounds twice."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not hidden_states.is_cuda:
            return super().forward(hidden_states)
        if hidden_states.dtype == self.weight.dtype and not torch.is_autocast_enabled():
            return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)
        # PyTorch's kernel takes no weight of another precision.
        normalised = F.rms_norm(hidden_states, self.weight.shape, None, self.variance_epsilon)
        return self.weight * normalised.to(hidden_states.dtype)


def use_fast_norms(decoder: nn.Module) -> None:
    """Most families have a class of their own with the very code of Llama's norm. Any other norm is left alone."""

    def code(kind: type[nn.Module]) -> tuple[Any, ...]:
        compiled = kind.forward.__code__
        return compiled.co_code, compiled.co_names, compiled.co_consts

    for module in decoder.modules():
        if code(type(module)) == code(LlamaRMSNorm):
            module.__class__ = RMSNorm


def use_stock_norms(decoder: nn.Module) -> None:
    """Undo `use_fast_norms`, so that the decoder rounds just as its teacher does."""
    for module in decoder.modules():
        if isinstance(module, RMSNorm):
            module.__class__ = LlamaRMSNorm


class MixerCall(nn.Module):
    """Stands at `self_attn`, where the block looks for its attention, and calls the `mixer` that it is handed."""

    def forward(self, hidden_states: Tensor, *, mixer: Callable[..., Tensor], **kwargs: Any) -> tuple[Tensor, None]:
        return mixer(hidden_states, **kwargs), None


class _BlockInputs:
    """A hook that gives a block the mask for its type and, if it has one, its GDN layer."""

    def __init__(self, layer_type: str) -> None:
        self.mask_type = FULL if layer_type == HYBRID else layer_type
        self.has_mixer = layer_type in (LINEAR, HYBRID)

    def __call__(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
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


def _hand_over_to_memory(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the teacher's attention module. The memory gets the cache, and stores only the kept heads in it."""
    kwargs = dict(kwargs)
    kwargs["attend"] = functools.partial(
        kwargs.pop("mixer"),
        x=args[0] if args else kwargs["hidden_states"],
        rope=kwargs.get("position_embeddings"),
        layout=kwargs.pop("layout", None),
        cache=kwargs.pop("cache", None),
    )
    return args, kwargs


def make_mixer(config: HybridGDNConfig, layer_idx: int, attention: nn.Module) -> GatedDeltaNet | WindowedGatedDeltaNet:
    """The GDN layer that replaces `attention`. A window takes that module over."""
    if config.window is None:
        return GatedDeltaNet(config, layer_idx)
    intercept(attention, config)
    return WindowedGatedDeltaNet(config, layer_idx, attention)


def wire_block(block: Any, config: HybridGDNConfig, layer_idx: int) -> None:
    """Turn one of the teacher's blocks, in place, into what `config.layer_types` says."""
    assert config.layer_types is not None
    layer_type = config.layer_types[layer_idx]
    if config.kept_heads is not None and layer_type in (LINEAR, HYBRID):
        intercept(block.self_attn, config)
        block.self_attn.register_forward_pre_hook(_hand_over_to_memory, with_kwargs=True)
        block.linear_attn = HeadwiseMemory(config, layer_idx, config.kept_heads_in(layer_idx))
    elif layer_type == LINEAR:
        block.linear_attn = make_mixer(config, layer_idx, block.self_attn)
        block.self_attn = MixerCall()
    else:
        intercept(block.self_attn, config)
    block.register_forward_pre_hook(_BlockInputs(layer_type), with_kwargs=True)
