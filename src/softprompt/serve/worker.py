"""The one thread that runs the model, on whatever rows of whatever tasks are waiting."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from softprompt import engine, inference
from softprompt.inference import Job, Probabilities, ScoringRequest
from softprompt.tasks import TokenIds

log = logging.getLogger("softprompt.serve")


@dataclass(frozen=True)
class StepOutput:
    """Of one row: its probabilities, its tokens so far, or that it failed."""

    probs: Probabilities | None = None
    tokens: TokenIds = ()
    done: bool = True
    failed: bool = False


@dataclass(eq=False)
class QueuedRequest:
    job: Job
    tell: Callable[[StepOutput], None]
    streams: bool = False
    cancelled: bool = False


class Worker:
    """Takes turns at one pass of classifying and a few steps of decoding, so neither starves."""

    def __init__(self, backbone: engine.ModelRunner, decode: engine.Decode) -> None:
        self._backbone, self._decode = backbone, decode
        self._inbox: queue.SimpleQueue[Sequence[QueuedRequest]] = queue.SimpleQueue()
        self._questions: deque[tuple[QueuedRequest, ScoringRequest]] = deque()
        self._decoding = engine.Scheduler(backbone, decode)
        self._running: dict[QueuedRequest, engine.SequenceGroup] = {}
        self._closing = False
        self.thread = threading.Thread(target=self._run, name="softprompt", daemon=True)

    def submit(self, tickets: Sequence[QueuedRequest]) -> None:
        self._inbox.put(tickets)

    def close(self) -> None:
        self._closing = True
        self.submit([])
        self.thread.join()

    @torch.no_grad()
    def _run(self) -> None:
        while not self._closing:
            self._collect(wait=not (self._questions or self._decoding.busy))
            began = time.monotonic()
            self._classify(self._next_pass())
            until = began + 1.5 * (time.monotonic() - began)
            while self._decoding.busy:
                self._step()
                if time.monotonic() >= until:
                    break

    def _collect(self, wait: bool) -> None:
        while wait or not self._inbox.empty():
            wait = False
            for ticket in self._inbox.get():
                if isinstance(ticket.job, ScoringRequest):
                    self._questions.append((ticket, ticket.job))
                else:
                    [self._running[ticket]] = self._decoding.add([ticket.job])

    def _next_pass(self) -> list[tuple[QueuedRequest, ScoringRequest]]:
        # Half a pass runs as fast per row, and lets its clients ask again while the next runs.
        batch, room = [], self._backbone.max_batch_tokens // 2
        while self._questions and room > 0:
            ticket, question = self._questions.popleft()
            if not ticket.cancelled:
                batch.append((ticket, question))
                room -= self._backbone.num_tokens(question.row.example) * question.readings
        return batch

    def _classify(self, batch: list[tuple[QueuedRequest, ScoringRequest]]) -> None:
        try:
            results = inference.probabilities(self._backbone, [question for _, question in batch])
        except Exception:
            if len(batch) == 1:
                _fail(batch[0][0])
            else:  # Alone, the row that is at fault harms no other.
                for entry in batch:
                    self._classify([entry])
            return
        for (ticket, _), probs in zip(batch, results, strict=True):
            ticket.tell(StepOutput(probs))

    def _step(self) -> None:
        for ticket in [ticket for ticket in self._running if ticket.cancelled]:
            self._running.pop(ticket).cancel()
        try:
            self._decoding.step()
        except Exception:
            self._finish_apart()
        for ticket, search in list(self._running.items()):
            if search.answer is not None:
                del self._running[ticket]
                ticket.tell(StepOutput(tokens=search.answer))
            elif ticket.streams and len(search.beams) == 1 and search.beams[0]:
                ticket.tell(StepOutput(tokens=search.beams[0], done=False))

    def _finish_apart(self) -> None:
        """Each request has its own seed, so alone it writes again what it has already sent."""
        running, self._running = self._running, {}
        self._decoding = engine.Scheduler(self._backbone, self._decode)
        for ticket, search in running.items():
            try:
                [tokens] = engine.generate(self._backbone, [search.request], self._decode)
            except Exception:
                _fail(ticket)
            else:
                ticket.tell(StepOutput(tokens=tokens))


def _fail(ticket: QueuedRequest) -> None:
    log.exception("The model failed on a row.")
    ticket.tell(StepOutput(failed=True))
