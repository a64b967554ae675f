"""A pure student as a GGUF file of llama.cpp's `qwen35` architecture."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model import HybridGDNConfig
from ..model.cache.layer_types import LINEAR
from . import qwen3_5
from .gguf_limits import interval_for_old_builds
from .gguf_vocabulary import Vocabulary, add_vocabulary

_ARCHITECTURE = "qwen35"
PRECISIONS = {
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def _add_shape(writer: gguf.GGUFWriter, config: HybridGDNConfig) -> None:
    heads, size = config.num_attention_heads, config.head_dim
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_ssm_conv_kernel(config.conv_kernel_size)
    writer.add_ssm_state_size(size)
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * size)
    writer.add_array(f"{_ARCHITECTURE}.attention.recurrent_layers", [kind == LINEAR for kind in config.layer_types])
    # Newer builds ignore this. An interval of 1 makes an old one that would be wrong refuse the file.
    writer.add_full_attention_interval(interval_for_old_builds(config) or 1)


def _add_rope(writer: gguf.GGUFWriter, config: HybridGDNConfig) -> None:
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_dimension_sections([*qwen3_5.rope_sections(config), 0])
    if rope.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _gated_delta_net(mixer: Any) -> dict[str, Tensor]:
    return {
        "attn_qkv.weight": torch.cat([mixer.q_proj.weight, mixer.k_proj.weight, mixer.v_proj.weight]),
        "attn_gate.weight": mixer.g_proj.weight,
        "ssm_conv1d.weight": mixer.conv1d.weight[:, 0],
        "ssm_dt.bias": mixer.decay_bias.dt_bias,
        "ssm_a": -mixer.decay_bias.A_log.exp(),
        "ssm_alpha.weight": mixer.a_proj.weight,
        "ssm_beta.weight": mixer.b_proj.weight,
        "ssm_norm.weight": mixer.norm.weight,
        "ssm_out.weight": mixer.o_proj.weight,
    }


def _attention(attention: Any, config: HybridGDNConfig) -> dict[str, Tensor]:
    size = config.head_dim
    tensors = {
        "attn_q.weight": qwen3_5.with_output_gate(attention.q_proj.weight, size),
        "attn_k.weight": attention.k_proj.weight,
        "attn_v.weight": attention.v_proj.weight,
        "attn_output.weight": 2 * attention.o_proj.weight,
    }
    if not qwen3_5.fakes_qk_norm(config):
        return tensors | {"attn_q_norm.weight": attention.q_norm.weight, "attn_k_norm.weight": attention.k_norm.weight}

    # The weights keep their own size, which any quantisation can hold. llama.cpp shrinks their products.
    for name in ("attn_q", "attn_k"):
        tensors[f"{name}.scale"] = torch.tensor([qwen3_5.SHRINK])
        tensors[f"{name}_norm.weight"] = torch.full((size,), math.sqrt(config.rms_norm_eps) / qwen3_5.SHRINK)
    if attention.q_proj.bias is not None:
        tensors["attn_q.bias"] = qwen3_5.with_output_gate(attention.q_proj.bias.float() * qwen3_5.SHRINK, size)
        tensors["attn_k.bias"] = attention.k_proj.bias.float() * qwen3_5.SHRINK
        tensors["attn_v.bias"] = attention.v_proj.bias
    return tensors


def _tensors(student: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    config, decoder = student.config, student.model
    yield "token_embd.weight", decoder.embed_tokens.weight
    yield "output_norm.weight", decoder.norm.weight
    if not config.tie_word_embeddings:
        yield "output.weight", student.lm_head.weight
    for index, (block, kind) in enumerate(zip(decoder.layers, config.layer_types, strict=True)):
        tensors = _gated_delta_net(block.linear_attn) if kind == LINEAR else _attention(block.self_attn, config)
        tensors |= {
            "attn_norm.weight": block.input_layernorm.weight,
            "post_attention_norm.weight": block.post_attention_layernorm.weight,
            "ffn_gate.weight": block.mlp.gate_proj.weight,
            "ffn_up.weight": block.mlp.up_proj.weight,
            "ffn_down.weight": block.mlp.down_proj.weight,
        }
        for name, tensor in tensors.items():
            yield f"blk.{index}.{name}", tensor


def _stored_type(name: str, tensor: Tensor, precision: str) -> gguf.GGMLQuantizationType:
    """llama.cpp wants vectors and the convolution in f32, and quantises only rows of whole blocks."""
    if tensor.ndim != 2 or "conv1d" in name:
        return gguf.GGMLQuantizationType.F32
    wanted = PRECISIONS[precision][0]
    return gguf.GGMLQuantizationType.F16 if tensor.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(tensor: Tensor, stored_type: gguf.GGMLQuantizationType) -> np.ndarray:
    return gguf.quantize(tensor.detach().float().contiguous().numpy(), stored_type)


def as_stored(weight: Tensor, precision: str) -> Tensor:
    """One of the student's parameters in fp32, rounded as the file rounds it."""
    stored_type = _stored_type("", weight, precision)
    return torch.from_numpy(gguf.dequantize(_encoded(weight, stored_type), stored_type))


def write_gguf(
    student: PreTrainedModel, vocabulary: Vocabulary | None, precision: str, path: Path, description: str
) -> None:
    """`student` is on the CPU. Its tensors are encoded one at a time, so that the file need not fit in memory."""
    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    try:
        writer.add_name(path.stem)
        writer.add_description(description)
        writer.add_file_type(PRECISIONS[precision][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, student.config)
        _add_rope(writer, student.config)
        if vocabulary is None:
            writer.add_tokenizer_model("none")
        else:
            stops = student.generation_config.eos_token_id
            add_vocabulary(writer, vocabulary, [stops] if isinstance(stops, int) else list(stops or ()))

        for name, tensor in _tensors(student):
            stored_type = _stored_type(name, tensor, precision)
            byte_shape = gguf.quant_shape_to_byte_shape(tuple(tensor.shape), stored_type)
            writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), stored_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _tensors(student):
            writer.write_tensor_data(_encoded(tensor, _stored_type(name, tensor, precision)))
    finally:
        writer.close()
