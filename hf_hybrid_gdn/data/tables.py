"""Finds the header of a CSV or TSV file, and has `csv` read the rows below it.

pyarrow and pandas are not used for this: they drop a stray quote, or the text behind an unclosed one, in silence.
"""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_LINES_ABOVE_HEADER = 20
_LONGEST_CELL = 16_000_000
_ADVICE = "Put cells in double quotes, or choose the delimiter with --delimiter or TextSource(path, delimiter=...)."


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _find_header(lines: list[str], path: Path, names: tuple[str, ...], given: str | None) -> tuple[int, str]:
    """The first line that names a wanted column, and its delimiter. Failing that, the first that is not blank."""
    filled = [number for number, line in enumerate(lines) if line.strip()]
    choices = given or _DELIMITERS
    for number in filled:
        fitting = [each for each in choices if set(names) & {cell.lower() for cell in _cells(lines[number], each)}]
        if 1 < len(fitting) < len(choices):
            raise ValueError(f"The columns of {path} could be parted by any of {fitting}. Choose with --delimiter.")
        if fitting:
            width = len(_cells(lines[number], fitting[0]))
            # A title is narrower than the table. A line that is not may be the real header.
            for line in lines[:number]:
                if not line.startswith("#") and sum(map(bool, _cells(line, fitting[0]))) >= max(width, 2):
                    raise ValueError(
                        f"The header of {path} could be line {number + 1}, or {line.strip()[:80]!r} above it. "
                        "Remove any title above the header, or name the column of the text with --column."
                    )
            return number, fitting[0] if len(fitting) == 1 else _NO_DELIMITER
    return filled[0], max(choices, key=lambda each: len(_cells(lines[filled[0]], each)))


def table_rows(
    lines: Iterator[str], path: Path, names: tuple[str, ...], delimiter: str | None, is_tsv: bool
) -> Iterator[dict[str, str]]:
    """`names` are those that the column of the text may have."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not any(map(str.strip, top)):
        return
    header, delimiter = _find_header(top, path, names, delimiter)
    columns = _cells(top[header], delimiter)
    # A program that quoted the header has quoted the cells too.
    may_be_plain = '"' not in top[header] and (delimiter == "\t" or (is_tsv and len(columns) == 1))
    lines, raw_lines = itertools.tee(itertools.chain(top[header + 1 :], lines))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in top[header])

    while True:
        start = reader.line_num
        place = f"Line {header + start + 2} of {path}"
        try:
            rows = [next(reader)]
        except StopIteration:
            return
        except csv.Error:
            rows = []
        plain = [line.rstrip("\n").split(delimiter) for line in itertools.islice(raw_lines, reader.line_num - start)]
        # In a plain TSV a quote is prose. That shows when `csv` fails on whole rows, or joins rows that look alike.
        looks = {tuple((not cell.strip(), cell.isdigit()) for cell in cells) for cells in plain if cells != [""]}
        is_suspect = not rows or (len(plain) > 1 and len(columns) > 1 and len(looks) == 1)
        if may_be_plain and is_suspect and all(len(cells) == len(columns) or cells == [""] for cells in plain):
            rows = plain
        if not rows:
            raise ValueError(f"{place} has a stray or unclosed quote. {_ADVICE}")
        for cells in rows:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise ValueError(f"{place} has more cells than its header has names. {_ADVICE}")
            yield dict(itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""))
