"""Reads one file as records: strings, chats, or rows with named columns. Its name says its format and compression.

pyarrow unpacks files and reads its own formats. It would turn a date in JSON into a timestamp, and drop a stray quote
in a table, so those two are left to `json` and `csv`.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow
import pyarrow.parquet

from .chats import is_chat, without_nulls

PLAIN = (".txt", ".md", ".raw", "")
SUFFIXES = (*PLAIN, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
PACKED = (".gz", ".bz2", ".zst")
# In characters: a line of a table or of JSON Lines, a whole .json file, and what is read of running text at once.
LONGEST_LINE, LONGEST_JSON, LONGEST_TEXT = 16_000_000, 500_000_000, 2_000_000
TABLE_ADVICE = "A table has its header in line 1, cells with commas or quotes in quotes, and commas or its --delimiter."
_JSON_ADVICE = "A .json file is one array of rows, and a .jsonl file has a row on each line: rename it if need be."


def suffix(path: Path) -> str:
    """The suffix that gives the format, with that of any compression taken off."""
    return (Path(path.stem) if path.suffix.lower() in PACKED else path).suffix.lower()


def _within(limit: int, text: str) -> str:
    if len(text) > limit:
        raise ValueError(f"it is longer than {limit:,} characters. Save it as shorter rows, in a .jsonl file")
    return text


def _row(cells: Iterable[tuple[str, object]]) -> dict[str, object]:
    row: dict[str, object] = {}
    for name, cell in cells:
        if name and name in row:
            raise ValueError(f"two columns are called {name!r}. Rename one")
        row[name] = cell
    return row


def _text_records(file: IO[str], kind: str, delimiter: str | None) -> Iterator[object]:
    lines = iter(lambda: _within(LONGEST_LINE, file.readline(LONGEST_LINE + 1)), "")
    if kind in PLAIN:
        yield from iter(lambda: file.read(LONGEST_TEXT), "")
    elif kind == ".json":
        value = json.loads(_within(LONGEST_JSON, file.read(LONGEST_JSON + 1)).strip() or "[]", object_pairs_hook=_row)
        yield from value if isinstance(value, list) and not is_chat(value) else [value]
    elif kind in (".jsonl", ".ndjson"):
        yield from (json.loads(line, object_pairs_hook=_row) if line.strip() else None for line in lines)
    else:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        rows = csv.reader(lines, delimiter=delimiter or ("\t" if kind == ".tsv" else ","), strict=True)
        header = [name.strip() for name in next(filter(any, rows), [])]
        for cells in rows:
            if any(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header {header[:20]} has names")
            yield _row(zip(header, cells + [""] * len(header), strict=False)) if any(cells) else None


def _records(path: Path, encoding: str | None, delimiter: str | None) -> Iterator[object]:
    if (kind := suffix(path)) == ".parquet":
        batches = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False).iter_batches(64)
    elif kind == ".arrow":
        batches = pyarrow.ipc.open_stream(pyarrow.input_stream(path))
    else:
        with io.TextIOWrapper(pyarrow.input_stream(path), encoding or "utf-8-sig") as file:
            yield from _text_records(file, kind, delimiter)
        return
    for batch in batches:
        for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield without_nulls(_row(zip(batch.schema.names, cells, strict=True)))


def file_records(path: Path, encoding: str | None, delimiter: str | None) -> Iterator[tuple[str, object]]:
    """Each record that is not blank, after its place, such as "row 3 of a.csv"."""
    number = 0
    try:
        for number, record in enumerate(_records(path, encoding, delimiter), 1):
            if record is not None:
                yield f"row {number} of {path}", record
        return
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, as in --encoding "
            "utf-16 or TextSource(path, encoding='cp1252'). A compressed file needs its suffix, such as .gz."
        ) from None
    except (PermissionError, FileNotFoundError):
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, unfinished or of another format. Save it again. {error}") from None
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg}, at {error.doc[error.pos :][:40]!r}). {_JSON_ADVICE}"
    except csv.Error as error:
        cause = f"{error}, or a quote is stray or unclosed. {TABLE_ADVICE}"
    except RecursionError:
        cause = "it is nested hundreds of levels deep. Save its text without that."
    except ValueError as error:
        cause = f"{error}."
    raise ValueError(f"Cannot read {'' if suffix(path) == '.json' else f'row {number + 1} of '}{path}: {cause}")
