"""Between a request and the worker: check and queue its rows, and pass on their progress."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import Request

from softprompt import inference
from softprompt.bound_task import BoundTask
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.inference import RequestOutput, Submission
from softprompt.model import PromptModel
from softprompt.serve.limits import Limits, RequestError
from softprompt.serve.worker import RowResult, Worker
from softprompt.tasks import GenerationOptions, TruncationStats
from softprompt.tasks.rows import Row

RowOutputs = AsyncIterator[tuple[int, RequestOutput]]
"""Outputs as they come, each with the index of its row."""

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 64
MAX_UNSENT_STEPS = 32
"""For a client that reads more slowly than this, the pieces of a stream are merged."""


class AsyncEngine:
    """Apart from `_prepare`, this runs on the event loop, and so needs no lock."""

    def __init__(self, model: PromptModel, limits: Limits) -> None:
        self.model = model
        self.limits = limits
        self.pending_rows = 0
        self.worker = Worker(model.runner)
        # Few, since each thread that tokenises fills caches of its own.
        self._tokenizing_pool = ThreadPoolExecutor(2)

    def find_task(self, name: str) -> BoundTask:
        """The task called `name`, or a 404."""
        try:
            return self.model.bound_task(name)
        except SoftpromptError:
            names = format_list(self.model.tasks)
            message = f"No task is named {short_repr(name)}. Choose from {names}."
            raise RequestError(404, message) from None

    def check_size(self, num_rows: int) -> None:
        """Refuse a request that has too many rows."""
        max_rows = min(self.limits.rows, self.limits.queue)
        if num_rows > max_rows:
            raise RequestError(
                413, f"The request has {num_rows:,} rows, and the limit is {max_rows}. Split it."
            )

    @asynccontextmanager
    async def submit(
        self,
        request: Request,
        rows: Sequence[Row],
        task_names: Sequence[str],
        options: Mapping[str, Any],
        streams: bool = False,
    ) -> AsyncIterator[RowOutputs]:
        """Run the rows, and give their outputs. Leaving the block frees the rows that remain."""
        self.check_size(len(rows))
        bound_tasks = [self.find_task(name) for name in task_names]
        if self.pending_rows + len(rows) > self.limits.queue:
            raise RequestError(
                429, f"The queue is full, at {self.limits.queue:,} rows. Try again soon."
            )
        loop = asyncio.get_running_loop()
        # The results of each step, or None once the client has gone.
        inbox: asyncio.Queue[list[RowResult] | None] = asyncio.Queue()

        def deliver(results: list[RowResult]) -> None:
            if inbox.qsize() >= MAX_UNSENT_STEPS:  # A later output holds the earlier text too.
                results = [result for result in results if not _is_partial(result)]
            if results:
                inbox.put_nowait(results)

        def deliver_from_worker(results: list[RowResult]) -> None:
            with suppress(RuntimeError):  # A forced shutdown has closed the loop.
                loop.call_soon_threadsafe(deliver, results)

        async def watch_for_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            submission.cancelled = True
            inbox.put_nowait(None)

        submission = Submission([], streams)
        watcher = asyncio.create_task(watch_for_disconnect())
        self.pending_rows += len(rows)
        try:
            submission.requests = await loop.run_in_executor(
                self._tokenizing_pool, self._prepare, rows, bound_tasks, options
            )
            self.worker.submit(submission, deliver_from_worker)
            yield _outputs(inbox, len(rows))
        finally:
            self.pending_rows -= len(rows)
            submission.cancelled = True
            watcher.cancel()

    def _prepare(
        self, rows: Sequence[Row], bound_tasks: Sequence[BoundTask], options: Mapping[str, Any]
    ) -> list[inference.Request]:
        self._check_options(GenerationOptions.parse(options), options.get("max_new_tokens") or 0)
        stats = TruncationStats()
        requests = inference.prediction_requests(
            rows, bound_tasks, stats, options, max_default_tokens=self.limits.new_tokens
        )
        if stats.cut:
            limit = min(bound_task.renderer.limit for bound_task in bound_tasks)
            raise RequestError(
                413,
                f"{stats.cut} of {len(rows)} rows don't fit in {limit:,} tokens, with the template "
                "and the answer. Shorten the text, or ask for fewer new tokens.",
            )
        # A prompt file has options of its own.
        in_use = {r.generation.options for r in requests if isinstance(r, inference.TextRequest)}
        for task_options in in_use:
            self._check_options(task_options, task_options.max_new_tokens)
        return requests

    def _check_options(self, options: GenerationOptions, new_tokens: int) -> None:
        stops = options.stop_strings
        for what, found, limit in (
            ("new tokens", max(new_tokens, options.min_new_tokens), self.limits.new_tokens),
            ("beams", options.num_beams, self.limits.beams),
            ("stop strings", len(stops), MAX_STOP_STRINGS),
            ("characters in a stop string", max(map(len, stops), default=0), MAX_STOP_LENGTH),
        ):
            if found > limit:
                raise RequestError(
                    413, f"The limit is {limit} {what}, but {found:,} are asked for."
                )


def _is_partial(result: RowResult) -> bool:
    _, output = result
    return isinstance(output, RequestOutput) and output.finish_reason is None


async def _outputs(inbox: asyncio.Queue[list[RowResult] | None], num_rows: int) -> RowOutputs:
    unfinished = num_rows
    while unfinished:
        results = await inbox.get()
        if results is None:
            raise RequestError(499, "The client has gone.")
        for index, output in results:
            if isinstance(output, Exception):
                message = f"The model failed on row {index + 1}. The log has the cause."
                raise RequestError(500, message)
            if output.finish_reason is not None:
                unfinished -= 1
            yield index, output


async def collect(outputs: RowOutputs) -> list[RequestOutput]:
    """Wait for every row, and return their final outputs in the rows' order."""
    latest = {index: output async for index, output in outputs}
    return [latest[index] for index in range(len(latest))]
