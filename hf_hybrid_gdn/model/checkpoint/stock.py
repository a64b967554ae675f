"""Loads a stock model, and unpacks the quantised formats that a student cannot hold as they are."""

import os
from typing import Any

from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from .files import HubOptions

# Transformers unpacks these itself on most machines, compressed-tensors on all, and they have no backward pass.
_UNPACKED_BY_TRANSFORMERS = ("fp8", "mxfp4", "compressed-tensors")
# GPT-QModel rewrites these as it loads them, so they would be saved wrongly. Each has its back end in plain PyTorch.
GPTQMODEL_BACKENDS = {"gptq": "torch", "awq": "torch_awq"}


def sees_images(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config


def unpacked_format(config: PreTrainedConfig) -> dict[str, Any] | None:
    """A checkpoint's `quantization_config`, if it is of a format whose weights are unpacked as they are loaded."""
    fields = getattr(config, "quantization_config", None)
    methods = (*_UNPACKED_BY_TRANSFORMERS, *GPTQMODEL_BACKENDS)
    return fields if isinstance(fields, dict) and fields.get("quant_method") in methods else None


def _unpacked_weights(packed: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors of a model that GPT-QModel has loaded, as its plain class names them."""
    try:
        from gptqmodel.nn_modules.qlinear import AWQuantLinear, BaseQuantLinear
        from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    except ImportError as error:
        raise ImportError("A teacher in GPTQ or AWQ needs: pip install -U gptqmodel optimum") from error

    def matrix(linear: Any) -> Tensor:
        if isinstance(linear, AWQuantLinear):
            return dequantize_gemm(linear.qweight, linear.qzeros, linear.scales, linear.bits, linear.group_size)
        return linear.dequantize_weight()

    linears = {name: module for name, module in packed.named_modules() if isinstance(module, BaseQuantLinear)}
    weights = {f"{name}.weight": matrix(linear).T.contiguous() for name, linear in linears.items()}
    for name, tensor in packed.state_dict().items():
        owner, _, own_name = name.rpartition(".")
        if owner not in linears or own_name == "bias":
            weights[name] = tensor
    return weights


def load_stock_model(name: str | os.PathLike, hub: HubOptions, **options: object) -> PreTrainedModel:
    """`from_pretrained` for any model that predicts text, also one that could take images."""
    config = AutoConfig.from_pretrained(name, **hub)
    loader = AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM
    packing = unpacked_format(config)
    if packing is None:
        return loader.from_pretrained(name, use_safetensors=True, **hub, **options)
    if packing["quant_method"] in _UNPACKED_BY_TRANSFORMERS:
        config.quantization_config = packing | {"dequantize": True}
        return loader.from_pretrained(name, config=config, use_safetensors=True, **hub, **options)

    config.quantization_config = packing | {"backend": GPTQMODEL_BACKENDS[packing["quant_method"]]}
    on_host = {"config": config, "use_safetensors": True, "device_map": {"": "cpu"}, "output_loading_info": True}
    packed, info = loader.from_pretrained(name, **on_host, **hub)
    if info["missing_keys"]:
        raise ValueError(f"The checkpoint {name} lacks {min(info['missing_keys'])}. Give a whole model.")
    del packed.config.quantization_config
    options = {"dtype": packed.dtype, "generation_config": packed.generation_config} | options
    loaded = type(packed).from_pretrained(None, config=packed.config, state_dict=_unpacked_weights(packed), **options)
    plain = loaded[0] if options.get("output_loading_info") else loaded
    plain.name_or_path = plain.config.name_or_path = os.fspath(name)
    return loaded
