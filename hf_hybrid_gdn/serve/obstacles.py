"""Which students the vLLM plug-in cannot serve. `plan` asks too, so nothing here needs vLLM."""

import torch

from ..model import HybridGDNConfig, HybridGDNModel
from ..model.layers.adoption import has_learned_sinks


def _teacher_obstacle(model: HybridGDNModel) -> str | None:
    if model.config.recurrent_layers:
        return "recurrent layers of its own"
    if model.config.kv_sharing_modes is not None:
        return "layers that can share their keys and values"
    if any(map(has_learned_sinks, model.modules())):
        return "learned sinks"
    return None


def vllm_obstacle(config: HybridGDNConfig) -> str | None:
    """Why not, and what to do instead; or None."""
    with torch.device("meta"):
        model = HybridGDNModel(config)
    if obstacle := model.mixer_class.vllm_obstacle:
        convert = f"hybrid-gdn convert {config.teacher_name_or_path or 'TEACHER'} FOLDER"
        return f"{obstacle}. Convert its teacher anew, with `{convert}`, or use `hybrid-gdn serve`"
    if obstacle := _teacher_obstacle(model):
        return f"its teacher has {obstacle}, which the plug-in cannot run. Use `hybrid-gdn serve`"
    return None
