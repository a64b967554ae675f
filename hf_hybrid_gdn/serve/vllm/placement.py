"""Gives a rank its part of each token-wise layer: the heads, the pages, and the place in the teacher's decoder."""

import copy

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear

from ...model import HybridGDNConfig
from ...model.layers.adoption import family_of
from ...model.layers.token_wise import TokenWiseMixer
from .caches import ClosedCache, page_format, page_plan, stage_counts
from .sharding import Shard, balanced_shards, packed, shards_in_order
from .token_wise import SharedStep, Softmax, TokenWiseLayer, put_behind


def _can_take_any_shard(attention: nn.Module, head_dim: int) -> bool:
    """Not with a norm over several heads, which gathers them in the order of the ranks."""
    others = (child for child in attention.children() if not isinstance(child, QKVParallelLinear | RowParallelLinear))
    return all(parameter.numel() <= head_dim for child in others for parameter in child.parameters())


def _shard_config(student: HybridGDNConfig, ranks: int) -> HybridGDNConfig:
    config = copy.deepcopy(student)
    if config.head_dim * config.num_attention_heads == config.hidden_size:
        config.hidden_size //= ranks  # some families derive their head size from it
    config.num_key_value_heads = max(student.num_key_value_heads // ranks, 1)
    config.num_attention_heads //= ranks
    return config


def _closed_caches(
    sizes: list[dict[int, int]], rank: int, pages: int, tokens: int
) -> dict[int, tuple[ClosedCache, int]]:
    """Each layer's cache and first byte on `rank`, from every rank's `sizes`. vLLM wants the same caches on all."""
    contents = [packed(own, pages) for own in sizes]
    fullest = max(sum(page.values()) for own in contents for page in own)
    places = {}
    for number, page in enumerate(contents[rank], get_pp_group().rank_in_group * pages):
        cache, start = ClosedCache(number, max(fullest, 1), tokens), 0
        for layer, size in page.items():
            places[layer] = cache, start
            start += size
    return places


def convert_layers(
    vllm_config: VllmConfig, blocks: dict[int, nn.Module], names: dict[int, str], scalings: dict[int, float]
) -> dict[int, Shard]:
    """Put a layer behind the attention module of each of a rank's converted `blocks`, and return their shards."""
    student, ranks = vllm_config.model_config.hf_config, vllm_config.parallel_config.tensor_parallel_size
    counts, plan = stage_counts(student, range(min(blocks), max(blocks) + 1)), page_plan(vllm_config)
    is_free = all(_can_take_any_shard(block.self_attn, student.head_dim) for block in blocks.values())
    shards = (balanced_shards if is_free else shards_in_order)(counts, ranks)
    formats = [{i: page_format(vllm_config, counts[i], own[i], plan.tokens) for i in counts} for own in shards]
    sizes = [{index: each.closed_bytes for index, each in own.items()} for own in formats]
    rank = get_tensor_model_parallel_rank()
    places = _closed_caches(sizes, rank, plan.pages, plan.tokens)

    config, step = _shard_config(student, ranks), SharedStep()
    softcap = getattr(student.teacher_config, "attn_logit_softcapping", None)
    for index, block in blocks.items():
        attention, mixer = block.self_attn, TokenWiseMixer(config, index)
        for projection in attention.children():
            if isinstance(projection, LinearBase):
                projection.tp_rank = shards[rank][index].number
                projection.update_param_tp_status()
        softmax = Softmax(family_of(attention), scalings[index], softcap)
        block.linear_attn = mixer
        layer = TokenWiseLayer(
            mixer, f"{names[index]}.attn", softmax, formats[rank][index], places[index], step, index == min(blocks)
        )
        put_behind(attention, layer)
    return shards[rank]
