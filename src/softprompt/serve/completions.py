"""OpenAI's `/v1/models` and `/v1/completions`, with a task as the model."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.types import Receive, Scope, Send

from softprompt.serve.async_engine import AsyncEngine, Update
from softprompt.serve.limits import RequestError

NEUTRAL = (
    "best_of",
    "echo",
    "logprobs",
    "suffix",
    "logit_bias",
    "frequency_penalty",
    "presence_penalty",
)
"""Settings that would not be applied, and so may only have the value that changes nothing."""


class StreamOptions(BaseModel):
    include_usage: bool = False


class Completion(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    prompt: str | list[str] | dict[str, Any] | list[dict[str, Any]]
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    n: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    logprobs: None = None
    suffix: Literal[""] | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=0)
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)

    def options(self) -> dict[str, Any]:
        named = {
            "max_new_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": None if self.top_p == 1 else self.top_p,  # Clients send 1 to mean nothing.
            "stop_strings": self.stop or None,
            "seed": self.seed,
        }
        return {name: value for name, value in named.items() if value is not None}


def router(async_engine: AsyncEngine) -> APIRouter:
    routes, started = APIRouter(prefix="/v1"), int(time.time())

    def entry(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "softprompt"}

    @routes.get("/models")
    async def models() -> Any:
        return {"object": "list", "data": [entry(name) for name in async_engine.model.tasks]}

    @routes.get("/models/{name}")
    async def model(name: str) -> Any:
        async_engine.check_task(name)
        return entry(name)

    @routes.post("/completions")
    async def complete(body: Completion, request: Request) -> Response:
        prompts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        async_engine.check_task(body.model)
        async_engine.check_size(len(prompts) * (body.n or 1))
        rows = [prompt for prompt in prompts for _ in range(body.n or 1)]
        head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }
        tasks, streams = [body.model] * len(rows), bool(body.stream)
        async with AsyncExitStack() as stack:
            running = async_engine.running(request, rows, tasks, body.options(), streams)
            updates = await stack.enter_async_context(running)
            if streams:
                counts = bool(body.stream_options and body.stream_options.include_usage)
                return _Stream(_events(head, updates, counts), stack.pop_all())
            done = sorted([update async for update in updates], key=lambda update: update.index)
        choices = [_choice(update, str(update.prediction)) for update in done]
        return JSONResponse({**head, "choices": choices, "usage": _usage(done)})

    return routes


class _Stream(StreamingResponse):
    """Holds its rows' place until it has been sent, however that ends."""

    def __init__(self, events: AsyncIterator[str], held: AsyncExitStack) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await self.stream_response(send)


async def _events(
    head: dict[str, Any], updates: AsyncIterator[Update], counts: bool
) -> AsyncIterator[str]:
    latest: dict[int, Update] = {}
    sent: dict[int, int] = {}
    try:
        async for update in updates:
            latest[update.index] = update
            new = str(update.prediction)[sent.setdefault(update.index, 0) :]
            sent[update.index] += len(new)
            if new or update.finish_reason:
                yield _event({**head, "choices": [_choice(update, new)]})
        if counts:
            yield _event({**head, "choices": [], "usage": _usage(latest.values())})
    except RequestError as refusal:
        yield _event(refusal.body)
    yield "data: [DONE]\n\n"


def _event(values: dict[str, Any]) -> str:
    return f"data: {json.dumps(values)}\n\n"


def _choice(update: Update, text: str) -> dict[str, Any]:
    reason = update.finish_reason
    return {"index": update.index, "text": text, "logprobs": None, "finish_reason": reason}


def _usage(updates: Iterable[Update]) -> dict[str, int]:
    counts = [(update.prompt_tokens, update.new_tokens) for update in updates]
    given, new = sum(count[0] for count in counts), sum(count[1] for count in counts)
    return {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
