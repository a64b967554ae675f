"""Plants repeats in text, so that predicting it takes recall."""

import string

import torch
from torch import Tensor

from ..utils.templates import Tokenizer

_CUE = 6
_LONGEST = 12


def _draw(low: int, high: int, generator: torch.Generator) -> int:
    """A whole number from `low` to `high`, both included."""
    return int(torch.randint(low, high + 1, (), generator=generator))


def span_alphabets(text: Tensor, vocab_size: int, tokenizer: Tokenizer) -> list[Tensor]:
    """What planted spans are made of: any token, the text's own tokens, and, as in numbers and codes, digits."""
    alphabets = [torch.arange(vocab_size), text.flatten()]
    if tokenizer is not None:
        digits = tokenizer(list(string.digits), add_special_tokens=False)["input_ids"]
        alphabets += [torch.tensor([ids[-1] for ids in digits])] if all(digits) else []
    return alphabets


def plant_spans(rows: Tensor, alphabets: list[Tensor], generator: torch.Generator, spacing: int = 256) -> Tensor:
    """Write a random span into each row's first half for every `spacing` tokens, and again into its second half.

    The few tokens before a span are repeated with it, so that even its first token can be recalled.
    """
    rows, length = rows.clone(), rows.shape[1]
    pairs = max(length // spacing, 1)
    slot = length // (2 * pairs)
    if slot <= _CUE + _LONGEST:
        return rows
    for row in rows:
        for slots in enumerate((pairs + torch.randperm(pairs, generator=generator)).tolist()):
            size, alphabet = _draw(4, _LONGEST, generator), alphabets[_draw(0, len(alphabets) - 1, generator)]
            first, second = (place * slot + _draw(_CUE + 1, slot - size, generator) for place in slots)
            row[first : first + size] = alphabet[torch.randint(len(alphabet), (size,), generator=generator)]
            row[second - _CUE : second + size] = row[first - _CUE : first + size]
    return rows


def rename_tokens(rows: Tensor, generator: torch.Generator, count: int = 4) -> Tensor:
    """In each row, replace a few recurring words throughout by other words from the text.

    A renamed word can be predicted only from its earlier uses, like a name in a story.
    """
    rows = rows.clone()
    vocabulary, totals = rows.unique(return_counts=True)
    for row in rows:
        present, counts = row.unique(return_counts=True)
        # Words that are common in this row and rare elsewhere are its names and topics.
        weights = (counts > 1) * counts / totals[torch.searchsorted(vocabulary, present)]
        picks = min(count, int(weights.count_nonzero()))
        if picks:
            original = row.clone()
            for old in present[torch.multinomial(weights, picks, generator=generator)]:
                row[original == old] = vocabulary[_draw(0, len(vocabulary) - 1, generator)]
    return rows
