"""What a step's GDN layers need to know about its sequences."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backends.linear_attn import LinearAttentionBackend, LinearAttentionMetadataBuilder

from ...model.ops.layout import TokenLayout
from ...model.ops.sliding.reference import Spans

# A row that only pads a CUDA graph's batch. It stays negative whatever offset is added to it.
NO_BLOCK = -(2**31)


@dataclass
class Batch:
    """The sequences with a single token come first, and are called decodes. The rest are prefills.

    Attributes:
        blocks: [sequences], the block of each one's state, or `NO_BLOCK`.
        seen: [sequences], how many tokens each has had before.
        decodes: How many are decodes.
        bounds: Where each prefill starts among the step's tokens, and where the last ends.
        spans: The prefills, for the kernels; None if there are none.
        layout: Holds what the step's layers share.
    """

    blocks: Tensor
    seen: Tensor
    decodes: int
    bounds: list[int]
    spans: Spans | None
    layout: TokenLayout = field(default_factory=TokenLayout)


class BatchBuilder(LinearAttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        graph_rows = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        rows = max(vllm_config.scheduler_config.max_num_seqs, graph_rows)
        # A CUDA graph reads the addresses that it was recorded with.
        self.blocks = torch.zeros(rows, dtype=torch.long, device=device)
        self.seen = torch.zeros(rows, dtype=torch.long, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        stock = super().build(common_prefix_len, common_attn_metadata, fast_build)
        rows, decodes = stock.num_decodes + stock.num_prefills, stock.num_decodes
        starts, counts = stock.query_start_loc[:rows], stock.query_start_loc[: rows + 1].diff()
        block_ids = stock.state_indices_tensor[:rows]
        # Block 0 is vLLM's null block, which the attention layers share.
        blocks = self.blocks[:rows].copy_(block_ids.where((counts > 0) & (block_ids > 0), NO_BLOCK))
        seen = self.seen[:rows].copy_(stock.seq_lens[:rows] - counts)
        if not stock.num_prefills:
            return Batch(blocks, seen, decodes, [], None)
        # Copies, since Triton compiles a kernel anew for a slice that is not aligned.
        spans = Spans(starts[decodes:].clone(), starts[decodes:] + counts[decodes:], seen[decodes:].clone())
        bounds = common_attn_metadata.query_start_loc_cpu[decodes : rows + 1].tolist()
        return Batch(blocks, seen, decodes, bounds, spans)


class BatchBackend(LinearAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "HYBRID_GDN"

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder
