"""Between a request and the worker: check and queue its rows, and pass on their progress."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request

from softprompt import engine, inference
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.inference import Job, Probabilities, ScoringRequest
from softprompt.model import PromptModel
from softprompt.serve.limits import Limits, RequestError
from softprompt.serve.worker import QueuedRequest, StepOutput, Worker
from softprompt.tasks import GenerationOptions, TruncationStats
from softprompt.tasks.rows import Row

MOST_STOPS, LONGEST_STOP = 16, 64


@dataclass(frozen=True)
class Update:
    """A row's answer or, while it is streamed, the part of it that can no longer change."""

    index: int
    prediction: Any
    probs: Probabilities | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    new_tokens: int = 0


class AsyncEngine:
    """Apart from `_prepare`, this runs on the event loop, and so needs no lock."""

    def __init__(self, model: PromptModel, limits: Limits) -> None:
        self.model, self.limits, self.pending = model, limits, 0
        self.worker = Worker(model.runner, model.vocabulary.decode)
        # Few, since each thread that tokenises fills caches of its own.
        self._readers = ThreadPoolExecutor(2)

    def check_task(self, name: str) -> None:
        try:
            self.model.bound_task(name)
        except SoftpromptError:
            raise RequestError(
                404,
                f"No task is named {short_repr(name)}. Choose from {format_list(self.model.tasks)}.",
            ) from None

    def check_size(self, rows: int) -> None:
        if rows > (most := min(self.limits.rows, self.limits.queue)):
            raise RequestError(
                413, f"The request has {rows:,} rows, and the limit is {most}. Split it."
            )

    @asynccontextmanager
    async def running(
        self,
        request: Request,
        rows: Sequence[Row],
        tasks: Sequence[str],
        options: Mapping[str, Any],
        streams: bool = False,
    ) -> AsyncIterator[AsyncIterator[Update]]:
        """The rows' updates, as they come. Leaving the block frees the rows that remain."""
        self.check_size(len(rows))
        for name in tasks:
            self.check_task(name)
        if self.pending + len(rows) > self.limits.queue:
            raise RequestError(
                429, f"The queue is full, at {self.limits.queue:,} rows. Try again soon."
            )
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[tuple[int, StepOutput] | None] = asyncio.Queue()

        def tell(index: int, news: StepOutput) -> None:
            if not tickets[index].cancelled:
                loop.call_soon_threadsafe(inbox.put_nowait, (index, news))

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            inbox.put_nowait(None)

        tickets: list[QueuedRequest] = []
        watcher = asyncio.create_task(watch())
        self.pending += len(rows)
        try:
            jobs = await loop.run_in_executor(self._readers, self._prepare, rows, tasks, options)
            tickets += (QueuedRequest(job, partial(tell, n), streams) for n, job in enumerate(jobs))
            self.worker.submit(tickets)
            yield self._updates(jobs, inbox)
        finally:
            self.pending -= len(rows)
            watcher.cancel()
            for ticket in tickets:
                ticket.cancelled = True

    def _prepare(
        self, rows: Sequence[Row], tasks: Sequence[str], options: Mapping[str, Any]
    ) -> list[Job]:
        self._check_options(GenerationOptions.parse(options), options.get("max_new_tokens") or 0)
        if options.get("max_new_tokens") is None:
            # The limit stands in for a default that is beyond it.
            usual = (
                self.model.bound_task(name).renderer.generation(options) for name in set(tasks)
            )
            if any(own.max_new_tokens > self.limits.new_tokens for own in usual):
                options = {**options, "max_new_tokens": self.limits.new_tokens}
        stats = TruncationStats()
        jobs = inference.prepare(rows, [*map(self.model.bound_task, tasks)], stats, options)
        if stats.cut:
            limit = min(self.model.bound_task(name).renderer.limit for name in tasks)
            raise RequestError(
                413,
                f"{stats.cut} of {len(rows)} rows don't fit in {limit:,} tokens, with the template "
                "and the answer. Shorten the text, or ask for fewer new tokens.",
            )
        for job in jobs:
            if not isinstance(job, ScoringRequest):  # A prompt file has options of its own.
                self._check_options(job.options, job.options.max_new_tokens)
        return jobs

    def _check_options(self, options: GenerationOptions, new_tokens: int) -> None:
        stops = options.stop_strings
        for what, found, most in (
            ("new tokens", max(new_tokens, options.min_new_tokens), self.limits.new_tokens),
            ("beams", options.num_beams, self.limits.beams),
            ("stop strings", len(stops), MOST_STOPS),
            ("characters in a stop string", max(map(len, stops), default=0), LONGEST_STOP),
        ):
            if found > most:
                raise RequestError(413, f"The limit is {most} {what}, but {found:,} are asked for.")

    async def _updates(
        self, jobs: list[Job], inbox: asyncio.Queue[tuple[int, StepOutput] | None]
    ) -> AsyncIterator[Update]:
        left = len(jobs)
        while left:
            if (entry := await inbox.get()) is None:
                raise RequestError(499, "The client has gone.")
            index, news = entry
            if news.failed:
                raise RequestError(
                    500, f"The model failed on row {index + 1}. The log has the cause."
                )
            left -= news.done
            yield self._update(index, jobs[index], news)

    def _update(self, index: int, job: Job, news: StepOutput) -> Update:
        given = len(job.row.example.tokens)
        if isinstance(job, ScoringRequest):
            return Update(index, job.scored.decide(news.probs or {}), news.probs, "stop", given)
        text, closed = inference.written(job, news.tokens, self.model.vocabulary.decode)
        if not news.done:
            return Update(index, _settled(job, text))
        return Update(index, text, None, "stop" if closed else "length", given, len(news.tokens))


def _settled(request: engine.GenerationRequest, text: str) -> str:
    """Hold back half a character, and whatever may turn out to begin a stop string."""
    text = text.rstrip("\ufffd")
    # The text has been stripped, so a stop string may already run on into its lost spaces.
    openings = {
        stop[:length].strip()
        for stop in request.options.stop_strings
        for length in range(1, len(stop) + 1)
    }
    held = max((len(opening) for opening in openings if text.endswith(opening)), default=0)
    return text[: len(text) - held].rstrip()
