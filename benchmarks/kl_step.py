"""Peak memory and time of one distillation step, against the same step with whole logits. Random weights.

    python benchmarks/kl_step.py --length 4096

The shape is Qwen2.5-1.5B's. Each variant runs in a process of its own, since a CPU's peak cannot be reset.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from shapes import DEVICE, build
from transformers import TrainerCallback

from hf_hybrid_gdn import HybridDistillationArguments, HybridDistillationTrainer
from hf_hybrid_gdn.utils.capacity import device_name


class DenseTrainer(HybridDistillationTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with self.accelerator.autocast():
            with torch.no_grad():
                target = self.teacher(inputs["input_ids"], use_cache=False).logits[:, :-1].float().log_softmax(-1)
            own = model(inputs["input_ids"], use_cache=False).logits[:, :-1].float().log_softmax(-1)
        return F.kl_div(own, target, reduction="sum", log_target=True) / num_items_in_batch


class Clock(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def measure(arguments):
    cuda, clock = torch.cuda.is_available(), Clock()
    teacher, student = (build("1.5b", name, arguments.layers).cpu() for name in ("teacher", "student"))
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    student.load_state_dict(teacher.state_dict(), strict=False)
    ids = torch.randint(teacher.config.vocab_size, (arguments.steps, arguments.length))
    with tempfile.TemporaryDirectory() as folder:
        options = {"mixers_only": arguments.mixers_only, "gradient_checkpointing": True, "bf16": cuda}
        args = HybridDistillationArguments(
            folder, per_device_train_batch_size=1, max_steps=arguments.steps, save_strategy="no", **options
        )
        kind = DenseTrainer if arguments.variant == "dense" else HybridDistillationTrainer
        kind(student, args, train_dataset=ids, teacher=teacher, callbacks=[clock]).train()
    peak = torch.cuda.max_memory_allocated() if cuda else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = float(torch.tensor(clock.ends, dtype=torch.float64).diff().median())
    device = device_name(DEVICE)
    print(
        json.dumps(vars(arguments) | {"device": device, "peak_gb": round(peak / 1e9, 2), "seconds": round(seconds, 3)})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    parser.add_argument("--mixers-only", action="store_true")
    parser.add_argument("--variant", choices=("chunked", "dense"))
    if (arguments := parser.parse_args()).variant:
        return measure(arguments)
    for variant in ("chunked", "dense"):
        subprocess.run([sys.executable, *sys.argv, "--variant", variant], check=True)


if __name__ == "__main__":
    main()
