"""Whether the orthogonal read helps a converted language model, at equal steps and at equal time.

    python benchmarks/readout.py DATA --out readout.jsonl

DATA is as for distillation.py. The runs share their source of text, seed and kept layers:
    plain, orthogonal        the same recipe
    plain_equal_time         each stage lengthened to take as long as it did with the orthogonal read
    plain_distilled, faded   the first two, distilled for as many tokens; the second ends with a plain read
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import torch
from protocol import MEASURES, Protocol
from rows import append_row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import HybridDistillationArguments, HybridDistillationTrainer, HybridGDNForCausalLM, Recipe


def lengthened(recipe, plain, orthogonal):
    ratios = {stage: orthogonal[stage] / plain[stage] for stage in plain}
    polish_steps = round(recipe.polish_steps * ratios.get("polish", 1))
    return dataclasses.replace(recipe, steps=round(recipe.steps * ratios["alignment"]), polish_steps=polish_steps)


def distilled(student, teacher, arguments):
    with tempfile.TemporaryDirectory() as folder:
        options = {"bf16": torch.cuda.is_available(), "fade_readout": student.config.readout == "orthogonal"}
        args = HybridDistillationArguments(
            folder, tokens=arguments.tokens, per_device_train_batch_size=2, save_strategy="no", **options
        )
        trainer = HybridDistillationTrainer(student, args, train_dataset=arguments.data / "corpus", teacher=teacher)
        seconds = trainer.train().metrics["train_runtime"]
    trainer.accelerator.unwrap_model(student, keep_fp32_wrapper=False).eval()
    return {"tokens": arguments.tokens, "seconds": {"distillation": round(seconds, 1)}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=int, nargs="+", default=[0, 7, 8, 17, 18, 20, 23, 24])
    parser.add_argument("--recipe", default="standard")
    parser.add_argument("--steps", type=int, help="alignment steps, in place of the recipe's")
    parser.add_argument("--tokens", default="1M", help="to distil on; 0 leaves those runs out")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=("ppl", "ppl_4k", "multikey_1k"))
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    data, tokenizer = arguments.data, AutoTokenizer.from_pretrained(arguments.teacher)
    teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=torch.float32)
    protocol = Protocol(tokenizer, data / "wiki.test.raw", data / "tasks/lambada_openai.jsonl", arguments.trials)

    def record(name, student, facts):
        row = {"run": name, "device": student.conversion_report["device"], "trials": arguments.trials} | facts
        row |= protocol.score(student, arguments.measures)
        append_row(arguments.out, row)

    def convert(name, recipe, readout):
        options = {"keep": arguments.keep, "calibration": data / "corpus", "progress": False}
        student = HybridGDNForCausalLM.from_teacher(teacher, recipe=recipe, readout=readout, **options)
        seconds = {stage: round(each, 1) for stage, each in student.conversion_report["seconds"].items()}
        record(name, student, {"steps": recipe.steps, "polish_steps": recipe.polish_steps, "seconds": seconds})
        return student

    recipe = Recipe.named(arguments.recipe, **({"steps": arguments.steps} if arguments.steps else {}))
    students = [convert(readout, recipe, readout) for readout in ("plain", "orthogonal")]
    convert("plain_equal_time", lengthened(recipe, *(each.conversion_report["seconds"] for each in students)), "plain")
    for name, student in zip(("plain_distilled", "faded"), students, strict=True):
        if arguments.tokens != "0":
            record(name, student, distilled(student, teacher, arguments))


if __name__ == "__main__":
    main()
