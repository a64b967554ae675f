"""The parts of a vision-language teacher beside its text model, and that family's own code around the student's."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, Cache, PreTrainedConfig, PreTrainedModel

from ..layers.adoption import family_of
from ..layers.hooks import Keywords, WiringHook

VISION_PREFIX = "vision."
# What a processor gives for pictures, videos or sound, or what stands for them once they are encoded.
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")


def has_media(inputs: Keywords) -> bool:
    return any(inputs.get(name) is not None for name in _MEDIA)


def holds_media(cache: Cache | None) -> bool:
    """Whether a call must go on in the teacher's class. Qwen-VL's positions lag behind the count after a picture."""
    return cache is not None and getattr(cache, "media", None) is not None and cache.get_seq_length() > 0


def _mark_cache(whole: Any, args: object, output: Any) -> None:
    """That lag belongs to the cache, though Transformers keeps it on the model."""
    if isinstance(output, dict) and output.get("cache") is not None:
        inner = vars(whole.base_model)
        output["cache"].media = {"rope_deltas": inner["rope_deltas"]} if "rope_deltas" in inner else {}


def whole_teacher_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the vision-language teacher's own configuration, from its student's."""
    fields = copy.deepcopy(config.vision_language_config) | {"text_config": copy.deepcopy(config.teacher_config)}
    return AutoConfig.for_model(**fields)


def decoder_name(whole: PreTrainedModel) -> str:
    """What a vision-language model's base model calls its text model. `whole` may be that base model itself."""
    return next(name for name, part in whole.base_model.named_children() if part is whole.get_decoder())


def vision_weights(whole: PreTrainedModel) -> dict[str, Tensor]:
    """A vision-language teacher's tensors beside its text model, under the names that they have in a student."""
    decoder = f"{VISION_PREFIX}{decoder_name(whole)}."
    weights = whole.base_model.state_dict(prefix=VISION_PREFIX)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(decoder)}


class _ForTheDecoder(WiringHook):
    """Gemma 3 gives its decoder finished masks. The token-wise layers need what those were made from."""

    def __call__(self, inner: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple, Keywords]:
        extra = {"padding_mask": kwargs.get("attention_mask")}
        if (token_types := kwargs.get("token_type_ids")) is not None and token_types.any():
            extra["pictures"] = family_of(inner).get_block_sequence_ids_for_mask(token_types, token_types.device)
        return args, kwargs | extra


class Vision(nn.Module):
    """Holds those parts, under their own names."""

    whole: Any

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        whole_config = whole_teacher_config(config)
        whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(whole_config)](whole_config)
        inner = whole.base_model
        self.decoder_name = decoder_name(whole)
        del inner._modules[self.decoder_name], whole._modules["lm_head"]
        self._modules.update(inner._modules)
        self._parameters, self._buffers = inner._parameters, inner._buffers
        self._non_persistent_buffers_set = inner._non_persistent_buffers_set
        if hasattr(family_of(inner), "create_masks_for_generate"):
            inner.register_forward_pre_hook(_ForTheDecoder(), with_kwargs=True)
        whole.register_forward_hook(_mark_cache)
        # It is no child, and so appears in no state dict.
        vars(self)["whole"] = whole

    def around(self, student: PreTrainedModel, cache: Cache | None) -> PreTrainedModel:
        """The teacher's class, on the student's modules as they are now: peft and the quantisers replace some."""
        whole = self.whole
        whole.base_model._modules = self._modules | {self.decoder_name: student.model}
        whole._modules["lm_head"] = student.lm_head
        whole.training = whole.base_model.training = student.training
        # Caches and masks follow this configuration's `layer_types`.
        vars(whole.config)["text_config"] = student.config
        whole.generation_config = student.generation_config
        vars(whole.base_model).update(getattr(cache, "media", None) or {})
        return whole
