"""Which students the vLLM plug-in cannot serve. `plan` asks too, so nothing here needs vLLM."""

from ..model import HybridGDNConfig
from ..model.checkpoint.companions import has_processor
from ..model.modeling_hybrid_gdn import mixer_class


def vllm_obstacle(config: HybridGDNConfig) -> str | None:
    """Why not, and what to do instead; or None."""
    if obstacle := mixer_class(config).vllm_obstacle:
        convert = f"hybrid-gdn convert {config.teacher_name_or_path or 'TEACHER'} FOLDER"
        return f"{obstacle}. Convert its teacher anew, with `{convert}`, or use `hybrid-gdn serve`"
    return None


def vllm_takes_pictures(config: HybridGDNConfig, revision: str | None) -> bool:
    """If the saved student has a processor. Not Gemma 3's, whose tokens also see those after them in a picture."""
    if config.vision_language_config is None or config.vision_language_config["model_type"] == "gemma3":
        return False
    return has_processor(config.name_or_path, {"revision": revision})
