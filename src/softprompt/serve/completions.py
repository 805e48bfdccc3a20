"""OpenAI's `/v1/models`, `/v1/completions` and `/v1/chat/completions`, with a task as the model."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from softprompt.errors import format_list
from softprompt.serve import schemas
from softprompt.serve.async_engine import AsyncEngine, Job, RowOutput, RowOutputs, collect
from softprompt.serve.choices import ChatWriter, ChoiceWriter, CompletionWriter, prediction_text
from softprompt.serve.limits import TOO_LONG, RequestError
from softprompt.serve.registry import ServedTask
from softprompt.tasks.answers.conversation import Conversation
from softprompt.tasks.messages import read_messages
from softprompt.tasks.rows import Row


def router(async_engine: AsyncEngine) -> APIRouter:
    """The routes under `/v1`."""
    routes = APIRouter()

    @routes.get("/v1/models")
    async def list_models() -> schemas.ModelList:
        """List the tasks, each with the version that is served now."""
        return schemas.ModelList(data=[_model_card(task) for task in async_engine.all_tasks()])

    @routes.get("/v1/models/{name}")
    async def get_model(name: str) -> schemas.ModelCard:
        """Describe one task."""
        return _model_card(async_engine.find_task(name))

    @routes.post("/v1/completions", response_model=schemas.CompletionResponse)
    async def complete(body: schemas.CompletionRequest, request: Request) -> Response:
        """Answer each prompt. With `stream`, the response is a series of server-sent events."""
        [task] = async_engine.find_tasks(request, [body.model])
        prompts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        completion = _Completion(body, task, CompletionWriter, body.logprobs)
        return await completion.respond(async_engine, request, prompts)

    @routes.post("/v1/chat/completions", response_model=schemas.ChatResponse)
    async def chat(body: schemas.ChatRequest, request: Request) -> Response:
        """Write the next turn. A task that takes no conversation answers the last message."""
        [task] = async_engine.find_tasks(request, [body.model])
        if body.top_logprobs is not None and not body.logprobs:
            raise RequestError(400, "'top_logprobs' needs 'logprobs' to be true.")
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        completion = _Completion(body, task, ChatWriter, top_logprobs)
        return await completion.respond(async_engine, request, [_chat_row(body, task)])

    return routes


def _model_card(task: ServedTask) -> schemas.ModelCard:
    return schemas.ModelCard(id=task.name, created=task.created, version=task.version)


def _chat_row(body: schemas.ChatRequest, served: ServedTask) -> Row:
    task = served.bound_task.task
    if len(task.columns) > 1:
        raise RequestError(
            400,
            f"{served.name!r} has the fields {format_list(task.columns)}, but a chat fills only "
            "one. Send them as an object, to /predict or /v1/completions.",
        )
    given = [message.model_dump() for message in body.messages]
    last = read_messages(given)[-1]
    if last.role != "user":
        raise RequestError(400, f"The last message must be the user's, but is the {last.role}'s.")
    return {task.columns[0]: given} if isinstance(task.answers, Conversation) else last.text


class _Completion:
    """One request of either kind, from its rows to its response."""

    def __init__(
        self,
        body: schemas.OpenAIRequest,
        task: ServedTask,
        writer_class: type[ChoiceWriter],
        top_logprobs: int | None,
    ) -> None:
        self._body = body
        self._task = task
        self._writer_class = writer_class
        self._top_logprobs = top_logprobs
        self._num_samples = body.n or 1
        self._envelope = {
            "id": f"{writer_class.id_prefix}-{secrets.token_hex(12)}",
            "object": writer_class.chunk_object if body.stream else writer_class.response_object,
            "created": int(time.time()),
            "model": task.name,
            "system_fingerprint": task.version,
        }

    async def respond(
        self, async_engine: AsyncEngine, request: Request, prompts: Sequence[Row]
    ) -> Response:
        streams = bool(self._body.stream)
        async_engine.check_size(len(prompts) * self._num_samples)
        rows = [prompt for prompt in prompts for _ in range(self._num_samples)]
        tasks = [self._task] * len(rows)
        job = Job(rows, [tasks], self._body.options(), streams, self._top_logprobs)
        writers = [
            self._writer_class(self._task.bound_task, self._top_logprobs, streams) for _ in rows
        ]
        async with AsyncExitStack() as cleanup:
            try:
                outputs = await cleanup.enter_async_context(async_engine.submit(request, job))
            except RequestError as error:
                if error.code != TOO_LONG:
                    raise
                message = f"{error} ({TOO_LONG})"  # LangChain looks for the code in the message.
                raise RequestError(400, message, TOO_LONG, self._writer_class.input_name) from None
            if streams:
                return _EventStream(self._events(request, outputs, writers), cleanup.pop_all())
            finished = await collect(outputs)
        choices = [writers[row.index].write(row) for row in finished]
        return JSONResponse({**self._envelope, "choices": choices, "usage": self._usage(finished)})

    async def _events(
        self, request: Request, outputs: RowOutputs, writers: Sequence[ChoiceWriter]
    ) -> AsyncIterator[str]:
        for index, writer in enumerate(writers):  # OpenAI's client needs these in order.
            opening = writer.opening(index)
            if opening is not None:
                yield _event({**self._envelope, "choices": [opening]})
        latest: dict[int, RowOutput] = {}
        try:
            async for row in outputs:
                latest[row.index] = row
                choice = writers[row.index].write(row)
                if choice is not None:
                    yield _event({**self._envelope, "choices": [choice]})
            if self._body.stream_options and self._body.stream_options.include_usage:
                usage = self._usage(latest.values())
                yield _event({**self._envelope, "choices": [], "usage": usage})
        except RequestError as error:
            request.state.record.status = error.status
            yield _event(error.body)
        yield "data: [DONE]\n\n"

    def _usage(self, rows: Collection[RowOutput]) -> dict[str, int]:
        """As OpenAI counts: a prompt once, however many samples it has, and every sample."""
        first_samples = [row for row in rows if row.index % self._num_samples == 0]
        prompt_tokens = sum(row.output.num_prompt_tokens for row in first_samples)
        completion_tokens = sum(row.output.num_new_tokens for row in rows)
        # An answer that was chosen, and not generated, counts as the tokens that would spell it.
        chosen = [prediction_text(r.output.prediction) for r in rows if not r.output.num_new_tokens]
        completion_tokens += sum(map(len, self._task.bound_task.renderer.vocabulary.encode(chosen)))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


class _EventStream(StreamingResponse):
    """Holds its rows' place in the queue until it has been sent, however that ends."""

    def __init__(self, events: AsyncIterator[str], cleanup: AsyncExitStack) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._cleanup:
            await self.stream_response(send)


def _event(values: dict[str, Any]) -> str:
    return f"data: {json.dumps(values)}\n\n"
