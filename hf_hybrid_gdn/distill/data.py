"""The rows that a distillation trains on."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper, Shuffler

from ..convert.text.calibration import Calibration
from ..data.packing import IGNORED, Row, pack
from ..data.paths import total_bytes
from ..data.sources import (
    TextSource,
    announce_text,
    check_source,
    is_indexed,
    open_dataset,
    read_documents,
    source_files,
)
from ..training.stepping import seeded
from ..utils.templates import Tokenizer, opening_tokens

_SHUFFLED_TOKENS = 2_000_000
_TOKENS_PER_PASS = 32_000_000
_HELD_BYTES = 200_000_000
_MOST_PASSES = 10
_ANNOUNCED_TOKENS = 200_000
# As in the polish of a token-wise student, a third of the tokens are in short documents. They come in runs, since
# one packed row makes its whole batch take a dense attention mask.
_LONG_RUN, _SHORT_RUN = 8, 4
_NOTHING_TO_LEARN = "The data has nothing to train on: it is empty, or its chats have no assistant turns."


def tokenised_rows(source: object) -> Any:
    """The source as a dataset that Trainer can take as it is, or None if it needs packing."""
    text = TextSource.of(source)
    if isinstance(text.source, Tensor):
        return [{"input_ids": row} for row in text.source.cpu()]
    rows = open_dataset(text.source) if isinstance(text.source, Mapping) else text.source
    if text.column is None and is_indexed(rows) and len(rows) and isinstance(rows[0], Mapping):
        return rows if "input_ids" in rows[0] else None
    return None


def can_be_held(source: object) -> bool:
    """Whether the source has an end, and is small enough to pack in advance."""
    if paths := source_files(source):
        return total_bytes(paths) <= _HELD_BYTES
    rows = TextSource.of(source).source
    return is_indexed(open_dataset(rows) if isinstance(rows, Mapping) else rows)


def _has_labels(document: tuple[list[int], list[int]]) -> bool:
    return any(label != IGNORED for label in itertools.islice(document[1], 1, None))


def packed_rows(
    source: object,
    tokenizer: Tokenizer,
    length: int,
    tokens: int | None = None,
    generator: torch.Generator | None = None,
) -> Iterator[Row]:
    """One pass over the source. Text ends with the end-of-text token, so that the student sees where it stops."""
    end = getattr(tokenizer, "eos_token_id", None)
    documents = (
        ([*ids, end], [*labels, end]) if ids is labels and end not in (None, ids[-1]) else (ids, labels)
        for ids, labels in read_documents(source, tokenizer, tokens, generator)
    )
    return pack(filter(_has_labels, documents), length, opening_tokens(tokenizer))


def announce_start(source: object, tokenizer: Tokenizer) -> None:
    """Tell the user what the run's text begins with. An iterator is left alone, since it can be read only once."""
    if source is None or isinstance(TextSource.of(source).source, Iterator | Tensor):
        return
    read, tokens = [], 0
    for ids, _ in read_documents(source, tokenizer):
        read.append(ids)
        if (tokens := tokens + len(ids)) >= _ANNOUNCED_TOKENS:
            break
    announce_text(source, tokenizer, read, is_whole=tokens < _ANNOUNCED_TOKENS)


def held_rows(source: object, tokenizer: Tokenizer, length: int, tokens: int | None = None) -> Any:
    """A dataset with a length: all of the source or, of text, `tokens` at most."""
    check_source(source)
    most = None if tokens is None else max(tokens // length, 1)
    rows = tokenised_rows(source) or list(itertools.islice(packed_rows(source, tokenizer, length, tokens), most))
    if not rows:
        raise ValueError(_NOTHING_TO_LEARN)
    return rows


def _long_rows(text: Calibration, length: int, generator: torch.Generator) -> Iterator[Row]:
    """Rows of one document each, without end."""
    count, size = text.ids.shape
    parts = math.ceil(length / size)
    while True:
        for ids in text.long_rows(max(count // parts, 1), parts, generator)[:, :length]:
            yield {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length)}


def _short_rows(text: Calibration, size: int, length: int, generator: torch.Generator) -> Iterator[Row]:
    """Rows packed with a random few documents of `size` tokens, without end."""
    while True:
        ids = text.short_rows(math.ceil(length / size), size, generator).flatten()[:length]
        yield {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length) % size}


class RowStream(IterableDataset):
    """Packed rows without end, from the user's source and the teacher's text. The seed fixes their order.

    Attributes:
        written: The teacher's text, which must be set before iterating if `teacher_share` is above 0.
    """

    def __init__(
        self, source: object, tokenizer: Tokenizer, length: int, tokens: int, teacher_share: float, seed: int
    ) -> None:
        self.source, self.tokenizer, self.length, self.tokens, self.seed = source, tokenizer, length, tokens, seed
        self.teacher_share = 1.0 if source is None else teacher_share
        self.written: Calibration | None = None

    def _given(self) -> Iterator[Row]:
        held = max(min(_SHUFFLED_TOKENS, self.tokens) // self.length, 1)
        tokens = min(max(self.tokens, _SHUFFLED_TOKENS), _TOKENS_PER_PASS)
        for epoch in itertools.count():
            generator = seeded(self.seed, epoch)
            rows = packed_rows(self.source, self.tokenizer, self.length, tokens, generator)
            # Files come in order, and a run may need only a little of them.
            capacity = _SHUFFLED_TOKENS // self.length + 1 if source_files(self.source) else held
            shuffled = Shuffler(IterableWrapper(rows, deepcopy=False), buffer_size=capacity)
            count = 0
            for row in shuffled.set_seed(generator.initial_seed()):
                count += self.length
                yield row
            if not count:
                spent = "The data ran out and cannot be read again. Pass a list or a Dataset, or lower `tokens`."
                raise ValueError(spent if epoch else _NOTHING_TO_LEARN)
            needed = round(self.tokens * (1 - self.teacher_share))
            if not epoch and count < min(needed / _MOST_PASSES, _SHUFFLED_TOKENS):
                warnings.warn(
                    f"The data has about {count:,} tokens and this run reads {needed:,}, so the student may overfit. "
                    "Give more, lower `tokens`, or raise `teacher_share`.",
                    stacklevel=1,
                )

    def _teachers(self) -> Iterator[Row]:
        assert self.written is not None
        generator = seeded(self.seed, -1)
        long_rows = _long_rows(self.written, self.length, generator)
        if self.written.short is None:
            yield from long_rows
            return
        short_rows = _short_rows(self.written, self.written.short.shape[1], self.length, generator)
        for rows in itertools.cycle([long_rows] * _LONG_RUN + [short_rows] * _SHORT_RUN):
            yield next(rows)

    def __iter__(self) -> Iterator[Row]:
        given, teachers, share = self._given(), self._teachers(), self.teacher_share
        rows = (next(teachers if int((i + 1) * share) > int(i * share) else given) for i in itertools.count())
        worker = get_worker_info()
        return rows if worker is None else itertools.islice(rows, worker.id, None, worker.num_workers)
