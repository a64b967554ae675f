"""Reads the user's text, wherever it is, as documents of token ids."""

import codecs
import glob
import itertools
import os
import random
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..utils.templates import Tokenizer
from . import files, spread
from .chats import without_nulls
from .documents import Document, find_document, tokenise
from .packing import check_token_ids

_KINDS = "a file, folder or glob, a Hub dataset id, a Dataset, a list of strings, or a [n, T] tensor of token ids"
_FORMATS = f"{', '.join(filter(None, files.SUFFIXES))}, plain or packed as {', '.join(files.PACKED)}"
_DESCRIPTIONS = re.compile(r"(?i:readme|licen[cs]e)(\.md|\.txt)?|(dataset_infos?|dataset_dict|state)\.json")
_CHARACTERS_PER_TOKEN = 6
# Files are skipped through once they hold this many times the text wanted.
_SURPLUS = 4


@dataclass(frozen=True)
class TextSource:
    """A source of text, with the answers to what cannot be told from the source itself.

    Attributes:
        source: Anything that `calibration` accepts.
        column: The column with the text or the messages.
        encoding: The files' encoding, if it is not UTF-8, UTF-16 or UTF-32.
        delimiter: The character between the cells of a .csv or .tsv file.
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


def _has_known_suffix(name: str | os.PathLike) -> bool:
    return files.suffix(Path(name)) in filter(None, files.SUFFIXES)


def _is_list_of_paths(items: Any) -> bool:
    """Every item could be a path, and one surely is. A mistyped one is then an error, and not a document."""

    def could_be(item: Any) -> bool:
        is_name = isinstance(item, str) and (re.fullmatch(r"\S+", item) or os.path.exists(item))
        return bool(is_name) or isinstance(item, os.PathLike)

    if not isinstance(items, list | tuple) or not all(map(could_be, items)):
        return False
    return any(isinstance(item, os.PathLike) or _has_known_suffix(item) or os.path.exists(item) for item in items)


def _is_hub_id(source: object) -> bool:
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not (_has_known_suffix(source) or source.endswith(files.PACKED) or os.path.isdir(source.split("/")[0]))


def _files_at(name: str | os.PathLike) -> list[Path]:
    if not str(name).strip():
        raise ValueError("The source of text is an empty string. Name a file or folder; '.' is the current one.")
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if files.suffix(path) not in files.SUFFIXES:
            raise ValueError(f"Cannot read {path}: use one of {_FORMATS}.")
        return [path]
    pattern = os.path.join(glob.escape(str(path)), "**") if os.path.isdir(path) else str(path)
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)))
    if not matches:
        raise FileNotFoundError(
            f"There is no file or folder {str(name)[:200]!r}. To pass text itself, put it in a list."
        )
    present = [each for each in matches if each.is_file()]
    # In a dataset's folder, these describe the data. Among plain texts, a README is one of them.
    if any(files.suffix(each) not in filter(None, files.PLAIN) for each in present):
        present = [each for each in present if not _DESCRIPTIONS.fullmatch(each.name)]
    found, others = ([each for each in present if _has_known_suffix(each) == known] for known in (True, False))
    unread = f" Not read: {', '.join(each.name for each in others[:5])}." if others else ""
    if not found:
        raise FileNotFoundError(f"{name} holds no data of these kinds: {_FORMATS}.{unread}")
    if total_bytes(others) > total_bytes(found):
        warnings.warn(f"Most of {name} is not of these kinds: {_FORMATS}.{unread}", stacklevel=1)
    return found


def total_bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def source_files(source: object) -> list[Path]:
    """The files that a path, a glob or a list of them names; none for any other kind of source."""
    source = TextSource.of(source).source
    if isinstance(source, str | os.PathLike):
        return [] if _is_hub_id(source) else _files_at(source)
    return [path for name in source for path in _files_at(name)] if _is_list_of_paths(source) else []


def check_source(source: object) -> None:
    """Refuse what is plainly not a source of text, and files whose first records are unreadable. Downloads nothing."""
    text = TextSource.of(source)
    if isinstance(ids := text.source, Tensor):
        if ids.ndim != 2 or ids.is_floating_point() or ids.dtype == torch.bool or not ids.numel():
            raise ValueError(f"Token ids must be a [n, T] tensor of integers, not {ids.dtype} {list(ids.shape)}.")
    elif paths := source_files(text):
        next(_file_documents(text, paths[:1], 1.0, random.Random(0)), None)
    elif not isinstance(text.source, Iterable) and not hasattr(text.source, "__getitem__"):
        raise TypeError(f"Cannot read text from {type(text.source).__name__}. Pass {_KINDS}.")


def _file_documents(text: TextSource, paths: list[Path], share: float, rng: random.Random) -> Iterator[spread.Drawn]:
    for path in paths:
        records = spread.some_records(path, share, rng) if share < 1 and text.encoding is None else None
        whole = zip(files.file_records(path, text.column, text.encoding, text.delimiter), itertools.repeat(1.0))
        for number, (record, chance) in enumerate(records or whole, 1):
            place = f"a row of {path}" if records else f"row {number} of {path}"
            if (document := find_document(record, text.column, place)) is not None:
                yield document, chance


def open_dataset(source: object, token: str | bool | None = None) -> Any:
    """The rows of a Hub dataset or of a dataset with splits. Any other source is returned as it is."""
    if _is_hub_id(source):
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


def documents(
    text: TextSource, tokens: int | None = None, generator: torch.Generator | None = None
) -> Iterator[Document]:
    """Each text, chat or row of token ids. The other arguments are those of `read_documents`."""
    if paths := source_files(text):
        rng = random.Random(0 if generator is None else generator.initial_seed())
        if tokens is None:
            yield from (document for document, _ in _file_documents(text, paths, 1.0, rng))
            return
        characters = tokens * _CHARACTERS_PER_TOKEN
        share = _SURPLUS * characters / max(total_bytes(paths), 1)
        yield from spread.sample(_file_documents(text, paths, share, rng), characters, rng)
        return
    rows = open_dataset(text.source, text.token)
    is_arrow = hasattr(rows, "features")
    if is_indexed(rows):
        order = torch.arange(len(rows)) if generator is None else torch.randperm(len(rows), generator=generator)
        rows = map(rows.__getitem__, map(int, order.numpy()))
    for record in rows:
        record = {"input_ids": record} if isinstance(record, Tensor) else record
        record = without_nulls(record) if is_arrow else record
        if (document := find_document(record, text.column, "the data")) is not None:
            yield document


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
    print(f"Read {amount}{origin}.{start}", file=sys.stderr)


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
