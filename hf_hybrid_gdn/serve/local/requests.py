"""The fields that a request may have. A field or a value that is not here would not be honoured, and so is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError, model_validator

_ELSEWHERE = "`vllm serve` takes more of OpenAI's fields."


class FieldError(ValueError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"`{field}`: {reason}")
        self.field = field


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenCount = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Clients send null for what is not set."""
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors()[0]
        field = ".".join(map(str, error["loc"])) or "body"
        if error["type"] == "extra_forbidden":
            raise FieldError(field, f"This server cannot honour it. Leave it out. {_ELSEWHERE}")
        raise FieldError(field, f"{error['msg']}." + f" {_ELSEWHERE}" * (error["type"] == "literal_error"))


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: str


class CalledFunction(BaseModel):
    name: str
    # Chat templates go through them as a mapping.
    arguments: Json[dict[str, Any]]


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], BeforeValidator(_as_parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    # Part of a reply that is sent back.
    annotations: list[object] = Field([], exclude=True)

    def for_template(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.model_dump().items() if value}
        role = "system" if self.role == "developer" else self.role
        return fields | {"role": role, "content": "\n".join(part.text for part in self.content)}


class Chat(Fields):
    messages: Annotated[list[Message], Field(min_length=1)]


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class FlatTool(Function):
    type: Literal["function"]


class TextFormat(Fields):
    type: Literal["text"]


class TextOptions(Fields):
    format: TextFormat | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(Fields):
    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # Labels, which ask nothing of the answer.
    user: str | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def token_limit(self) -> tuple[str, int | None]:
        """The field that limits the answer, and its value."""
        raise NotImplementedError


class WithTools(Request):
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    chat_template_kwargs: dict[str, Any] = {}


class WithChoices(Request):
    max_tokens: TokenCount | None = None
    stop: Annotated[list[StopString], BeforeValidator(_listed), Field(max_length=64)] = []
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stream_options: StreamOptions | None = None
    n: Literal[1] = 1

    @property
    def token_limit(self) -> tuple[str, int | None]:
        return "max_tokens", self.max_tokens


class ChatRequest(Chat, WithTools, WithChoices):
    tools: list[Tool] = []
    max_completion_tokens: TokenCount | None = None
    response_format: TextFormat | None = None
    logprobs: Literal[False] = False
    modalities: list[Literal["text"]] = []

    @property
    def token_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super().token_limit
        return "max_completion_tokens", self.max_completion_tokens


class CompletionsRequest(WithChoices):
    prompt: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1, max_length=1)]
    best_of: Literal[1] = 1
    echo: Literal[False] = False


class ResponsesRequest(WithTools):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    tools: list[FlatTool] = []
    max_output_tokens: TokenCount | None = None
    text: TextOptions | None = None
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    @property
    def token_limit(self) -> tuple[str, int | None]:
        return "max_output_tokens", self.max_output_tokens
