"""Long spans of prose, code and tables that are then copied or edited, which takes every one of their tokens.

The copy is written for the teacher, and only its predictions of it are learned. The wording is not that of `evaluate`.
"""

import itertools
import re
from collections.abc import Sequence

from ..utils.templates import opening_turns, prompt_ids
from .lookups import Records, Tokens

_COPY = ("Type the {kind} out again, exactly as it is.", "Duplicate the {kind} without altering it.")
_EDIT = (
    "Give the {kind} back with every '{old}' swapped for '{new}'.",
    "In the {kind}, turn '{old}' into '{new}' and leave the rest.",
)
_TABLE_SHARE = 0.25


class Copies:
    """Makes requests to copy a span, each followed by its answer, from passages of `prose` and of `code`."""

    def __init__(self, records: Records, prose: Sequence[Tokens], code: Sequence[Tokens]) -> None:
        self.records = records
        self.rng = records.rng
        self.tokenizer = records.tokenizer
        self.passages = [("passage", prose), ("passage", prose), ("code", code)] if code else [("passage", prose)]
        self.opening = opening_turns(self.tokenizer)

    def _span(self, size: int) -> tuple[str, str]:
        """Its kind, and its text of about `size` tokens."""
        if self.rng.random() < _TABLE_SHARE:
            kind, tokens = "table", list[int]()
            while len(tokens) < size:
                tokens += itertools.chain.from_iterable(self.records.make_set(size))
        else:
            kind, passages = self.rng.choice(self.passages)
            tokens = self.rng.choice(passages)
        return kind, self.tokenizer.decode(tokens[:size], skip_special_tokens=True)

    def make(self, most_tokens: int) -> Tokens:
        """A chat or, for a tokenizer without a template, the same as running text."""
        kind, span = self._span(self.rng.randint(most_tokens // 3, most_tokens // 2))
        request, answer = self.rng.choice(_COPY).format(kind=kind), span
        words = re.findall(r"\w{4,}", span)
        if words and self.rng.random() < 0.5:
            old, new = self.rng.choice(words), self.rng.choice(self.records.words)
            request, answer = self.rng.choice(_EDIT).format(kind=kind, old=old, new=new), span.replace(old, new)

        question = f"{span}\n\n{request}"
        if self.opening is None:
            prompt = self.tokenizer(f"{question}\n\n", verbose=False)["input_ids"]
        else:
            prompt = prompt_ids(self.tokenizer, [*self.opening, {"role": "user", "content": question}])
        return (prompt + self.tokenizer(answer, add_special_tokens=False, verbose=False)["input_ids"])[:most_tokens]
