"""Converts a teacher in the ways that docs/quality.md lists, scores each student, and appends a JSON line for it.

    python benchmarks/quality.py DATA standard window --seeds 0 1 2 --out results.jsonl

DATA holds WikiText-2's wiki.test.raw and wiki.valid.raw, and tasks/lambada_openai.jsonl with rows of
{context, continuation}. For a time from a cold start, give one run and one seed.
"""

import argparse
import copy
import json
import resource
import time
from pathlib import Path

import psutil
import torch
from protocol import MEASURES, Protocol
from rows import append_row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.convert.options import INITS

WIKI = {"calibration": "wiki.valid.raw", "selection": "uniform"}
STANDARD, QUICK = {"recipe": "standard"}, {"recipe": "quick"}
RUNS = {
    "teacher": {"keep": 1.0},
    "standard": STANDARD,
    "window": STANDARD | {"window": 64},
    "standard_uniform": STANDARD | {"selection": "uniform"},
    "standard_wiki": STANDARD | WIKI,
    "quick": QUICK,
    **{f"quick_{policy}": QUICK | {"selection": policy} for policy in ("uniform", "ppl", "ga_s2")},
    **{f"quick_keep_{share}": QUICK | {"keep": share / 100} for share in (50, 75)},
    "quick_wiki_align_only": QUICK | WIKI | {"init": "align_only"},
    "quick_wiki": QUICK | WIKI,
    "quick_wiki_rescaled": QUICK | WIKI,
    **{f"paper_{init}": {"recipe": "paper", "init": init} | WIKI for init in INITS},
}


def rescaled(teacher):
    """The same function with the attention's norm gain 8 times larger and its projections 8 times smaller."""
    teacher = copy.deepcopy(teacher).requires_grad_(False)
    for block in teacher.model.layers:
        block.input_layernorm.weight.mul_(8)
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj):
            projection.weight.div_(8)
    return teacher


def ablations(name, student, teacher):
    """The student, then the models that it is to be compared with."""
    yield name, student
    if name == "standard":
        ids = torch.zeros(2, 32, dtype=torch.long)
        options = {"init": "copy", "window": 64, "calibration": ids, "progress": False}
        control = HybridGDNForCausalLM.from_teacher(teacher, keep=student.config.kept_layers, **options)
        control.config.window_only = True
        yield "control", control
    if name == "window":
        student.config.window_only = True
        yield "window_gdn_off", student


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--trials", type=int, default=100, help="pass keys per length")
    parser.add_argument("--workspace", type=Path, help="share text and aligned layers among runs; voids their times")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.teacher)
    teacher, protocol = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=torch.float32), None
    for name, seed in ((name, seed) for name in arguments.runs for seed in arguments.seeds):
        options = {key: arguments.data / value if key == "calibration" else value for key, value in RUNS[name].items()}
        source = rescaled(teacher) if name.endswith("rescaled") else teacher
        options |= {"seed": seed, "progress": False, "workspace": arguments.workspace}
        student = HybridGDNForCausalLM.from_teacher(source, **options)
        report = student.conversion_report
        cost = {"seconds": {stage: round(seconds, 1) for stage, seconds in report["seconds"].items()}}
        if protocol is None:  # only the first run's figures are its own
            cost["seconds"]["from_process_start"] = round(time.time() - psutil.Process().create_time(), 1)
            cost["peak_host_gb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
            protocol = Protocol(
                tokenizer,
                arguments.data / "wiki.test.raw",
                arguments.data / "tasks/lambada_openai.jsonl",
                arguments.trials,
            )
        cost = {} if report.get("resumed_layers") else cost
        for label, model in ablations(name, student, teacher):
            row = {"run": label, "seed": seed, **protocol.score(model, arguments.measures)}
            row |= {
                "trials": arguments.trials,
                "kept": model.config.kept_layers,
                "device": report["device"],
                **(cost if label == name else {}),
            }
            append_row(arguments.out, row)
            print(json.dumps(row), flush=True)
        if torch.cuda.is_available():
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
