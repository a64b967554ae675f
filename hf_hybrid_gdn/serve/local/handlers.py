"""Transformers' handlers write the replies. These check each request, and honour what the stock ones pass over."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from openai.types import Completion, CompletionChoice, CompletionUsage
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import (
    BaseHandler,
    GenerationState,
    ReasoningText,
    ToolCall,
    _StreamError,
    build_response_parser,
    prompt_length,
)

from .prompts import chat_text, prompt_inputs
from .requests import Chat, ChatRequest, CompletionsRequest, FieldError, Request, ResponsesRequest
from .sampling import generation_arguments
from .stops import StopStrings

Inputs = Mapping[str, Any]


class Checked(BaseHandler):
    """Answers one request."""

    schema: type[Request]
    prompt_field: str

    def __init__(self, models: ModelManager, state: GenerationState, body: bytes) -> None:
        super().__init__(models, state)
        self.request: Any = self.schema.read(body)
        if self.request.model not in (None, models.force_model):
            raise FieldError("model", f"This server has only {models.force_model!r}.")
        self.engine = models.get_engine(None)
        self.tokenizer = self.engine.processor

    async def answer(self, request_id: str) -> Response:
        config = self.engine.model_config
        context, is_chat = config.max_position_embeddings, self.prompt_field != "prompt"
        text = await self.run_in_thread(self.prompt)
        inputs = await self.run_in_thread(prompt_inputs, self.tokenizer, text, context, self.prompt_field, is_chat)
        arguments = generation_arguments(
            self.request, self.engine.generation_config, prompt_length(inputs), context, config.vocab_size
        )
        return await self.reply(request_id, inputs, arguments)

    def prompt(self) -> str:
        raise NotImplementedError

    async def reply(self, request_id: str, inputs: Inputs, arguments: dict[str, Any]) -> Response:
        raise NotImplementedError

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """Those that the model is told of."""
        offered = [] if self.request.tool_choice == "none" else self.request.tools
        return self._normalize_tools([tool.model_dump(exclude_none=True) for tool in offered]) or None


class Stopping(Checked):
    """Stop strings are looked for in the answer's text. `generate` would keep them, and match the prompt's end too."""

    def __init__(self, models: ModelManager, state: GenerationState, body: bytes) -> None:
        super().__init__(models, state, body)
        self.stops = StopStrings(self.request.stop)

    @property
    def stream_options(self) -> dict[str, bool] | None:
        return self.request.stream_options and self.request.stream_options.model_dump()

    async def read_queue_outputs(self, queue: asyncio.Queue) -> list[object]:
        """The next pieces of text, reasoning and tool calls. None ends the answer."""
        items: list[object] = []
        for item in await super().read_queue_outputs(queue):
            items += [self.stops.feed(item)] if type(item) is str else [self.stops.flush(), item]
            if self.stops.found:
                items.append(None)
                break
        return [item for item in items if item != ""]

    def _get_finish_reason(self, arguments: dict[str, Any], tokens: int, tool_calls: bool = False) -> str:
        if self.stops.found and not tool_calls:
            return "stop"
        return super()._get_finish_reason(arguments, tokens, tool_calls)

    async def whole(
        self, inputs: Inputs, arguments: dict[str, Any], parser: object = None
    ) -> tuple[list[Any], CompletionUsage]:
        """All that a stream would have carried, so that the two forms of an answer cannot differ."""
        queue, streamer = self.engine.generate_streaming(inputs, arguments, response_parser=parser)
        items: list[Any] = []
        try:
            while not items or items[-1] is not None:
                items += await self.read_queue_outputs(queue)
                if items and isinstance(items[-1], _StreamError):
                    raise RuntimeError(items[-1].msg)
        finally:
            streamer.cancel()
        read, written = prompt_length(inputs), streamer.total_tokens
        return items[:-1], CompletionUsage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)


class ChatHandler(Stopping, ChatCompletionHandler):
    schema = ChatRequest
    prompt_field = "messages"

    def prompt(self) -> str:
        return chat_text(self.tokenizer, self.request.messages, self.tools, self.request.chat_template_kwargs)

    async def reply(self, request_id: str, inputs: Inputs, arguments: dict[str, Any]) -> Response:
        if self.request.stream:
            return self._streaming(request_id, self.engine, inputs, arguments, self.tools, self.stream_options)
        parser = build_response_parser(self.tokenizer, self.engine.model_config, inputs["input_ids"], self.tools)
        items, usage = await self.whole(inputs, arguments, parser)
        content, reasoning = ("".join(item for item in items if type(item) is kind) for kind in (str, ReasoningText))
        calls = [
            {"id": f"{request_id}_tool_call_{index}", "type": "function", "function": vars(call)}
            for index, call in enumerate(item for item in items if isinstance(item, ToolCall))
        ]
        finish_reason = self._get_finish_reason(arguments, usage.completion_tokens, bool(calls))
        completion = self._build_completion(
            request_id, content, self.engine.model_id, finish_reason, usage, calls or None, reasoning or None
        )
        return JSONResponse(completion)


class CompletionsHandler(Stopping, CompletionHandler):
    schema = CompletionsRequest
    prompt_field = "prompt"

    def prompt(self) -> str:
        return self.request.prompt[0]

    async def reply(self, request_id: str, inputs: Inputs, arguments: dict[str, Any]) -> Response:
        if self.request.stream:
            return self._streaming(request_id, self.engine, inputs, arguments, stream_options=self.stream_options)
        pieces, usage = await self.whole(inputs, arguments)
        finish_reason: Any = self._get_finish_reason(arguments, usage.completion_tokens)
        completion = Completion(
            id=request_id,
            object="text_completion",
            created=int(time.time()),
            model=self.engine.model_id,
            choices=[CompletionChoice(index=0, text="".join(pieces), finish_reason=finish_reason)],
            usage=usage,
        )
        return JSONResponse(completion.model_dump(exclude_none=True))


class ResponsesHandler(Checked, ResponseHandler):
    schema = ResponsesRequest
    prompt_field = "input"

    def prompt(self) -> str:
        given, instructions = self.request.input, self.request.instructions
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        opening = [{"role": "system", "content": instructions}] if instructions else []
        try:
            messages = self._normalize_response_items([*opening, *items])
            chat = Chat.read(json.dumps({"messages": messages}).encode())
        except (FieldError, KeyError, TypeError) as error:
            raise FieldError("input", f"It is not a chat of texts and function calls: {error}") from None
        return chat_text(self.tokenizer, chat.messages, self.tools, self.request.chat_template_kwargs)

    async def reply(self, request_id: str, inputs: Inputs, arguments: dict[str, Any]) -> Response:
        parts = request_id, self.engine, {"tools": self.tools}, inputs, arguments
        return self._streaming(*parts) if self.request.stream else await self._non_streaming(*parts)
