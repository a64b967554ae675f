"""Builds hybrids out of a teacher's configuration and tensors."""

import copy
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.cache.layer_types import FULL, LINEAR, SLIDING, attention_types
from ..model.layers.modules import FullPrecision

Module = TypeVar("Module", bound=nn.Module)


def full_attention_layers(config: HybridGDNConfig) -> list[int]:
    """The teacher's layers whose cache grows with the text. One that slides has a bounded cache already."""
    kinds = attention_types(config.teacher_config)
    # Phi-3.5 and its like state a window that no text can fill.
    slides_in_name_only = FULL not in kinds and (config.sliding_window or 0) >= config.max_position_embeddings
    return [index for index, kind in enumerate(kinds) if kind == FULL or (kind == SLIDING and slides_in_name_only)]


def hybrid_config(
    teacher: PreTrainedConfig,
    converted: Collection[int] = (),
    **options: object,
) -> HybridGDNConfig:
    """The configuration of a student whose layers `converted` have GDN. With none, it is the teacher in our wrapper."""
    text_config = teacher.get_text_config()
    layer_types = attention_types(text_config)
    for index in converted:
        layer_types[index] = LINEAR
    name = teacher.name_or_path
    return HybridGDNConfig(
        teacher_config=text_config,
        layer_types=layer_types,
        teacher_name_or_path=os.path.abspath(name) if os.path.exists(name) else name or None,
        **options,
    )


def _owner(model: PreTrainedModel, path: str) -> PreTrainedModel:
    """The innermost model that is, or holds, the module at `path`."""
    while not isinstance(module := model.get_submodule(path), PreTrainedModel):
        path = path.rpartition(".")[0]
    return module


def _start_what_is_missing(model: PreTrainedModel, given: Collection[str]) -> None:
    """Give values to the tensors that no checkpoint holds: RoPE's frequencies, and whatever a subclass adds."""
    for path, module in model.named_modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        missing = {name: tensor for name, tensor in own if f"{path}.{name}".lstrip(".") not in given}
        for name, tensor in missing.items():
            empty = torch.empty_like(tensor, device="cpu")
            setattr(module, name, nn.Parameter(empty) if isinstance(tensor, nn.Parameter) else empty)
        if missing:
            _owner(model, path)._init_weights(module)


def assemble(
    config: HybridGDNConfig,
    weights: Mapping[str, Tensor],
    mixers: Mapping[int, nn.Module],
    model_class: type[HybridGDNForCausalLM] = HybridGDNForCausalLM,
) -> HybridGDNForCausalLM:
    """A frozen model that shares its tensors with the teacher's `weights` and with `mixers`."""
    with torch.device("meta"):
        model = model_class(config)
    tensors = dict(weights)
    for index, mixer in mixers.items():
        tensors |= mixer.state_dict(prefix=f"model.layers.{index}.linear_attn.")
    wanted = model.state_dict()
    if absent := [name for name in wanted if name.startswith(("model.", "lm_head.")) and name not in tensors]:
        raise ValueError(f"The teacher has no {absent[0]}. Merge any adapters into it first.")

    # Before the teacher's tensors are in place, so that nothing can write to them.
    _start_what_is_missing(model, tensors)
    model.load_state_dict({name: tensors[name] for name in wanted if name in tensors}, assign=True, strict=False)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.get_input_embeddings().weight
    return model.eval().requires_grad_(False)


def always_fp32(module: nn.Module) -> set[nn.Parameter]:
    """The parameters that keep their precision whatever the model's."""
    return {
        parameter for part in module.modules() if isinstance(part, FullPrecision) for parameter in part.parameters()
    }


def placed(
    module: Module,
    device: torch.device,
    dtype: torch.dtype,
    copy_tensors: bool = False,
    replacing: Mapping[int, Any] | None = None,
) -> Module:
    """A frozen copy of `module` on `device`. Buffers, and parameters that are always fp32, keep their precision.

    Args:
        copy_tensors: Share no memory with `module`, even where it is on that device and in that precision already.
        replacing: What stands in the copy for some of the parts or tensors, by their `id`.
    """
    copies = dict(replacing or {})
    replaced = [part for part in module.modules() if id(part) in copies]
    skipped = {id(tensor) for part in replaced for tensor in (*part.parameters(), *part.buffers())} | copies.keys()
    exact = always_fp32(module)
    for buffer in module.buffers():
        if id(buffer) not in skipped:
            copies[id(buffer)] = buffer.to(device, copy=True)
    for parameter in module.parameters():
        if id(parameter) not in skipped:
            tensor = parameter.detach().to(device, parameter.dtype if parameter in exact else dtype, copy=copy_tensors)
            copies[id(parameter)] = nn.Parameter(tensor, requires_grad=False)
    return copy.deepcopy(module, copies)
