"""Finds the document in a record, and turns it into tokens and labels."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jinja2 import TemplateError

from .packing import IGNORED

COLUMNS = ("text", "content", "messages", "input_ids")
# Text, a chat, or a row with token ids.
Document = str | list[Any] | Mapping[str, Any]


class NoColumnError(ValueError):
    """None of a row's columns has one of the names that were looked for."""


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or (isinstance(value, list | Mapping) and not value)


def _cell(row: Mapping[str, Any], column: str | None, place: object) -> Any:
    wanted = (column.lower(),) if column else COLUMNS
    names = [column] if column and column in row else [name for name in row if str(name).lower() in wanted]
    advice = "Choose with --column NAME, or TextSource(source, column=NAME)."
    if not names:
        shown = [str(name)[:40] for name in row][:20]
        raise NoColumnError(
            f"The rows of {place} have columns {shown}, and none is called {' or '.join(wanted)}. {advice}"
        )
    filled = [name for name in names if not _is_blank(row[name])]
    if len(filled) > 1:
        raise ValueError(f"The text in {place} could be in any of the columns {filled}. {advice}")
    value = row[filled[0]] if filled else None
    if isinstance(value, str) and str(filled[0]).lower() == "messages":  # a table's cell can hold a chat only as JSON
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            raise ValueError(f"The messages in {place} are not JSON. Save the chats as a .jsonl file.") from None
    return value


def find_document(record: Any, column: str | None, place: object) -> Document | None:
    """None if the record is blank."""
    if isinstance(record, Mapping) and record:
        if "input_ids" in record and column in (None, "input_ids"):
            return record
        record = _cell(record, column, place)
    if not isinstance(record, torch.Tensor) and _is_blank(record):
        return None
    if isinstance(record, str):
        return record
    if not isinstance(record, list) or not all(isinstance(m, Mapping) and "role" in m for m in record):
        raise TypeError(
            f"A row of {place} holds {type(record).__name__}, not text or a list of messages with a role and content."
        )
    return record


def _assistant_spans(chat: Sequence[Any], text: str, tokenizer: Any) -> list[tuple[int, int]]:
    """Where in the rendered chat the assistant speaks, its end-of-turn token included."""
    spans, end = [], 0
    for i, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        prompt = tokenizer.apply_chat_template(chat[:i], tokenize=False, add_generation_prompt=True) if i else ""
        start = max(len(os.path.commonprefix([prompt, text])), end)  # noqa: RUF071
        so_far = tokenizer.apply_chat_template(chat[: i + 1], tokenize=False)
        content = message.get("content") if isinstance(message.get("content"), str) else ""
        if i and text.startswith(so_far):
            end = start + len(so_far[start:].rstrip())
        elif content.strip() and (found := text.find(content.strip(), start)) >= 0:
            # Some templates render a turn differently once others follow it.
            start, end = found, found + len(content.strip()) + 1
        else:
            continue
        spans.append((start, end))
    return spans


def tokenise(document: Document, tokenizer: Any) -> tuple[list[int], list[int]]:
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
    if not tokenizer.chat_template:
        raise ValueError("The rows are chat messages, but the tokenizer has no chat template. Pass plain text.")
    try:
        text = tokenizer.apply_chat_template(document, tokenize=False)
    except (TemplateError, TypeError) as error:
        roles = [message["role"] for message in document]
        raise ValueError(f"The chat template refuses a chat with the roles {roles[:20]}: {error}") from None
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = _assistant_spans(document, text, tokenizer)
    return encoded["input_ids"], [
        token if any(first < end and start < last for start, end in spans) else IGNORED
        for token, (first, last) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
