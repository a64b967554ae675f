"""Writes the long documents on which students and their rivals are scored, and scores the teacher on them.

    python benchmarks/documents.py DATA TEACHER --length 32768 --count 16 --file 32k.safetensors --out rivals.jsonl

DATA holds WikiText-2's wiki.test.raw and wiki.valid.raw. Each document is that text with facts and spans planted in it.
It is read once, and then given several endings in turn: its own next tokens, questions, and spans to copy. They go
through a file because kvpress needs an older Transformers than this package does.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from protocol import FACT_SEEDS
from reading import DEVICE, DTYPE, Whole, score
from rows import append_row
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import plan
from hf_hybrid_gdn.data.passkeys import COLOURS
from hf_hybrid_gdn.evaluation.spans import KINDS, span_of
from hf_hybrid_gdn.evaluation.tasks import NOUNS
from hf_hybrid_gdn.utils.templates import opening_tokens

ENDING = 256
# Two of the nouns are never asked about, so that no answer follows from the others.
ASKED, AN_ENDING = 20, 10
SPANS, SPAN, GIVEN = 8, 96, 4
# Nothing is planted so near the end that it could still be in a window.
UNPLANTED = 512


class Document:
    """`facts` are to be planted. `endings` are pairs of a task and its (question, answer) pairs. All are token ids."""

    def __init__(self, tokenizer, rng):
        self.tokenizer, self.rng = tokenizer, rng
        self.facts, self.endings = [], []
        self.add_keys()
        self.add_serials()
        self.add_records()
        self.add_spans()

    def encode(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def ask(self, task, question, values):
        pairs = []
        for name in self.rng.sample(list(values), min(ASKED, len(values))):
            asking, answer = self.encode(question.format(name)), self.encode(f" {values[name]}")
            # A space that is a token of its own belongs to the question.
            if not self.tokenizer.decode(answer[:1]).strip():
                asking.append(answer.pop(0))
            pairs.append((asking, answer))
        self.endings += [(task, pairs[first : first + AN_ENDING]) for first in range(0, len(pairs), AN_ENDING)]

    def numbers(self, names, digits):
        return dict(zip(names, self.rng.sample(range(10 ** (digits - 1), 10**digits), len(names)), strict=True))

    def add_keys(self):
        keys = self.numbers(COLOURS, 5)
        fact = "\nThe {0} pass key is {1}. Remember it. {1} is the {0} pass key.\n"
        self.facts += [self.encode(fact.format(*pair)) for pair in keys.items()]
        self.ask("keys", "\nWhat is the {0} pass key? The {0} pass key is", keys)

    def add_serials(self):
        serials = self.numbers(NOUNS, 5)
        self.facts += [self.encode(f"\nThe serial number of the {name} is {n}.\n") for name, n in serials.items()]
        self.ask("serials", "\nAs stated above, the serial number of the {} is", serials)

    def add_records(self):
        codes = self.numbers(self.rng.sample(NOUNS, len(NOUNS)), 4)
        self.facts.append(self.encode("".join(f"\nLocker {name}: {code}" for name, code in codes.items()) + "\n\n"))
        self.ask("records", "\nLocker {}:", codes)

    def add_spans(self):
        pairs = []
        for number, name in enumerate(self.rng.sample(NOUNS, SPANS)):
            kind = KINDS[number % len(KINDS)]
            tag, span = f"{name} {kind}", self.encode(span_of(kind, 8 * SPAN, self.rng))[:SPAN]
            self.facts.append(self.encode(f"\n<{tag}>\n") + span + self.encode(f"\n</{tag}>\n"))
            pairs.append((self.encode(f"\n\nThe {tag}, verbatim:\n<{tag}>\n") + span[:GIVEN], span[GIVEN:]))
        self.endings += [("copy", pairs[first : first + 2]) for first in range(0, SPANS, 2)]

    def tensors(self, text, length):
        """As `reading.score` takes them, for one document of `length` tokens with its ending."""
        opening = opening_tokens(self.tokenizer)
        size = length - len(opening) - sum(map(len, self.facts))
        first = self.rng.randrange(len(text) - size)
        body = text[first : first + size]
        places = sorted(self.rng.sample(range(size - ENDING - UNPLANTED), len(self.facts)), reverse=True)
        for place, fact in zip(places, self.rng.sample(self.facts, len(self.facts)), strict=True):
            body[place:place] = fact

        endings, answers = torch.zeros(2, 1 + len(self.endings), ENDING, dtype=torch.long)
        endings[0] = torch.tensor(body[-ENDING:])
        for row, (_, pairs) in enumerate(self.endings, 1):
            ids, numbers = [], []
            for number, (question, answer) in enumerate(pairs, 1):
                ids += question + answer
                numbers += [0] * len(question) + [number] * len(answer)
            endings[row, : len(ids)], answers[row, : len(ids)] = torch.tensor(ids), torch.tensor(numbers)
        return {"context": torch.tensor([*opening, *body[:-ENDING]]), "endings": endings, "answers": answers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("teacher")
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    parser.add_argument("--file", type=Path, required=True, help="for the documents")
    parser.add_argument("--out", type=Path, required=True, help="for the teacher's row")
    arguments = parser.parse_args()

    tokenizer, rng = AutoTokenizer.from_pretrained(arguments.teacher), random.Random(FACT_SEEDS[arguments.split])
    text = (arguments.data / f"wiki.{arguments.split}.raw").read_text(encoding="utf-8")
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    documents = [Document(tokenizer, rng) for _ in range(arguments.count)]
    each = [document.tensors(ids, arguments.length) for document in documents]
    tensors = {name: torch.stack([own[name] for own in each]) for name in each[0]}

    context = arguments.length - ENDING
    sizes = plan(arguments.teacher, lengths=[context], dtype="bfloat16")
    about = {
        "teacher": arguments.teacher,
        "split": arguments.split,
        "tasks": [task for task, _ in documents[0].endings],
        "student_share": sizes.student.cache_bytes[context] / sizes.teacher.cache_bytes[context],
    }
    teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=DTYPE).to(DEVICE)
    row, tensors["expected"] = score(Whole(teacher), tensors, about)
    save_file(tensors, arguments.file, {"about": json.dumps(about)})
    append_row(arguments.out, row | {"method": "teacher"})


if __name__ == "__main__":
    main()
