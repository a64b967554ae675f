"""Writes the prompts on which benchmarks/rivals.py scores a student and its rivals.

    python benchmarks/rival_trials.py DATA STUDENT --length 4096 --out trials.safetensors

DATA holds WikiText-2's wiki.test.raw and wiki.valid.raw. The prompts go through a file because kvpress needs an older
Transformers than this package does.
"""

import argparse
from pathlib import Path

import torch
from protocol import FACT_SEEDS
from rival_methods import working_dtype
from safetensors.torch import save_file
from shapes import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn.convert.sizes import Sizes
from hf_hybrid_gdn.data.sources import windows
from hf_hybrid_gdn.evaluation import tasks

# The end of each prompt, which is read only once the rest is compressed. It holds a short task's questions and
# answers, even where every digit is a token.
ENDING = 64
SHORT_TASKS = [task for task in tasks.TASKS if task not in ("copy", "turns")]


def scored_tokens(probe):
    """[ENDING], true where the model must give the token."""
    scored = torch.zeros(ENDING, dtype=torch.bool)
    scored[-probe.answer_length :] = True
    scored[list(probe.given)] = False
    return scored


@torch.no_grad()
def teacher_log_probabilities(teacher, rows):
    """[rows, ENDING - 1, vocabulary]: what the teacher expects after each token of the ending but the last."""
    logits = [teacher(row[None, :-1].to(DEVICE), logits_to_keep=ENDING - 1).logits.cpu() for row in rows]
    return torch.cat(logits).float().log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("student")
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--tasks", nargs="*", choices=SHORT_TASKS, default=SHORT_TASKS)
    parser.add_argument("--trials", type=int, default=100, help="for each task")
    parser.add_argument("--passages", type=int, default=32, help="of plain text")
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="choose among rivals on valid only")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    config = AutoConfig.from_pretrained(arguments.student)
    teacher_name = config.teacher_name_or_path
    teacher = AutoModelForCausalLM.from_pretrained(teacher_name, dtype=working_dtype(DEVICE)).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(teacher_name)
    text = (arguments.data / f"wiki.{arguments.split}.raw").read_text(encoding="utf-8")
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids

    passages = windows(ids, arguments.length)[: arguments.passages].clone()
    tensors = {"passages": passages, "expected": teacher_log_probabilities(teacher, passages)}
    seed = FACT_SEEDS[arguments.split]
    for task in arguments.tasks:
        probes = [probe for _, probe in tasks.probes(task, tokenizer, ids[0], arguments.length, arguments.trials, seed)]
        tensors[f"{task}.ids"] = torch.stack([probe.ids for probe in probes])
        tensors[f"{task}.scored"] = torch.stack([scored_tokens(probe) for probe in probes])

    context = arguments.length - ENDING
    own, whole = Sizes.of(config, torch.bfloat16), Sizes.of_teacher(config, torch.bfloat16)
    metadata = {
        "teacher": teacher_name,
        "student": arguments.student,
        "split": arguments.split,
        "tasks": " ".join(arguments.tasks),
        "cache_share": str(own.cache_bytes(context) / whole.cache_bytes(context)),
    }
    save_file(tensors, arguments.out, metadata)


if __name__ == "__main__":
    main()
