"""The web application."""

from collections.abc import AsyncIterator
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
from softprompt.serve.async_engine import AsyncEngine
from softprompt.serve.limits import Limits, RequestError

_EXPECTED = {
    "task": "a name or a list of names",
    "rows": "a list of strings or of objects",
    "prompt": "a string, an object of fields, or a list of either",
    "stop": "a string or a list of strings",
}


class Prediction(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: str | list[str]
    rows: list[str | dict[str, Any]]
    options: dict[str, Any] = {}


def create_app(
    model: PromptModel, api_key: str | None = None, limits: Limits | None = None, skipped: int = 0
) -> FastAPI:
    """An ASGI application for the model's tasks. `skipped` counts files that couldn't be loaded."""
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
        app.add_exception_handler(kind, _explain)

    @app.get("/health")
    async def health() -> Response:
        alive = async_engine.worker.thread.is_alive()
        counts = {
            "tasks": len(model.tasks),
            "skipped_files": skipped,
            "pending_rows": async_engine.pending,
        }
        return JSONResponse({"status": "ok" if alive else "down", **counts}, 200 if alive else 503)

    @app.post("/predict")
    async def predict(body: Prediction, request: Request) -> Response:
        tasks = [body.task] * len(body.rows) if isinstance(body.task, str) else body.task
        if len(tasks) != len(body.rows):
            raise RequestError(
                400, f"Expected one task per row, but found {len(tasks)} for {len(body.rows)} rows."
            )
        results: list[dict[str, Any]] = [{} for _ in tasks]
        async with async_engine.running(request, body.rows, tasks, body.options) as updates:
            async for update in updates:
                results[update.index]["prediction"] = update.prediction
                if update.probs is not None:
                    results[update.index]["probabilities"] = update.probs
        return JSONResponse({"results": results})

    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = RequestError(400, _fault(error.errors()[-1]))
    elif isinstance(error, HTTPException):
        known = "POST /predict, POST /v1/completions, GET /v1/models and GET /health"
        advice = f" The endpoints are {known}." if error.status_code in (404, 405) else ""
        error = RequestError(error.status_code, f"{error.detail}.{advice}")
    return (error if isinstance(error, RequestError) else RequestError(400, str(error))).response()


def _fault(error: dict[str, Any]) -> str:
    if error["type"] == "json_invalid" or not error["loc"][1:]:
        return "Expected a JSON object, sent with `Content-Type: application/json`."
    field = error["loc"][1]
    if error["type"] == "extra_forbidden":
        return f"{short_repr(field)} is not supported. /predict takes decoding options under 'options'."
    if field in completions.NEUTRAL:
        return f"{field!r} is not supported. Leave it out."
    if error["type"] != "missing" and field in _EXPECTED:
        return (
            f"Expected {field!r} to be {_EXPECTED[field]}, but found {short_repr(error['input'])}."
        )
    return f"{field!r}: {error['msg']}."
