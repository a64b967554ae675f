"""Whether `evaluate` sees a student that was made bad on purpose, and how long it takes.

    python benchmarks/questions.py STUDENT wiki.test.raw --out questions.jsonl

Each document is a stretch of the text with ten made-up facts in it, and a question about each.
"""

import argparse
import random
import time
from pathlib import Path

import torch
from rows import append_row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import evaluate

SHIPS = ("Albatross", "Bounty", "Corsair", "Dolphin", "Endeavour", "Falcon", "Galatea", "Heron", "Intrepid", "Juno")
TASKS = ("copy", "turns")
# The last spoils the student's weights.
ARMS = {
    "exact": {"keep_tokens": 1, "cache_bits": 16},
    "usual": {"keep_tokens": 1 / 4},
    "small": {"keep_tokens": 1 / 16},
    "shuffled": {"keep_tokens": 1 / 16},
}


def question_rows(text, tokenizer, documents, length):
    rng, ids, rows = random.Random(0), tokenizer(text[: 8 * documents * length], verbose=False)["input_ids"], []
    for start in range(0, documents * length, length):
        sentences = tokenizer.decode(ids[start : start + length - 300]).split(" . ")
        crews = {ship: rng.randrange(100, 1000) for ship in SHIPS}
        for ship, crew in crews.items():
            sentences.insert(rng.randrange(len(sentences)), f"The ship {ship} had a crew of {crew} sailors")
        context = " . ".join(sentences)
        rows += [
            {"context": context, "question": f"How many sailors were in the crew of the ship {ship}?", "answer": crew}
            for ship, crew in crews.items()
        ]
    return rows


def shuffle_gates(student):
    """Each head gets another's token scores and share."""
    generator, config = torch.Generator().manual_seed(0), student.config
    for name, weight in student.named_parameters():
        if "token_score" in name:
            weight.data = weight.flatten()[torch.randperm(weight.numel(), generator=generator)].view_as(weight)
    random.Random(0).shuffle(config.share_logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("student")
    parser.add_argument("text", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--documents", type=int, default=20)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--pages", type=Path, help="A folder for each arm's report.")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    student = AutoModelForCausalLM.from_pretrained(arguments.student, dtype=dtype).to(device)
    teacher = AutoModelForCausalLM.from_pretrained(student.config.teacher_name_or_path, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.student)
    rows = question_rows(arguments.text.read_text(encoding="utf-8"), tokenizer, arguments.documents, arguments.length)
    usual = {"questions": rows, "max_loss": 0.05, "tasks": TASKS, "trials": arguments.trials, "lengths": [1024]}
    usual |= {"chats": 0, "tokens": 512, "by_position": False, "answer_tokens": 32}

    for arm in filter(arguments.arms.__contains__, ARMS):
        if arm == "shuffled":
            shuffle_gates(student)
        start = time.perf_counter()
        result = evaluate(student, teacher, **usual, **ARMS[arm])
        shared = {"arm": arm, "device": device, "length": arguments.length, "passed": result.gate.passed}
        shared["seconds"] = round(time.perf_counter() - start)
        for each in result.budgets:
            probes = {
                task: [scores.recalled(task, 1024).count for scores in (each.teacher, each.model)] for task in TASKS
            }
            row = {"keep_tokens": each.keep_tokens, "questions": each.questions.to_dict(), "trials": arguments.trials}
            append_row(arguments.out, shared | row | probes)
        if arguments.pages:
            result.save_report(arguments.pages / f"{arm}.html")


if __name__ == "__main__":
    main()
