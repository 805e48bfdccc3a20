"""The one thread that runs the model, on whatever rows of whatever tasks are waiting."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from softprompt import engine
from softprompt.inference import OnBatch, Scheduler, StepOutput, Submission

log = logging.getLogger("softprompt.serve")

Callback = Callable[[list[StepOutput]], None]

GENERATION_SHARE = 0.5
"""After a pass of scoring, generation goes on for this share of the time that the pass took."""


class Worker:
    """Takes turns at one pass of scoring and a few steps of generation, so neither starves."""

    def __init__(self, runner: engine.ModelRunner, on_batch: OnBatch) -> None:
        self._scheduler = Scheduler(runner, online=True, on_batch=on_batch)
        self._inbox: queue.SimpleQueue[tuple[Submission, Callback] | None] = queue.SimpleQueue()
        self._callbacks: WeakKeyDictionary[Submission, Callback] = WeakKeyDictionary()
        self.thread = threading.Thread(target=self._run, name="softprompt", daemon=True)

    def submit(self, submission: Submission, callback: Callback) -> None:
        """Queue rows from any thread. The worker's thread calls `callback` as they progress."""
        self._inbox.put((submission, callback))

    def close(self) -> None:
        """Stop after the current step."""
        self._inbox.put(None)
        self.thread.join()

    def _run(self) -> None:
        while self._take_submissions():
            began = time.monotonic()
            self._report(self._scheduler.scoring_step())
            scored = time.monotonic()
            deadline = scored + GENERATION_SHARE * (scored - began)
            while self._scheduler.generating:
                self._report(self._scheduler.generation_step())
                if time.monotonic() >= deadline or not self._scheduler.generating:
                    break
                # Rows that have come meanwhile can join now, and so share more of the steps.
                if not self._take_submissions():
                    return

    def _take_submissions(self) -> bool:
        """Take all that have come, or wait for one if there is no work. False means to stop."""
        while not (self._scheduler.busy and self._inbox.empty()):
            entry = self._inbox.get()
            if entry is None:
                return False
            submission, callback = entry
            self._callbacks[submission] = callback
            self._scheduler.add(submission)
        return True

    def _report(self, outputs: Sequence[StepOutput]) -> None:
        results: dict[Submission, list[StepOutput]] = {}
        for output in outputs:
            if isinstance(output.result, Exception):
                log.error("The model failed on a row.", exc_info=output.result)
            results.setdefault(output.submission, []).append(output)
        for submission, row_results in results.items():
            self._callbacks[submission](row_results)
