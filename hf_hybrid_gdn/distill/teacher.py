"""Finds the teacher of a distillation, checks it against the student, and puts it on the device."""

import os
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import nn
from transformers import PreTrainedModel

from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..teachers.loading import Source, load_teacher, teacher_config
from ..teachers.parity import check_parity, wrappable_config
from ..teachers.quantised import plain_copy
from ..teachers.teacher import Teacher
from ..teachers.wrapping import always_fp32, placed
from ..utils.loading import config_fields, find_tokenizer, load_student, student_config
from ..utils.templates import Tokenizer


def _is_hybrid(teacher: Source, hub: dict[str, object]) -> bool:
    if isinstance(teacher, str | os.PathLike):
        return config_fields(teacher, **hub).get("model_type") == HybridGDNConfig.model_type
    return isinstance(teacher, PreTrainedModel) and teacher.config.model_type == HybridGDNConfig.model_type


def hub_options(teacher: Source, student: HybridGDNConfig) -> dict[str, Any]:
    """The student's own teacher is taken at the commit that it was converted from."""
    return {"revision": student.teacher_revision} if teacher == student.teacher_name_or_path else {}


def recorded_teacher(config: HybridGDNConfig) -> str:
    name = config.teacher_name_or_path
    if not name:
        raise ValueError("The student does not record its teacher. Pass teacher=... (--teacher).")
    try:
        config_fields(name, **hub_options(name, config))
    except (OSError, ValueError) as error:
        raise OSError(f"The student's teacher cannot be found: {error} Pass teacher=... (--teacher).") from error
    return name


def check_teacher(teacher: Source, student: HybridGDNConfig, tokenizer: Tokenizer, stage: str) -> Tokenizer | None:
    """Refuse a teacher that cannot teach this student, before its weights are read. Returns its tokenizer."""
    hub = hub_options(teacher, student)
    if hybrid := _is_hybrid(teacher, hub):
        config = student_config(teacher) if isinstance(teacher, str | os.PathLike) else teacher.config
    else:
        config = wrappable_config(teacher_config(teacher, **hub))
    advice = "Use the teacher that the student was converted from, or another with the same tokenizer."
    if config.vocab_size != student.vocab_size:
        raise ValueError(
            f"The teacher's vocabulary has {config.vocab_size} tokens and the student's {student.vocab_size}. {advice} "
            "If they differ only in unused rows, load the teacher, and pass it after "
            f"teacher.resize_token_embeddings({student.vocab_size})."
        )
    own = find_tokenizer(teacher if isinstance(teacher, str | os.PathLike) else teacher.name_or_path, **hub)
    if own is not None and tokenizer is not None:
        ours = tokenizer.get_vocab()  # a pad token added to either does no harm
        if any(ours.get(token) != i for token, i in own.get_vocab().items() if i < len(ours)):
            raise ValueError(f"The teacher's vocabulary gives other ids to tokens than the student's does. {advice}")
    shape = ("hidden_size", "num_hidden_layers")
    if stage == "align" and (hybrid or any(getattr(config, name) != getattr(student, name) for name in shape)):
        raise ValueError(
            "The align stage needs the Transformer that the student was converted from, layer for layer. "
            "Pass that one, or use stage='kl'."
        )
    return own


def place_teacher(
    teacher: Source, student: HybridGDNForCausalLM, device: torch.device, dtype: torch.dtype, share: bool
) -> PreTrainedModel:
    """A frozen teacher on `device` that takes pads and packed documents as the student does.

    With `share`, it holds the student's own tensor wherever that is frozen and equal.
    """
    # Under FSDP's low-memory loading, every rank but the first would get empty weights.
    with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
        if not _is_hybrid(teacher, hub := hub_options(teacher, student.config)):
            loaded = plain_copy(load_teacher(teacher, **hub))
            check_parity(loaded)
            model = Teacher(loaded, device).model
        elif isinstance(teacher, str | os.PathLike):
            model = load_student(teacher)
        else:
            model = teacher
    own = {name.replace(".base_layer.", "."): parameter for name, parameter in student.named_parameters()}
    trained = {parameter.data_ptr() for parameter in own.values() if parameter.requires_grad}

    exact = always_fp32(model)
    copies = {}
    for name, parameter in model.named_parameters():
        precision = parameter.dtype if parameter in exact else dtype
        tensor = parameter.detach().to(device, precision, copy=parameter.data_ptr() in trained)
        twin = own.get(name)
        if share and twin is not None and not twin.requires_grad:
            same = (twin.dtype, twin.device) == (tensor.dtype, tensor.device) and twin.equal(tensor)
            tensor = twin.detach() if same else tensor
        copies[id(parameter)] = nn.Parameter(tensor, False)
    result = placed(model, device, dtype, replacing=copies).eval()
    if student.config._attn_implementation.startswith("flash"):
        result.set_attn_implementation(student.config._attn_implementation)
    return result
