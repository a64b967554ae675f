"""From a request's chat to token ids, and the form in which the model will answer."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedConfig, Qwen3Config
from transformers.cli.serving.utils import get_response_template

from ...utils.templates import Tokenizer, opening_turns, render
from .requests import FieldError, Message

_CHARACTERS_PER_TOKEN = 8
# The end of a text that was cut short may take so many more tokens than it does in the whole.
_AT_THE_CUT = 256


def response_template(tokenizer: Tokenizer, teacher: PreTrainedConfig) -> dict[str, Any] | None:
    """How to find reasoning and tool calls in an answer. None if that is not known."""
    if (known := get_response_template(tokenizer, teacher)) is not None:
        return known
    # Many families have taken over Qwen's tags, in turns that open and close in their own way.
    opening = opening_turns(tokenizer)
    if opening is None or not re.search("<tool_call>|<think>", str(tokenizer.chat_template)):
        return None
    chat = [*opening, {"role": "user", "content": "Hello."}]
    header = render(tokenizer, chat, prompt=True).removeprefix(render(tokenizer, chat)).partition("<think>")[0]
    qwens = get_response_template(None, Qwen3Config())
    content = {"close": tokenizer.eos_token, "content": "text"}
    return qwens | {"start_anchor": header, "fields": qwens["fields"] | {"content": content}} if header else None


def chat_text(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: list[dict[str, Any]] | None, variables: Mapping[str, Any]
) -> str:
    if not tokenizer.chat_template:
        raise FieldError("messages", "The model has no chat template. Send a `prompt` to /v1/completions.")
    if tools and tokenizer.response_template is None:
        raise FieldError("tools", "The model's tool calls cannot be parsed. Give its tokenizer a `response_template`.")
    if options := variables.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys():
        raise FieldError("chat_template_kwargs", f"It takes the template's own variables, and not {min(options)}.")
    chat = [message.for_template() for message in messages]
    try:
        return tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True, tokenize=False, **variables)
    except (TemplateError, TypeError) as error:
        raise FieldError("messages", f"The chat template refuses them: {error}") from None


def prompt_inputs(tokenizer: Tokenizer, text: str, context: int, field: str, is_chat: bool) -> Mapping[str, Any]:
    """The arguments of `generate`. A prompt that is far too long is refused by its start, which bounds the work."""
    options = {"add_special_tokens": not is_chat, "return_token_type_ids": False, "verbose": False}
    end = context * _CHARACTERS_PER_TOKEN
    while True:
        inputs = tokenizer(text[:end], return_tensors="pt", **options)
        length, is_whole = inputs["input_ids"].shape[1], end >= len(text)
        if length >= context + (0 if is_whole else _AT_THE_CUT):
            count = f"{length:,}" if is_whole else f"more than {context:,}"
            raise FieldError(field, f"The prompt has {count} tokens, and the model's context is {context:,}.")
        if is_whole and not length:
            raise FieldError(field, "The prompt is empty.")
        if is_whole:
            return inputs
        end *= 2
