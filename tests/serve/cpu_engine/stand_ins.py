"""PyTorch stand-ins for the compiled CPU operations that vLLM's wheel on PyPI lacks. For tests, and greedy only.

With this folder on the path, vLLM loads it as one more plug-in. Its scheduler, cache manager, model runner and server
are then the real ones. A `row` counts the step's sequences, and a `request` indexes the runner's lasting tables.
"""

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
        queries, key_cache, value_cache, output, starts, lengths, scale, is_causal, alibi, window, tables, *_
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
            query = queries[span].transpose(0, 1)
            attended = F.scaled_dot_product_attention(query, keys, values, visible, scale=scale, enable_gqa=True)
            output[span] = attended.transpose(0, 1)


def register():
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86, vLLM insists on Triton for the CPU. Elsewhere it uses a runner that needs none.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    for name, operation in vars(Operations).items():
        if not name.startswith("_"):
            setattr(torch.ops._C, name, operation)
