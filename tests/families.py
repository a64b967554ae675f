"""A tiny random teacher of every family, each with what sets it apart switched on, and a student for it."""

import collections

from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3ImageProcessorPil, Idefics3Processor

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.convert.recipe import Recipe
from hf_hybrid_gdn.model import HybridGDNConfig
from tests import tiny

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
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
    "stablelm": {"partial_rotary_factor": 0.5},
    "persimmon": {"partial_rotary_factor": 0.5, "num_key_value_heads": 4},
    "nemotron": {"partial_rotary_factor": 0.5},
}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"layer_types": [LINEAR, FULL] * 2}
_HALF_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
HYBRIDS = {
    "qwen3_5_text": _DELTA | {"rope_parameters": _HALF_ROPE | {"mrope_section": [1, 1, 0]}},
    "qwen3_next": _DELTA
    | EXPERTS
    | {"rope_parameters": _HALF_ROPE, "num_experts": 4}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "granite_mamba": FAMILIES["granitemoehybrid"]
    | {"layer_types": ["mamba", "attention"] * 2, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "lfm2": {"layer_types": ["conv", FULL] * 2, "block_auto_adjust_ff_dim": False},
}
_SHARING = {"layer_types": [SLIDING, FULL] * 2, "sliding_window": 6, "num_kv_shared_layers": 2}
_SHARING |= {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8}
# These make only token-wise students.
TOKEN_WISE_ONLY = HYBRIDS | {
    "gemma3n_text": _SHARING | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SHARING | {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    "gpt_oss": EXPERTS | ALTERNATING | {"num_local_experts": 4, "rope_parameters": YARN},
}

PICTURE = tiny.VOCAB - 1
_TEXT = tiny.SHAPE | {"num_hidden_layers": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
VISION_LANGUAGE = {
    "gemma3": {
        "text_config": _TEXT | ALTERNATING,
        "vision_config": _VISION | {"image_size": 32},
        "mm_tokens_per_image": 4,
        "image_token_index": PICTURE,
    },
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VISION | {"image_size": 32, "patch_size": 8},
        "scale_factor": 2,
        "image_token_id": PICTURE,
        "pad_token_id": 0,
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8},
    },
    "qwen2_5_vl": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_VISION},
    "qwen3_vl": {
        "text_config": _TEXT | _MROPE,
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0], "patch_size": 2},
        "image_token_id": PICTURE,
    },
}
PICTURE_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def teacher(family, **options):
    if family in VISION_LANGUAGE:
        config = AutoConfig.for_model(family, **VISION_LANGUAGE[family])
        return tiny.scramble(AutoModelForImageTextToText.from_config(config), 0)
    model_type = {"granite_mamba": "granitemoehybrid"}.get(family, family)
    return tiny.teacher(model_type, **(FAMILIES | TOKEN_WISE_ONLY)[family] | options)


def save_teacher_with_processor(folder):
    """A SmolVLM in miniature, whose pictures take four tokens."""
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    pictures = Idefics3ImageProcessorPil(do_image_splitting=False, **sizes)
    processor = Idefics3Processor(pictures, tiny.tokenizer(), image_seq_len=4, chat_template=PICTURE_TEMPLATE)
    model = teacher("idefics3")
    model.config.image_token_id = processor.tokenizer.convert_tokens_to_ids("<image>")
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return processor


def student(source, **options):
    """By default layer 2 is kept. The new weights are far from where they start, so that mistakes show."""
    usual = {"init": "copy", "calibration": tiny.tokens(8, 32), "progress": False, "distributed": False}
    if "keep_heads" in options:
        usual["selection"] = "uniform"
    elif "keep_tokens" not in options and not isinstance(options.get("keep"), list):
        options["keep"] = [2]
    model = HybridGDNForCausalLM.from_teacher(source, **usual | {"recipe": Recipe(ranking_steps=1)} | options)
    for index in model.config.converted_layers:
        tiny.scramble(model.model.layers[index].linear_attn, index)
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
