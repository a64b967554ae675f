"""Reads the user's text, wherever it is, as documents of token ids."""

import codecs
import heapq
import itertools
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..utils.templates import Tokenizer, opening_tokens
from ..utils.terminal import printable
from . import files
from .chats import without_nulls
from .documents import Document, find_document, tokenise
from .packing import check_token_ids
from .paths import is_hub_id, named_files

_KINDS = "a file, folder or glob, a Hub dataset id, a Dataset, a list of strings, or a [n, T] tensor of token ids"
_CHARACTERS_PER_TOKEN = 6
# A sample is drawn in pieces of this many characters, each of which also takes the memory of so many more.
_PIECE, _OVERHEAD = 32_768, 100


@dataclass(frozen=True)
class TextSource:
    """A source of text, with the answers to what cannot be told from the source itself.

    Attributes:
        source: Anything that `calibration` accepts.
        column: The column with the text or the messages.
        encoding: The files' encoding, if it is not UTF-8.
        delimiter: The character between the cells of a table, if it is not a comma in .csv or a tab in .tsv.
        token: A Hub token, for a private or gated dataset.

    Example:
        >>> calibration = TextSource("reviews.csv", column="body", encoding="cp1252", delimiter=";")
    """

    source: Any
    column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"The delimiter is one character, such as ';', not {self.delimiter!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"Unknown encoding {self.encoding!r}. Use Python's name for it, such as cp1252.") from None

    @classmethod
    def of(cls, source: object) -> "TextSource":
        return source if isinstance(source, cls) else cls(source)


def source_files(source: object) -> list[Path]:
    return named_files(TextSource.of(source).source)


def check_source(source: object) -> None:
    """Refuse what is plainly not a source of text, and files whose first records are unreadable. Downloads nothing."""
    text = TextSource.of(source)
    if isinstance(ids := text.source, Tensor):
        if ids.ndim != 2 or ids.is_floating_point() or ids.dtype == torch.bool or not ids.numel():
            raise ValueError(f"Token ids must be a [n, T] tensor of integers, not {ids.dtype} {list(ids.shape)}.")
    elif source_files(text):
        next(documents(text), None)
    elif not isinstance(text.source, Iterable) and not hasattr(text.source, "__getitem__"):
        raise TypeError(f"Cannot read text from {type(text.source).__name__}. Pass {_KINDS}.")


def check_has_text(source: TextSource) -> None:
    """Refuse a source that is empty or cannot be reached. It reads the first document, from the Hub if need be."""
    if next(documents(source), None) is None:
        raise ValueError(f"There is no text in {source.source}: it is empty. Give at least a sentence.")


def open_dataset(source: object, token: str | bool | None = None) -> Any:
    """The rows of a Hub dataset or of a dataset with splits. Any other source is returned as it is."""
    if is_hub_id(source):
        from datasets import load_dataset

        try:
            source = load_dataset(source, streaming=True, token=token)
        except (OSError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{source!r} is not a file or folder, and loading it as a Hub dataset failed: {error} "
                "Download its files, or pass the result of datasets.load_dataset, which takes a configuration name."
            ) from error
    if not isinstance(source, Mapping):
        return source
    if "train" not in source and len(source) != 1:
        raise ValueError(f"The dataset has no 'train' split. Pass one of its splits: {', '.join(source)}.")
    return source["train"] if "train" in source else next(iter(source.values()))


def is_indexed(rows: Any) -> bool:
    return hasattr(rows, "__len__") and hasattr(rows, "__getitem__") and not isinstance(rows, str)


def records(text: TextSource, generator: torch.Generator | None = None) -> Iterator[tuple[str, object]]:
    """Each string, chat or row, after its place. With a `generator`, a list or Dataset is read in random order."""
    if paths := source_files(text):
        for path in paths:
            yield from files.file_records(path, text.encoding, text.delimiter)
        return
    rows = open_dataset(text.source, text.token)
    numbered: Iterable[tuple[int, object]] = enumerate(rows)
    if generator is not None and is_indexed(rows):
        numbered = ((index, rows[index]) for index in map(int, torch.randperm(len(rows), generator=generator).numpy()))
    for index, record in numbered:
        record = {"input_ids": record} if isinstance(record, Tensor) else record
        yield f"row {index + 1} of the data", without_nulls(record) if hasattr(rows, "features") else record


def _pieces(document: Document, size: int, whole_up_to: int = 0) -> Iterable[Document]:
    if not isinstance(document, str) or len(document) <= whole_up_to:
        return [document]
    return (document[start : start + size] for start in range(0, len(document), size))


def _sample(found: Iterator[Document], characters: int, rng: random.Random) -> Iterable[Document]:
    """A small collection whole and in order. Of a larger one, a fair sample of `characters`, in random order."""
    first, size = list[Document](), 0
    while size <= files.LONGEST_TEXT:
        if (document := next(found, None)) is None:
            return first
        first.append(document)
        size += len(str(document))
    kept: list[tuple[float, int, Document]] = []
    size = 0
    for document in itertools.chain(first, found):
        for piece in _pieces(document, _PIECE):
            heapq.heappush(kept, (rng.random(), weight := len(str(piece)) + _OVERHEAD, piece))
            size += weight
            while size - kept[0][1] >= characters:
                size -= heapq.heappop(kept)[1]
    return [piece for *_, piece in sorted(kept, key=lambda item: -item[0])]


def documents(
    text: TextSource, tokens: int | None = None, generator: torch.Generator | None = None
) -> Iterator[Document]:
    """Each text, chat or row of token ids. The other arguments are those of `read_documents`."""
    each = (find_document(record, text.column, place) for place, record in records(text, generator))
    # A very long string is cut as a file is, so that no more of it is tokenised than is needed.
    present = (document for document in each if document is not None)
    found = (piece for document in present for piece in _pieces(document, 8 * _PIECE, files.LONGEST_TEXT))
    if tokens is None or not source_files(text):
        return found
    rng = random.Random(0 if generator is None else generator.initial_seed())
    return iter(_sample(found, tokens * _CHARACTERS_PER_TOKEN, rng))


def read_documents(
    source: object, tokenizer: Tokenizer, tokens: int | None = None, generator: torch.Generator | None = None
) -> Iterator[tuple[list[int], list[int]]]:
    """Each document's token ids and labels.

    Files that hold far more than `tokens` are sampled. With a `generator`, a list or Dataset is read in random order.
    """
    for document in documents(TextSource.of(source), tokens, generator):
        ids, labels = tokenise(document, tokenizer)
        if ids:
            yield ids, labels


def announce_text(source: object, tokenizer: Tokenizer, read: list[list[int]], is_whole: bool) -> None:
    """Tell the user about the documents that were `read`, before time is spent on them."""
    paths = source_files(source)
    origin = f" from {paths[0]}" + f" and {len(paths) - 1:,} more files" * (len(paths) > 1) if paths else ""
    start = f" The first begins {tokenizer.decode(read[0][:80])[:80]!r}." if read and tokenizer else ""
    count = "1 document" if len(read) == 1 else f"{len(read):,} documents"
    amount = f"{'' if is_whole else 'a part, '}{count} of {sum(map(len, read)):,} tokens"
    print(printable(f"Read {amount}{origin}.{start}"), file=sys.stderr)


def read_tokens(
    source: object,
    tokenizer: Tokenizer,
    vocab_size: int,
    limit: int,
    generator: torch.Generator | None = None,
    announce: bool = False,
) -> Tensor:
    """The source's documents as one row of token ids, or [n, T] if that is what it is.

    Reading stops at the first document that brings the count to `limit`. With `announce`, the user is told.
    """
    check_source(source)
    if isinstance(ids := TextSource.of(source).source, Tensor):
        check_token_ids(ids, vocab_size)
        return ids.detach().to("cpu", torch.long)
    separator = getattr(tokenizer, "eos_token_id", None)
    read: list[list[int]] = []
    stream: list[int] = []
    for document, _ in read_documents(source, tokenizer, limit, generator):
        read.append(document)
        stream += [separator, *document] if stream and separator is not None else document
        if len(stream) >= limit:
            break
    check_token_ids(ids := torch.tensor([stream], dtype=torch.long), vocab_size)
    if announce:
        announce_text(source, tokenizer, read, is_whole=len(stream) < limit)
    return ids


def windows(ids: Tensor, length: int) -> Tensor:
    """Cut each row of `ids` into disjoint windows, [n, length], dropping what is left over."""
    return ids[:, : ids.shape[1] // length * length].reshape(-1, length)


def opening_for(source: object, tokenizer: Tokenizer | None) -> list[int]:
    """What each row that is cut from the source must start with. A tensor of token ids is taken as it is."""
    return [] if isinstance(TextSource.of(source).source, Tensor) else opening_tokens(tokenizer)


def with_opening(rows: Tensor, opening: Sequence[int]) -> Tensor:
    """`rows` [n, T] with the `opening` tokens in place of their first."""
    return torch.cat([rows.new_tensor(opening).expand(len(rows), -1), rows[:, len(opening) :]], 1)
