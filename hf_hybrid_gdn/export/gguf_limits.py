"""Which students llama.cpp can compute, and which of its builds."""

import torch

from ..model import HybridGDNConfig
from . import qwen3_5

_YARN_FIELDS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def obstacle(config: HybridGDNConfig) -> str | None:
    """Why llama.cpp cannot compute this student exactly, if it cannot."""
    if reason := qwen3_5.obstacle(config, torch.float32):
        return reason
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    is_known = kind in ("default", "linear") or (kind == "yarn" and rope.keys() <= _YARN_FIELDS)
    if config.kept_layers and not is_known:
        return (
            f"its teacher scales RoPE in a way ({kind!r}) that needs a table of frequencies, which llama.cpp reads for "
            "no architecture with GDN layers. Serve it with `hybrid-gdn serve` or vLLM"
        )
    if config.kept_layers and config.attention_bias and config.teacher_model_type != "qwen2":
        return "its attention has an output bias, which llama.cpp lacks here. Serve it with `hybrid-gdn serve` or vLLM"
    return None


def interval_for_old_builds(config: HybridGDNConfig) -> int | None:
    """Builds from before September 2026 know only evenly spaced layers, and ignore biases without a word."""
    return None if config.kept_layers and config.teacher_model_type == "qwen2" else qwen3_5.interval(config)


def caveats(config: HybridGDNConfig) -> list[str]:
    if interval_for_old_builds(config) is not None:
        return []
    return [
        "Its attention layers are not evenly spaced or have biases, so it needs a llama.cpp from September 2026 or "
        "later. An older one says that a tensor is missing."
    ]
