"""PyTorch stand-ins for the compiled CPU operations that vLLM's wheel on PyPI lacks. For tests, and greedy only.

With this folder on the path, vLLM loads it as one more plug-in. Its scheduler, cache manager, model runner and server
are then the real ones. A `row` counts the step's sequences, and a `request` indexes the runner's lasting tables.
Where Triton's interpreter is switched on, vLLM takes its runner for GPUs instead, and needs fewer of these.
"""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F


def _sequences(requests, starts):
    for row, request in enumerate(requests.tolist()):
        yield row, request, slice(int(starts[row]), int(starts[row + 1]))


def _upcoming(tokens, request, done, span, offset=0):
    first = int(done[request]) + offset
    return tokens[request, first : first + span.stop - span.start]


class Operations:
    def init_cpu_memory_env(nodes):
        """Binding memory to a NUMA node changes no result."""

    def get_scheduler_metadata(*args, **kwargs):
        return torch.empty(0)

    def gather_block_table_cpu(tables, gathered, requests, block_counts, rows):
        for row, request in enumerate(requests.tolist()):
            count = int(block_counts[request])
            gathered[row, :count] = tables[request, :count]

    def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, block_size, is_paged, no_slot):
        slots.fill_(no_slot)
        if is_paged:
            for _, request, span in _sequences(requests, starts):
                blocks = tables[request, positions[span] // block_size]
                slots[span] = blocks * block_size + positions[span] % block_size

    def prepare_prefill_inputs_cpu(input_ids, next_tokens, requests, starts, tokens, prompt_lengths, done):
        for _, request, span in _sequences(requests, starts):
            end = int(done[request]) + span.stop - span.start
            if done[request] < prompt_lengths[request]:
                input_ids[span] = _upcoming(tokens, request, done, span)
            if end < prompt_lengths[request]:
                next_tokens[..., request] = tokens[request, end]

    def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
        lengths.zero_()
        for row, request, span in _sequences(requests, starts):
            lengths[row] = done[request] + span.stop - span.start
            positions[span] = torch.arange(int(done[request]), int(lengths[row]))

    def combine_sampled_and_draft_tokens_cpu(input_ids, requests, last_sampled, starts, lengths, prompt_lengths, *_):
        for row, request, span in _sequences(requests, starts):
            if lengths[row] > prompt_lengths[request]:
                input_ids[span.stop - 1] = int(last_sampled[request])
        return starts[1 : len(requests) + 1].long() - 1

    def get_prompt_logprobs_token_ids_cpu(count, starts, requests, done, tokens):
        following = [_upcoming(tokens, request, done, span, 1) for _, request, span in _sequences(requests, starts)]
        return torch.cat(following).long()

    def post_update_cpu(requests, done, last_sampled, _, sampled, sampled_counts, rejected, starts, tokens, totals):
        for row, request in enumerate(requests.tolist()):
            if request >= 0 and sampled_counts[row]:
                last_sampled[request] = tokens[request, totals[request]] = int(sampled[row, 0])
                totals[request] += 1
            if request >= 0 and starts is not None:
                done[request] += starts[row + 1] - starts[row] - rejected[row]

    def gumbel_sample_cpu(logits, *_):
        return logits.argmax(-1)

    def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_):
        tokens = (slots >= 0).nonzero()[:, 0]
        blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
        key_cache[blocks, :, places] = keys[tokens]
        value_cache[blocks, :, places] = values[tokens]

    def cpu_attention_with_kv_cache(
        queries,
        key_cache,
        value_cache,
        output,
        starts,
        lengths,
        scale,
        is_causal,
        alibi,
        window,
        tables,
        cap,
        _,
        sinks,
        *__,
    ):
        block_size = key_cache.shape[2]
        for row, _, span in _sequences(torch.arange(len(starts) - 1), starts):
            length = int(lengths[row])
            reach = window if window > 0 else length
            own = torch.arange(length - (span.stop - span.start), length)
            past = torch.arange(max(int(own[0]) - reach + 1, 0), length)
            blocks = tables[row, past // block_size].long()
            keys, values = (cache[blocks, :, past % block_size].transpose(0, 1) for cache in (key_cache, value_cache))
            lag = own[:, None] - past
            visible = (lag >= 0) & (lag < reach)
            scores = scale * torch.einsum("tkgd,ksd->kgts", queries[span].unflatten(1, (len(keys), -1)), keys)
            scores = cap * (scores / cap).tanh() if cap else scores
            scores = scores.masked_fill(~visible, -torch.inf)
            log_mass = scores.logsumexp(-1, keepdim=True)
            log_mass = log_mass if sinks is None else log_mass.logaddexp(sinks.view(len(keys), -1, 1, 1))
            weights = (scores - log_mass).exp().to(values.dtype)
            output[span] = torch.einsum("kgts,ksd->tkgd", weights, values).flatten(1, 2)

    def prepare_mrope_positions_cpu(positions, prompt_positions, offsets, requests, starts, prompt_lengths, done):
        for _, request, span in _sequences(requests, starts):
            for axis, own in enumerate(prompt_positions.unflatten(0, (-1, len(positions))).unbind(1)):
                following = done[request] + offsets[request] + torch.arange(span.stop - span.start)
                is_prompt = done[request] < prompt_lengths[request]
                positions[axis, span] = _upcoming(own, request, done, span) if is_prompt else following

    def prepack_moe_weight(weight, packed, _):
        packed.copy_(weight)

    def cpu_fused_moe(output, x, gate_and_up, down, gate_and_up_bias, down_bias, weights, experts, *_):
        gate, up = torch.einsum("td,teid->tei", x, gate_and_up[experts]).chunk(2, -1)
        output.copy_(torch.einsum("te,tei,tedi->td", weights.to(x.dtype), F.silu(gate) * up, down[experts]))

    def convert_weight_packed(weight):
        return weight.data

    def fp8_scaled_mm_cpu(x, weight, scales, block, bias, *_):
        return F.linear(x, weight.to(x.dtype) * torch.kron(scales, torch.ones(block)).to(x.dtype), bias)


def _four_bit_product(kernel, layer, x, bias=None):
    """From GPTQ's own format, with symmetric steps."""
    words, scales, _ = kernel._get_weight_params(layer)
    codes = (words[:, None] >> 4 * torch.arange(8)[:, None] & 15).flatten(0, 1)
    return F.linear(x, ((codes - 8) * scales.repeat_interleave(kernel.config.group_size, 0)).T, bias)


def _copy_blocks(sources, targets, sizes, **_):
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


@contextlib.contextmanager
def offloading():
    """vLLM's own offloading, in this process, with copies that are done at once."""
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    event = mock.Mock(**{"return_value.elapsed_time.return_value": 1.0})
    with (
        mock.patch.object(spec.CPUOffloadingSpec, "get_worker", spec.CPUOffloadingSpec.create_worker),
        mock.patch.object(gpu_worker, "_select_swap_blocks_fn", lambda *_, **__: _copy_blocks),
        mock.patch.multiple(
            current_platform, Stream=mock.Mock(), current_stream=mock.Mock(), stream=mock.MagicMock(), create=True
        ),
        mock.patch.object(gpu_worker, "torch", SimpleNamespace(**vars(torch) | {"Event": event})),
    ):
        yield


def register():
    from vllm.model_executor.kernels.linear import CPUFp8BlockScaledMMKernel, CPUWNA16LinearKernel
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86, vLLM insists on Triton for the CPU. Elsewhere it uses a runner that needs none.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_: (True, None))
    CPUWNA16LinearKernel.process_weights_after_loading = lambda *_: None
    CPUWNA16LinearKernel.apply_weights = _four_bit_product
    for name, operation in vars(Operations).items():
        if not name.startswith("_"):
            setattr(torch.ops._C, name, operation)
