"""The web application."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException

from softprompt import __version__
from softprompt.errors import SoftpromptError, short_repr
from softprompt.model import PromptModel
from softprompt.serve import completions, schemas
from softprompt.serve.access import AccessMiddleware
from softprompt.serve.async_engine import AsyncEngine, Job, collect
from softprompt.serve.folder import PromptFolder
from softprompt.serve.limits import Limits, RequestError
from softprompt.serve.monitoring import Metrics, MonitoringMiddleware
from softprompt.serve.openmp import release_thread_pool
from softprompt.serve.registry import ModelRegistry, TaskRegistry
from softprompt.serve.worker import Worker

_EXPECTED_TYPES = {
    "task": "a name or a list of names",
    "tasks": "a list of names",
    "rows": "a list of strings or of objects",
    "prompt": "a string, an object of fields, or a list of either",
    "messages": "a list of objects, each with a 'role' and its 'content'",
    "stop": "a string or a list of strings",
}


def create_app(
    model: PromptModel,
    api_key: str | None = None,
    limits: Limits | None = None,
    skipped: int = 0,
    *,
    folder: PromptFolder | None = None,
) -> FastAPI:
    """Return an ASGI application that serves a model's tasks.

    Args:
        model: Tasks that are added to it, replaced or removed later take effect at once.
        api_key: What clients must send as `Authorization: Bearer KEY`. With none, only programs
            on this machine are answered.
        limits: The most that a request may ask for.
        skipped: The number of files that you couldn't load, for `/health` to report.
        folder: Prompt files to serve in place of the model's tasks. The application follows their
            changes while it runs.
    """
    release_thread_pool()  # This thread has probably loaded the model.
    limits = limits or Limits()
    registry: TaskRegistry = folder or ModelRegistry(model, skipped)
    metrics = Metrics()
    worker = Worker(model.runner, metrics.observe_batch)
    async_engine = AsyncEngine(registry, worker, limits)
    metrics.pending_rows.set_function(lambda: async_engine.pending_rows)
    metrics.skipped_files.set_function(lambda: registry.num_skipped)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker.thread.start()
        with registry.watching():
            yield
        await run_in_threadpool(worker.close)

    app = FastAPI(
        title="softprompt",
        version=__version__,
        lifespan=lifespan,
        redoc_url=None,
        responses={"4XX": {"model": schemas.ErrorResponse}},
    )
    app.add_middleware(AccessMiddleware, api_key=api_key, body_bytes=limits.body_bytes)
    app.add_middleware(MonitoringMiddleware, metrics=metrics)  # Outermost, to see refusals too.
    for kind in (RequestError, SoftpromptError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)

    @app.post("/predict", response_model=schemas.PredictResponse)
    async def predict(body: schemas.PredictRequest, request: Request) -> Response:
        """Answer rows with one task, with a task for each, or with several tasks for all."""
        return JSONResponse(await _predict(async_engine, body, request))

    app.include_router(completions.router(async_engine))

    @app.get("/health")
    async def health(response: Response) -> schemas.Health:
        """Say whether the model is running. Only this needs no key."""
        alive = worker.thread.is_alive()
        response.status_code = 200 if alive else 503
        return schemas.Health(
            status="ok" if alive else "down",
            tasks=len(registry.names()),
            skipped_files=registry.num_skipped,
            pending_rows=async_engine.pending_rows,
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics() -> Response:
        """Give the server's metrics in Prometheus's format."""
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


async def _predict(
    async_engine: AsyncEngine, body: schemas.PredictRequest, request: Request
) -> dict[str, Any]:
    rows = body.rows
    if body.task is None:
        tasks = async_engine.find_tasks(request, body.tasks)
        async_engine.check_size(len(rows), len(tasks))
        row_tasks = [[task] * len(rows) for task in tasks]
    elif body.tasks is None:
        names = [body.task] * len(rows) if isinstance(body.task, str) else body.task
        if len(names) != len(rows):
            raise RequestError(
                400,
                f"Expected one task per row, but found {len(names)} for {len(rows)} rows. "
                "To ask several tasks of every row, name them in 'tasks'.",
            )
        tasks = async_engine.find_tasks(request, names)
        async_engine.check_size(len(rows))
        by_name = {task.name: task for task in tasks}
        row_tasks = [[by_name[name] for name in names]]
    else:
        raise RequestError(400, "Give 'task' or 'tasks', but not both.")

    async with async_engine.submit(request, Job(rows, row_tasks, body.options)) as outputs:
        results = [row.output.to_dict() for row in await collect(outputs)]
    versions = {task.name: task.version for task in tasks}
    if body.task is None:
        per_row = [results[index :: len(rows)] for index in range(len(rows))]
        results = [dict(zip(versions, row_results, strict=True)) for row_results in per_row]
    return {"results": results, "versions": versions}


async def _error_response(request: Request, error: Exception) -> Response:
    """Give every refusal the form that OpenAI's clients read."""
    if isinstance(error, RequestError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return RequestError(400, _validation_message(error.errors()[-1])).response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}."
        if error.status_code in (404, 405):
            message += (
                " The endpoints are POST /predict, /v1/chat/completions and /v1/completions, and "
                "GET /v1/models, /health, /metrics and /docs."
            )
        return RequestError(error.status_code, message).response()
    return RequestError(400, str(error)).response()


def _validation_message(error: Mapping[str, Any]) -> str:
    if error["type"] == "json_invalid" or len(error["loc"]) < 2:
        return "Expected a JSON object, sent with `Content-Type: application/json`."
    field = error["loc"][1]
    if error["type"] == "extra_forbidden":
        return (
            f"{short_repr(field)} is not supported. "
            "/predict takes decoding options under 'options'."
        )
    if field in schemas.UNSUPPORTED:
        return f"{field!r} is not supported. Leave it out."
    is_absent = error["type"] == "missing" and len(error["loc"]) == 2
    if field in _EXPECTED_TYPES and not is_absent:
        found = short_repr(error["input"])
        return f"Expected {field!r} to be {_EXPECTED_TYPES[field]}, but found {found}."
    return f"{field!r}: {error['msg']}."
