"""Finds the document in a record, and turns it into tokens and labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..utils.templates import Tokenizer, tokenise_chat, well_formed
from . import chats
from .files import TABLE_ADVICE
from .packing import IGNORED

COLUMNS = ("text", "content", "messages", "conversations", "conversation", "input_ids")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_CHOOSE = "Choose with --column NAME, or TextSource(source, column=NAME)."
# Text, a chat, or a row with token ids.
Document = str | list[Any] | Mapping[str, Any]


def missing_column(row: Mapping[str, Any], names: Sequence[str], place: str, advice: str) -> ValueError:
    shown = [str(name)[:40] for name in row][:20]
    layout = f"{TABLE_ADVICE} A .json file is an array of rows."
    return ValueError(
        f"There are columns {shown} in {place}, and none is called {' or '.join(names)}. {advice} {layout}"
    )


def _chosen_cell(row: Mapping[str, Any], names: Sequence[str], place: str) -> Any:
    if not (columns := chats.columns_called(row, *names)):
        raise missing_column(row, names, place, _CHOOSE)
    filled = [column for column in columns if not chats.is_blank(row[column])]
    if len(filled) > 1:
        raise ValueError(f"The text in {place} could be in any of the columns {filled}. {_CHOOSE}")
    if not filled:
        return None
    name, value = str(filled[0]).lower(), row[filled[0]]
    if name not in ("text", "content") and chats.is_chat(nested := chats.from_json(value)):
        return nested
    # pandas writes a list into a table as Python prints it.
    if name in _CHAT_COLUMNS and (name == "messages" or str(value).startswith("[")):
        raise ValueError(f"The {name} in {place} are not a JSON array of messages. Save the chats as a .jsonl file.")
    return value


def find_document(record: Any, column: str | None, place: str, names: Sequence[str] = COLUMNS) -> Document | None:
    """From its `column`, or else the one that has one of the `names`. None if the record is blank."""
    row = record if isinstance(record, Mapping) else {}
    if "input_ids" in row and column in (None, "input_ids"):
        if isinstance(ids := chats.from_json(row["input_ids"]), str):
            raise ValueError(f"The input_ids in {place} are not a JSON array. Save the rows as a .jsonl file.")
        return row if ids is row["input_ids"] else {name: chats.from_json(cell) for name, cell in row.items()}
    # Of `text` and `Text`, the one that is named exactly.
    cells = {column: row[column]} if column is not None and column in row else row
    value = _chosen_cell(cells, [column.lower()] if column else names, place) if row else record
    if chats.is_blank(value):
        return None
    if chats.is_chat(value):
        return chats.as_chat(value, row, place)
    if not isinstance(value, str):
        raise ValueError(f"There is a {type(value).__name__} in {place}, not text or a chat. Give each document a row.")
    if value.count("\0") > len(value) // 8:
        raise ValueError(f"There is binary data in {place}, not text. If it is text, name its encoding (--encoding).")
    return well_formed(value)


def tokenise(document: Document, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The token ids and their labels. In a chat only the assistant's tokens have one."""
    if isinstance(document, Mapping):
        ids = torch.as_tensor(document["input_ids"])
        real = torch.as_tensor(document.get("attention_mask", torch.ones_like(ids))).bool()
        return ids[real].tolist(), torch.as_tensor(document.get("labels", ids))[real].tolist()
    if tokenizer is None:
        raise ValueError("No tokenizer was found for this model. Pass tokenizer=..., or token ids in place of text.")
    if isinstance(document, str):
        tokens = tokenizer(document, verbose=False)["input_ids"]
        return tokens, tokens
    tokens, is_spoken = tokenise_chat(tokenizer, document, getattr(document, "tools", None))
    return tokens, [token if spoken else IGNORED for token, spoken in zip(tokens, is_spoken, strict=True)]
