"""One training step of the noisy-recall model with each form of the orthogonal read, and its error against fp64.

python benchmarks/read.py
"""

import argparse
import copy
import json

import torch
from shapes import DEVICE
from speed import median_seconds

from hf_hybrid_gdn.experiments.noisy_recall.model import RecallModel
from hf_hybrid_gdn.experiments.noisy_recall.task import noisy_recall
from hf_hybrid_gdn.experiments.noisy_recall.training import next_token_loss
from hf_hybrid_gdn.utils.capacity import device_name

CHECKED_ROWS = 2


def gradient(model, tokens):
    return torch.cat([x.flatten() for x in torch.autograd.grad(next_token_loss(model, tokens), model.parameters())])


def measure(memory, form, tokens):
    torch.manual_seed(0)
    model = RecallModel(80, memory).to(DEVICE)
    exact = copy.deepcopy(model).double()
    model.form, exact.form = form, form and "reference"
    actual, expected = (gradient(each, tokens[:CHECKED_ROWS]) for each in (model, exact))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        next_token_loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    torch.cuda.reset_peak_memory_stats()
    return {
        "ms": round(1e3 * median_seconds(step, 9, 0.5)["seconds"], 1),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
        "gradient_error": round(float((actual - expected).norm() / expected.norm()), 5),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # for every form alike
    tokens, _ = noisy_recall(arguments.batch_size, 80, arguments.length, torch.Generator(DEVICE).manual_seed(0))
    for memory in ("mlstm", "gdn"):
        for form in (None, "reference", "pytorch", "triton"):
            row = vars(arguments) | {"memory": memory, "form": form or "plain read", "device": device_name(DEVICE)}
            print(json.dumps(row | measure(memory, form, tokens)), flush=True)
