"""Which vision-language teachers keep their other parts in a student, and the processors that go with them."""

import sys
import warnings
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig

from ..model.checkpoint.stock import sees_images
from ..model.configuration_hybrid_gdn import NOT_INHERITED


def _can_keep_vision(checkpoint: PreTrainedConfig) -> bool:
    """Not where the text model takes more than embeddings, or masks that are neither causal nor Gemma 3's."""
    if not sees_images(checkpoint) or getattr(checkpoint, "text_config", None) is None:
        return False
    family = sys.modules[MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(checkpoint)].__module__]
    has_own_masks = hasattr(family, "create_masks_for_generate") and checkpoint.model_type != "gemma3"
    return not (has_own_masks or hasattr(checkpoint.text_config, "kv_sharing_modes"))


def vision_language_config(checkpoint: PreTrainedConfig) -> dict[str, Any] | None:
    """The student's field of that name."""
    if not _can_keep_vision(checkpoint):
        return None
    return {name: value for name, value in checkpoint.to_dict().items() if name not in (*NOT_INHERITED, "text_config")}


def parts_left_out(checkpoint: PreTrainedConfig) -> list[str]:
    """What a checkpoint holds beside its text model, such as "vision", with a warning if there is anything."""
    text_config = checkpoint.get_text_config()
    if text_config is checkpoint:
        return []
    others = [name for name in checkpoint.sub_configs if getattr(checkpoint, name) not in (None, text_config)]
    parts = [name.removesuffix("_config") for name in others]
    warnings.warn(
        f"Only the text model of this {checkpoint.model_type} checkpoint is converted. The rest ({', '.join(parts)}) "
        "is left out, so the student takes text alone.",
        stacklevel=5,
    )
    return parts
