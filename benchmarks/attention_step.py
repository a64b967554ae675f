"""One layer's attention for one new token: the token-wise kernels, beside flash attention on a bf16 cache.

    python benchmarks/attention_step.py 8b --out attention_step.jsonl

Every layer of the shape runs in turn from one CUDA graph, so none finds its cache in L2. The figures are their mean
over a whole block of steps, in which each row closes a block at a step of its own.
"""

import argparse
import itertools
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from rows import append_row
from shapes import DEVICE, SHAPES, config_of, fill_with_noise
from speed import bandwidth
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_hybrid_gdn.model.cuda_graphs.steps import record
from hf_hybrid_gdn.model.layers.token_wise import TokenWiseMixer
from hf_hybrid_gdn.model.layers.token_wise_call import plain_weights
from hf_hybrid_gdn.model.ops.streams import fork_point
from hf_hybrid_gdn.model.ops.token_wise.arguments import FlatTokens, Sequences
from hf_hybrid_gdn.model.ops.token_wise.kernels.step import step
from hf_hybrid_gdn.model.ops.token_wise.pools import Pools, slot_bytes
from hf_hybrid_gdn.model.ops.token_wise.settings import BLOCK
from hf_hybrid_gdn.utils.capacity import device_name


def noise(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def replayed_seconds(work, count):
    """Of each of `count` replays."""
    work()
    graph, marks = record(work, DEVICE), [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    graph.replay()
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [first.elapsed_time(second) / 1e3 for first, second in itertools.pairwise(marks)]


def random_layers(config, batch, length):
    """Each layer's weights, filled pools and settings."""
    size = config.head_dim
    for index, counts in enumerate(config.kept_counts()):
        with DEVICE:
            mixer = TokenWiseMixer(config, index).requires_grad_(False)
        for module in mixer.children():
            module.load_state_dict(module.starting_values())
        settings = mixer.settings(counts)._replace(reach=size // 2, scaling=size**-0.5)
        pools = Pools.empty(batch, settings, torch.bfloat16, DEVICE)
        pools.make_room(settings.blocks_after(length))
        fill_with_noise(pools)
        yield plain_weights(mixer.bfloat16(), settings), pools, settings


def random_tokens(config, count):
    heads, size = config.num_key_value_heads, config.head_dim
    query = noise(count, config.num_attention_heads, size)
    return FlatTokens(query, noise(count, heads, size), noise(count, heads, size), noise(count, 2, size // 2))


def token_wise_seconds(config, layers, batch, length):
    tokens, rows = random_tokens(config, batch), torch.arange(batch, device=DEVICE)
    seen = length - BLOCK - rows * BLOCK // batch
    sequences, output = Sequences(rows, seen, torch.ones_like(rows), rows), torch.empty_like(tokens.query)

    def every_layer():
        ready = fork_point(output)
        for weights, pools, settings in layers:
            step(tokens, weights, pools, sequences, output, settings, ready=ready)
        seen.add_(1)

    return [each / len(layers) for each in replayed_seconds(every_layer, BLOCK)]


def flash_seconds(config, batch, length, layers=4):
    heads, size = config.num_key_value_heads, config.head_dim
    query = noise(batch, config.num_attention_heads, 1, size)
    caches = [noise(2, batch, length, heads, size).transpose(2, 3) for _ in range(layers)]

    def every_layer():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for key, value in caches:
                F.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    return statistics.median(replayed_seconds(every_layer, 16)) / layers


def measure(config, batch, length):
    layers = list(random_layers(config, batch, length + BLOCK))
    steps, flash = token_wise_seconds(config, layers, batch, length), flash_seconds(config, batch, length)
    mean = statistics.mean(steps)
    read = batch * statistics.mean(slot_bytes(settings, length, torch.bfloat16) for *_, settings in layers)
    seconds = {"mean": mean, "median": statistics.median(steps), "slowest": max(steps), "flash": flash}
    row = {f"{name}_us": round(1e6 * each, 1) for name, each in seconds.items()}
    return row | {"times_as_fast": round(flash / mean, 2), "bandwidth_share": round(read / mean / bandwidth(), 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--sizes", nargs="+", default=("8x32768", "64x32768"), help="batch x length")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for size in arguments.sizes:
        batch, length = map(int, size.split("x"))
        row = {"shape": arguments.shape, "device": device_name(DEVICE), "batch": batch, "length": length}
        append_row(arguments.out, row | measure(config_of(arguments.shape, "tokens"), batch, length))


if __name__ == "__main__":
    main()
