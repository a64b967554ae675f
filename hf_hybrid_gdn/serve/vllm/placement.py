"""Gives a rank its part of each token-wise layer: the heads, the pages, and the place in the teacher's decoder."""

import copy
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from ...model import HybridGDNConfig
from ...model.layers.adoption import family_of, has_learned_sinks
from ...model.layers.token_wise import TokenWiseMixer
from .caches import ClosedCache, page_format, page_plan, stage_counts
from .sharding import Shard, balanced_shards, shards_in_order
from .token_wise import SharedStep, Softmax, TokenWiseLayer, put_behind


def _norm_weights(attention: nn.Module) -> list[nn.Parameter]:
    return [p for child in attention.children() if not isinstance(child, LinearBase) for p in child.parameters()]


def _can_take_any_shard(attention: nn.Module, head_dim: int) -> bool:
    """vLLM takes the ranks in order for a norm over several heads, and for learned sinks."""
    return not has_learned_sinks(attention) and all(weight.shape[-1] <= head_dim for weight in _norm_weights(attention))


def _take_shard(attention: nn.Module, shard: Shard) -> None:
    """Before the weights are loaded. vLLM's adapters follow the rank of the projection that they wrap."""
    for projection in attention.children():
        if isinstance(projection, QKVParallelLinear | RowParallelLinear):
            projection.tp_rank = shard.number
            projection.update_param_tp_status()
    for weight in _norm_weights(attention):
        if weight.ndim == 2:  # a gain for each head, which vLLM does not shard
            weight.data = shard.of(weight.data).clone()
            set_weight_attrs(weight, {"weight_loader": lambda own, whole: default_weight_loader(own, shard.of(whole))})


def _shard_config(student: HybridGDNConfig, ranks: int) -> HybridGDNConfig:
    config = copy.deepcopy(student)
    if config.head_dim * config.num_attention_heads == config.hidden_size:
        config.hidden_size //= ranks  # some families derive their head size from it
    config.num_key_value_heads = max(student.num_key_value_heads // ranks, 1)
    config.num_attention_heads //= ranks
    return config


def convert_layers(
    vllm_config: VllmConfig, blocks: dict[int, Any], names: dict[int, str], scalings: dict[int, float]
) -> dict[int, Shard]:
    """Put a layer behind the attention module of each of a rank's converted `blocks`, and return their shards."""
    student, ranks = vllm_config.model_config.hf_config, vllm_config.parallel_config.tensor_parallel_size
    counts, plan = stage_counts(student, range(min(blocks), max(blocks) + 1)), page_plan(vllm_config)
    is_free = all(_can_take_any_shard(block.self_attn, student.head_dim) for block in blocks.values())
    shards = (balanced_shards if is_free else shards_in_order)(counts, ranks)
    formats = [{i: page_format(vllm_config, counts[i], own[i], plan.tokens) for i in counts} for own in shards]
    # vLLM wants the same pages on every rank.
    closed = ClosedCache(max(sum(each.closed_bytes for each in own.values()) for own in formats) or 1, plan.tokens)

    rank, config, step, start = get_tensor_model_parallel_rank(), _shard_config(student, ranks), SharedStep(), 0
    softcap = getattr(student.teacher_config, "attn_logit_softcapping", None)
    for index, block in blocks.items():
        attention, mixer = block.self_attn, TokenWiseMixer(config, index)
        _take_shard(attention, shards[rank][index])
        softmax = Softmax(family_of(attention), scalings[index], softcap)
        block.linear_attn = mixer
        layer = TokenWiseLayer(
            mixer, f"{names[index]}.attn", softmax, formats[rank][index], (closed, start), step, index == min(blocks)
        )
        put_behind(attention, layer)
        start += layer.format.closed_bytes
    return shards[rank]
