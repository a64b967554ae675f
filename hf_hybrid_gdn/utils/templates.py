"""What the package asks of a tokenizer's chat template: prompts, and where in a chat the assistant speaks."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

# Some templates print today's date. With a fixed one, the seed alone decides a result. Transformers hands a template
# only plain data, so its `strftime_now` is shadowed by a macro.
_DATE_PARTS = "".join(f" | replace('%{code}', '{datetime(2025, 1, 1):%{code}}')" for code in "aAbBdeFHIjmMpSTyY")
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_PARTS + " }}{% endmacro %}\n"
_SYSTEM_TURN = {"role": "system", "content": "You are a helpful assistant."}
# Marks, from Unicode's private use area. The text between two of them holds a turn of the assistant's.
_OPEN, _CLOSE = "\ue000\ue001", "\ue000\ue002"
_MARKED = re.compile(f"{_OPEN}(\\d+):(.*?)(?={_CLOSE}|{_OPEN}|\\Z)", re.DOTALL)
Tokenizer: TypeAlias = PreTrainedTokenizerBase
Messages = Sequence[Mapping[str, Any]]


def well_formed(text: str) -> str:
    """JSON can hold half of an emoji, as cut tweets do. It becomes the replacement character, of the same length."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def opening_tokens(tokenizer: Tokenizer | None) -> list[int]:
    """The BOS token, if the tokenizer opens every text with one."""
    return (
        []
        if tokenizer is None
        else [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    )


def render(
    tokenizer: Tokenizer, chat: Messages, tools: object = None, prompt: bool = False, **variables: object
) -> str:
    """The chat as text. With `prompt`, up to where the assistant is to speak. `variables` are the template's."""
    template = _FIXED_DATE + tokenizer.get_chat_template(tools=tools)
    options = {"chat_template": template, "tools": tools, "add_generation_prompt": prompt}
    return well_formed(tokenizer.apply_chat_template(list(chat), tokenize=False, **options, **variables))


def prompt_ids(tokenizer: Tokenizer, chat: Messages, tools: object = None) -> list[int]:
    return tokenizer(render(tokenizer, chat, tools, prompt=True), add_special_tokens=False, verbose=False)["input_ids"]


def opening_turns(tokenizer: Tokenizer) -> list[dict[str, str]] | None:
    """What the template wants before a user's turn: nothing, or a system turn. None if it takes neither."""
    for opening in ([], [_SYSTEM_TURN]) if getattr(tokenizer, "chat_template", None) else ():
        try:
            render(tokenizer, [*opening, {"role": "user", "content": "Hello."}], prompt=True)
        except TemplateError:
            continue
        return opening
    return None


def _end_of_turn(tokenizer: Tokenizer) -> tuple[str, str]:
    """What closes an answer, and all that stands between an answer and the user's next words."""
    asked, answered = {"role": "user", "content": _CLOSE}, {"role": "assistant", "content": _OPEN}
    exchange = [*(opening_turns(tokenizer) or []), asked, answered]
    closing = render(tokenizer, exchange).rpartition(_OPEN)[2].rstrip()
    between = render(tokenizer, [*exchange, asked]).rpartition(_OPEN)[2].partition(_CLOSE)[0]
    # Phi-3, for one, adds to the last turn a line that closes the whole chat.
    return closing if between.startswith(closing) else closing.partition("\n")[0], between


def _marked(chat: Messages) -> list[dict[str, Any]]:
    """The chat with a numbered mark before each turn of the assistant's, and a plain one after it."""
    marked = [dict(message) for message in chat]
    for index, message in enumerate(chat):
        follows_answer = index > 0 and chat[index - 1]["role"] == "assistant"
        if message["role"] != "assistant":
            marked[index]["content"] = _CLOSE * follows_answer + message["content"]
        elif index and not follows_answer:
            marked[index - 1]["content"] += f"{_OPEN}{index - 1}:"
        elif not index or message.keys() == {"role", "content"}:
            marked[index]["content"] = f"{_OPEN}{index}:{message['content'].lstrip()}"
    return marked


def _assistant_spans(tokenizer: Tokenizer, chat: Messages, tools: object, text: str) -> list[tuple[int, int]]:
    """Where in `text`, the rendered chat, the assistant speaks: its reasoning, tool calls and end-of-turn token too.

    Templates render a turn by what follows it, so the chat is not rendered turn by turn. It is rendered once more, with
    marks at the edges of the neighbouring messages. What the template writes around a turn is then trimmed off.
    """
    marked, (closing, between) = _marked(chat), _end_of_turn(tokenizer)
    headers: dict[str, str] = {"assistant": ""}
    spans, position = [], 0
    for number, stretch in _MARKED.findall(render(tokenizer, marked, tools)):
        role = chat[int(number)]["role"]
        if role not in headers:
            prompt = render(tokenizer, marked[: int(number) + 1], tools, prompt=True)
            headers[role] = prompt.rpartition(f"{_OPEN}{number}:")[2]
        start = len(os.path.commonprefix([stretch, headers[role]]))  # noqa: RUF071
        end = stretch.rfind(closing, start) + len(closing) if closing and closing in stretch[start:] else None
        stretch = stretch[:end] if end else stretch.removesuffix(between).rstrip()
        if (position := text.find(stretch, position)) < 0:
            raise ValueError("the assistant's turns cannot be told from the others. Give tool results the role 'tool'")
        spans.append((position + start, position + len(stretch)))
        position = max(position + start, position + len(stretch) - len(closing))
    return spans


def _warn_of_unused_tools(tokenizer: Tokenizer, chat: Messages, tools: object) -> None:
    parts = {"tools": tools, "tool_calls": any("tool_calls" in message for message in chat)}
    for name in (name for name, used in parts.items() if used and name not in str(tokenizer.chat_template)):
        warnings.warn(f"The chat template has no place for the chats' {name}, so they are left out.", stacklevel=1)


def tokenise_chat(tokenizer: Tokenizer, chat: Messages, tools: object) -> tuple[list[int], list[bool]]:
    """The token ids, and for each whether it is the assistant's."""
    if not tokenizer.chat_template:
        raise ValueError("The rows are chat messages, but the tokenizer has no chat template. Pass plain text.")
    _warn_of_unused_tools(tokenizer, chat, tools)
    try:
        text = render(tokenizer, chat, tools)
        spans = _assistant_spans(tokenizer, chat, tools, text)
    except (TemplateError, TypeError, ValueError) as error:
        roles = [message["role"] for message in chat]
        raise ValueError(f"The chat template refuses a chat with the roles {roles[:20]}: {error}") from None
    is_spoken = bytearray(len(text))
    for start, end in spans:
        is_spoken[start:end] = [True] * (end - start)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    # A token of spaces alone may be given no width.
    return encoded["input_ids"], [
        any(is_spoken[min(first, last - 1) : last]) for first, last in encoded["offset_mapping"]
    ]
