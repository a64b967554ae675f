"""Converts a teacher in the ways that docs/quality.md lists, scores each student, and appends a JSON line for it.

    python benchmarks/quality.py DATA teacher heads --seeds 0 1 2 --out results.jsonl

DATA holds WikiText-2's wiki.test.raw and wiki.valid.raw, and tasks/lambada_openai.jsonl with rows of
{context, continuation}.
"""

import argparse
import copy
import itertools
import json
import statistics
from pathlib import Path

import torch
from protocol import CHAT_MEASURES, FACT_SEEDS, LONGEST_RECALL, MEASURES, Protocol
from rows import append_row
from shapes import DEVICE
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert.options import INITS

WIKI = {"calibration": "wiki.valid.raw", "selection": "uniform"}
STANDARD, QUICK = {"recipe": "standard"}, {"recipe": "quick"}
HEADS = STANDARD | {"keep_heads": 1 / 8}
UNPOLISHED = {"recipe": Recipe.named("standard_heads", polish_steps=0, gate_steps=0, tokens=262_144)}
RUNS = {
    "teacher": {"keep": 1.0},
    "heads": HEADS,
    **{f"heads_{share}": HEADS | {"keep_heads": 1 / share} for share in (4, 16)},
    "heads_no_gaps": HEADS,
    **{f"heads_{share}_no_gaps": HEADS | {"keep_heads": 1 / share} for share in (4, 16)},
    **{f"heads_unpolished_{init}": HEADS | UNPOLISHED | {"init": init} for init in ("taylor", "align_only")},
    "heads_quick": HEADS | QUICK,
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
# These are made by `hybrid-gdn distill`, as docs/distilling.md says, and can only be taken from --students.
DISTILLED = ("heads_distilled", "heads_distilled_no_gaps")


def rescaled(teacher):
    """The same function with the attention's norm gain 8 times larger and its projections 8 times smaller."""
    teacher = copy.deepcopy(teacher).requires_grad_(False)
    for block in teacher.model.layers:
        block.input_layernorm.weight.mul_(8)
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj):
            projection.weight.div_(8)
    return teacher


def controls(name, student, teacher):
    """The models that the student is to be compared with."""
    if name == "standard":
        ids = torch.zeros(2, 32, dtype=torch.long)
        options = {"init": "copy", "window": 64, "calibration": ids, "progress": False}
        control = HybridGDNForCausalLM.from_teacher(teacher, keep=student.config.kept_layers, **options)
        control.config.window_only = True
        yield "control", control
    if student.config.window:
        student.config.window_only = True
        yield f"{name}_gdn_off", student


def converted(name, seed, teacher, arguments):
    """The student, from --students if an earlier call left it there."""
    folder = arguments.students and arguments.students / f"{name}-{seed}"
    if folder and folder.exists():
        return HybridGDNForCausalLM.from_pretrained(folder, dtype=teacher.dtype).to(teacher.device)
    if name in DISTILLED:
        raise SystemExit(f"{name} is not converted here. Distil it into {name}-{seed}, in the folder --students.")
    options = {key: arguments.data / value if key == "calibration" else value for key, value in RUNS[name].items()}
    if name.endswith("_no_gaps"):
        options["recipe"] = Recipe.named("standard_heads", polish_reach=0).for_size(teacher.num_parameters())
    options |= {"seed": seed, "progress": False, "workspace": arguments.workspace}
    student = HybridGDNForCausalLM.from_teacher(rescaled(teacher) if name.endswith("rescaled") else teacher, **options)
    if folder:
        student.save_pretrained(folder, memory_only=student.config.kept_heads is not None)
    return student


def facts(student):
    """What the conversion chose and cost."""
    report, config = student.conversion_report, student.config
    row = {"kept": config.kept_layers if config.kept_heads is None else config.kept_heads, "device": report["device"]}
    row |= {key: report["polish"][key] for key in ("kl_before", "kl_after") if key in report.get("polish", {})}
    if report["layers"]:
        for key in ("error_before", "error_after"):
            row[key] = round(statistics.mean(layer[key] for layer in report["layers"]), 5)
    if not report.get("resumed_layers"):
        row["seconds"] = {stage: round(seconds, 1) for stage, seconds in report["seconds"].items()}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="+", choices=[*RUNS, *DISTILLED])
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="of every model")
    usual = MEASURES + CHAT_MEASURES
    parser.add_argument("--measures", nargs="*", choices=usual + LONGEST_RECALL, default=usual)
    parser.add_argument("--controls", action="store_true", help="also score the same choice without its GDN")
    parser.add_argument("--trials", type=int, default=100, help="for each recall task, and for chat")
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    parser.add_argument("--workspace", type=Path, help="share text and aligned layers among runs; voids their times")
    parser.add_argument("--students", type=Path, help="keep each student in RUN-SEED here, or take it from there")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.teacher)
    teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=arguments.dtype).to(DEVICE)
    text, lambada = arguments.data / f"wiki.{arguments.split}.raw", arguments.data / "tasks/lambada_openai.jsonl"
    protocol = Protocol(tokenizer, text, lambada, arguments.trials, teacher, FACT_SEEDS[arguments.split])
    for name, seed in itertools.product(arguments.runs, arguments.seeds):
        student = converted(name, seed, teacher, arguments)
        others = controls(name, student, teacher) if arguments.controls else ()
        for label, model in itertools.chain([(name, student)], others):
            row = {"teacher": arguments.teacher, "run": label, "seed": seed, "split": arguments.split}
            row |= protocol.score(model, arguments.measures) | {"trials": arguments.trials, "dtype": arguments.dtype}
            row |= facts(student) if label == name else {}
            append_row(arguments.out, row)
            print(json.dumps(row), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
