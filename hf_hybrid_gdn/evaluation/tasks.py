"""Recall tasks: the kinds of RULER (Hsieh et al., arXiv 2404.06654) that can be generated, look-alike records,
copying, and a chat about one document.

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
from ..utils.templates import Tokenizer, opening_turns, render
from .spans import KINDS, span_of

TASKS = {
    "passkey": "pass key",
    "multikey": "one key of four",
    "multivalue": "a key's fourth value",
    "multiquery": "three keys at once",
    "variables": "variable tracking",
    "common_words": "common words",
    "records": "one of 16 records",
    "copy": "copying a span",
    "turns": "four turns of chat",
}
DEFAULT_TASKS = ("passkey", "multikey", "copy")
# In tokens. The first few of a span are given, so that the model knows where to begin.
_LONGEST_SPAN, _GIVEN = 192, 4
# From Unicode's private use area: where a chat's document and its answers go.
_GAP = "\ue000"
_KEYS = {"passkey": 1, "multikey": 4}
NOUNS = (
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
    owner, values, asked = rng.choice(NOUNS), _numbers(rng, 4), rng.randrange(4)
    facts = [f"\nOne of the serial numbers of the {owner} is {value}.\n" for value in values]
    known = ", ".join(str(value) for value in values if value != values[asked])
    return Puzzle(facts, asked, [f"\nThe four serial numbers of the {owner} are {known} and", f" {values[asked]}"])


def _many_queries(rng: random.Random) -> Puzzle:
    numbers = dict(zip(rng.sample(NOUNS, 4), _numbers(rng, 4), strict=True))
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
    words = rng.sample(NOUNS, 13)
    common, rare = words[:3], words[3:]
    votes = 6 * common + rare
    rng.shuffle(votes)
    question = f"\nThe three words with the most votes are {common[0]}, {common[1]} and"
    return Puzzle([f"\nA vote for {word}.\n" for word in votes], votes.index(common[2]), [question, f" {common[2]}"])


def _records(rng: random.Random) -> Puzzle:
    codes = dict(zip(rng.sample(NOUNS, 16), rng.sample(range(1000, 10_000), 16), strict=True))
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


def _copy_probe(
    kind: str, tokenizer: Tokenizer, filler: Tensor, length: int, depth: float, generator: torch.Generator
) -> Probe:
    rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
    size = max(min(length // 5, _LONGEST_SPAN), 2 * _GIVEN)
    tokens = tokenizer(span_of(kind, 8 * size, rng), add_special_tokens=False)["input_ids"][:size]
    span, start = tokenizer.decode(tokens).rstrip(), tokenizer.decode(tokens[:_GIVEN]).rstrip()
    ending = [f"\n\nThe same {kind}, verbatim:\n<{kind}>\n{start}", span[len(start) :]]
    return hidden_in_filler(tokenizer, filler, length, [(depth, f"\n<{kind}>\n{span}\n</{kind}>\n")], ending, generator)


def _as_text(tokenizer: Tokenizer, chat: list[dict[str, str]]) -> str:
    if (opening := opening_turns(tokenizer)) is not None:
        return render(tokenizer, [*opening, *chat])
    return (tokenizer.bos_token or "") + "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in chat)


def _turns_probe(tokenizer: Tokenizer, filler: Tensor, length: int, depth: float, generator: torch.Generator) -> Probe:
    """Each turn asks for another fact, and all must be right. The last asks for the one at `depth`."""
    rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
    prices = dict(zip(rng.sample(NOUNS, 4), rng.sample(range(100, 1000), 4), strict=True))
    depths = [rng.random(), rng.random(), rng.random(), depth]
    facts = [
        (at, f"\nThe {item} costs {price} coins.\n") for at, (item, price) in zip(depths, prices.items(), strict=True)
    ]
    chat: list[dict[str, str]] = []
    for item in prices:
        question = f"And the {item}?" if chat else f"{_GAP}\n\nWhat does the {item} cost?"
        chat += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": f"The {item} costs{_GAP} coins."},
        ]
    header, *between, _ = _as_text(tokenizer, chat).split(_GAP)
    ending = [part for text, price in zip(between, prices.values(), strict=True) for part in (text, f" {price}")]
    return hidden_in_filler(tokenizer, filler, length, facts, ending, generator, header)


def probes(
    task: str, tokenizer: Tokenizer, filler: Tensor, length: int, trials: int, seed: int = 0
) -> Iterator[tuple[float, Probe]]:
    """`trials` probes of `length` tokens, each with its depth, evenly spaced from 0 to 1. Made as they are needed."""
    generator = torch.Generator().manual_seed(seed)
    for trial in range(trials):
        depth = (trial + 0.5) / trials
        if task in _KEYS:
            yield depth, passkey_probe(tokenizer, filler, length, depth, _KEYS[task], generator)
        elif task == "copy":
            yield depth, _copy_probe(KINDS[trial % len(KINDS)], tokenizer, filler, length, depth, generator)
        elif task == "turns":
            yield depth, _turns_probe(tokenizer, filler, length, depth, generator)
        else:
            yield depth, _puzzle_probe(task, tokenizer, filler, length, depth, generator)
