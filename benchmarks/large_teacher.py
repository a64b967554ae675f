"""A default conversion of a large teacher with random weights, shortened, and what the whole of it would take.

    python benchmarks/large_teacher.py 32b --max-memory 79GiB --steps 12 --sampling-steps 30 --out large_teacher.jsonl
    python benchmarks/large_teacher.py 8b --max-memory 16GB --out large_teacher.jsonl

Rows have their full length, but are random tokens. Each stage takes only a few of its steps, whose time is then scaled
up to the recipe's. The teacher's writing is timed apart, for `--sampling-steps` tokens at its full batch.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
from rows import append_row
from shapes import DEVICE, SHAPES, build

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.convert import job, pipeline, stages
from hf_hybrid_gdn.convert.design import design_for
from hf_hybrid_gdn.convert.options import Options
from hf_hybrid_gdn.convert.text.calibration import row_counts
from hf_hybrid_gdn.teachers import sampling
from hf_hybrid_gdn.teachers.teacher import Teacher
from hf_hybrid_gdn.training.stepping import Stepper
from hf_hybrid_gdn.utils.capacity import device_name, memory_capped

# Those of the default recipe's samples and chats.
SAMPLE_LENGTH = 1024
# The polish has four kinds of step, which take turns.
ROUND = 4


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def watching(peaks, step_seconds):
    """Note each stage's peak, and the time of each of its optimiser's steps."""
    stage, step, names = job.Stopwatch.stage, Stepper.step, []

    @contextlib.contextmanager
    def watched_stage(self, name):
        names.append(name)
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with stage(self, name):
            yield
        if DEVICE.type == "cuda" and name != "total":
            peaks[name] = round(torch.cuda.max_memory_allocated() / 1e9, 2)

    def timed_step(self):
        start = now()
        step(self)
        step_seconds.setdefault(names[-1], []).append(now() - start)

    with mock.patch.object(job.Stopwatch, "stage", watched_stage), mock.patch.object(Stepper, "step", timed_step):
        yield


def sampling_seconds(teacher, recipe, steps, cap):
    """For the recipe's whole text, from the last steps of a batch, which are its slowest."""
    with memory_capped(DEVICE, cap):
        model = stages._writer(mock.Mock(teacher=Teacher(teacher, DEVICE), recipe=recipe))
        rows, times = sampling._batch_size(model, SAMPLE_LENGTH), []
        prompts = [[1] * (SAMPLE_LENGTH - steps)] * rows
        sampling.continue_text(model, prompts, SAMPLE_LENGTH, torch.Generator(), lambda _: times.append(now()))
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(times[:-1]))
    # Half of the text is samples, and half is chats about them.
    tokens = sum(row_counts(recipe, recipe.sequence_length)) * recipe.sequence_length
    batches = 2 * math.ceil(tokens / SAMPLE_LENGTH / 2 / rows)
    return batches * SAMPLE_LENGTH * step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="convert a teacher with fewer layers")
    parser.add_argument("--max-memory")
    parser.add_argument("--steps", type=int, default=3, help="of each layer's alignment")
    parser.add_argument("--polish-steps", type=int, default=2 * ROUND)
    parser.add_argument("--ranking-steps", type=int, default=4)
    parser.add_argument("--sampling-steps", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    teacher = build(arguments.shape, layers=arguments.layers).cpu()
    torch.cuda.empty_cache()
    options = Options(recipe="standard", max_memory=arguments.max_memory)
    whole = design_for(teacher, options, DEVICE.type).recipe
    counts = {name: getattr(arguments, name) for name in ("steps", "polish_steps", "ranking_steps")}
    short = dataclasses.replace(whole, **counts, lookups=0, chat_share=0, copy_share=0)
    ids = torch.randint(teacher.config.vocab_size, (32, whole.sequence_length))

    peaks, step_seconds = {}, {}
    # As for a teacher that is given by name. The host may have no room for a copy.
    without_copy = mock.patch.object(pipeline, "_delivered", lambda student, *_, **__: student)
    with watching(peaks, step_seconds), without_copy:
        report = HybridGDNForCausalLM.from_teacher(
            teacher, calibration=ids, recipe=short, max_memory=arguments.max_memory
        ).conversion_report
    seconds = report["seconds"]
    # The survey and the alignment are scaled whole, though a part of their time does not grow.
    scaled = {
        "parity": seconds["parity"],
        "survey": seconds["survey"] * whole.ranking_steps / short.ranking_steps,
        "alignment": seconds["alignment"] * whole.steps / short.steps,
        "polish": seconds["polish"]
        + statistics.mean(step_seconds["polish"][-ROUND:]) * (whole.polish_steps - short.polish_steps),
    }
    if arguments.sampling_steps:
        scaled["sampling"] = sampling_seconds(teacher, whole, arguments.sampling_steps, options.memory_cap(0))

    row = {name: value for name, value in vars(arguments).items() if name != "out" and value is not None}
    row |= {"device": device_name(DEVICE), "peak_gb": peaks, "polish": report["polish"]}
    row["errors_after"] = [float(f"{layer['error_after']:.4g}") for layer in report["layers"]]
    row["seconds"] = {stage: round(each, 1) for stage, each in seconds.items()}
    row["whole_seconds"] = {stage: round(each) for stage, each in scaled.items()}
    append_row(arguments.out, row)


if __name__ == "__main__":
    main()
