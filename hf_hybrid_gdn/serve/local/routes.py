"""The server's addresses, and its errors in the form that OpenAI's clients read."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.utils import CancelOnDisconnect, GenerationState, RequestIdMiddleware

from .handlers import ChatHandler, Checked, CompletionsHandler, ResponsesHandler
from .requests import FieldError

# Room for two million tokens of text.
_LARGEST_BODY = 16_000_000
_HANDLERS: dict[str, type[Checked]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/completions": CompletionsHandler,
    "/v1/responses": ResponsesHandler,
}


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > _LARGEST_BODY:
            raise ValueError(f"The request has more than {_LARGEST_BODY:,} bytes. Send a shorter prompt.")
    return bytes(body)


async def _error(request: Request, error: Exception) -> Response:
    is_requests_fault = isinstance(error, ValueError | HTTPException)
    content = {
        "message": error.detail if isinstance(error, HTTPException) else str(error),
        "type": "invalid_request_error" if is_requests_fault else "server_error",
        "param": error.field if isinstance(error, FieldError) else None,
        "code": None,
    }
    return JSONResponse({"error": content}, 400 if is_requests_fault else 500)


def build_app(models: ModelManager, state: GenerationState) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        models.shutdown()

    def endpoint(handler: type[Checked]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return await handler(models, state, await _body(request)).answer(request.state.request_id)

        return answer

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(RequestIdMiddleware)
    app.add_middleware(CancelOnDisconnect)
    for kind in (ValueError, HTTPException, RuntimeError):
        app.add_exception_handler(kind, _error)
    for path, handler in _HANDLERS.items():
        app.post(path)(endpoint(handler))

    @app.get("/v1/models")
    def list_models() -> Response:
        return JSONResponse({"object": "list", "data": models.list_models()})

    @app.get("/health")
    def health() -> Response:
        return JSONResponse({"status": "unhealthy"}, 503) if models.is_dead else JSONResponse({"status": "ok"})

    return app
