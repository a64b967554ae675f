"""Whether the orthogonal read helps a converted language model, at equal steps and at equal time.

    python benchmarks/readout.py DATA --out readout.jsonl

DATA is as for distillation.py. The runs of a seed share their source of text and their kept layers:
    plain, orthogonal            converted by the same recipe
    plain_equal_time             with as many steps in each stage as are estimated to fill the orthogonal read's time
    switched_on, switched_off    the first two, scored with the other read and no training
    *_distilled, faded           the first two, distilled on as many tokens; `faded` ends with a plain read
    plain_distilled_equal_time   `plain_equal_time`, distilled for as long as `faded` took
"""

import argparse
import copy
import dataclasses
import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch
from protocol import MEASURES, Protocol
from rows import append_row
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from hf_hybrid_gdn import HybridDistillationArguments, HybridDistillationTrainer, HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.utils.quantities import token_count

FEW_STEPS = 4


class Stopwatch(TrainerCallback):
    """Times the steps alone, and not the reading of the text before the first."""

    def on_step_begin(self, args, state, control, **_):
        if not state.global_step:
            self.start = time.perf_counter()

    def on_train_end(self, args, state, control, **_):
        self.seconds = time.perf_counter() - self.start


def lengthened(recipe, fixed, plain, orthogonal):
    """The plain read's recipe for the orthogonal read's time, given each stage's seconds. `fixed` has few steps."""

    def steps(count, stage):
        if count <= FEW_STEPS:
            return count
        ratio = (orthogonal[stage] - fixed[stage]) / max(plain[stage] - fixed[stage], 0.1)
        return max(FEW_STEPS + round((count - FEW_STEPS) * ratio), count)

    return dataclasses.replace(
        recipe, steps=steps(recipe.steps, "alignment"), polish_steps=steps(recipe.polish_steps, "polish")
    )


class Comparison:
    """Each run gives a student and what is to be recorded of it."""

    def __init__(self, arguments):
        self.arguments, data = arguments, arguments.data
        self.teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(arguments.teacher)
        self.protocol = Protocol(
            tokenizer, data / "wiki.test.raw", data / "tasks/lambada_openai.jsonl", arguments.trials
        )

    def convert(self, recipe, readout, seed, keep=None):
        options = {"keep": keep or self.arguments.keep, "calibration": self.arguments.data / "corpus", "seed": seed}
        student = HybridGDNForCausalLM.from_teacher(
            self.teacher, recipe=recipe, readout=readout, progress=False, **options
        )
        report = student.conversion_report
        facts = {"steps": recipe.steps, "polish_steps": recipe.polish_steps}
        facts["seconds"] = {stage: round(each, 1) for stage, each in report["seconds"].items()}
        if errors := [layer["error_after"] for layer in report["layers"]]:
            facts["alignment_error"] = round(statistics.fmean(errors), 4)
        return student, facts

    def distil(self, student, tokens, seed, fade=False):
        student, batch_size = copy.deepcopy(student), self.arguments.batch_size
        with tempfile.TemporaryDirectory() as folder:
            options = {"bf16": torch.cuda.is_available(), "fade_readout": fade, "seed": seed, "save_strategy": "no"}
            args = HybridDistillationArguments(folder, tokens=tokens, per_device_train_batch_size=batch_size, **options)
            text, watch = self.arguments.data / "corpus", Stopwatch()
            trainer = HybridDistillationTrainer(student, args, None, text, teacher=self.teacher, callbacks=[watch])
            trainer.train()
        trainer.accelerator.unwrap_model(student, keep_fp32_wrapper=False).eval()
        seconds = {"distillation": round(watch.seconds, 1)}
        return student, {"tokens": tokens, "steps": args.max_steps, "seconds": seconds}

    def record(self, name, seed, student, facts, readout=None):
        scored = copy.deepcopy(student)
        scored.config.readout = readout or student.config.readout
        if scored.config.readout == "orthogonal":  # on a GPU, fused as in training: PyTorch is far slower
            scored.config.recurrence_backend = "fla"
        row = {"run": name, "seed": seed, "device": student.conversion_report["device"], "trials": self.protocol.trials}
        append_row(self.arguments.out, row | facts | self.protocol.score(scored, self.arguments.measures))
        gc.collect()
        torch.cuda.empty_cache()
        return student, facts.get("seconds")

    def warm_up(self, recipe):
        """Compile the kernels before anything is timed. Returns what each stage costs apart from its steps."""
        short = dataclasses.replace(recipe, steps=FEW_STEPS, polish_steps=min(recipe.polish_steps, FEW_STEPS))
        if torch.cuda.is_available():
            student, _ = self.convert(short, "orthogonal", 0)
            if self.arguments.distilled:
                self.distil(student, FEW_STEPS * 4096 * self.arguments.batch_size, 0, fade=True)
        return self.convert(short, "plain", 0)[1]["seconds"]

    def run(self, recipe, fixed, seed, distilling):
        plain, plain_seconds = self.record("plain", seed, *self.convert(recipe, "plain", seed))
        orthogonal, seconds = self.record("orthogonal", seed, *self.convert(recipe, "orthogonal", seed))
        longer = lengthened(recipe, fixed, plain_seconds, seconds)
        equal, _ = self.record("plain_equal_time", seed, *self.convert(longer, "plain", seed))
        if not distilling:
            return
        self.record("switched_on", seed, plain, {}, "orthogonal")
        self.record("switched_off", seed, orthogonal, {}, "plain")
        tokens = self.arguments.tokens
        _, plain_seconds = self.record("plain_distilled", seed, *self.distil(plain, tokens, seed))
        _, seconds = self.record("faded", seed, *self.distil(orthogonal, tokens, seed, True))
        more = round(tokens * seconds["distillation"] / plain_seconds["distillation"])
        self.record("plain_distilled_equal_time", seed, *self.distil(equal, more, seed))
        self.record("orthogonal_distilled", seed, *self.distil(orthogonal, tokens, seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=int, nargs="+", default=[0, 7, 8, 17, 18, 20, 23, 24])
    parser.add_argument("--recipe", default="standard")
    parser.add_argument("--steps", type=int, help="alignment steps, in place of the recipe's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--distilled", type=int, default=1, help="how many of the seeds go on past the first three runs"
    )
    parser.add_argument("--tokens", default="2M", help="to distil on; 0 leaves those runs out")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=("ppl", "ppl_4k", "lambada", "multikey_1k"))
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if arguments.tokens == "0":
        arguments.distilled = 0
    else:
        arguments.tokens = token_count(arguments.tokens)

    comparison = Comparison(arguments)
    recipe = Recipe.named(arguments.recipe, **({"steps": arguments.steps} if arguments.steps else {}))
    comparison.record("teacher", None, comparison.convert(recipe, "plain", 0, keep=1.0)[0], {})
    fixed = comparison.warm_up(recipe)
    for number, seed in enumerate(arguments.seeds):
        comparison.run(recipe, fixed, seed, number < arguments.distilled)


if __name__ == "__main__":
    main()
