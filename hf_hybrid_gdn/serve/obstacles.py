"""Which students the vLLM plug-in cannot serve. `plan` asks too, so nothing here needs vLLM."""

from ..model import HybridGDNConfig
from ..model.modeling_hybrid_gdn import mixer_class


def vllm_obstacle(config: HybridGDNConfig) -> str | None:
    """Why not, and what to do instead; or None."""
    if obstacle := mixer_class(config).vllm_obstacle:
        convert = f"hybrid-gdn convert {config.teacher_name_or_path or 'TEACHER'} FOLDER"
        return f"{obstacle}. Convert its teacher anew, with `{convert}`, or use `hybrid-gdn serve`"
    return None
