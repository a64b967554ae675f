"""Long spans of prose, code and tables for a model to copy."""

import random

from .prompts import built_in_passages

_NAMES = ("total", "width", "offset", "budget", "count", "margin", "weight", "limit", "price", "depth", "speed")
_TOWNS = ("Arden", "Brisk", "Corvo", "Delft", "Essen", "Fargo", "Ghent", "Hythe", "Ipoh", "Jaffa", "Kiel", "Lucca")
KINDS = ("text", "code", "table")


def _prose(rng: random.Random, characters: int) -> str:
    passages = [text for text in built_in_passages().values() if not text.startswith("```")]
    words = "\n\n".join(rng.sample(passages, len(passages))).split(" ")
    return " ".join(words[rng.randrange(200) :])[:characters]


def _function(rng: random.Random) -> str:
    name, first, second, result = rng.sample(_NAMES, 4)
    return (
        f"def {name}_{rng.randrange(100)}({first}, {second}={rng.randrange(1000)}):\n"
        f"    {result} = {first} {rng.choice('+-*')} {rng.randrange(2, 99)} {rng.choice('+-*')} {second}\n"
        f"    if {result} {rng.choice(('<', '>', '<=', '>='))} {rng.randrange(5000)}:\n"
        f"        return {rng.choice((first, second))}\n"
        f"    return {result}\n\n"
    )


def _table_row(rng: random.Random) -> str:
    return f"| {rng.choice(_TOWNS)} | {rng.choice(_NAMES)} | {rng.randrange(10_000)} | {rng.randrange(1990, 2025)} |\n"


def span_of(kind: str, characters: int, rng: random.Random) -> str:
    if kind == "text":
        return _prose(rng, characters)
    make_part, span = _function if kind == "code" else _table_row, ""
    while len(span) < characters:
        span += make_part(rng)
    return span[:characters]
