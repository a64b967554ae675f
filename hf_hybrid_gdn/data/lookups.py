"""Long rows in which much can be predicted only from far back: split passages, and look-alike records looked up again.

The wording is not that of any task in `evaluate`.
"""

import random
import string
from collections.abc import Callable, Sequence

from torch import Tensor

from ..utils.templates import Tokenizer

FORMS = (
    "\n{key} {field} = {value}",
    " {key} has {field} {value}.",
    '\n"{key}_{field}": "{value}",',
    "\n- {key} ({field}) -> {value}",
    "\n| {key} | {field} | {value} |",
    " For {key}, the {field} was {value}.",
    "\n{field} {key} - {value}\n",
)
_SET_SIZES = (3, 14)
_FRAGMENT = 128
_FEWEST_WORDS = 50
Tokens = list[int]


class Records:
    """Makes sets of records that differ only in a key and a value, from the words of a `text`."""

    def __init__(self, tokenizer: Tokenizer, text: Tensor, rng: random.Random) -> None:
        self.tokenizer = tokenizer
        self.rng = rng
        pieces = {piece.strip() for piece in tokenizer.batch_decode(text.unique()[:, None])}
        self.words = sorted(piece for piece in pieces if piece.isalpha() and len(piece) > 3)
        while len(self.words) < _FEWEST_WORDS:  # a tokenizer of bytes has no words
            self.words.append("".join(rng.choices(string.ascii_lowercase, k=4)))

    def _values(self, count: int) -> list[str]:
        kind = self.rng.choice(("number", "number", "words", "hex"))
        digits = self.rng.randint(3, 7)
        if kind == "number":
            return [str(self.rng.randrange(10 ** (digits - 1), 10**digits)) for _ in range(count)]
        if kind == "words":
            return [" ".join(self.rng.sample(self.words, 2)) for _ in range(count)]
        return [f"{self.rng.getrandbits(24):06x}" for _ in range(count)]

    def make_set(self, most_tokens: int) -> list[Tokens]:
        """Records of one form, up to `most_tokens` in all."""
        form, field = self.rng.choice(FORMS), self.rng.choice(self.words)
        keys = self.rng.sample(self.words, self.rng.randint(*_SET_SIZES))
        values = self._values(len(keys))
        lines = [form.format(key=key, field=field, value=value) for key, value in zip(keys, values, strict=True)]
        records = self.tokenizer(lines, add_special_tokens=False)["input_ids"]
        while len(records) > 2 and sum(map(len, records)) > most_tokens:
            records.pop()
        return records


def fragments(tokens: Tokens) -> list[Tokens]:
    return [tokens[start : start + _FRAGMENT] for start in range(0, len(tokens), _FRAGMENT)]


def mixed_pieces(
    samples: Sequence[Tokens], draw_whole: Callable[[], Tokens | None], length: int, rng: random.Random
) -> list[Tokens]:
    """At least `length` tokens, in pieces between which a record may go.

    Each piece is what `draw_whole` gives, such as a chat, or a part of a sample if it gives None.
    Half of the samples break off and go on later, as a topic does in a long document.
    """
    pieces: list[Tokens] = []
    held_back: list[list[Tokens]] = []
    while sum(map(len, pieces)) < length:
        if (whole := draw_whole()) is not None:
            pieces.append(whole)
        elif held_back and rng.random() < 0.5:
            pieces += held_back.pop(0)
        else:
            sample = fragments(rng.choice(samples))
            cut = rng.randint(1, len(sample)) if rng.random() < 0.5 else len(sample)
            pieces += sample[:cut]
            held_back += [sample[cut:]] if cut < len(sample) else []
    return pieces


def with_lookups(pieces: Sequence[Tokens], length: int, sets: int, records: Records | None) -> Tokens:
    """A row of `length` tokens. Each record of `sets` sets is stated between pieces early on, and again late."""
    placed: list[tuple[float, Tokens]] = []
    planted = 0
    for _ in range(sets if records else 0):
        assert records is not None
        rng = records.rng
        # As a table, or scattered.
        table = rng.uniform(0, 0.4) if rng.random() < 0.5 else None
        for record in records.make_set(length // (8 * sets)):
            placed += [(rng.uniform(0, 0.5) if table is None else table, record), (rng.uniform(0.6, 1), record)]
            planted += 2 * len(record)

    room = max(length - planted, 1)
    start = 0
    for piece in pieces:
        if start < room:
            placed.append((start / room, piece[: room - start]))
        start += len(piece)
    placed.sort(key=lambda each: each[0])
    return [token for _, tokens in placed for token in tokens][:length]
