"""Draws documents from across files that hold more than is needed, in bounded memory."""

import codecs
import heapq
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from . import files
from .documents import Document

_WHOLE = 2_000_000
_PIECE = 32_768
_OVERHEAD = 100
_ROW_GROUPS, _ROW_GROUP_SURPLUS = 64, 2
# A document, and the chance that it had of being read.
Drawn = tuple[Document, float]


def _plain_block(file: IO[bytes], start: int, path: Path) -> Iterator[str]:
    file.seek(start)
    # A block may begin and end within a character.
    block = file.read(_PIECE).lstrip(bytes(range(0x80, 0xC0)))
    yield codecs.getincrementaldecoder("utf-8-sig")().decode(block).replace("\r\n", "\n")


def _line_block(file: IO[bytes], start: int, path: Path) -> Iterator[object]:
    """The rows whose lines begin in the block."""
    file.seek(max(start - 1, 0))
    while (place := file.tell()) < start + _PIECE and (line := file.readline(4 * files.LARGEST_RECORD)):
        if len(line) == 4 * files.LARGEST_RECORD:
            raise files.too_large(path)
        if place >= start:
            yield from files.json_line(line.decode("utf-8-sig"), f"The line at byte {place} of {path}")


def _blocks(path: Path, share: float, rng: random.Random) -> Iterator[tuple[object, float]]:
    read_block = _plain_block if files.suffix(path) in files.PLAIN else _line_block
    with files.explained(path), path.open("rb") as file:
        for start in range(0, path.stat().st_size, _PIECE):
            if rng.random() < share:
                yield from zip(read_block(file, start, path), itertools.repeat(share))


def _row_groups(path: Path, share: float, rng: random.Random) -> Iterator[tuple[object, float]]:
    with files.explained(path), files.open_parquet(path) as file:
        total = file.num_row_groups
        count = min(max(math.ceil(share * total), _ROW_GROUPS), total)
        # A row group can be read only from its start. Of large ones, that is all that there is time for.
        chance = min(count / max(total, 1), _ROW_GROUP_SURPLUS * share)
        for index in rng.sample(range(total), count):
            wanted = math.ceil(file.metadata.row_group(index).num_rows * chance * total / count)
            rows = files.arrow_rows(file.iter_batches(min(max(wanted, 1), 256), row_groups=[index]))
            yield from zip(itertools.islice(rows, wanted), itertools.repeat(chance))


def some_records(path: Path, share: float, rng: random.Random) -> Iterator[tuple[object, float]] | None:
    """About `share` of the file's records from all over it, each with its chance. None if it must be read through."""
    if files.suffix(path) == ".parquet":
        return _row_groups(path, share, rng)
    if files.suffix(path) not in (*files.PLAIN, *files.LINES) or files.codec(path):
        return None
    with files.open_text(path) as file:
        return _blocks(path, share, rng) if file.encoding.startswith("utf-8") else None


def _size(document: Document) -> int:
    return len(document if isinstance(document, str) else str(document))


def _pieces(document: Document) -> Iterable[Document]:
    if not isinstance(document, str):
        return [document]
    return (document[start : start + _PIECE] for start in range(0, len(document), _PIECE))


def sample(drawn: Iterator[Drawn], characters: int, rng: random.Random) -> Iterator[Document]:
    """A small collection whole and in order. Of a larger one, a fair sample of up to `characters`, in random order."""
    first: list[Drawn] = []
    size = 0
    while size <= _WHOLE:
        if (item := next(drawn, None)) is None:
            yield from (document for document, _ in first)
            return
        first.append(item)
        size += _size(item[0])

    kept: list[tuple[float, int, Document]] = []
    size, bar = 0, math.inf
    for document, chance in itertools.chain(first, drawn):
        for piece in _pieces(document):
            if (ticket := rng.random() * chance) < bar:
                heapq.heappush(kept, (-ticket, weight := _size(piece) + _OVERHEAD, piece))
                size += weight
                while size - kept[0][1] >= characters:
                    ticket, weight, _ = heapq.heappop(kept)
                    size, bar = size - weight, -ticket
    yield from (piece for *_, piece in sorted(kept, key=lambda item: -item[0]))
