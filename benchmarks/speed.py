"""Prefill, decoding and a training step of our students and their peers, side by side on one device. Random weights.

    python benchmarks/speed.py 8b --cold --out speed.jsonl
    python benchmarks/speed.py 135m --lengths 8192 --decode 1x8192 --modes plain --parts prefill decode --out cpu.jsonl
    python benchmarks/speed.py 1.5b --parts train --models student qwen3_5 --out speed.jsonl

Prefill and decoding go through `generate`. Decoding is timed after a context of random keys and values, in modes that
name the `cache_implementation`: `static` records or compiles the step, and `plain` leaves the choice to the model.
`throughput` is static decoding at the largest batch that fits. speed_report.py gives the ratios.
"""

import argparse
import functools
import gc
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from rows import append_row
from shapes import DEVICE, MODELS, SHAPES, build, fill_with_noise
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import StoppingCriteria

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.evaluation.cache_size import cache_bytes
from hf_hybrid_gdn.model.cache.token_wise import TokenWiseCacheLayer
from hf_hybrid_gdn.utils.capacity import device_name

MODES = {"plain": {}, **{name: {"cache_implementation": name} for name in ("static", "dynamic")}}
PARTS = ("prefill", "decode", "throughput", "train")
SIZES = ("1x4096", "1x32768", "1x131072", "8x32768")
NEW_TOKENS, UNTIMED_TOKENS, REAL_CONTEXT = 32, 8, 128
THROUGHPUT_LENGTH = 32768
# What the largest batch leaves free: for the allocator's rounding, and for the activations of each row's real context.
SPARE_BYTES, SPARE_BYTES_A_ROW = 4e9, 6e7
# cuDNN's attention plans anew for every length, and so at every step.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ON_GPU = DEVICE.type == "cuda"


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(function):
    start = now()
    function()
    return now() - start


def median_seconds(function, runs, patience):
    """The median of up to `runs` runs: no more are started once they have taken `patience` seconds."""
    times = [seconds(function)]
    while len(times) < runs and sum(times) < patience:
        times.append(seconds(function))
    return {"seconds": round(statistics.median(times), 4), "runs": len(times)}


@functools.cache
def bandwidth():
    """Bytes read and written per second by a large copy."""
    source, target = torch.randint(255, (2, 2**30 if ON_GPU else 2**28), dtype=torch.uint8, device=DEVICE)
    return 20 * source.numel() / median_seconds(lambda: [target.copy_(source) for _ in range(10)], 5, 1)["seconds"]


def tokens(model, batch, length):
    return torch.randint(model.config.vocab_size, (batch, length), device=DEVICE)


def cache_size(model, length):
    """From two short prompts, since the size is linear in the length."""
    short, long = (cache_bytes(model, tokens(model, 1, n)[0]) for n in (512, 640))
    return short + (long - short) * (length - 512) // 128


def prefill(model, length, arguments, **options):
    def run(ids):
        model.generate(ids, max_new_tokens=1, do_sample=False, **options)

    ids = tokens(model, 1, length)
    run(ids[:, : arguments.warm_up_length])
    timing = median_seconds(lambda: run(ids), arguments.runs, arguments.patience)
    return timing | {"cache_gb": round(cache_size(model, length) / 1e9, 4)}


def first_call(model):
    """Every way to generate, with every kernel still to be compiled."""
    ids = tokens(model, 1, 512)
    start = now()
    for options in MODES.values():
        model.generate(ids, max_new_tokens=NEW_TOKENS, **options)
    return {"seconds": round(now() - start, 1)}


class Stopwatch(StoppingCriteria):
    """Notes when the device has each token, without waiting for a GPU."""

    def __init__(self):
        self.marks = []

    def __call__(self, ids, scores, **_):
        if ON_GPU:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(now())
        return ids.new_zeros(len(ids), dtype=torch.bool)

    def intervals(self):
        now()
        pairs = itertools.pairwise(self.marks)
        return [first.elapsed_time(second) / 1e3 if ON_GPU else second - first for first, second in pairs]


def filled(model, ids, generation_config, model_kwargs, **_):
    """Stands for the prefill: a short real one, then random keys and values up to the prompt's length."""
    cache, config, rest = model_kwargs["cache"], model.config, ids.shape[1] - REAL_CONTEXT
    output = model(ids[:, :REAL_CONTEXT], cache=cache, use_cache=True, logits_to_keep=1)
    keys = torch.randn(1, config.num_key_value_heads, rest, config.head_dim, device=DEVICE, dtype=model.dtype)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, TokenWiseCacheLayer):
            layer.count_tokens(rest)
            layer.reserve(generation_config.max_length)
            fill_with_noise(layer.pools)
        elif hasattr(layer, "conv_states"):
            layer.cumulative_length_linear.add_(rest)
            if getattr(config, "window", None):  # each row's own count, which tells the layer that its window is full
                layer.conv_states[0].add_(rest)
        if hasattr(layer, "keys"):
            own = keys[:, : layer.keys.shape[1]].expand(len(ids), -1, -1, -1)
            cache.update(own, own, index)
    return output


def token_seconds(model, ids, mode, count):
    """The time from each new token to the next."""
    watch = Stopwatch()
    with mock.patch.object(model, "_prefill", functools.partial(filled, model)), sdpa_kernel(WITHOUT_CUDNN):
        model.generate(ids, max_new_tokens=count, do_sample=False, stopping_criteria=[watch], **MODES[mode])
    return watch.intervals()


def decode(model, batch, length, mode):
    # Or `generate` would reserve the longest cache that it has made so far.
    model._previous_max_cache_length = length + NEW_TOKENS
    # The timed steps pass `length`, where every row of a token-wise student closes a block.
    ids = tokens(model, batch, length - NEW_TOKENS // 2)
    first = sum(token_seconds(model, ids, mode, 5))
    gc.collect()  # or the largest batch would find the last cache still there
    steps = token_seconds(model, ids, mode, NEW_TOKENS)[UNTIMED_TOKENS:]
    each = statistics.median(steps)
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    moved = sum(p.nbytes for p in model.parameters()) - unread + batch * cache_size(model, length)
    share = moved / each / bandwidth()
    times = {"ms": round(1e3 * each, 2), "slowest_ms": round(1e3 * max(steps), 2)}
    return times | {"bandwidth_share": round(share, 3), "first_steps_seconds": round(first, 2)}


def throughput(model):
    each = cache_size(model, THROUGHPUT_LENGTH + NEW_TOKENS) + SPARE_BYTES_A_ROW
    batch = int((torch.cuda.mem_get_info()[0] - SPARE_BYTES) // each)
    figures = decode(model, batch, THROUGHPUT_LENGTH, "static")
    return figures | {"batch": batch, "tokens_per_second": round(1e3 * batch / figures["ms"])}


def train(model, length, arguments):
    ids, optimizer = tokens(model, 1, length), torch.optim.AdamW(model.train().parameters(), 1e-6, fused=True)

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return median_seconds(step, arguments.runs, arguments.patience)


def cells(model, name, arguments):
    """What to measure, each as its description and a function."""
    ours = isinstance(model, HybridGDNForCausalLM)
    if arguments.cold and name == arguments.models[0]:
        yield {"part": "first_call"}, functools.partial(first_call, model)
    if "prefill" in arguments.parts:
        for length in arguments.lengths:
            yield {"part": "prefill", "length": length}, functools.partial(prefill, model, length, arguments)
        if name in ("tokens", "heads", "student") and arguments.chunk < length:
            cell = {"part": "prefill", "length": length, "chunk": arguments.chunk}
            yield cell, functools.partial(prefill, model, length, arguments, prefill_chunk_size=arguments.chunk)
    if "decode" in arguments.parts:
        for mode, size in itertools.product(arguments.modes, arguments.decode):
            batch, length = map(int, size.split("x"))
            # For the other models, `dynamic` is the same as `plain`.
            reserves = name in ("tokens", "heads")
            if {"plain": True, "static": ours or size in arguments.compiled, "dynamic": reserves}[mode]:
                cell = {"part": "decode", "mode": mode, "batch": batch, "length": length}
                yield cell, functools.partial(decode, model, batch, length, mode)
    if "throughput" in arguments.parts and ours and ON_GPU:
        yield {"part": "throughput", "length": THROUGHPUT_LENGTH}, functools.partial(throughput, model)
    if "train" in arguments.parts:
        length = arguments.train_length
        yield {"part": "train", "length": length}, functools.partial(train, model, length, arguments)


def release():
    torch.compiler.reset()
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak():
    return {"peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)} if ON_GPU else {}


def measure(shape, name, arguments):
    try:
        model = build(shape, name, arguments.layers)
    except ImportError as error:
        yield {"error": str(error)}
        return
    for cell, run in cells(model, name, arguments):
        release()
        try:
            yield cell | run() | peak()
        except RuntimeError as error:  # a peer that runs out of memory or fails to compile is a result
            yield cell | {"error": f"{type(error).__name__}: {error}"[:300]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=("tokens", "fast_teacher", "teacher"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--lengths", nargs="+", type=int, default=(512, 4096, 32768, 131072), help="of prefills")
    parser.add_argument("--chunk", type=int, default=16384, help="the student's longest prefill is also done in chunks")
    parser.add_argument("--decode", nargs="+", default=SIZES, help="batch x length")
    parser.add_argument("--compiled", nargs="*", default=SIZES[:1], help="sizes to compile a stock model for")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--train-length", type=int, default=8192)
    parser.add_argument("--layers", type=int, help="fewer layers, to try things out")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--patience", type=float, default=3.5, help="seconds after which no further run is started")
    parser.add_argument("--warm-up-length", type=int, default=32768)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cold", action="store_true", help="time the first call, with an empty kernel cache")
    arguments = parser.parse_args()
    if arguments.cold:
        kernel_cache = tempfile.TemporaryDirectory()
        os.environ["TRITON_CACHE_DIR"] = kernel_cache.name

    for shape, name in itertools.product(arguments.shapes, arguments.models):
        release()
        common = {
            "shape": shape,
            "model": name,
            "device": device_name(DEVICE),
            "copy_tb_s": round(bandwidth() / 1e12, 3),
        }
        for row in measure(shape, name, arguments):
            append_row(arguments.out, common | row)


if __name__ == "__main__":
    main()
