"""The web application."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict
from starlette.exceptions import HTTPException

from softprompt.errors import SoftpromptError, short_repr
from softprompt.model import PromptModel
from softprompt.serve import completions
from softprompt.serve.access import AccessMiddleware
from softprompt.serve.async_engine import AsyncEngine, collect
from softprompt.serve.limits import Limits, RequestError

_EXPECTED_TYPES = {
    "task": "a name or a list of names",
    "rows": "a list of strings or of objects",
    "prompt": "a string, an object of fields, or a list of either",
    "stop": "a string or a list of strings",
}


class PredictRequest(BaseModel):
    """The body of `POST /predict`."""

    model_config = ConfigDict(extra="forbid")

    task: str | list[str]
    rows: list[str | dict[str, Any]]
    options: dict[str, Any] = {}


def create_app(
    model: PromptModel, api_key: str | None = None, limits: Limits | None = None, skipped: int = 0
) -> FastAPI:
    """Return an ASGI application that serves a model's tasks.

    Args:
        model: Tasks that are added to it later are served too.
        api_key: What clients must send as `Authorization: Bearer KEY`. With none, only programs
            on this machine are answered.
        limits: The most that a request may ask for.
        skipped: The number of files that couldn't be loaded, which `/health` reports.
    """
    async_engine = AsyncEngine(model, limits or Limits())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async_engine.worker.thread.start()
        yield
        await run_in_threadpool(async_engine.worker.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(AccessMiddleware, api_key=api_key, body_bytes=async_engine.limits.body_bytes)
    app.include_router(completions.router(async_engine))
    for kind in (RequestError, SoftpromptError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)

    @app.get("/health")
    async def health() -> Response:
        alive = async_engine.worker.thread.is_alive()
        counts = {
            "tasks": len(model.tasks),
            "skipped_files": skipped,
            "pending_rows": async_engine.pending_rows,
        }
        return JSONResponse({"status": "ok" if alive else "down", **counts}, 200 if alive else 503)

    @app.post("/predict")
    async def predict(body: PredictRequest, request: Request) -> Response:
        tasks = [body.task] * len(body.rows) if isinstance(body.task, str) else body.task
        if len(tasks) != len(body.rows):
            raise RequestError(
                400, f"Expected one task per row, but found {len(tasks)} for {len(body.rows)} rows."
            )
        async with async_engine.submit(request, body.rows, tasks, body.options) as outputs:
            results = [output.to_dict() for output in await collect(outputs)]
        return JSONResponse({"results": results})

    return app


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
                " The endpoints are POST /predict, POST /v1/completions, GET /v1/models and "
                "GET /health."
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
    if field in completions.UNSUPPORTED:
        return f"{field!r} is not supported. Leave it out."
    if error["type"] != "missing" and field in _EXPECTED_TYPES:
        found = short_repr(error["input"])
        return f"Expected {field!r} to be {_EXPECTED_TYPES[field]}, but found {found}."
    return f"{field!r}: {error['msg']}."
