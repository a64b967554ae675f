"""A vision-language student in vLLM: its teacher's whole model and processor, with only the attention replaced."""

from collections.abc import Iterable, Iterator

from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.model_executor.models.transformers import TransformersMultiModalMoEForCausalLM

from ...model.wrapper.vision import VISION_PREFIX, decoder_name, whole_teacher_config
from .model import StudentMixin


class HybridGDNWithPictures(StudentMixin, TransformersMultiModalMoEForCausalLM, HasInnerState, IsHybrid):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # Only this one tells the layers where the pictures are. That for hybrids adds the copies of prefix caching.
        if vllm_config.model_config.is_mm_prefix_lm:
            from vllm.v1.worker.gpu.model_states.default import DefaultModelState

            self.get_model_state_cls = lambda: DefaultModelState

    def _teacher_config(self) -> PreTrainedConfig:
        teacher = whole_teacher_config(self.student)
        teacher.architectures = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(teacher)].__name__]
        return teacher

    def _under_teachers_names(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        decoder = decoder_name(self.model)
        for name, tensor in weights:
            # Beside a memory that was saved alone, all the other tensors are the teacher's already.
            is_students = not self.secondary_weights or (name.startswith("model.layers.") and self.student.is_new(name))
            if is_students and name.startswith("model."):
                name = name.replace("model.", f"model.{decoder}.", 1)
            elif is_students and name.startswith(VISION_PREFIX):
                name = name.replace(VISION_PREFIX, "model.", 1)
            yield name, tensor

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return super().load_weights(self._under_teachers_names(self._own_shards(weights)))
