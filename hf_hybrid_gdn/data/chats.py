"""Brings chats, as OpenAI, ShareGPT or Transformers save them, to the form that templates take."""

import json
from collections.abc import Mapping
from typing import Any

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_CONTENT_KEYS = ("content", "value", "text")


class Chat(list):
    """Messages, with the `tools` that they may call."""

    tools: list[object] | None = None


def is_chat(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(each, Mapping) and each.keys() & {"role", "from"} for each in value)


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
    except json.JSONDecodeError:
        return value


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    if "function" in call:
        return {**call, "function": _tool_call(call["function"])}
    return {**call, "arguments": from_json(call.get("arguments", {}))}


def _message(given: Mapping[str, Any], place: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    role = _ROLES.get(role, role)
    if calls := from_json(message.pop("tool_calls", None)):
        message["tool_calls"] = list(map(_tool_call, calls))
    key = next((key for key in _CONTENT_KEYS if key in message), "content")
    if key not in given and message and not calls:
        raise ValueError(f"A message in {place} has the keys {list(given)}. Put its text under 'content'.")
    content = message.pop(key, "")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    elif isinstance(content, list | Mapping) and role != "tool":
        raise ValueError(f"A message in {place} has a part that is not text. Leave out images and other media.")
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return message | {"role": role, "content": text}


def as_chat(messages: list[Mapping[str, Any]], row: Mapping[str, Any], place: str) -> Chat:
    """The `row` that holds the messages may also give the tools and a system turn."""
    chat = Chat(_message(message, place) for message in messages)
    if isinstance(row.get("system"), str) and row["system"].strip() and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": row["system"]})
    chat.tools = from_json(row.get("tools")) or None
    return chat
