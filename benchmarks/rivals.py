"""Scores a student and other ways to shrink its teacher's cache, on the prompts that rival_trials.py wrote.

    python benchmarks/rivals.py trials.safetensors teacher student fp8 grouped_4bit grouped_2bit --out rivals.jsonl
    KVPRESS_VENV/bin/python benchmarks/rivals.py trials.safetensors kvzip kvzip_4bit --out rivals.jsonl

Transformers' own quantised caches need `hqq` or `optimum-quanto`. The presses need an environment with `kvpress`
alone. Each method compresses the context before it sees the ending, which holds the question.
"""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from rival_methods import METHODS, build
from rows import append_row
from safetensors import safe_open
from tqdm import tqdm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Reader:
    """Reads prompts with one method, and notes what their contexts cost."""

    def __init__(self, method, context_tokens):
        self.method = method
        self.context_tokens = context_tokens
        self.seconds = []
        self.cache_bytes = None
        self.peak_bytes = None

    def prefill(self, context):
        if context.is_cuda:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        cache = self.method.prefill(context)
        if context.is_cuda:
            torch.cuda.synchronize()
            self.peak_bytes = torch.cuda.max_memory_allocated()
        self.seconds.append(time.perf_counter() - start)
        self.cache_bytes = self.method.cache_bytes(cache)
        return cache

    @torch.no_grad()
    def predict(self, ids):
        """The log-probabilities for each token of the ending but its first, and those tokens."""
        context, ending = ids[None].to(DEVICE).tensor_split([self.context_tokens], 1)
        cache = self.prefill(context)
        # A cache that has dropped tokens no longer knows how many there were.
        positions = torch.arange(self.context_tokens, len(ids) - 1, device=DEVICE)[None]
        logits = self.method.model(input_ids=ending[:, :-1], past_key_values=cache, position_ids=positions).logits
        return logits[0].float().log_softmax(-1).cpu(), ending[0, 1:].cpu()


def text_scores(reader, passages, expected):
    losses, divergences = [], []
    for ids, teacher in zip(tqdm(passages), expected, strict=True):
        found, targets = reader.predict(ids)
        losses.append(F.nll_loss(found, targets))
        divergences.append(F.kl_div(found, teacher, reduction="batchmean", log_target=True))
    return {
        "passages": len(passages),
        "perplexity": round(torch.stack(losses).mean().exp().item(), 3),
        "kl": round(torch.stack(divergences).mean().item(), 4),
    }


def recall(reader, prompts, scored):
    """A 1 for each prompt whose whole answer greedy decoding would give, so that methods can be compared in pairs."""
    outcomes = ""
    for ids, wanted in zip(tqdm(prompts), scored, strict=True):
        found, targets = reader.predict(ids)
        hits = found.argmax(-1) == targets
        outcomes += "1" if hits[wanted[1:]].all() else "0"
    return outcomes


def score(name, trials):
    metadata = trials.metadata()
    passages, expected = trials.get_tensor("passages"), trials.get_tensor("expected")
    context_tokens = passages.shape[1] - expected.shape[1] - 1
    reader = Reader(build(name, metadata, DEVICE), context_tokens)

    row = {"teacher": metadata["teacher"], "split": metadata["split"], "length": passages.shape[1], "method": name}
    row |= text_scores(reader, passages, expected)
    row["recall"] = {
        task: recall(reader, trials.get_tensor(f"{task}.ids"), trials.get_tensor(f"{task}.scored"))
        for task in metadata["tasks"].split()
    }
    return row | {
        "cache_bytes": reader.cache_bytes,
        "peak_bytes": reader.peak_bytes,
        "prefill_seconds": round(statistics.median(reader.seconds), 3),
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "transformers": transformers.__version__,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", type=Path)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    with safe_open(arguments.trials, "pt") as trials:
        for name in arguments.methods:
            gc.collect()  # a press and its model refer to each other, and would count towards the next one's peak
            row = score(name, trials)
            append_row(arguments.out, row)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
