"""Writes Markdown in which no value can become markup."""

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    """`value` on one line, with whatever Markdown or HTML would act on spelled as an entity."""
    line = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&#!~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda found: f"&#{ord(found[0])};", line)


def lines(value: str) -> str:
    """The same for a table's cell, keeping the line breaks and the indentation."""
    return "<br>".join(
        "&nbsp;" * (len(line) - len(line.lstrip())) + text(line) for line in value.expandtabs(4).splitlines()
    )


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(text, header), ["---"] * len(header), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(language: str, source: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", source)))
    return f"{fence}{language}\n{source}\n{fence}"
