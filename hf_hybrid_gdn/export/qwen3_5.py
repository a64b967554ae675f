"""A student's configuration and weights, expressed as Transformers' stock `qwen3_5_text`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..convert.methods import method_of
from ..model import HybridGDNConfig
from ..model.cache.layer_types import FULL, LINEAR, SLIDING

_FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3")
_COPIED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "rms_norm_eps"),
    *("tie_word_embeddings", "attention_dropout", "pad_token_id", "bos_token_id", "eos_token_id"),
)
_RENAMED = {
    "g_proj.weight": "in_proj_z.weight",
    "a_proj.weight": "in_proj_a.weight",
    "b_proj.weight": "in_proj_b.weight",
    "o_proj.weight": "out_proj.weight",
    "decay_bias.A_log": "A_log",
    "decay_bias.dt_bias": "dt_bias",
}
# Queries and keys this small vanish beside an RMS norm's epsilon, which makes the norm linear.
SHRINK = 2.0**-24


def fakes_qk_norm(config: HybridGDNConfig) -> bool:
    return config.teacher_model_type != "qwen3" and bool(config.kept_layers)


def _has_bias(config: HybridGDNConfig) -> bool:
    return config.attention_bias or config.teacher_model_type == "qwen2"


def interval(config: HybridGDNConfig) -> int | None:
    """n, if exactly every nth layer is attention."""
    step = config.kept_layers[0] + 1 if config.kept_layers else config.num_hidden_layers + 1
    return step if config.kept_layers == list(range(step - 1, config.num_hidden_layers, step)) else None


def obstacle(config: HybridGDNConfig, dtype: torch.dtype) -> str | None:
    """Why the stock architecture cannot compute this student, if it cannot."""
    if config.teacher_model_type not in _FAMILIES:
        return (
            f"qwen3_5_text computes the blocks of {', '.join(_FAMILIES)} models, and its teacher is of type "
            f"{config.teacher_model_type!r}. Serve it with `hybrid-gdn serve` or vLLM"
        )
    if reason := method_of(config).export_obstacle:
        return reason
    slides = SLIDING in config.layer_types and (config.sliding_window or 0) < config.max_position_embeddings
    obstacles = {
        "its read is orthogonal. Distil it with `fade_readout` first": config.orthogonal_share > 0,
        "some of its kept layers use sliding-window attention, which qwen3_5_text lacks": slides,
        "its MLPs have biases, which qwen3_5_text lacks": config.mlp_bias,
        f"its MLPs use {config.hidden_act}, and qwen3_5_text would use that in place of SiLU in the GDN layers too": (
            config.hidden_act not in ("silu", "swish")
        ),
        "its queries and keys must be scaled below what float16 can hold. Export with dtype bfloat16 or float32": (
            dtype == torch.float16 and fakes_qk_norm(config)
        ),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def caveats(config: HybridGDNConfig) -> list[str]:
    notes = []
    has_bias = bool(config.kept_layers) and _has_bias(config)
    if fakes_qk_norm(config):
        notes.append(
            "Run this export in bfloat16 or float32 only. To get past qwen3_5_text's Q/K norm, the attention layers' "
            "query and key weights are scaled by 2^-24, which float16 rounds to zero. Leave them out of any "
            "quantisation."
        )
    if has_bias:
        notes.append(
            "Its attention layers have biases, which Transformers reads. An engine that ignores them gives wrong text."
        )
    if has_bias or (config.kept_layers and config.rope_types != {"default"}):
        notes.append(
            "Do not give this folder to llama.cpp's converter, which cannot carry its biases or its RoPE scaling "
            "over. Export the student to a .gguf file instead."
        )
    if interval(config) is None:
        notes.append("Its attention layers are not evenly spaced, so an engine must read `layer_types`.")
    return notes


def rope_sections(config: HybridGDNConfig) -> list[int]:
    """Text has the same position on all three of the multimodal RoPE's axes, so any split gives plain RoPE."""
    return [(config.head_dim // 2 + i) // 3 for i in (2, 1, 0)]


def with_output_gate(query_rows: Tensor, head_dim: int) -> Tensor:
    """Each head's query rows are followed by those of an output gate. At zero it lets half through."""
    heads = query_rows.unflatten(0, (-1, head_dim))
    return torch.cat([heads, torch.zeros_like(heads)], 1).flatten(0, 1)


def stock_config(config: HybridGDNConfig, dtype: torch.dtype) -> dict[str, Any]:
    """The fields of `Qwen3_5TextConfig`."""
    rope = {"partial_rotary_factor": 1.0, "mrope_interleaved": True}
    fields = {name: getattr(config, name) for name in _COPIED} | {
        "dtype": dtype,
        # Or vLLM keeps the state in half precision, where a slow head never decays.
        "mamba_ssm_dtype": "float32",
        "layer_types": [LINEAR if kind == LINEAR else FULL for kind in config.layer_types],
        "attention_bias": _has_bias(config),
        "partial_rotary_factor": 1.0,
        "rope_parameters": config.rope_parameters | rope | {"mrope_section": rope_sections(config)},
        "linear_conv_kernel_dim": config.conv_kernel_size,
        "linear_key_head_dim": config.head_dim,
        "linear_value_head_dim": config.head_dim,
        "linear_num_key_heads": config.num_attention_heads,
        "linear_num_value_heads": config.num_attention_heads,
    }
    fields |= {"qkv_bias": True} if _has_bias(config) else {}
    return fields | ({"full_attention_interval": step} if (step := interval(config)) else {})


def _centred(gain: Tensor) -> Tensor:
    return (gain.float() - 1).to(gain.dtype)


def _centre_norm(layer: dict[str, Tensor], norm: str, readers: list[str]) -> None:
    """Store a gain less 1. In bf16 that is exact only from 0.5 up, so smaller gains give `readers` a power of 2."""
    gain = layer[norm]
    if gain.dtype == torch.bfloat16:
        mantissa, exponent = gain.float().frexp()
        small = gain < 0.5
        factor = torch.where(small, mantissa.sign().ldexp(exponent), 1.0).to(gain.dtype)
        layer |= {name: layer[name] * factor for name in readers}
        gain = torch.where(small, mantissa.abs().to(gain.dtype), gain)
    layer[norm] = _centred(gain)


def _linear_norm_gains(eps: float, dtype: torch.dtype) -> tuple[float, float]:
    """Stored gains for the query and the key norm that undo the shrinking. Only their product matters, so of the pairs
    that `dtype` can hold, the nearest is taken."""
    ideal = math.sqrt(eps) / SHRINK
    query = (ideal * torch.linspace(1, 2, 257, dtype=torch.float64) - 1).to(dtype).double()
    key = (ideal**2 / (1 + query) - 1).to(dtype).double()
    best = ((1 + query) * (1 + key) - ideal**2).abs().argmin()
    return float(query[best]), float(key[best])


def _attention(own: dict[str, Tensor], config: HybridGDNConfig) -> dict[str, Tensor]:
    like = own["o_proj.weight"]
    if fakes_qk_norm(config):
        own |= {name: tensor * SHRINK for name, tensor in own.items() if name.startswith(("q_proj", "k_proj"))}
        gains = _linear_norm_gains(config.rms_norm_eps, like.dtype)
        own |= {
            f"{x}_norm.weight": like.new_full((config.head_dim,), gain) for x, gain in zip("qk", gains, strict=True)
        }
    else:
        own |= {f"{x}_norm.weight": _centred(own[f"{x}_norm.weight"]) for x in "qk"}
    for name in own.keys() & {"q_proj.weight", "q_proj.bias"}:
        own[name] = with_output_gate(own[name], config.head_dim)
    own["o_proj.weight"] = 2 * like
    return {"o_proj.bias": like.new_zeros(len(like))} | own if _has_bias(config) else own


def _gated_delta_net(own: dict[str, Tensor]) -> dict[str, Tensor]:
    joined = torch.cat([own.pop(f"{x}_proj.weight") for x in "qkv"])
    return {_RENAMED.get(name, name): tensor for name, tensor in own.items()} | {"in_proj_qkv.weight": joined}


def _under(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def stock_weights(weights: Mapping[str, Tensor], config: HybridGDNConfig) -> dict[str, Tensor]:
    """`weights` under qwen3_5_text's names and conventions. None of them is changed in place."""
    stock = {name: tensor for name, tensor in weights.items() if not name.startswith("model.layers.")}
    if config.tie_word_embeddings:
        stock["model.norm.weight"] = _centred(stock["model.norm.weight"])
    else:
        _centre_norm(stock, "model.norm.weight", ["lm_head.weight"])
    for i, kind in enumerate(config.layer_types):
        layer, mixer = _under(weights, f"model.layers.{i}."), "linear_attn." if kind == LINEAR else "self_attn."
        readers = [f"{mixer}{x}_proj.weight" for x in ("qkvabg" if kind == LINEAR else "qkv")]
        _centre_norm(layer, "input_layernorm.weight", readers)
        _centre_norm(layer, "post_attention_layernorm.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"])
        own = _gated_delta_net(_under(layer, mixer)) if kind == LINEAR else _attention(_under(layer, mixer), config)
        stock |= {f"model.layers.{i}.{name}": tensor for name, tensor in layer.items() if not name.startswith(mixer)}
        stock |= {f"model.layers.{i}.{mixer}{name}": tensor for name, tensor in own.items()}
    return stock
