"""The LoRA configuration that suits a hybrid."""

from typing import Any

from peft import LoraConfig
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

from ..model import HybridGDNConfig
from ..model.layers.hooks import Keywords

_PROJECTIONS: tuple[str, ...] = (
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "o_proj",
    "a_proj",
    "b_proj",
    "g_proj",
    "far_proj",
)
# What Persimmon and LFM2 call theirs.
_PROJECTIONS += ("query_key_value", "self_attn.dense", "self_attn.out_proj")
_MLP = ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "shared_mlp.input_linear", "shared_mlp.output_linear")
_IN_FULL = ("decay_bias", "conv1d", "linear_attn.norm", "q_map", "k_map", "v_map")
_MEMORY_GATES = ("linear_attn.gates", "write_bias", "far_bias", "output_bias")
_TOKEN_GATES = ("key_gates", "query_gates", "state_bias", "state_value")


def register_default_targets() -> None:
    """A bare `LoraConfig()` adapts the queries and values, as it does for a Llama. Every kind of layer has them."""
    TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[HybridGDNConfig.model_type] = ["q_proj", "v_proj", "qkv_proj"]


def lora_config(r: int = 16, *, mlp: bool = False, **options: Any) -> LoraConfig:
    """LoRA on every projection of the GDN and attention layers, with the GDN layers' small parameters in full.

    Args:
        r: The rank.
        mlp: Adapt the MLPs too.
        options: Any other field of peft's `LoraConfig`. `modules_to_save` is added to ours.

    Example:
        >>> lora_config(r=8).lora_alpha
        16
    """
    defaults: Keywords = {
        "lora_alpha": 2 * r,
        "task_type": "CAUSAL_LM",
        "target_modules": [*_PROJECTIONS, *(_MLP if mlp else ())],
    }
    in_full = [*_IN_FULL, *_MEMORY_GATES, *_TOKEN_GATES, *(options.pop("modules_to_save", None) or ())]
    return LoraConfig(r=r, modules_to_save=in_full, **defaults | options)
