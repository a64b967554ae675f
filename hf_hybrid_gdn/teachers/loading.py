"""Finds a teacher's configuration, weights and tokenizer, and refuses what is not a whole causal language model."""

import os
from typing import TypeAlias

import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..model.checkpoint.stock import GPTQMODEL_BACKENDS, load_stock_model, sees_images
from ..utils.loading import config_fields, explaining_config, load_whole

Source: TypeAlias = str | os.PathLike | PreTrainedModel


def refusal(model_type: object, reason: str) -> ValueError:
    return ValueError(f"Cannot convert this model of type {model_type!r}: {reason}.")


def _check_type(model_type: object) -> None:
    if model_type == "hybrid_gdn":
        raise refusal(model_type, "it is a student already. Give its teacher")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise refusal(
            model_type,
            "Transformers does not know that type, and a teacher's own code is never run. Upgrade Transformers",
        )


def teacher_config(teacher: Source, **hub: object) -> PreTrainedConfig:
    """The configuration of the whole checkpoint, found without reading any weights."""
    if isinstance(teacher, str | os.PathLike):
        fields = config_fields(teacher, **hub)
        _check_type(fields.get("model_type"))
        with explaining_config(teacher):
            config = AutoConfig.from_pretrained(teacher, trust_remote_code=False, **hub)
    elif isinstance(teacher, PreTrainedModel):
        config = teacher.config
        _check_type(config.model_type)
        if getattr(teacher, "quantization_method", None) in ("compressed-tensors", *GPTQMODEL_BACKENDS):
            raise ValueError("This quantised model rewrites its weights once it is loaded. Pass its Hub id or folder.")
        if teacher.get_output_embeddings() is None:
            raise ValueError(
                f"{type(teacher).__name__} has no language-modelling head. Load it with AutoModelForCausalLM."
            )
        if any(parameter.is_meta for parameter in teacher.parameters()):
            raise ValueError("Some of the teacher's weights are offloaded. Pass its Hub id or folder instead.")
    else:
        raise TypeError(
            f"The teacher must be a Hub id, a folder or a Transformers model, not {type(teacher).__name__}. "
            "For a peft model, call merge_and_unload() first."
        )
    if config.is_encoder_decoder or not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or sees_images(config)):
        raise refusal(config.model_type, "it is not a decoder-only language model")
    return config


def load_language_model(
    name: str | os.PathLike, hub: dict[str, object] | None = None, **options: object
) -> PreTrainedModel:
    """Any model that predicts text, with a plain message if it is missing or not whole."""
    return load_whole(load_stock_model, name, hub=hub or {}, **options)


def is_finite(tensor: Tensor) -> bool:
    """Whether it holds no NaN and no infinity, found without a copy of its size."""
    return not tensor.numel() or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def load_teacher(teacher: Source, **hub: object) -> PreTrainedModel:
    if isinstance(teacher, str | os.PathLike):
        teacher = load_language_model(teacher, hub | {"trust_remote_code": False})
    for name, parameter in teacher.named_parameters():
        if parameter.dtype.itemsize > 1 and not is_finite(parameter):
            raise ValueError(f"The teacher's {name} holds NaN or infinity. Convert an intact checkpoint.")
    return teacher
