"""Recall probes: facts hidden in filler text and asked for at its end."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..utils.templates import Tokenizer, opening_tokens

COLOURS = ("red", "blue", "green", "yellow", "black", "white", "brown", "purple")


@dataclass(frozen=True)
class Probe:
    """`ids` ends with the right answer, which is its last `answer_length` tokens.

    `given` lists the tokens within the answer, counted back from the end, that join its parts and are not scored.
    """

    ids: Tensor
    answer_length: int
    given: tuple[int, ...] = ()


def hidden_in_filler(
    tokenizer: Tokenizer,
    filler: Tensor,
    length: int,
    facts: Sequence[tuple[float, str]],
    ending: Sequence[str],
    generator: torch.Generator,
    header: str | None = None,
) -> Probe:
    """`length` tokens that state each fact at its depth, from 0 (start) to 1 (end), and close with `ending`.

    The parts of `ending` are questions and answers in turn. The filler starts at a random place in `filler` [T], and
    wraps around if that is too short. A `header`, such as the start of a chat, stands in place of any BOS token.
    """

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    closing = encode("".join(ending))
    ends = [len(encode("".join(ending[: count + 1]))) for count in range(len(ending))]
    scored: list[int] = []
    for start, end in zip(ends[::2], ends[1::2], strict=True):
        # A space that is a token of its own belongs to the question: going on with "a number" is no failure to recall.
        scored += range(start + (not tokenizer.decode(closing[start : start + 1]).strip()), end)

    opening = opening_tokens(tokenizer) if header is None else encode(header)
    stated = [(depth, encode(fact)) for depth, fact in facts]
    room = length - len(opening) - len(closing) - sum(len(fact) for _, fact in stated)
    if room < 0:
        raise ValueError(f"A recall probe of this kind needs at least {length - room} tokens. Use longer `lengths`.")
    first = torch.randint(len(filler), (), generator=generator)
    body = filler[(first + torch.arange(room)) % len(filler)].tolist()
    for depth, fact in sorted(stated, reverse=True):
        body[round(depth * room) : round(depth * room)] = fact
    given = tuple(place - len(closing) for place in range(scored[0], len(closing)) if place not in scored)
    return Probe(torch.tensor(opening + body + closing), len(closing) - scored[0], given)


def passkey_probe(
    tokenizer: Tokenizer, filler: Tensor, length: int, depth: float, keys: int, generator: torch.Generator
) -> Probe:
    """`length` tokens that state `keys` five-digit keys and ask for the one at `depth`."""
    colours = [COLOURS[i] for i in torch.randperm(len(COLOURS), generator=generator)[:keys]]
    names = ["pass key"] if keys == 1 else [f"{colour} pass key" for colour in colours]
    values = torch.randint(10_000, 100_000, (keys,), generator=generator).tolist()
    depths = [depth, *torch.rand(keys - 1, generator=generator).tolist()]
    facts = [
        (place, f"\nThe {name} is {value}. Remember it. {value} is the {name}.\n")
        for place, name, value in zip(depths, names, values, strict=True)
    ]
    ending = [f"\nWhat is the {names[0]}? The {names[0]} is", f" {values[0]}"]
    return hidden_in_filler(tokenizer, filler, length, facts, ending, generator)
