"""OpenAI's `/v1/models` and `/v1/completions`, with a task as the model."""

import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.types import Receive, Scope, Send

from softprompt.inference import RequestOutput
from softprompt.serve.async_engine import AsyncEngine, RowOutputs, collect
from softprompt.serve.limits import RequestError

UNSUPPORTED = (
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


class CompletionRequest(BaseModel):
    """The body of `POST /v1/completions`."""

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
        """The options for generating that were given, under transformers' names."""
        named = {
            "max_new_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": None if self.top_p == 1 else self.top_p,  # Clients send 1 to mean nothing.
            "stop_strings": self.stop or None,
            "seed": self.seed,
        }
        return {name: value for name, value in named.items() if value is not None}


def router(async_engine: AsyncEngine) -> APIRouter:
    """The routes under `/v1`."""
    routes = APIRouter(prefix="/v1")
    started = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "softprompt"}

    @routes.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(name) for name in async_engine.model.tasks]}

    @routes.get("/models/{name}")
    async def get_model(name: str) -> dict[str, Any]:
        async_engine.find_task(name)
        return describe(name)

    @routes.post("/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        prompts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        num_samples = body.n or 1
        async_engine.find_task(body.model)
        async_engine.check_size(len(prompts) * num_samples)
        rows = [prompt for prompt in prompts for _ in range(num_samples)]
        envelope = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }
        submission = async_engine.submit(
            request, rows, [body.model] * len(rows), body.options(), streams=bool(body.stream)
        )
        async with AsyncExitStack() as cleanup:
            outputs = await cleanup.enter_async_context(submission)
            if body.stream:
                include_usage = (body.stream_options or StreamOptions()).include_usage
                return _EventStream(_events(envelope, outputs, include_usage), cleanup.pop_all())
            finished = await collect(outputs)
        choices = [
            _choice(index, output, str(output.prediction)) for index, output in enumerate(finished)
        ]
        return JSONResponse({**envelope, "choices": choices, "usage": _usage(finished)})

    return routes


class _EventStream(StreamingResponse):
    """Holds its rows' place in the queue until it has been sent, however that ends."""

    def __init__(self, events: AsyncIterator[str], cleanup: AsyncExitStack) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._cleanup:
            await self.stream_response(send)


async def _events(
    envelope: dict[str, Any], outputs: RowOutputs, include_usage: bool
) -> AsyncIterator[str]:
    latest: dict[int, RequestOutput] = {}
    characters_sent: Counter[int] = Counter()
    try:
        async for index, output in outputs:
            latest[index] = output
            new_text = str(output.prediction)[characters_sent[index] :]
            characters_sent[index] += len(new_text)
            if new_text or output.finish_reason:
                yield _event({**envelope, "choices": [_choice(index, output, new_text)]})
        if include_usage:
            yield _event({**envelope, "choices": [], "usage": _usage(latest.values())})
    except RequestError as error:
        yield _event(error.body)
    yield "data: [DONE]\n\n"


def _event(values: dict[str, Any]) -> str:
    return f"data: {json.dumps(values)}\n\n"


def _choice(index: int, output: RequestOutput, text: str) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": output.finish_reason}


def _usage(outputs: Collection[RequestOutput]) -> dict[str, int]:
    prompt_tokens = sum(output.num_prompt_tokens for output in outputs)
    completion_tokens = sum(output.num_new_tokens for output in outputs)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
