"""Time and peak memory of one conversion of a teacher with random weights, on random token ids.

    python benchmarks/scale.py 8b paper --out scale.jsonl
    python benchmarks/scale.py 8b standard --layers 4 --text 10 --out scale.jsonl
    python benchmarks/scale.py 8b standard_heads --out scale.jsonl
    python benchmarks/scale.py 135m plain --out scale.jsonl

`plain` is the paper's recipe done the plain way: fla's layer and eager AdamW, one layer after another.
`standard_heads` makes the default student, and is given no text: the teacher writes it, with SmolLM2's
tokenizer and chat template.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from rows import append_row
from shapes import DEVICE, SHAPES, build, config_of

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.teachers.capture import capture_layers
from hf_hybrid_gdn.teachers.teacher import Teacher
from hf_hybrid_gdn.utils.capacity import device_name


class HostMemory(threading.Thread):
    """The most by which this process grows, with and without the files that it maps, such as the checkpoint."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak = self.before = self.now()
        self.start()

    def now(self):
        memory = psutil.Process().memory_info()
        return torch.tensor([memory.rss, memory.rss - memory.shared])

    def run(self):
        while True:
            self.peak = self.peak.maximum(self.now())
            time.sleep(0.05)

    def figures(self):
        resident, own = ((self.peak - self.before) / 1e9).tolist()
        return {"host_gb": round(resident, 2), "host_unmapped_gb": round(own, 2)}


def plain_alignment(layer, config, steps):
    from fla.layers import GatedDeltaNet

    heads, size = config.num_attention_heads, config.head_dim
    mixer = GatedDeltaNet(config.hidden_size, 1, size, heads, use_short_conv=False).to(DEVICE).train()
    mixer.o_proj.requires_grad_(False)
    mixer.o_norm.requires_grad_(False)
    projections = [mixer.q_proj.weight, mixer.k_proj.weight, mixer.v_proj.weight]
    gates = [p for p in mixer.parameters() if p.requires_grad and all(p is not other for other in projections)]
    optimizer = torch.optim.AdamW([{"params": projections, "lr": 1e-4}, {"params": gates, "lr": 1e-3}])
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.mse_loss(mixer(layer.inputs)[0].float(), layer.outputs.float())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(mixer.parameters(), 1.0)
        optimizer.step()
    torch.cuda.synchronize()


def plain(arguments):
    """Without phase 1, the search for the best step or fla's tuning, all of which would add to its time."""
    teacher, recipe = Teacher(build(arguments.shape, layers=arguments.layers), DEVICE), Recipe.named("paper")
    ids = torch.randint(teacher.config.vocab_size, (recipe.batch_size, recipe.sequence_length))
    converted = [i for i in range(teacher.config.num_hidden_layers) if i % 4]
    plain_alignment(next(capture_layers(teacher, ids, 0, [0])), teacher.config, 2)
    start = time.perf_counter()
    for layer in capture_layers(teacher, ids, 0, converted):
        plain_alignment(layer, teacher.config, arguments.steps or recipe.steps)
    return {"seconds": {"total": round(time.perf_counter() - start, 1)}}


def ours(arguments):
    base = Recipe.named(arguments.recipe)
    more, longer = arguments.text, arguments.length
    recipe = Recipe.named(
        arguments.recipe,
        steps=(arguments.steps or base.steps) * more,
        tokens=base.tokens * more * longer,
        sequence_length=base.sequence_length * longer,
        polish_steps=base.polish_steps if arguments.polish_steps is None else arguments.polish_steps,
    )
    rows = (recipe.tokens + recipe.held_out_tokens) // recipe.sequence_length + 1
    ids = torch.randint(config_of(arguments.shape).vocab_size, (rows, recipe.sequence_length))
    with tempfile.TemporaryDirectory() as folder:
        build(arguments.shape, layers=arguments.layers).save_pretrained(folder, max_shard_size="2GB")
        size, host = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors")), HostMemory()
        if DEVICE.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        options = {"keep": 0.25, "selection": "uniform" if recipe.paper else "kl"}
        options |= {"output_device": "cpu", "progress": False}
        report = HybridGDNForCausalLM.from_teacher(folder, calibration=ids, recipe=recipe, **options).conversion_report
    return host.figures() | {"checkpoint_gb": round(size / 1e9, 2)} | device_figures(report)


def device_figures(report):
    return {
        "device_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
        "device_reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
        "tokens": report["calibration"]["tokens"],
        "polish": report.get("polish", {}).get("memory_plan"),
        "polish_steps": report.get("polish", {}).get("steps"),
        "seconds": {stage: round(seconds, 1) for stage, seconds in report["seconds"].items()},
    }


def token_wise(arguments):
    teacher = build(arguments.shape, layers=arguments.layers).cpu()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    given = {name: getattr(arguments, name) for name in ("steps", "polish_steps")}
    changes = {name: value for name, value in given.items() if value is not None}
    options = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    recipe = Recipe.named("standard_heads", **changes) if changes else "standard"
    return device_figures(HybridGDNForCausalLM.from_teacher(teacher, recipe=recipe, **options).conversion_report)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("recipe", choices=("paper", "quick", "standard", "standard_heads", "plain"))
    parser.add_argument("--layers", type=int, help="convert a teacher with fewer layers")
    parser.add_argument("--steps", type=int, help="fewer alignment steps, and so less text")
    parser.add_argument("--polish-steps", type=int, help="0 stands for a teacher too deep for the polish to fit")
    parser.add_argument("--text", type=int, default=1, help="times as many rows and steps")
    parser.add_argument("--length", type=int, default=1, help="times as long a row")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    row = {name: value for name, value in vars(arguments).items() if name != "out" and value is not None}
    measure = {"plain": plain, "standard_heads": token_wise}.get(arguments.recipe, ours)
    row |= {"device": device_name(DEVICE)} | measure(arguments)
    append_row(arguments.out, row)


if __name__ == "__main__":
    main()
