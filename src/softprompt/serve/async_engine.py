"""Between a request and the worker: check and queue its rows, and pass on their progress."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request

from softprompt import inference
from softprompt.bound_task import BoundTask
from softprompt.errors import format_list, short_repr
from softprompt.inference import RequestOutput, StepOutput, Submission
from softprompt.inference.logprobs import TokenLogprobs
from softprompt.serve.limits import TOO_LONG, Limits, RequestError
from softprompt.serve.openmp import release_thread_pool
from softprompt.serve.registry import ServedTask, TaskRegistry
from softprompt.serve.worker import Worker
from softprompt.tasks import GenerationOptions, TruncationStats
from softprompt.tasks.rows import Row

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 64
MAX_UNSENT_STEPS = 32
"""For a client that reads more slowly than this, the pieces of a stream are merged."""


@dataclass(frozen=True)
class Job:
    """What one request asks for.

    Attributes:
        tasks: `[times that the rows are asked][rows]`. Outputs are numbered in this order.
        options: Options for generating, which override the tasks' own.
        streams: Whether to report generated text as it grows.
        top_logprobs: As in `Submission`.
    """

    rows: Sequence[Row]
    tasks: Sequence[Sequence[ServedTask]]
    options: Mapping[str, Any]
    streams: bool = False
    top_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class RowOutput:
    """A row's answer or, in a stream, its answer so far."""

    index: int
    output: RequestOutput
    logprobs: Sequence[TokenLogprobs]


RowOutputs = AsyncIterator[RowOutput]


class AsyncEngine:
    """Apart from `_prepare`, this runs on the event loop, and so needs no lock."""

    def __init__(self, registry: TaskRegistry, worker: Worker, limits: Limits) -> None:
        self.registry = registry
        self.worker = worker
        self.limits = limits
        self.pending_rows = 0
        # Few, since each thread that tokenises fills caches of its own.
        self._tokenizing_pool = ThreadPoolExecutor(2)

    def all_tasks(self) -> list[ServedTask]:
        """Every task that is served now."""
        found = map(self.registry.find, self.registry.names())
        return [task for task in found if task is not None]

    def find_task(self, name: str) -> ServedTask:
        """The task called `name`, or a 404."""
        task = self.registry.find(name)
        if task is None:
            names = format_list(self.registry.names())
            message = f"No task is named {short_repr(name)}. Choose from {names}."
            raise RequestError(404, message, "model_not_found")
        return task

    def find_tasks(self, request: Request, names: Sequence[str] | None) -> list[ServedTask]:
        """Each named task once, or every task. These versions answer the whole request."""
        if names is None:
            tasks = self.all_tasks()
        else:
            tasks = [self.find_task(name) for name in dict.fromkeys(names)]
        request.state.record.tasks = tasks
        return tasks

    def check_size(self, num_rows: int, num_tasks: int = 1) -> None:
        """Refuse a request that has too many rows, for the number of tasks asked of each."""
        max_rows = min(self.limits.rows, self.limits.queue // max(num_tasks, 1))
        if num_rows > max_rows:
            limit = f"{max_rows} for {num_tasks} tasks" if num_tasks > 1 else max_rows
            raise RequestError(
                413, f"The request has {num_rows:,} rows, and the limit is {limit}. Split it."
            )

    @asynccontextmanager
    async def submit(self, request: Request, job: Job) -> AsyncIterator[RowOutputs]:
        """Run a job that `check_size` has passed. Leaving the block frees the rows that remain."""
        num_rows = len(job.rows) * len(job.tasks)
        request.state.record.rows = len(job.rows)
        if self.pending_rows + num_rows > self.limits.queue:
            raise RequestError(
                429, f"The queue is full, at {self.limits.queue:,} rows. Try again soon."
            )
        loop = asyncio.get_running_loop()
        # The results of each step, or None once the client has gone.
        inbox: asyncio.Queue[list[StepOutput] | None] = asyncio.Queue()

        def deliver(results: list[StepOutput]) -> None:
            if inbox.qsize() >= MAX_UNSENT_STEPS:  # A later output holds the earlier text too.
                results = [result for result in results if not _is_partial(result)]
            if results:
                inbox.put_nowait(results)

        def deliver_from_worker(results: list[StepOutput]) -> None:
            with suppress(RuntimeError):  # A forced shutdown has closed the loop.
                loop.call_soon_threadsafe(deliver, results)

        async def watch_for_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            submission.cancelled = True
            inbox.put_nowait(None)

        submission = Submission([], job.streams, job.top_logprobs)
        watcher = asyncio.create_task(watch_for_disconnect())
        self.pending_rows += num_rows
        try:
            submission.requests = await loop.run_in_executor(
                self._tokenizing_pool, self._prepare, job
            )
            self.worker.submit(submission, deliver_from_worker)
            yield _outputs(inbox, job)
        finally:
            self.pending_rows -= num_rows
            submission.cancelled = True
            watcher.cancel()

    def _prepare(self, job: Job) -> list[inference.Request]:
        options = job.options
        self._check_options(GenerationOptions.parse(options), options.get("max_new_tokens") or 0)
        render = partial(self._task_requests, options=options)
        requests = []
        for tasks in job.tasks:
            bound_tasks = [task.bound_task for task in tasks]
            requests += inference.map_by_task(job.rows, bound_tasks, render)
        release_thread_pool()  # Rendering may have run a prompt's encoder, or an embedder.
        # A prompt file has options of its own.
        in_use = {r.generation.options for r in requests if isinstance(r, inference.TextRequest)}
        for task_options in in_use:
            self._check_options(task_options, task_options.max_new_tokens)
            if job.top_logprobs is not None and task_options.num_beams > 1:
                raise RequestError(
                    400, "This task's beam search gives no logprobs. Leave them out."
                )
        return requests

    def _task_requests(
        self,
        bound_task: BoundTask,
        rows: list[Row],
        locations: list[str],
        options: Mapping[str, Any],
    ) -> Sequence[inference.Request]:
        """Render one task's rows. They may be cut only if that task asks for it."""
        if bound_task.task.answers.generates and options.get("max_new_tokens") is None:
            default = bound_task.renderer.generation(options).max_new_tokens
            options = {**options, "max_new_tokens": min(default, self.limits.new_tokens)}
        stats = TruncationStats()
        requests = inference.task_requests(bound_task, rows, locations, stats, options)
        num_cut = max(stats.cut, stats.lost_turns)
        if num_cut and bound_task.task.long_texts != "keep_end":
            message = (
                f"{num_cut} of {len(rows)} rows don't fit in the maximum context length of "
                f"{bound_task.renderer.limit:,} tokens, with the template and the answer. "
                "Shorten the input, or ask for fewer new tokens."
            )
            raise RequestError(413, message, TOO_LONG)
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


def _is_partial(step: StepOutput) -> bool:
    return isinstance(step.result, RequestOutput) and step.result.finish_reason is None


async def _outputs(inbox: asyncio.Queue[list[StepOutput] | None], job: Job) -> RowOutputs:
    unfinished = len(job.rows) * len(job.tasks)
    while unfinished:
        steps = await inbox.get()
        if steps is None:
            raise RequestError(499, "The client has gone.")
        for step in steps:
            if isinstance(step.result, Exception):
                number = step.index % len(job.rows) + 1
                raise RequestError(500, f"The model failed on row {number}. The log has the cause.")
            if step.result.finish_reason is not None:
                unfinished -= 1
            yield RowOutput(step.index, step.result, step.logprobs)


async def collect(outputs: RowOutputs) -> list[RowOutput]:
    """Wait for every row, and return their final outputs in order."""
    latest = {row.index: row async for row in outputs}
    return [latest[index] for index in range(len(latest))]
