"""A student saved as its new weights alone, and put back on top of its teacher."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file, extract_commit_hash

from ..wrapper.vision import vision_weights
from .atomic import staged
from .files import HubOptions
from .stock import load_stock_model

MEMORY_NAME = "memory.safetensors"
_WHOLE = "Save the whole model instead."


def inherited_weights(teacher: PreTrainedModel, student: PreTrainedConfig) -> dict[str, Tensor]:
    """The tensors that such a student has from its teacher, under the names that they have in it."""
    weights = teacher.get_decoder().state_dict(prefix="model.")
    weights |= teacher.get_output_embeddings().state_dict(prefix="lm_head.")
    return weights if student.vision_language_config is None else weights | vision_weights(teacher)


def _digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _teacher_weights(config: PreTrainedConfig, hub: HubOptions) -> dict[str, Tensor]:
    name = config.teacher_name_or_path
    if not name:
        raise ValueError("The student does not record its teacher. Set `teacher_name_or_path` to its Hub id or folder.")
    try:
        teacher = load_stock_model(name, {**hub, "revision": config.teacher_revision, "trust_remote_code": False})
    except OSError as error:
        raise OSError(
            f"This student is only a memory on top of its teacher, {name}, which cannot be loaded: {error} "
            "If it has moved, pass teacher_name_or_path=..."
        ) from error
    return inherited_weights(teacher, config)


def check_memory_only(model: PreTrainedModel, folder: Path, token: str | bool | None = None) -> str:
    """Refuse unless the recorded teacher holds all but the memory of `model`. Returns the digest of its weights."""
    config = model.config
    if model.mixer_class.replaces_attention:
        raise ValueError(f"`memory_only` is for students that leave their teacher's attention in place. {_WHOLE}")
    if any(folder.glob("model*.safetensors")):
        raise FileExistsError(f"{folder} holds a whole model. Choose another folder for the memory.")
    teacher = _teacher_weights(config, {"token": token})
    for name, tensor in model.state_dict().items():
        if not config.is_new(name) and not (name in teacher and tensor.cpu().equal(teacher[name].to(tensor.dtype))):
            raise ValueError(
                f"The student's {name} is not that of its teacher, {config.teacher_name_or_path}, and would be lost. "
                f"It may have been trained, adapted or quantised. {_WHOLE}"
            )
    if config.teacher_revision is None and not os.path.exists(config.teacher_name_or_path):
        path = cached_file(config.teacher_name_or_path, "config.json", token=token)
        config.teacher_revision = extract_commit_hash(path, None)
    return _digest(teacher)


def saves_memory_alone(model: PreTrainedModel, folder: Path, token: str | bool | None) -> bool:
    """By default: where the teacher is stored quantised and is intact, which a whole student would no longer be."""
    if model.config.teacher_quantization is None:
        return False
    try:
        check_memory_only(model, folder, token)
    except (OSError, ValueError):
        return False
    return True


def save_memory(model: PreTrainedModel, folder: Path, teacher_digest: str) -> None:
    memory = {name: tensor.contiguous() for name, tensor in model.state_dict().items() if model.config.is_new(name)}
    with staged(folder / MEMORY_NAME) as file:
        save_file(memory, file, {"format": "pt", "teacher_sha256": teacher_digest})
    # Transformers writes a file even for no tensors.
    (folder / "model.safetensors").unlink(missing_ok=True)


def on_top_of_teacher(memory_file: str, config: PreTrainedConfig, hub: HubOptions) -> dict[str, Tensor]:
    """The whole student's tensors. Refused if the teacher's are not those that the memory was saved beside."""
    teacher = _teacher_weights(config, hub)
    with safe_open(memory_file, "pt") as file:
        expected = (file.metadata() or {}).get("teacher_sha256")
    if _digest(teacher) != expected:
        raise ValueError(
            f"The weights of the teacher, {config.teacher_name_or_path}, differ from those that this memory was "
            "trained on. Pass the right ones as teacher_name_or_path=..., or convert this teacher again."
        )
    if config.tie_word_embeddings:
        del teacher["lm_head.weight"]
    return teacher | load_file(memory_file)
