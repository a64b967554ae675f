"""What vLLM needs of a student's teacher: its configuration and, if the memory was saved alone, its weights."""

import re
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor
from transformers import AutoConfig
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader, get_model_loader

from ...model import HybridGDNConfig
from ...model.checkpoint.files import HubOptions, optional_file
from ...model.checkpoint.memory_only import MEMORY_NAME, on_top_of_teacher

_SHAPE = (
    *("teacher_model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_DECODER = re.compile(r"^(model\.language_model|language_model\.model)\.")


def hub_options(model: ModelConfig) -> HubOptions:
    return {"revision": model.revision, "token": model.hf_token}


def overrides(model: ModelConfig) -> dict:
    """Those of `--hf-overrides`. From Python they may be a function instead."""
    return {} if callable(model.hf_overrides) else model.hf_overrides


def _memory_file(model: ModelConfig) -> str | None:
    return optional_file(model.model, MEMORY_NAME, hub_options(model))


def _use_named_teacher(model: ModelConfig) -> None:
    """Take over the quantisation of the teacher that `--hf-overrides` names."""
    student, name = model.hf_config, model.hf_config.teacher_name_or_path
    if _memory_file(model) is None:
        raise ValueError(
            f"{model.model} holds its teacher's weights, so those of {name} would not be used. "
            "Save the student with save_pretrained(..., memory_only=True)."
        )
    # The recorded commit belongs to another repository.
    student.teacher_revision = overrides(model).get("teacher_revision")
    named = AutoConfig.from_pretrained(name, revision=student.teacher_revision, token=model.hf_token)
    like_student = HybridGDNConfig(teacher_config=named.get_text_config())
    for field in _SHAPE:
        if getattr(like_student, field) != getattr(student, field):
            raise ValueError(
                f"{name} is not a copy of this student's teacher: its {field} is {getattr(like_student, field)}, "
                f"not {getattr(student, field)}."
            )
    if hasattr(named, "quantization_config"):
        student.quantization_config = named.quantization_config


def adopt_teacher(model: ModelConfig) -> None:
    """vLLM looks for a family's own fields, such as its experts and LongRoPE's first length, at the top."""
    student = model.hf_config
    for name, value in student.teacher_config.to_dict().items():
        if not hasattr(student, name):
            setattr(student, name, value)
    if "teacher_name_or_path" in overrides(model):
        _use_named_teacher(model)
    elif student.teacher_quantization is not None and _memory_file(model) is not None:
        student.quantization_config = student.teacher_quantization
    model.model_arch_config = model.get_model_arch_config()
    model.max_model_len = model.get_and_verify_max_len(model.original_max_model_len)


def check_teacher(vllm_config: VllmConfig) -> None:
    """Once for all the ranks. A quantised copy has other weights, and is taken at the user's word."""
    model, loader = vllm_config.model_config, get_model_loader(vllm_config.load_config)
    if (memory_file := _memory_file(model)) is None or isinstance(loader, DummyModelLoader):
        return
    if not isinstance(loader, DefaultModelLoader):
        raise ValueError(
            f"--load-format {vllm_config.load_config.load_format} cannot read a teacher beside a student that was "
            "saved as the memory alone. Leave that option out, or save the whole student."
        )
    if not hasattr(model.hf_config, "quantization_config"):
        hub = {"cache_dir": vllm_config.load_config.download_dir, "token": model.hf_token}
        on_top_of_teacher(memory_file, model.hf_config, hub)


def teacher_sources(model: ModelConfig) -> list[DefaultModelLoader.Source]:
    """What vLLM's loader must read after the student's own files."""
    if _memory_file(model) is None:
        return []
    name, revision = model.hf_config.teacher_name_or_path, model.hf_config.teacher_revision
    return [
        DefaultModelLoader.Source(name, revision, fall_back_to_pt=False, allow_patterns_overrides=["*.safetensors"])
    ]


def of_text_model(weights: Iterable[tuple[str, Tensor]], parts: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """A vision-language teacher's text model under a student's names. `parts` are the children of its decoder."""
    for name, tensor in weights:
        own_name = _DECODER.sub("model.", name.replace("language_model.lm_head.", "lm_head."))
        if own_name.startswith(("lm_head.", *(f"model.{part}." for part in parts))):
            yield own_name, tensor
