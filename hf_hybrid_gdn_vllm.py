"""The entry point through which vLLM finds hf_hybrid_gdn.

vLLM runs it in every process, whatever the model. It stands outside the package, so that nothing of the package is
imported until a student is loaded.
"""

import sys
from typing import Any

MODEL_TYPE = "hybrid_gdn"
# The class for a student that takes text alone, and that for one that takes pictures too, with their modules.
TEXT, PICTURES = "HybridGDNForCausalLM", "HybridGDNWithPictures"
MODULES = {TEXT: "hf_hybrid_gdn.serve.vllm.model", PICTURES: "hf_hybrid_gdn.serve.vllm.pictures"}


def register() -> None:
    from transformers import AutoConfig, PreTrainedConfig
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
    from vllm.transformers_utils.model_arch_config_convertor import (
        MODEL_ARCH_CONFIG_CONVERTORS,
        ModelArchConfigConvertorBase,
    )

    class ImportOnUse(PreTrainedConfig):
        model_type = MODEL_TYPE

        @classmethod
        def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
            from hf_hybrid_gdn import HybridGDNConfig

            return HybridGDNConfig.from_dict(config_dict, **kwargs)

    class ChooseClass(ModelArchConfigConvertorBase):
        """Transformers has one class for both kinds of student, and vLLM needs one for each."""

        def get_architectures(self) -> list[str]:
            from hf_hybrid_gdn.serve.vllm.media import takes_pictures

            if takes_pictures(self.hf_config, self.revision):
                self.hf_config.architectures = [PICTURES]
            return super().get_architectures()

        def is_mm_prefix_lm(self, supports_multimodal: bool = True) -> bool:
            from hf_hybrid_gdn.serve.vllm.media import sees_whole_pictures

            return supports_multimodal and sees_whole_pictures(self.hf_config) and PICTURES in self.get_architectures()

    class CheckBeforeWorkersStart(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_model_config(model_config: Any) -> None:
            from hf_hybrid_gdn.serve.vllm.limits import check_student, check_version
            from hf_hybrid_gdn.serve.vllm.teacher import adopt_teacher

            check_version()
            check_student(model_config)
            adopt_teacher(model_config)

        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            from hf_hybrid_gdn.serve.vllm.caches import match_prefixes_finely, note_recurrent_shapes
            from hf_hybrid_gdn.serve.vllm.limits import check_options
            from hf_hybrid_gdn.serve.vllm.media import keep_pictures_whole
            from hf_hybrid_gdn.serve.vllm.teacher import check_teacher

            check_options(vllm_config)
            check_teacher(vllm_config)
            keep_pictures_whole(vllm_config)
            match_prefixes_finely(vllm_config)
            note_recurrent_shapes(vllm_config)

    # Importing the package registers the real class, in place of this one.
    if "hf_hybrid_gdn" not in sys.modules:
        AutoConfig.register(MODEL_TYPE, ImportOnUse, exist_ok=True)
    MODEL_ARCH_CONFIG_CONVERTORS[MODEL_TYPE] = ChooseClass
    for architecture, module in MODULES.items():
        MODELS_CONFIG_MAP[architecture] = CheckBeforeWorkersStart
        ModelRegistry.register_model(architecture, f"{module}:{architecture}")
