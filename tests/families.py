"""A tiny random teacher of every family, each with what sets it apart switched on, and a student for it."""

import collections

from transformers import AutoConfig, AutoModelForImageTextToText

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.convert.recipe import Recipe
from hf_hybrid_gdn.model import HybridGDNConfig
from tests import tiny

FULL, SLIDING = "full_attention", "sliding_attention"
ALTERNATING = {"layer_types": [SLIDING, FULL, FULL, FULL], "sliding_window": 6}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.5, "logits_scaling": 4.0}
GEMMA = ALTERNATING | {"query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": None},
    "ministral": ALTERNATING,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE
    | {"layer_types": ["attention"] * 4, "position_embedding_type": "rope", "mamba_n_heads": 4}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 48},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5},
    "gemma3_text": GEMMA,
    "phi3": {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 512},
    "olmo2": {},
    "olmo3": ALTERNATING,
    "smollm3": {"no_rope_layers": [1, 0, 1, 1]},
    "cohere": {"logit_scale": 0.3, "use_qk_norm": True},
    "glm4": {},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    # Nothing in the source was written for this one.
    "starcoder2": {"use_bias": True},
}

_TEXT = tiny.SHAPE | {"num_hidden_layers": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
VISION_LANGUAGE = {
    "gemma3": {
        "text_config": _TEXT | ALTERNATING,
        "vision_config": _VISION | {"image_size": 32},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8},
    },
    "qwen2_5_vl": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_VISION},
    "qwen3_vl": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": []}},
}


def teacher(family, **options):
    if family in VISION_LANGUAGE:
        config = AutoConfig.for_model(family, **VISION_LANGUAGE[family])
        return tiny.scramble(AutoModelForImageTextToText.from_config(config), 0)
    return tiny.teacher(family, **FAMILIES[family] | options)


def student(source, **options):
    """By default layer 2 is kept. The new weights are far from where they start, so that mistakes show."""
    usual = {"init": "copy", "calibration": tiny.tokens(8, 32), "progress": False, "distributed": False}
    if "keep_heads" in options:
        usual["selection"] = "uniform"
    elif "keep_tokens" not in options and not isinstance(options.get("keep"), list):
        options["keep"] = [2]
    model = HybridGDNForCausalLM.from_teacher(source, **usual | {"recipe": Recipe(ranking_steps=1)} | options)
    for index, block in enumerate(model.model.layers):
        if hasattr(block, "linear_attn"):
            tiny.scramble(block.linear_attn, index)
    if "keep_tokens" in options:
        model.config.share_logits = [
            [1.0 - i, *[-0.5] * (len(own) - 1)] if own else [] for i, own in enumerate(model.config.share_logits)
        ]
    return model


def format_2_student(source, window, keep=(2,), keep_heads=None, **options):
    """A window student that keeps the layers `keep` or, with a list `keep_heads`, a head-wise one."""
    choice = {"keep": list(keep)} if keep_heads is None else {"keep_heads": keep_heads}
    stock = student(source, window=window, calibration=tiny.tokens(4, 2 * window + 32), **choice | options)
    fields = stock.config.to_dict() | {"share_logits": None, "keep_tokens": None, "cache_bits": None, "far_limit": None}
    if keep_heads is not None:
        fields["kept_heads"] = sorted(map(list, keep_heads))
        counts = collections.Counter(layer for layer, _ in keep_heads)
        for layer, count in counts.items():
            fields["layer_types"][layer] = FULL if count == stock.config.num_key_value_heads else "hybrid"
    model = HybridGDNForCausalLM(HybridGDNConfig(**fields)).eval()
    for index, block in enumerate(model.model.layers):
        if hasattr(block, "linear_attn"):
            tiny.scramble(block.linear_attn, index)
    # A window layer holds the teacher's attention among its own weights.
    own = model.state_dict()
    taught = {name: x for name, x in stock.state_dict().items() if ".linear_attn." not in name}
    taught = {name if name in own else name.replace(".self_attn.", ".linear_attn."): x for name, x in taught.items()}
    model.load_state_dict(taught, strict=False)
    model.generation_config, model.teacher_tokenizer = stock.generation_config, stock.teacher_tokenizer
    return model


def of_kind(source, window=None, keep_heads=None, **options):
    """From one of `tiny.STUDENTS`."""
    if window is None or "keep_tokens" in options:
        return student(source, window=window, **options)
    return format_2_student(source, window, keep_heads=keep_heads and [(1, 0), (2, 0), (2, 1)])
