"""Finds the document in a record, and turns it into tokens and labels."""

from collections.abc import Mapping
from typing import Any

import torch

from ..utils.templates import Tokenizer, tokenise_chat, well_formed
from . import chats
from .packing import IGNORED

COLUMNS = ("text", "content", "messages", "input_ids")
# Looked for only where none of those is there.
_CHAT_COLUMNS = ("conversations", "conversation")
# Text, a chat, or a row with token ids.
Document = str | list[Any] | Mapping[str, Any]


class NoColumnError(ValueError):
    """None of a row's columns has one of the names that were looked for."""


def column_names(column: str | None) -> tuple[str, ...]:
    return (column.lower(),) if column else (*COLUMNS, *_CHAT_COLUMNS)


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or (isinstance(value, list | Mapping) and not value)


def _cell(row: Mapping[str, Any], column: str | None, place: str) -> Any:
    wanted = (column.lower(),) if column else COLUMNS
    names = [column] if column and column in row else [name for name in row if str(name).lower() in wanted]
    if not names and not column:
        names = [
            name for name in row if str(name).lower() in _CHAT_COLUMNS or chats.is_chat(chats.from_json(row[name]))
        ]
    advice = "Choose with --column NAME, or TextSource(source, column=NAME)."
    if not names:
        shown = [str(name)[:40] for name in row][:20]
        raise NoColumnError(f"There are columns {shown} in {place}, and none is called {' or '.join(wanted)}. {advice}")
    filled = [name for name in names if not _is_blank(row[name])]
    if len(filled) > 1:
        raise ValueError(f"The text in {place} could be in any of the columns {filled}. {advice}")
    if not filled:
        return None
    name, value = str(filled[0]).lower(), row[filled[0]]
    nested = value if name in ("text", "content") else chats.from_json(value)
    if name == "messages" and isinstance(nested, str):
        raise ValueError(f"The messages in {place} are not JSON. Save the chats as a .jsonl file.")
    return nested if name == "messages" or chats.is_chat(nested) else value


def find_document(record: Any, column: str | None, place: str) -> Document | None:
    """None if the record is blank."""
    row = record if isinstance(record, Mapping) else {}
    if "input_ids" in row and column in (None, "input_ids"):
        if isinstance(ids := chats.from_json(row["input_ids"]), str):
            raise ValueError(f"The input_ids in {place} are not a JSON array. Save the rows as a .jsonl file.")
        return row if ids is row["input_ids"] else {name: chats.from_json(cell) for name, cell in row.items()}
    value = _cell(row, column, place) if row else record
    if _is_blank(value):
        return None
    if chats.is_chat(value):
        return chats.as_chat(value, row, place)
    if not isinstance(value, str):
        kind = type(value).__name__
        raise ValueError(f"There is a {kind} in {place}, not text or a list of messages with a role and content.")
    if value.count("\0") > len(value) // 8:
        raise ValueError(f"There is binary data in {place}, not text. If it is text, name its encoding (--encoding).")
    return value


def tokenise(document: Document, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The token ids and their labels. In a chat only the assistant's tokens have one."""
    if isinstance(document, Mapping):
        ids = torch.as_tensor(document["input_ids"])
        real = torch.as_tensor(document.get("attention_mask", torch.ones_like(ids))).bool()
        return ids[real].tolist(), torch.as_tensor(document.get("labels", ids))[real].tolist()
    if tokenizer is None:
        raise ValueError("No tokenizer was found for this model. Pass tokenizer=..., or token ids in place of text.")
    if isinstance(document, str):
        tokens = tokenizer(well_formed(document), verbose=False)["input_ids"]
        return tokens, tokens
    tokens, is_spoken = tokenise_chat(tokenizer, document, getattr(document, "tools", None))
    return tokens, [token if spoken else IGNORED for token, spoken in zip(tokens, is_spoken, strict=True)]
