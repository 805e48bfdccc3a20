"""Prometheus's metrics, and a log line for each request. Neither holds any of a client's text."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from softprompt.serve.registry import ServedTask

log = logging.getLogger("softprompt.serve.requests")

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_BATCH_BUCKETS = tuple(2**power for power in range(11))
# FastAPI names no route for its documentation, nor for a request that is refused before routing.
_FIXED_PATHS = (
    "/predict",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/models",
    "/health",
    "/metrics",
    "/docs",
    "/openapi.json",
)


@dataclass
class RequestRecord:
    """What is noted of a request as it is handled. A handler finds it as `request.state.record`.

    Attributes:
        status: The response's status or, if a stream fails after it has begun, that error's.
    """

    tasks: Sequence[ServedTask] = ()
    rows: int = 0
    status: int = 500


class Metrics:
    """One server's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "softprompt_requests",
            "Requests that have ended.",
            ["endpoint", "task", "status"],
            registry=self.registry,
        )
        self.errors = Counter(
            "softprompt_errors",
            "Requests that were refused or that failed.",
            ["task", "status"],
            registry=self.registry,
        )
        self.latency = Histogram(
            "softprompt_request_duration_seconds",
            "The time from a request's arrival to the end of its response.",
            ["endpoint", "task"],
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.batch_size = Histogram(
            "softprompt_batch_size",
            "The inputs in one pass of the model.",
            ["kind"],
            buckets=_BATCH_BUCKETS,
            registry=self.registry,
        )
        self.pending_rows = Gauge(
            "softprompt_pending_rows", "Rows that are waiting or running.", registry=self.registry
        )
        self.skipped_files = Gauge(
            "softprompt_skipped_files", "Prompt files that can't be used.", registry=self.registry
        )

    def observe_batch(self, kind: str, size: int) -> None:
        self.batch_size.labels(kind).observe(size)

    def observe_request(self, endpoint: str, record: RequestRecord, seconds: float) -> None:
        """A request for several tasks counts under each, and one for none under the name ""."""
        for name in [task.name for task in record.tasks] or [""]:
            self.requests.labels(endpoint, name, record.status).inc()
            self.latency.labels(endpoint, name).observe(seconds)
            if record.status >= 400:
                self.errors.labels(name, record.status).inc()


class MonitoringMiddleware:
    """Times each request to the end of its response, and then counts it and logs it."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app = app
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        began = time.perf_counter()
        record = RequestRecord()
        scope.setdefault("state", {})["record"] = record

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            self._report(scope, record, time.perf_counter() - began)

    def _report(self, scope: Scope, record: RequestRecord, seconds: float) -> None:
        # The path and the method are the client's text, so only known ones are shown.
        if scope["path"] in _FIXED_PATHS:
            endpoint = scope["path"]
        else:
            endpoint = getattr(scope.get("route"), "path", "-")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        self.metrics.observe_request(endpoint, record, seconds)
        tasks = ",".join(f"{task.name}@{task.version}" for task in record.tasks) or "-"
        log.info(
            "%s %s status=%d ms=%.0f rows=%d task=%s",
            *(method, endpoint, record.status, seconds * 1000, record.rows, tasks),
        )
