"""Prefill, decoding and a training step of our students and their peers, side by side on one GPU. Random weights.

    python benchmarks/speed.py 8b 135m --out speed.jsonl --plot speed.png
    python benchmarks/speed.py 1.5b --parts train --models student qwen3_5 --out speed.jsonl

Prefill and decoding go through `generate`. Decoding is timed in two modes: `plain`, and `static`, which passes
cache_implementation="static" and so compiles the step. Its context is random keys and values, not a real prefill.
"""

import argparse
import functools
import gc
import itertools
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
from matplotlib.figure import Figure
from rows import append_row, read_rows
from shapes import DEVICE, MODELS, SHAPES, build
from transformers import StoppingCriteria

from hf_hybrid_gdn.capacity import device_name
from hf_hybrid_gdn.evaluate.measures import cache_bytes

MODES = {"plain": {}, "static": {"cache_implementation": "static"}}
SIZES = ("1x4096", "1x32768", "1x131072", "8x32768")
NEW_TOKENS, UNTIMED_TOKENS, REAL_CONTEXT = 32, 8, 128


def seconds(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(function, runs, patience):
    """The median of up to `runs` runs: no more are started once they have taken `patience` seconds."""
    times = [seconds(function)]
    while len(times) < runs and sum(times) < patience:
        times.append(seconds(function))
    return {"seconds": round(statistics.median(times), 4), "runs": len(times)}


@functools.cache
def bandwidth():
    """Bytes read and written per second by a large copy."""
    source, target = torch.randint(255, (2, 2**30), dtype=torch.uint8, device=DEVICE)
    return 20 * source.numel() / median_seconds(lambda: [target.copy_(source) for _ in range(10)], 5, 1)["seconds"]


def tokens(model, batch, length):
    return torch.randint(model.config.vocab_size, (batch, length), device=DEVICE)


def cache_size(model, length):
    """From two short prompts, since the size is linear in the length."""
    short, long = (cache_bytes(model, tokens(model, 1, n)[0]) for n in (128, 256))
    return short + (long - short) * (length - 128) // 128


def prefill(model, length, arguments, **options):
    def run(ids):
        model.generate(ids, max_new_tokens=1, do_sample=False, **options)

    ids = tokens(model, 1, length)
    run(ids[:, : arguments.warm_up_length])
    timing = median_seconds(lambda: run(ids), arguments.runs, arguments.patience)
    return timing | {"cache_gb": round(cache_size(model, length) / 1e9, 4)}


class Stopwatch(StoppingCriteria):
    """Notes when the GPU has each token, without waiting for it."""

    def __init__(self):
        self.events = []

    def __call__(self, ids, scores, **_):
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()
        return ids.new_zeros(len(ids), dtype=torch.bool)


def filled(model, ids, generation_config, model_kwargs, **_):
    """Stands for the prefill: a short real one, then random keys and values up to the prompt's length."""
    cache, config, rest = model_kwargs["cache"], model.config, ids.shape[1] - REAL_CONTEXT
    output = model(ids[:, :REAL_CONTEXT], cache=cache, use_cache=True, logits_to_keep=1)
    keys = torch.randn(len(ids), config.num_key_value_heads, rest, config.head_dim, device=DEVICE, dtype=model.dtype)
    for index, layer in enumerate(cache.layers):
        if hasattr(layer, "conv_states"):
            layer.cumulative_length_linear.add_(rest)
        else:
            cache.update(keys, keys, index)
    return output


def token_seconds(model, ids, mode, count):
    """The time from each new token to the next."""
    watch = Stopwatch()
    with mock.patch.object(model, "_prefill", functools.partial(filled, model)):
        model.generate(ids, max_new_tokens=count, do_sample=False, stopping_criteria=[watch], **MODES[mode])
    torch.cuda.synchronize()
    return [first.elapsed_time(second) / 1e3 for first, second in itertools.pairwise(watch.events)]


def steady_seconds(model, ids, mode):
    return statistics.median(token_seconds(model, ids, mode, NEW_TOKENS)[UNTIMED_TOKENS:])


def decode(model, batch, length, mode):
    # Or `generate` would reserve the longest cache that it has made so far.
    model._previous_max_cache_length = length + NEW_TOKENS
    ids = tokens(model, batch, length)
    first = sum(token_seconds(model, ids, mode, 5))
    each = steady_seconds(model, ids, mode)
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    moved = sum(p.nbytes for p in model.parameters()) - unread + batch * cache_size(model, length)
    share = moved / each / bandwidth()
    return {"ms": round(1e3 * each, 2), "bandwidth_share": round(share, 3), "first_steps_seconds": round(first, 2)}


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
    if "prefill" in arguments.parts:
        for length in arguments.lengths:
            yield {"part": "prefill", "length": length}, functools.partial(prefill, model, length, arguments)
        if name == "student" and arguments.chunk:
            cell = {"part": "prefill", "length": length, "chunk": arguments.chunk}
            yield cell, functools.partial(prefill, model, length, arguments, prefill_chunk_size=arguments.chunk)
    if "decode" in arguments.parts:
        for mode, size in itertools.product(arguments.modes, arguments.decode):
            batch, length = map(int, size.split("x"))
            if mode == "plain" or name in ("student", "window") or size in (arguments.compiled or arguments.decode):
                cell = {"part": "decode", "mode": mode, "batch": batch, "length": length}
                yield cell, functools.partial(decode, model, batch, length, mode)
    if "train" in arguments.parts:
        length = arguments.train_length
        yield {"part": "train", "length": length}, functools.partial(train, model, length, arguments)


def release():
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def measure(shape, name, arguments):
    try:
        model = build(shape, name, arguments.layers)
    except ImportError as error:
        yield {"error": str(error)}
        return
    for cell, run in cells(model, name, arguments):
        release()
        try:
            yield cell | run() | {"peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)}
        except RuntimeError as error:  # a peer that runs out of memory or fails to compile is a result
            yield cell | {"error": f"{type(error).__name__}: {error}"[:300]}


def plot(rows, path):
    rows = [row for row in rows if row.get("batch", 1) == 1 and not {"error", "chunk"} & set(row)]
    shapes = list(dict.fromkeys(row["shape"] for row in rows if row["part"] != "train"))
    figure = Figure(figsize=(10, 3.4 * len(shapes)), layout="constrained")
    for shape, panels in zip(shapes, figure.subplots(len(shapes), 2, squeeze=False), strict=True):
        for panel, part, unit in zip(panels, ("prefill", "decode"), ("seconds", "ms"), strict=True):
            for (colour, name), mode in itertools.product(enumerate(MODELS), MODES):
                chosen = [r for r in rows if (r["shape"], r["model"], r["part"]) == (shape, name, part)]
                if points := sorted((r["length"], r[unit]) for r in chosen if r.get("mode", "plain") == mode):
                    style, label = ("o-", name) if mode == "plain" else ("s--", f"{name}, static")
                    panel.plot(*zip(*points, strict=True), style, color=f"C{colour}", label=label)
            label = "seconds" if part == "prefill" else "ms a token, batch 1"
            panel.set(title=f"{shape}: {part}", xscale="log", yscale="log", xlabel="context, tokens", ylabel=label)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", help=", ".join(SHAPES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--parts", nargs="+", choices=("prefill", "decode", "train"), default=("prefill", "decode"))
    parser.add_argument("--lengths", nargs="+", type=int, default=(4096, 32768, 131072), help="of the prefills")
    parser.add_argument("--chunk", type=int, default=16384, help="the student's longest prefill is also done in chunks")
    parser.add_argument("--decode", nargs="+", default=SIZES, help="batch x length")
    parser.add_argument("--compiled", nargs="+", help="compile the peers for these sizes only: each takes a minute")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--train-length", type=int, default=8192)
    parser.add_argument("--layers", type=int, help="fewer layers, to try things out")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--patience", type=float, default=3.5, help="seconds after which no further run is started")
    parser.add_argument("--warm-up-length", type=int, default=32768)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--plot", type=Path, help="draws every row in --out")
    arguments = parser.parse_args()
    if arguments.shapes and DEVICE.type != "cuda":
        parser.error("this benchmark needs a CUDA device")

    for shape, name in itertools.product(arguments.shapes, arguments.models):
        release()
        common = {
            "shape": shape,
            "model": name,
            "device": device_name(DEVICE),
            "copy_tb_s": round(bandwidth() / 1e12, 2),
        }
        for row in measure(shape, name, arguments):
            append_row(arguments.out, common | row)
    if arguments.plot:
        plot(read_rows(arguments.out), arguments.plot)


if __name__ == "__main__":
    main()
