"""The chats that a model is asked to answer: the user's own, or a built-in set."""

import itertools
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
from jinja2 import TemplateError

from ..data import chats, files
from ..data.documents import COLUMNS, find_document
from ..data.sources import TextSource, records, source_files
from ..utils.templates import Tokenizer, opening_turns, prompt_ids

_PROMPT_COLUMNS = ("prompt", "instruction", "question")
_BESIDE_A_PROMPT = ("input", "context")
_SHORTEST_ANSWER = 16
Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    """A chat that ends where the assistant is to speak, and its token ids."""

    chat: Chat
    ids: list[int]

    @property
    def asks_for_json(self) -> bool:
        instructions = [message for message in self.chat[:-1] if message["role"] == "system"] + self.chat[-1:]
        return any(re.search(r"\bjson\b", str(message.get("content")), re.IGNORECASE) for message in instructions)


def _stored() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("prompts.json").read_text(encoding="utf-8"))


def built_in_passages() -> dict[str, str]:
    return _stored()["passages"]


def built_in_chats() -> list[Chat]:
    """Ordered so that the first few hold one of each kind."""
    stored = _stored()

    def filled(turn: str) -> str:
        return re.sub(r"<(\w+)>", lambda name: stored["passages"][name[1]], turn)

    return [
        [{"role": role, "content": filled(turn)} for role, turn in zip(itertools.cycle(("user", "assistant")), turns)]
        for turns in stored["chats"]
    ]


def _chat_in(record: object, column: str | None, place: str, tokenizer: Tokenizer) -> Chat | None:
    row = record if isinstance(record, Mapping) else {}
    names = COLUMNS if chats.columns_called(row, *COLUMNS) else (*COLUMNS, *_PROMPT_COLUMNS)
    document = find_document(record, column, place, names)
    if isinstance(document, Mapping):
        document = tokenizer.decode(torch.as_tensor(document["input_ids"]), skip_special_tokens=True)
    if isinstance(document, str):
        # As in Alpaca's and Dolly's data, an instruction may have the text that it is about beside it.
        others = {name: value for name, value in row.items() if str(name).lower() != (column or "").lower()}
        beside = [chats.cell(others, name) for name in _BESIDE_A_PROMPT]
        content = "\n\n".join([document, *(str(part) for part in beside if part is not None)])
        document = chats.as_chat([{"role": "user", "content": content}], others, place)
    # The answer that a data set stores is the one to be written here.
    while document and document[-1]["role"] == "assistant":
        document.pop()
    return document


def _given_chats(source: object, tokenizer: Tokenizer) -> Iterator[Chat]:
    text, paths = TextSource.of(source), source_files(source)
    found = records(text)
    if len(paths) == 1 and files.suffix(paths[0]) in files.PLAIN:
        found = ((place, line.strip()) for place, piece in found for line in str(piece).split("\n"))
    each = (_chat_in(record, text.column, place, tokenizer) for place, record in found)
    return (chat for chat in each if chat is not None)


def _rendered(chat: Chat, tokenizer: Tokenizer) -> Prompt:
    return Prompt(chat, prompt_ids(tokenizer, chat, getattr(chat, "tools", None)))


def _given_prompts(source: object, tokenizer: Tokenizer, count: int, room: int) -> list[Prompt]:
    prompts = []
    for number, chat in enumerate(itertools.islice(_given_chats(source, tokenizer), count), 1):
        if not chat:
            raise ValueError(f"Prompt {number} has only assistant turns. Give it a user turn to answer.")
        try:
            prompts.append(_rendered(chat, tokenizer))
        except (TemplateError, TypeError) as error:
            roles = [message["role"] for message in chat][:20]
            raise ValueError(
                f"The model's chat template refuses prompt {number}, which has the roles {roles}: {error}. "
                "Change that prompt or leave it out."
            ) from None
        if len(prompts[-1].ids) > room:
            raise ValueError(
                f"Prompt {number} has {len(prompts[-1].ids):,} tokens, and the model's context leaves room for "
                f"{room:,} before the answer. Shorten it or leave it out."
            )
    if not prompts:
        raise ValueError("There are no prompts in what was given: it is empty. Give at least one, or none for ours.")
    return prompts


def read_prompts(source: object, tokenizer: Tokenizer, count: int, context: int) -> tuple[list[Prompt], str | None]:
    """Up to `count` prompts, checked against the template and the context; or none, and why chat is skipped."""
    if tokenizer is None or not tokenizer.chat_template:
        if source is not None:
            next(records(TextSource.of(source)), None)
            warnings.warn("The prompts are not used, because the model has no chat template.", stacklevel=3)
        return [], "the model has no chat template"
    room = context - _SHORTEST_ANSWER
    if source is not None:
        return _given_prompts(source, tokenizer, count, room), None
    try:
        first_turns = opening_turns(tokenizer) or []
        prompts = [_rendered([*first_turns, *chat], tokenizer) for chat in built_in_chats()]
    except (TemplateError, TypeError) as error:
        return [], f"the chat template refuses the built-in prompts ({error}). Give your own as `prompts`"
    fitting = [prompt for prompt in prompts if len(prompt.ids) <= room][:count]
    return fitting, None if fitting else "no built-in prompt fits in the model's context"
