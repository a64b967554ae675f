"""What a step's converted layers need to know about its sequences."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ...model.layers.token_wise import TokenWiseMixer
from ...model.layers.token_wise_call import suits_kernels
from ...model.ops.token_wise.arguments import Sequences

# A call's working memory is for its count of sequences times the longest. That may be this many of vLLM's steps.
PADDED_STEPS = 2


class Call(NamedTuple):
    """Sequences that the kernels take together.

    Attributes:
        sequences: One that only pads a CUDA graph's batch, or has no page, has the length 0.
        rows, columns: Each one's row in vLLM's block tables, and the column of its open page.
        spans: For prefills, each one's tokens again, on the host. The longest is the first.
        context: None has had more tokens by the end.
    """

    sequences: Sequences
    rows: Tensor
    columns: Tensor
    spans: list[slice]
    context: int


class Batch(NamedTuple):
    """`decodes` has a sequence for each of the first tokens, drafts included. The other requests are in `prefills`.

    `pictures` is as `TokenLayout` has it, with the whole step as one row.
    """

    decodes: Call | None
    prefills: list[Call]
    pictures: Tensor | None = None

    @property
    def calls(self) -> list[Call]:
        return self.prefills if self.decodes is None else [self.decodes, *self.prefills]


def prefill_groups(
    lengths: dict[int, int], contexts: list[int], most_tokens: int, most_context: int
) -> list[list[int]]:
    """The rows with these `lengths`, in few groups whose count times their longest stays within each limit."""
    groups: list[list[int]] = []
    for row in sorted(lengths, key=lengths.__getitem__, reverse=True):
        for group in groups:
            count, context = len(group) + 1, max(contexts[each] for each in (*group, row))
            if count * lengths[group[0]] <= most_tokens and count * context <= most_context:
                group.append(row)
                break
        else:
            groups.append([row])
    return groups


class BatchBuilder(AttentionMetadataBuilder):
    """vLLM has one for each group of open caches. All but the first only look up their own pages."""

    supports_update_block_table = True

    def __init__(
        self, spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(spec, layer_names, vllm_config, device)
        self.reorder_batch_threshold = 1 + vllm_config.num_speculative_tokens
        most = vllm_config.scheduler_config.max_num_seqs * self.reorder_batch_threshold
        most = max(most, vllm_config.compilation_config.max_cudagraph_capture_size or 0)
        self.numbers = torch.arange(most, device=device)
        # A CUDA graph reads the addresses that it was recorded with.
        self.slots, self.seen, self.lengths, self.rows = (torch.zeros_like(self.numbers) for _ in range(4))

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec) -> AttentionCGSupport:
        config, model = vllm_config.model_config.hf_config, vllm_config.model_config
        like = torch.empty(0, dtype=model.dtype, device=vllm_config.device_config.device)
        # Nothing says that a teacher's own code can be recorded.
        if config.recurrent_layers:
            return AttentionCGSupport.NEVER
        # In PyTorch, a token-wise layer waits for the device.
        if config.share_logits is not None and not suits_kernels(config, like, TokenWiseMixer.largest_fused_head):
            return AttentionCGSupport.NEVER
        return AttentionCGSupport.UNIFORM_BATCH

    def _columns(self, totals: Tensor) -> Tensor:
        """A sequence's open page is that of its last token. Without prefix caching, its one block covers them all."""
        return (totals - 1).clamp_min(0) // self.kv_cache_spec.block_size

    def _decodes(self, step: CommonAttentionMetadata, count: int) -> Call:
        tokens, ends = self.numbers[:count], step.query_start_loc[1 : step.num_reqs + 1].long()
        rows = self.rows[:count].copy_(torch.searchsorted(ends, tokens, right=True).clamp_max(step.num_reqs - 1))
        totals, left = step.seq_lens[rows].long(), ends[rows] - tokens
        lengths = self.lengths[:count].copy_((left > 0) & (totals >= left))
        seen = torch.mul(totals - left, lengths, out=self.seen[:count])
        return Call(
            Sequences(self.slots[:count], seen, lengths, tokens), rows, self._columns(totals), [], step.max_seq_len
        )

    def _prefills(self, step: CommonAttentionMetadata, first_row: int) -> list[Call]:
        bounds, contexts = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()
        counts = [end - start for start, end in itertools.pairwise(bounds)]
        lengths = {row: counts[row] for row in range(first_row, step.num_reqs) if counts[row]}
        most_tokens = PADDED_STEPS * self.vllm_config.scheduler_config.max_num_batched_tokens
        calls = []
        for group in prefill_groups(lengths, contexts, most_tokens, self.vllm_config.model_config.max_model_len):
            # Each by itself, since Triton compiles a kernel anew for a slice that is not aligned.
            parts = group, [lengths[row] for row in group], [bounds[row] for row in group]
            rows, own_lengths, starts = (torch.tensor(part).to(self.device, non_blocking=True) for part in parts)
            totals = step.seq_lens[rows].long()
            sequences = Sequences(torch.empty_like(rows), totals - own_lengths, own_lengths, starts)
            spans = [slice(bounds[row], bounds[row + 1]) for row in group]
            calls.append(Call(sequences, rows, self._columns(totals), spans, max(contexts[row] for row in group)))
        return calls

    def _pictures(self, step: CommonAttentionMetadata) -> Tensor | None:
        if not any((step.mm_req_doc_ranges or {}).values()):
            return None
        ends, contexts = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()
        numbers = torch.full((1, step.num_actual_tokens), -1)
        for row, ranges in step.mm_req_doc_ranges.items():
            origin = ends[row + 1] - contexts[row]
            for first, last in ranges:
                # A request's ranges include those of its other steps.
                if ends[row] <= origin + first < ends[row + 1]:
                    numbers[0, origin + first : origin + last + 1] = origin + first
        return numbers.to(self.device) if (numbers >= 0).any() else None

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(step, self.reorder_batch_threshold)
        batch = Batch(
            self._decodes(step, decode_tokens) if decode_tokens else None,
            self._prefills(step, decodes) if prefills else [],
            self._pictures(step) if prefills else None,
        )
        batch = self.update_block_table(batch, step.block_table_tensor, step.slot_mapping)
        # vLLM's trial runs have only block 0. Its attention reads that under a mask, which would not hide a NaN.
        for call in batch.calls:
            call.sequences.lengths.mul_(call.sequences.slots > 0)
        return batch

    def update_block_table(self, metadata: Batch, blk_table: Tensor, slot_mapping: Tensor) -> Batch:
        def with_slots(call: Call, slots: Tensor) -> Call:
            slots = slots[: len(call.rows)].copy_(blk_table[call.rows, call.columns])
            return call._replace(sequences=call.sequences._replace(slots=slots))

        decodes = None if metadata.decodes is None else with_slots(metadata.decodes, self.slots)
        prefills = [with_slots(call, torch.empty_like(call.rows)) for call in metadata.prefills]
        return metadata._replace(decodes=decodes, prefills=prefills)


class TableBuilder(AttentionMetadataBuilder):
    """The closed cache needs only its block table, which vLLM keeps at one address."""

    def __init__(
        self, spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec) -> AttentionCGSupport:
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Tensor:
        return common_attn_metadata.block_table_tensor


class _Backend(AttentionBackend):
    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """A page must be one run of bytes. In the first two layouts, pages of different sizes can share a block."""
        return KVCacheLayout.BLNHC, KVCacheLayout.BLHNC, KVCacheLayout.LBNHC, KVCacheLayout.LBHNC


class BatchBackend(_Backend):
    @staticmethod
    def get_name() -> str:
        return "HYBRID_GDN_OPEN"

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class TableBackend(_Backend):
    @staticmethod
    def get_name() -> str:
        return "HYBRID_GDN_CLOSED"

    @staticmethod
    def get_builder_cls() -> type[TableBuilder]:
        return TableBuilder
