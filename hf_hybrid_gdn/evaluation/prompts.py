"""The chats that a model is asked to answer: the user's own, or a built-in set."""

import dataclasses
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
from jinja2 import TemplateError

from ..data import files
from ..data.documents import Document, NoColumnError
from ..data.sources import TextSource, check_source, documents, source_files
from ..utils.templates import Tokenizer, opening_turns, prompt_ids

_PROMPT_COLUMNS = ("prompt", "instruction", "question")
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


def built_in_chats() -> list[Chat]:
    """Ordered so that the first few hold one of each kind."""
    stored = json.loads(resources.files(__package__).joinpath("prompts.json").read_text(encoding="utf-8"))

    def filled(turn: str) -> str:
        return re.sub(r"<(\w+)>", lambda name: stored["passages"][name[1]], turn)

    return [
        [{"role": role, "content": filled(turn)} for role, turn in zip(itertools.cycle(("user", "assistant")), turns)]
        for turns in stored["chats"]
    ]


def _documents(source: TextSource, count: int) -> list[Document]:
    """The first `count` documents, from a column with one of the usual names for text or else for prompts."""
    columns = [source.column] if source.column else [None, *_PROMPT_COLUMNS]
    errors = []
    for column in columns:
        try:
            check_source(named := dataclasses.replace(source, column=column))
            return list(itertools.islice(documents(named), count))
        except NoColumnError as error:
            errors.append(error)
    raise errors[0]


def _given_chats(source: object, tokenizer: Tokenizer, count: int) -> Iterator[Chat]:
    found: Sequence[Document] = _documents(TextSource.of(source), count)
    paths = source_files(source)
    if len(paths) == 1 and files.suffix(paths[0]) in files.PLAIN:
        found = [line.strip() for text in found for line in str(text).splitlines() if line.strip()][:count]
    for document in found:
        if isinstance(document, Mapping):
            document = tokenizer.decode(torch.as_tensor(document["input_ids"]), skip_special_tokens=True)
        chat = [{"role": "user", "content": document}] if isinstance(document, str) else document
        # The answer that a data set stores is the one to be written here.
        while chat and chat[-1]["role"] == "assistant":
            chat.pop()
        yield chat


def _rendered(chat: Chat, tokenizer: Tokenizer) -> Prompt:
    return Prompt(chat, prompt_ids(tokenizer, chat, getattr(chat, "tools", None)))


def _given_prompts(source: object, tokenizer: Tokenizer, count: int, room: int) -> list[Prompt]:
    prompts = []
    for number, chat in enumerate(_given_chats(source, tokenizer, count), 1):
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
            _documents(TextSource.of(source), 1)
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
