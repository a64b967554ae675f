"""Brings chats, as OpenAI, ShareGPT or Transformers save them, to the form that templates take."""

import json
from collections.abc import Mapping
from typing import Any

from ..utils.templates import well_formed

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_CONTENT_KEYS = ("content", "value", "text")


class Chat(list):
    """Messages, with the `tools` that they may call."""

    tools: list[object] | None = None


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return (
        value is None
        or (isinstance(value, float) and value != value)
        or (isinstance(value, list | Mapping) and not value)
    )


def columns_called(row: Mapping[str, Any], *names: str) -> list[str]:
    """Whatever their case."""
    return [column for column in row if str(column).lower() in names]


def cell(row: Mapping[str, Any], *names: str) -> Any:
    """The first of those columns' cells that is not blank, or None."""
    return next((row[column] for column in columns_called(row, *names) if not is_blank(row[column])), None)


def _role(message: Mapping[str, Any]) -> str:
    role = str(message.get("role") or message.get("from") or "").strip().lower()
    return _ROLES.get(role, role)


def is_chat(value: object) -> bool:
    """Other lists have a `role` or a `from` too, but none is spoken by a user or an assistant."""
    if not isinstance(value, list) or not all(isinstance(each, Mapping) and _role(each) for each in value):
        return False
    return any(_role(each) in ("user", "assistant", "system") for each in value)


def without_nulls(value: object, is_row: bool = True) -> Any:
    """Arrow gives each nested object the keys of all the others, as nulls. This takes them out again."""
    if isinstance(value, Mapping):
        return {key: without_nulls(each, False) for key, each in value.items() if is_row or each is not None}
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return [without_nulls(each, False) for each in value]
    return value


def from_json(value: object) -> Any:
    """What a string holds if it is a JSON array or object, which is how tables and OpenAI's format nest things."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        return value


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, Mapping) for each in value)


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _tool_call(call["function"])}
    return {**call, "arguments": from_json(call.get("arguments", {}))}


def _message(given: Mapping[str, Any], place: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None and key not in ("role", "from")}
    role = _role(given)
    if calls := from_json(message.pop("tool_calls", None)):
        if not _are_objects(calls):
            raise ValueError(f"The tool_calls of a message in {place} are not a JSON array of objects.")
        message["tool_calls"] = list(map(_tool_call, calls))
    key = next((key for key in _CONTENT_KEYS if key in message), "content")
    if key not in given and message and not calls:
        raise ValueError(f"A message in {place} has the keys {list(given)}. Put its text under 'content'.")
    content = message.pop(key, "")
    if _are_objects(content) and all(isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    elif isinstance(content, list | Mapping) and role != "tool":
        raise ValueError(f"A message in {place} has a part that is not text. Leave out images and other media.")
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    return message | {"role": role, "content": well_formed(text)}


def as_chat(messages: list[Mapping[str, Any]], row: Mapping[str, Any], place: str) -> Chat:
    """The `row` that holds the messages may also give the tools and a system turn."""
    chat = Chat(_message(message, place) for message in messages)
    system, tools = cell(row, "system"), from_json(cell(row, "tools"))
    if not is_blank(system) and chat[0]["role"] != "system":
        chat.insert(0, _message({"role": "system", "content": system}, place))
    # Anything else under that name is a label, such as "none".
    chat.tools = tools if tools and _are_objects(tools) else None
    return chat
