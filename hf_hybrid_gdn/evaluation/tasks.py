"""Recall tasks: the kinds of RULER (Hsieh et al., arXiv 2404.06654) that can be generated, and look-alike records.

Where RULER accepts a list in any order, the question here gives all of it but one item. Each trial then has one right
answer, and is scored in a single pass.
"""

import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.passkeys import Probe, hidden_in_filler, passkey_probe
from ..utils.templates import Tokenizer

TASKS = {
    "passkey": "pass key",
    "multikey": "one key of four",
    "multivalue": "a key's fourth value",
    "multiquery": "three keys at once",
    "variables": "variable tracking",
    "common_words": "common words",
    "records": "one of 16 records",
}
DEFAULT_TASKS = ("passkey", "multikey")
_KEYS = {"passkey": 1, "multikey": 4}
_NOUNS = (
    *("anchor", "badger", "candle", "desert", "engine", "forest", "garden", "hammer", "island", "jacket", "kettle"),
    *("ladder", "mirror", "needle", "orange", "pillow", "rabbit", "silver", "tunnel", "valley", "window", "yellow"),
)


@dataclass(frozen=True)
class Puzzle:
    """`facts` go into the filler in their order, and the one at `asked` at the trial's depth.

    `ending` is a question and its answer, or several of each in turn.
    """

    facts: list[str]
    asked: int
    ending: list[str]


def _numbers(rng: random.Random, count: int) -> list[int]:
    return rng.sample(range(10_000, 100_000), count)


def _many_values(rng: random.Random) -> Puzzle:
    owner, values, asked = rng.choice(_NOUNS), _numbers(rng, 4), rng.randrange(4)
    facts = [f"\nOne of the serial numbers of the {owner} is {value}.\n" for value in values]
    known = ", ".join(str(value) for value in values if value != values[asked])
    return Puzzle(facts, asked, [f"\nThe four serial numbers of the {owner} are {known} and", f" {values[asked]}"])


def _many_queries(rng: random.Random) -> Puzzle:
    numbers = dict(zip(rng.sample(_NOUNS, 4), _numbers(rng, 4), strict=True))
    facts = [f"\nThe serial number of the {owner} is {value}.\n" for owner, value in numbers.items()]
    wanted = rng.sample(list(numbers), 3)
    ending = []
    for owner in wanted:
        ending += [f"\nAs stated above, the serial number of the {owner} is", f" {numbers[owner]}"]
    return Puzzle(facts, list(numbers).index(wanted[0]), ending)


def _variable_tracking(rng: random.Random) -> Puzzle:
    """Two chains of three assignments, interleaved."""
    names = [
        "".join(letters) for letters in zip(*(rng.sample(string.ascii_uppercase, 6) for _ in range(3)), strict=True)
    ]
    values = _numbers(rng, 2)
    facts = [f"\nLet {name} = {source}.\n" for name, source in zip(names, [*values, *names], strict=False)]
    chain = rng.randrange(2)
    question = f"\nFollowing the assignments above, the number stored in {names[4 + chain]} is"
    return Puzzle(facts, chain, [question, f" {values[chain]}"])


def _common_words(rng: random.Random) -> Puzzle:
    words = rng.sample(_NOUNS, 13)
    common, rare = words[:3], words[3:]
    votes = 6 * common + rare
    rng.shuffle(votes)
    question = f"\nThe three words with the most votes are {common[0]}, {common[1]} and"
    return Puzzle([f"\nA vote for {word}.\n" for word in votes], votes.index(common[2]), [question, f" {common[2]}"])


def _records(rng: random.Random) -> Puzzle:
    codes = dict(zip(rng.sample(_NOUNS, 16), rng.sample(range(1000, 10_000), 16), strict=True))
    table = "".join(f"\nLocker {name}: {code}" for name, code in codes.items())
    name = rng.choice(list(codes))
    return Puzzle([f"{table}\n\n"], 0, [f"\nLocker {name}:", f" {codes[name]}"])


_PUZZLES: dict[str, Callable[[random.Random], Puzzle]] = {
    "multivalue": _many_values,
    "multiquery": _many_queries,
    "variables": _variable_tracking,
    "common_words": _common_words,
    "records": _records,
}


def _puzzle_probe(
    task: str, tokenizer: Tokenizer, filler: Tensor, length: int, depth: float, generator: torch.Generator
) -> Probe:
    rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
    puzzle = _PUZZLES[task](rng)
    before = sorted(rng.uniform(0, depth) for _ in puzzle.facts[: puzzle.asked])
    after = sorted(rng.uniform(depth, 1) for _ in puzzle.facts[puzzle.asked + 1 :])
    facts = list(zip([*before, depth, *after], puzzle.facts, strict=True))
    return hidden_in_filler(tokenizer, filler, length, facts, puzzle.ending, generator)


def probes(
    task: str, tokenizer: Tokenizer, filler: Tensor, length: int, trials: int, seed: int = 0
) -> Iterator[tuple[float, Probe]]:
    """`trials` probes of `length` tokens, each with its depth, evenly spaced from 0 to 1. Made as they are needed."""
    generator = torch.Generator().manual_seed(seed)
    for trial in range(trials):
        depth = (trial + 0.5) / trials
        if task in _KEYS:
            yield depth, passkey_probe(tokenizer, filler, length, depth, _KEYS[task], generator)
        else:
            yield depth, _puzzle_probe(task, tokenizer, filler, length, depth, generator)
