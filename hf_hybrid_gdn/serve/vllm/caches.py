"""How a student's memory is laid out in vLLM's pages.

vLLM gives every cache pages of one size. Layers with uneven counts of heads would waste most of them, so a student
with a window declares one cache for each key-value head: keys and values if the head is kept, and else a ring and a
state. A pure student's layers are all alike, and have one cache each.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.kv_cache_planning import KVCacheGroup, unify_kv_cache_spec_page_size

from ...model import HybridGDNConfig
from ...model.layers.mixer import PageLayout
from ...model.modeling_hybrid_gdn import mixer_class
from ...model.ops.sliding.reference import Pools
from .batch import BatchBackend

# Each group of caches costs the scheduler time in every step.
_MOST_GROUPS = 16


def page_layout(config: HybridGDNConfig) -> PageLayout:
    layout = mixer_class(config).page_layout(config)
    assert layout is not None, "`limits` refuses such a student"
    return layout


def state_shapes(config: HybridGDNConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A page's two parts."""
    layout = page_layout(config)
    return layout.state, layout.history


def block_size(config: HybridGDNConfig, layer_bytes_a_token: int, state_bytes: int, alignment: int) -> int:
    """The fewest tokens whose keys and values fill a page that a state fits in."""
    bytes_a_token = layer_bytes_a_token * page_layout(config).heads // config.num_key_value_heads
    return alignment * math.ceil(state_bytes / (alignment * bytes_a_token))


def cache_groups(layer_configs: dict[str, Any]) -> list[Any]:
    """Groups of alike caches that share a block table.

    vLLM pads each group to the largest. So the caches that grow with the text set the size, and it is the states,
    whose cost is fixed, that may be padded.
    """
    configs = unify_kv_cache_spec_page_size(layer_configs)
    kinds: dict[Any, list[str]] = {}
    for name, config in configs.items():
        kinds.setdefault((config.manager_cls, config.spec), []).append(name)
    growing = [len(names) for (manager, _), names in kinds.items() if manager.__name__ == "FullAttentionManager"]
    size = max(*growing, math.ceil(len(configs) / _MOST_GROUPS), 1)

    groups = []
    for names in kinds.values():
        count = math.ceil(len(names) / size)
        # In turn, so that each stage of a pipeline holds an even share of each group.
        groups += [KVCacheGroup.from_layers({name: configs[name] for name in names[i::count]}) for i in range(count)]
    return groups


class StateCache(nn.Module, MambaBase):
    """Asks vLLM for one page of `state_shapes` for each sequence. vLLM then sets `kv_cache` to its two parts."""

    mamba_type = MambaAttentionBackendEnum.LINEAR
    kv_cache: tuple[Tensor, Tensor]

    def __init__(self, config: HybridGDNConfig, prefix: str) -> None:
        super().__init__()
        vllm_config = get_current_vllm_config()
        self.prefix = prefix
        self.shapes = state_shapes(config)
        self.dtypes = torch.float32, vllm_config.model_config.dtype
        vllm_config.compilation_config.static_forward_context[prefix] = self

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self.shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self.dtypes

    def get_attn_backend(self) -> type[BatchBackend]:
        return BatchBackend


class LayerPools:
    """A layer's caches as one pool, so that one launch serves all its heads.

    vLLM cuts every cache out of a single allocation, so their pages all lie on one grid.
    """

    def __init__(self, caches: Sequence[StateCache]) -> None:
        states = [cache.kv_cache[0] for cache in caches]
        if len({(state.untyped_storage().data_ptr(), state.stride(0)) for state in states}) > 1:
            raise RuntimeError("vLLM has put a layer's caches in separate allocations. Use its default allocator.")
        lowest = min(caches, key=lambda cache: cache.kv_cache[0].data_ptr())
        offsets = [state.data_ptr() - lowest.kv_cache[0].data_ptr() for state in states]
        block_bytes = states[0].stride(0) * states[0].itemsize
        grid = math.gcd(block_bytes, *offsets)
        count = (max(offsets) + (len(states[0]) - 1) * block_bytes) // grid + 1

        self.states, self.rings = (
            part.as_strided((count, *part.shape[1:]), (grid // part.itemsize, *part.stride()[1:]))
            for part in lowest.kv_cache
        )
        self.slots_a_block = block_bytes // grid
        self.first_slots = torch.tensor([offset // grid for offset in offsets], device=states[0].device)

    def at(self, blocks: Tensor) -> Pools:
        """For the sequences whose heads have these `blocks`, [sequences, KV]."""
        return Pools(self.rings, self.states, self.first_slots.add(blocks, alpha=self.slots_a_block))
