"""Declares a student's memory to vLLM, as `page_plan` describes."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.utils.math_utils import round_up
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, MambaSpec

from ...model import HybridGDNConfig, HybridGDNModel
from ...model.cache.layer_types import FULL, SLIDING, borrowing_layers
from ...model.cache.sizes import key_value_shape, recurrent_tensors
from ...model.layers.gated_delta_net import GatedDeltaNet
from ...model.ops.token_wise.paging import ALIGNMENT, PageFormat, aligned_bytes
from ...model.ops.token_wise.settings import Settings
from .batch import BatchBackend, TableBackend
from .page_plan import STEP, Attention, Needs, PagePlan, choose_plan, group_count
from .sharding import Shard, balanced_shards

# Pages are fitted to sequences of this length. `--max-model-len` would not do, since vLLM may change it afterwards.
_USUAL_LENGTH = 65536


def stage_counts(config: HybridGDNConfig, layers: range) -> dict[int, tuple[int, ...]]:
    """`Settings.counts` for each of those layers that is token-wise."""
    counts = config.kept_counts() if config.share_logits else []
    return {layer: own for layer, own in enumerate(counts) if own and layer in layers}


def page_format(vllm_config: VllmConfig, counts: tuple[int, ...], shard: Shard, tokens: int) -> PageFormat:
    config, own = vllm_config.model_config.hf_config, counts[shard.heads(len(counts))]
    settings = Settings(config.head_dim, config.window, config.window_sinks, config.cache_bits, own)
    return PageFormat(settings, vllm_config.model_config.dtype, tokens, vllm_config.num_speculative_tokens)


def note_recurrent_shapes(vllm_config: VllmConfig) -> None:
    """Put what each of a hybrid teacher's recurrent layers holds in the configuration, once for all the processes."""
    config = vllm_config.model_config.hf_config
    if config.recurrent_layers:
        with torch.device("meta"):
            block = HybridGDNModel(config).layers[config.recurrent_layers[0]]
        tensors = recurrent_tensors(block, config, vllm_config.model_config.dtype)
        config.recurrent_shapes = [(list(each.shape), str(each.dtype).removeprefix("torch.")) for each in tensors]


def recurrent_parts(vllm_config: VllmConfig) -> list[Tensor]:
    """On the meta device, the history and any state of a pure layer or of one of the teacher's recurrent layers."""
    config, dtype = vllm_config.model_config.hf_config, vllm_config.model_config.dtype
    if config.recurrent_layers:
        return [torch.empty(shape, dtype=getattr(torch, own), device="meta") for shape, own in config.recurrent_shapes]
    history = torch.empty(GatedDeltaNet.history_shape(config), dtype=dtype, device="meta")
    state_shape = config.num_attention_heads, config.head_dim, config.head_dim
    return [history, torch.empty(state_shape, dtype=torch.float32, device="meta")]


def open_bytes(vllm_config: VllmConfig) -> int:
    """Of one converted layer on one rank.

    vLLM wants all such pages alike, so the teacher's own recurrent layers are dealt out to lie behind the windows.
    """
    config = vllm_config.model_config.hf_config
    recurrent = aligned_bytes(recurrent_parts(vllm_config))
    if config.share_logits is None:
        return recurrent
    shard = Shard(0, vllm_config.parallel_config.tensor_parallel_size)
    own = page_format(vllm_config, (0,) * config.num_key_value_heads, shard, 1).open_bytes
    return own + recurrent * math.ceil(len(config.recurrent_layers) / len(config.converted_layers))


def own_heads(vllm_config: VllmConfig, index: int) -> tuple[int, int]:
    """The key-value heads that one rank has of that layer, and their size."""
    heads, size = key_value_shape(vllm_config.model_config.hf_config, index)
    return max(heads // vllm_config.parallel_config.tensor_parallel_size, 1), size


def _attention_needs(vllm_config: VllmConfig, layers: range, length: int) -> list[Attention]:
    model, drafting = vllm_config.model_config, vllm_config.speculative_config
    config, needs = model.hf_config, []
    caching = sorted(set(layers) - set(borrowing_layers(config.teacher_config)))
    for kind, reach in ((FULL, length), (SLIDING, config.sliding_window)):
        if alike := [index for index in caching if config.layer_types[index] == kind]:
            token_bytes = 2 * math.prod(own_heads(vllm_config, alike[0])) * model.dtype.itemsize
            needs.append(Attention(len(alike), token_bytes, reach))
    # Drafts from n-grams name the student itself as their model.
    if drafting is not None and (draft := drafting.draft_model_config) not in (None, model):
        heads = draft.get_num_kv_heads(drafting.draft_parallel_config)
        token_bytes = 2 * heads * draft.get_head_size() * model.dtype.itemsize
        needs.append(Attention(draft.get_total_num_hidden_layers(), token_bytes, length))
    return needs


def page_plan(vllm_config: VllmConfig) -> PagePlan:
    """The same in every process. It is made for the first rank, and the others differ little."""
    config, parallel = vllm_config.model_config.hf_config, vllm_config.parallel_config
    first, end = get_pp_indices(config.num_hidden_layers, 0, parallel.pipeline_parallel_size)
    layers = range(first, end)
    counts = stage_counts(config, layers)
    shards = balanced_shards(counts, parallel.tensor_parallel_size)[0]
    formats = [page_format(vllm_config, counts[layer], shards[layer], 1) for layer in counts]
    length = min(config.max_position_embeddings, _USUAL_LENGTH)
    attention = _attention_needs(vllm_config, layers, length)
    needs = Needs(
        length=length,
        open_layers=len(set(layers) & set(config.converted_layers)),
        open_bytes=open_bytes(vllm_config),
        closed_bytes=sum(each.closed_bytes for each in formats),
        block=max((each.settings.block for each in formats), default=1),
        attention=attention,
        shares_blocks=not (attention and current_platform.is_cpu()),
    )
    return choose_plan(needs)


def match_prefixes_finely(vllm_config: VllmConfig) -> None:
    """A page stands for thousands of tokens, so most prompts would never find a whole one in the cache."""
    cache, config = vllm_config.cache_config, vllm_config.model_config.hf_config
    # With these, vLLM matches only whole pages.
    is_offloaded = cache.kv_offloading_size or vllm_config.kv_transfer_config
    needs_whole_pages = SLIDING in config.layer_types or vllm_config.speculative_config or is_offloaded
    if cache.enable_prefix_caching and cache.prefix_match_unit is None and not needs_whole_pages:
        cache.prefix_match_unit = STEP


def cache_groups(vllm_config: VllmConfig, configs: dict[str, KVCacheLayerConfig]) -> list[KVCacheGroup]:
    """Groups of alike caches, each with as many as fit in a block."""
    plan, stages = page_plan(vllm_config), vllm_config.parallel_config.pipeline_parallel_size
    specs = {name: config.spec for name, config in configs.items()}
    for name, spec in specs.items():
        if isinstance(spec, AttentionSpec) and not name.startswith(ClosedCache.PREFIX):
            specs[name] = spec.copy_with_new_block_size(plan.attention_tokens)
    largest = max(spec.page_size_bytes for spec in specs.values())
    shares_blocks = vllm_config.cache_config.get_resolved_kv_cache_layout().is_block_outermost
    if not shares_blocks:
        specs = {name: replace(spec, page_size_padded=round_up(largest, ALIGNMENT)) for name, spec in specs.items()}

    kinds: dict[object, list[str]] = {}
    for name, config in configs.items():
        # Each stage of a pipeline has a closed cache of another size.
        kind = (
            ClosedCache
            if name.startswith(ClosedCache.PREFIX)
            else (config.manager_config, specs[name], config.is_draft)
        )
        kinds.setdefault(kind, []).append(name)
    groups = []
    for names in kinds.values():
        layers = math.ceil(len(names) / (1 if configs[names[0]].is_draft else stages))
        count = group_count(layers, specs[names[0]].page_size_bytes, max(plan.block_bytes, largest), shares_blocks)
        # In turn, so that each stage holds an even share of each group.
        members = [names[first::count] for first in range(count)]
        groups += [KVCacheGroup.from_layers({n: replace(configs[n], spec=specs[n]) for n in own}) for own in members]
    return groups


class OpenCache(nn.Module, MambaBase):
    """One page of bytes for each sequence. For prefix caching, vLLM copies it at the end of each of its blocks."""

    mamba_type = MambaAttentionBackendEnum.LINEAR
    kv_cache: tuple[Tensor]

    def __init__(self, name: str) -> None:
        super().__init__()
        vllm_config = get_current_vllm_config()
        self.name, self.bytes = name, open_bytes(vllm_config)
        vllm_config.compilation_config.static_forward_context[name] = self

    @property
    def pages(self) -> Tensor:
        return self.kv_cache[0]

    def get_state_shape(self) -> tuple[tuple[int]]:
        return ((self.bytes,),)

    def get_state_dtype(self) -> tuple[torch.dtype]:
        return (torch.uint8,)

    def get_attn_backend(self) -> type[BatchBackend]:
        return BatchBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        """vLLM's own would add a page for each draft, where this page has room for them."""
        cache, shapes, dtypes = vllm_config.cache_config, self.get_state_shape(), self.get_state_dtype()
        spec = MambaSpec(block_size=cache.mamba_block_size, shapes=shapes, dtypes=dtypes, mamba_type=self.mamba_type)
        return MambaManager.layer_config(spec, enable_prefix_caching=cache.enable_prefix_caching)


class ClosedCache(nn.Module, AttentionLayerBase):
    """A page of `size` bytes for each run of `tokens` tokens, which depends on no later token. Each stage has one."""

    PREFIX = "closed_blocks"
    kv_cache: Tensor

    def __init__(self, size: int, tokens: int) -> None:
        super().__init__()
        self.name = f"{self.PREFIX}.{get_pp_group().rank_in_group}"
        self.spec = AttentionSpec(
            block_size=tokens,
            num_kv_heads=1,
            head_size=math.ceil(size / tokens),
            head_size_v=0,
            dtype=torch.uint8,
            block_stride_alignment=ALIGNMENT,
        )
        get_current_vllm_config().compilation_config.static_forward_context[self.name] = self

    @property
    def pages(self) -> Tensor:
        return self.kv_cache.view(len(self.kv_cache), -1)

    def get_attn_backend(self) -> type[TableBackend]:
        return TableBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return FullAttentionManager.layer_config(self.spec)
