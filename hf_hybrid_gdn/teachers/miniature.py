"""A teacher's family and settings at a toy size, with random weights. What it cannot do, the teacher cannot either."""

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..model.configuration_hybrid_gdn import NOT_INHERITED

_SMALL = {
    "vocab_size": 128,
    "vocab_size_per_layer_input": 128,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.1,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **{"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "mamba_n_heads": 4, "mamba_d_head": 64},
}
_MOST_PARAMETERS = 5e7


def miniature(checkpoint: PreTrainedConfig) -> PreTrainedModel | None:
    """Of the text model. None for a family whose sizes have other names, or depend on each other in other ways."""
    config = checkpoint.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    fields = {name: value for name, value in config.to_dict().items() if name not in NOT_INHERITED}
    sizes = {config.attribute_map.get(name, name): size for name, size in _SMALL.items()}
    fields |= {name: size for name, size in sizes.items() if fields.get(name)}
    try:
        small = type(config).from_dict(fields)
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(small).num_parameters() > _MOST_PARAMETERS:
                return None
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(small, dtype=torch.float32).eval()
            is_sound = model(torch.ones(1, 2, dtype=torch.long), use_cache=False).logits.isfinite().all()
    except Exception:  # a family's code can fail in any way on sizes that it was not written for
        return None
    return model if is_sound else None
