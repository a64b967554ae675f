"""Teachers whose modules hold quantised weights. A conversion works on a plain copy, and its student gets them back."""

import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..model import HybridGDNForCausalLM
from ..model.checkpoint.memory_only import inherited_weights
from .loading import refusal


def is_quantised(model: PreTrainedModel) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def _weight_of(linear: nn.Module, like: nn.Linear, model: PreTrainedModel) -> Tensor:
    """Whatever its format, a linear map turns the identity into its own matrix."""
    # The last row is zeros, and gives the bias. Asking for a gradient keeps bitsandbytes from repacking the weights.
    size = like.in_features
    outputs = linear(torch.eye(size + 1, size, device=model.device, dtype=model.dtype, requires_grad=True))
    return (outputs[:-1] - outputs[-1]).T.contiguous()


def _is_repacked(parameter: nn.Parameter) -> bool:
    return getattr(getattr(parameter, "quant_state", None), "packing_format_for_cpu", False)


@torch.no_grad()
def plain_copy(model: PreTrainedModel) -> PreTrainedModel:
    """On the CPU, with the weights that the quantised ones stand for. Any other model is returned as it is."""
    if not is_quantised(model):
        return model
    if any(map(_is_repacked, model.parameters())):
        reason = "bitsandbytes has repacked its weights for this CPU, and would give them back with the wrong scales"
        raise refusal(model.config.model_type, f"{reason}. Load it again, and pass it before it has run")
    config = copy.deepcopy(model.config)
    del config.quantization_config
    with torch.device("meta"):
        plain = type(model)(config)
    stored, weights = model.state_dict(), {}
    for name, expected in plain.state_dict().items():
        path, tensor = name.rpartition(".")[0], stored.get(name)
        is_plain = tensor is not None and tensor.shape == expected.shape and tensor.dtype.itemsize > 1
        if not is_plain and not isinstance(plain.get_submodule(path), nn.Linear):
            raise refusal(
                config.model_type, f"its {name} is quantised, and is no linear map. Give its Hub id or folder"
            )
        weights[name] = (
            stored[name] if is_plain else _weight_of(model.get_submodule(path), plain.get_submodule(path), model)
        )
        weights[name] = weights[name].cpu()
    plain = type(model).from_pretrained(None, config=config, state_dict=weights, dtype=model.dtype)
    plain.name_or_path = plain.config.name_or_path = model.name_or_path
    plain.generation_config = model.generation_config
    return plain


def quantised_like(
    teacher: PreTrainedModel, student: HybridGDNForCausalLM, device: torch.device, dtype: torch.dtype
) -> HybridGDNForCausalLM:
    """The student with copies of its teacher's own tensors, as Transformers would load it if it had been saved so."""
    config = copy.deepcopy(student.config)
    config.quantization_config = teacher.config.quantization_config.to_dict()
    weights = {name: tensor for name, tensor in student.state_dict().items() if config.is_new(name)}
    weights |= {name: tensor.clone() for name, tensor in inherited_weights(teacher, config).items()}
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    options = {"config": config, "state_dict": weights, "dtype": dtype, "device_map": {"": device}}
    quantised, info = type(student).from_pretrained(None, output_loading_info=True, **options)
    if info["missing_keys"]:
        raise refusal(teacher.config.model_type, f"its quantised {min(info['missing_keys'])} does not fit a student")
    return quantised
