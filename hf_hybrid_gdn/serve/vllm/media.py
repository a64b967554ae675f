"""Whether a student takes pictures in vLLM, and what it costs if a picture's tokens see those after them."""

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ...model import HybridGDNConfig
from ...model.checkpoint.companions import has_processor

logger = init_logger("vllm.hybrid_gdn")


def sees_whole_pictures(config: HybridGDNConfig) -> bool:
    return (config.vision_language_config or {}).get("model_type") == "gemma3"


def takes_pictures(config: HybridGDNConfig, revision: str | None) -> bool:
    """If the saved student has a processor. vLLM's attention for CPUs only looks back."""
    if config.vision_language_config is None or (sees_whole_pictures(config) and current_platform.is_cpu()):
        return False
    return has_processor(config.name_or_path, {"revision": revision})


def keep_pictures_whole(vllm_config: VllmConfig) -> None:
    """To cache a prefix, vLLM ends a step where a page does, even inside a picture."""
    if not vllm_config.model_config.is_mm_prefix_lm:
        return
    vllm_config.scheduler_config.disable_chunked_mm_input = True
    if vllm_config.cache_config.enable_prefix_caching:
        logger.warning(
            "Prefix caching is off, since it would cut pictures in two. With --language-model-only it is on."
        )
        vllm_config.cache_config.enable_prefix_caching = False
