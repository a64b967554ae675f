"""The chunked recurrence against Transformers' PyTorch fallback, forward and backward, on the CPU.

python benchmarks/recurrence.py
"""

import argparse
import functools
import inspect
import json
import statistics
import time

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from hf_hybrid_gdn.model.ops.gated_delta_rule.chunked import chunked_gated_delta_rule

FORMS = {
    "ours": chunked_gated_delta_rule,
    "transformers": functools.partial(inspect.unwrap(torch_chunk_gated_delta_rule), use_qk_l2norm_in_kernel=True),
}


def measure(length, heads, size, repeats):
    q, k, v, weights = torch.randn(4, 1, length, heads, size)
    g, beta = torch.rand(2, 1, length, heads)
    inputs = [x.requires_grad_() for x in (q, k, v, -0.1 * g, beta)]
    times, results = {name: [] for name in FORMS}, {}
    for _ in range(repeats + 1):
        for name, form in FORMS.items():
            start = time.perf_counter()
            results[name] = torch.autograd.grad(form(*inputs)[0], inputs, weights)
            times[name].append(time.perf_counter() - start)
    torch.testing.assert_close(results["ours"], results["transformers"], atol=1e-3, rtol=1e-3)
    medians = {f"{name}_ms": round(1e3 * statistics.median(each[1:]), 1) for name, each in times.items()}
    return {"length": length, "heads": heads, "head_size": size, "threads": torch.get_num_threads()} | medians


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    for heads, size in ((9, 64), (32, 128)):
        print(json.dumps(measure(arguments.length, heads, size, arguments.repeats)))
