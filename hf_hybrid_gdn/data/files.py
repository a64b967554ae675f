"""Reads one file, from start to end, as records: strings, chats, or rows with named columns.

pyarrow unpacks files and reads its own formats. JSON is left to `json`, since pyarrow gives all rows one schema, which
rewrites dates and the arguments of tool calls.
"""

import contextlib
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from .chats import is_chat, without_nulls
from .documents import column_names
from .tables import table_rows

PLAIN, LINES, TABLES = (".txt", ".md", ".raw", ""), (".jsonl", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (*PLAIN, *LINES, ".json", *TABLES, ".parquet", ".arrow")
PACKED = (".gz", ".bz2", ".zst")
LARGEST_RECORD = 16_000_000
_PLAIN_PIECE = 2_000_000
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}


def suffix(path: Path) -> str:
    """The suffix that gives the format, with that of any compression taken off."""
    return (Path(path.stem) if path.suffix.lower() in PACKED else path).suffix.lower()


def codec(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4)
    return next((name for signature, name in _CODECS.items() if start.startswith(signature)), None)


def _unpacked(path: Path) -> io.BufferedReader:
    return io.BufferedReader(pyarrow.input_stream(path, compression=codec(path)))


def open_text(path: Path, encoding: str | None = None) -> io.TextIOWrapper:
    """A byte-order mark is the file's own word on its encoding, so it goes before `encoding`."""
    file = _unpacked(path)
    found = json.detect_encoding(file.peek(4))
    return io.TextIOWrapper(file, encoding if encoding and found == "utf-8" else found)


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what goes wrong in decoding `path` into a message that says what to do."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {getattr(error, 'encoding', 'such').upper()} text. Name its encoding, as in "
            "--encoding cp1252 or TextSource(path, encoding='cp1252'), or save it as UTF-8."
        ) from None
    except (pyarrow.ArrowException, OSError) as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise
        raise ValueError(f"{path} is damaged or unfinished. Fetch or save it again. {error}") from None


def too_large(path: Path) -> ValueError:
    return ValueError(
        f"A record in {path} is longer than {LARGEST_RECORD:,} characters. Split it into several. One long text "
        "belongs in a .txt file, and one long array in a .json file."
    )


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(LARGEST_RECORD + 1):
        if len(line) > LARGEST_RECORD:
            raise too_large(path)
        yield line


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) and not is_chat(value) else [value]


def json_line(line: str, place: str) -> list[object]:
    """The line's records: one, unless it is blank or holds an array of them."""
    try:
        return _items(json.loads(line)) if line.strip() else []
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place} is not JSON: {error.msg}. A .jsonl file has one JSON value on each line. "
            "If this is one array or has indented rows, rename it to .json."
        ) from None


def _unwrapped(value: object, names: tuple[str, ...]) -> list[object]:
    """The rows of a file that is one value: [...], {"text": [...]}, {"text": {"0": ...}} or {"data": [...]}."""
    if not isinstance(value, dict):
        return _items(value)
    named = [name for name in value if name.lower() in names]
    lists = [name for name, cells in value.items() if isinstance(cells, list) and not is_chat(cells)]
    if len(named) == 1 and named[0] != "input_ids" and not is_chat(cells := value[named[0]]):
        cells = list(cells.values()) if isinstance(cells, dict) else _items(cells)
        return [{named[0]: cell} for cell in cells]
    if not named and len(lists) == 1:
        rows = value[lists[0]]
        # A list of strings beside other fields is one row's tags, and not the file's rows.
        if len(value) == 1 or lists == ["data"] or any(isinstance(row, dict | list) for row in rows):
            return rows
    return [value]


def _json_values(file: IO[str], path: Path) -> Iterator[object]:
    """Values one after another. They are streamed for as long as each has a line of its own."""
    decoder = json.JSONDecoder()
    for line in filter(str.strip, file):
        try:
            yield json.loads(line)
        except json.JSONDecodeError:
            text, start = line + file.read(), 0
            while (start := json.decoder.WHITESPACE.match(text, start).end()) < len(text):  # type: ignore[attr-defined]
                try:
                    value, start = decoder.raw_decode(text, start)
                except json.JSONDecodeError as error:
                    raise ValueError(f"{path} is not JSON: {error.msg}, at {text[error.pos :][:40]!r}.") from None
                yield value


def _json_records(file: IO[str], path: Path, names: tuple[str, ...]) -> Iterable[object]:
    values = _json_values(file, path)
    first = list(itertools.islice(values, 2))
    if len(first) == 1:
        return _unwrapped(first[0], names)
    return itertools.chain.from_iterable(map(_items, itertools.chain(first, values)))


def open_parquet(path: Path) -> pyarrow.parquet.ParquetFile:
    # Parquet is read from its end, which a compressed stream cannot do. Without a buffer, a row group is read whole.
    source = pyarrow.BufferReader(_unpacked(path).read()) if codec(path) else path
    return pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)


def arrow_rows(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[dict[str, Any]]:
    return (without_nulls(row) for batch in batches for row in batch.to_pylist())


def file_records(path: Path, column: str | None, encoding: str | None, delimiter: str | None) -> Iterator[object]:
    kind = suffix(path)
    with explained(path):
        if kind == ".parquet":
            yield from arrow_rows(open_parquet(path).iter_batches(256))
            return
        if kind == ".arrow":
            yield from arrow_rows(pyarrow.ipc.open_stream(_unpacked(path)))
            return
        with open_text(path, encoding) as file:
            if kind in PLAIN:
                yield from iter(lambda: file.read(_PLAIN_PIECE), "")
            elif kind in LINES:
                for number, line in enumerate(_lines(file, path), 1):
                    yield from json_line(line, f"Line {number} of {path}")
            elif kind == ".json":
                yield from _json_records(file, path, column_names(column))
            else:
                yield from table_rows(_lines(file, path), path, column_names(column), delimiter, kind == ".tsv")
