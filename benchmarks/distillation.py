"""Distils students from several starts with the same layers and trainer, and plots held-out KL against tokens.

    python benchmarks/distillation.py DATA teacher ours --out results.jsonl
    python benchmarks/distillation.py DATA ours quick paper copy zero_gate --out tokens.jsonl --plot tokens.png

DATA is as for quality.py, with corpus/ to train on, and tasks/piqa.jsonl and tasks/arc_easy.jsonl with rows of
{query, choices, gold}. The KL is measured on WikiText-2's validation set, which is not trained on.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from protocol import MEASURES, TASKS, Protocol
from rows import append_row, read_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from hf_hybrid_gdn import HybridDistillationArguments, HybridDistillationTrainer, HybridGDNForCausalLM
from hf_hybrid_gdn.data.sources import read_tokens, windows

STARTS = {
    "ours": {},
    "quick": {"recipe": "quick"},
    "paper": {"recipe": "paper"},
    "copy": {"init": "copy", "recipe": "paper"},
    "zero_gate": {"init": "zero_gate", "recipe": "paper"},
}
LABELS = {"ours": "ours, standard", "quick": "ours, quick"}


class AtDoublings(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_evaluate = state.global_step.bit_count() == 1 or state.global_step == state.max_steps


def conversion_tokens(report):
    """Tokens trained on, counted each time that they are read."""
    recipe, polish_steps = report["recipe"], report.get("polish", {}).get("steps", 0)
    aligning = recipe["steps"] * recipe["batch_size"] * recipe["sequence_length"]
    return aligning + polish_steps * recipe["polish_batch_size"] * recipe["polish_length"]


def distil(student, teacher, held_out, arguments):
    with tempfile.TemporaryDirectory() as folder:
        args = HybridDistillationArguments(
            folder,
            tokens=arguments.tokens,
            teacher_share=arguments.teacher_share,
            teacher_tokens=arguments.teacher_tokens,
            per_device_train_batch_size=arguments.batch_size,
            bf16=torch.cuda.is_available(),
            eval_on_start=True,
            save_strategy="no",
        )
        trainer = HybridDistillationTrainer(
            student, args, None, arguments.data / "corpus", held_out, teacher=teacher, callbacks=[AtDoublings()]
        )
        start = time.perf_counter()
        trainer.train()
    logs = [log for log in trainer.state.log_history if "eval_kl" in log]
    trainer.accelerator.unwrap_model(student, keep_fp32_wrapper=False).eval()
    seconds = time.perf_counter() - start - sum(log["eval_runtime"] for log in logs)
    curve = [(log["num_input_tokens_seen"], round(log["eval_kl"], 4)) for log in logs]
    return {"curve": curve, "seconds": round(seconds, 1)}


def plot(rows, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    for row in (row for row in rows if "curve" in row):
        spent = row["conversion_tokens"]
        points = [(spent + tokens, kl) for tokens, kl in row["curve"] if spent + tokens]
        (line,) = panel.plot(
            *zip(*points, strict=True), ".-", label=f"{LABELS.get(row['run'], row['run'])}: {spent:,} tokens to convert"
        )
        if spent:
            panel.plot(*points[0], "s", color=line.get_color())
    panel.set(xscale="log", yscale="log", xlabel="tokens, with conversion's (squares)", ylabel="held-out KL")
    panel.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", help=", ".join(["teacher", *STARTS]))
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", default="20M")
    parser.add_argument("--teacher-share", type=float, default=0.75)
    parser.add_argument("--teacher-tokens", default="8M")
    parser.add_argument("--batch-size", type=int, default=6)
    parser.add_argument("--held-out-rows", type=int, default=32)
    parser.add_argument("--keep", type=int, nargs="+", help="by default those that the first run selects")
    parser.add_argument("--measures", nargs="*", choices=MEASURES + TASKS, default=MEASURES + TASKS)
    parser.add_argument("--workspace", type=Path, help="keeps conversions for later runs")
    parser.add_argument("--save", type=Path, help="keeps each student, with its card")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--plot", type=Path, help="draws every run in --out")
    arguments = parser.parse_args()

    data, tokenizer = arguments.data, AutoTokenizer.from_pretrained(arguments.teacher)
    teacher, keep = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=torch.float32), arguments.keep
    protocol = Protocol(tokenizer, data / "wiki.test.raw", data / "tasks/lambada_openai.jsonl")
    held_out = windows(read_tokens(data / "wiki.valid.raw", tokenizer, teacher.config.vocab_size, 10**6), 512)
    for name in arguments.runs:
        options = {"keep": 1.0} if name == "teacher" else {"keep": keep or 0.25} | STARTS[name]
        student = HybridGDNForCausalLM.from_teacher(teacher, workspace=arguments.workspace, **options)
        row = {"run": name, "device": student.conversion_report["device"]}
        if name != "teacher":
            keep = student.config.kept_layers
            row |= {"kept": keep, "conversion_tokens": conversion_tokens(student.conversion_report)}
            row |= {
                option: getattr(arguments, option)
                for option in ("tokens", "teacher_share", "teacher_tokens", "batch_size")
            }
            row |= {"conversion_seconds": round(student.conversion_report["seconds"]["total"], 1)}
            row |= {"converted": protocol.score(student, arguments.measures)}
            row |= distil(student, teacher, held_out[: arguments.held_out_rows], arguments)
        append_row(arguments.out, row | protocol.score(student, arguments.measures))
        if arguments.save and name != "teacher":
            student.save_pretrained(arguments.save / name)
    if arguments.plot:
        plot(read_rows(arguments.out), arguments.plot)


if __name__ == "__main__":
    main()
