"""Tell the user how a run is going: the history, the progress bar and accelerate's trackers."""

import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from tqdm.auto import tqdm

from softprompt.errors import SoftpromptError, short_repr
from softprompt.training.distributed import Processes, run_on_main
from softprompt.training.history import History, Record
from softprompt.training.task_state import TaskState

type Trackers = str | GeneralTracker | Sequence[str | GeneralTracker]
_ACCELERATE_LOCK = threading.Lock()  # Making an `Accelerator` fills in global state, bit by bit.


class Logger:
    """Keeps a run's `history`. If `verbose`, it also writes to standard error."""

    def __init__(self, history: History, verbose: bool, accelerator: Accelerator | None) -> None:
        self.history = history
        self._verbose = verbose
        self._accelerator = accelerator
        seconds_before_resuming = history.steps[-1]["seconds"] if history.steps else 0.0
        self._start_time = time.monotonic() - seconds_before_resuming

    @contextmanager
    def progress_bar(self, states: list[TaskState]) -> Iterator[None]:
        self._bar = tqdm(
            total=max(state.steps for state in states),
            initial=max(state.progress.step for state in states),
            unit="step",
            disable=not self._verbose,
            mininterval=0.1 if sys.stderr.isatty() else 5.0,  # A log file keeps every redraw.
        )
        with self._bar:
            yield

    def log_step(self, states: list[TaskState], losses: list[float], seconds: float) -> None:
        for state, loss in zip(states, losses, strict=True):
            self.history.steps.append(self._record(state, "train", {"loss": loss}))
        rows_per_second = sum(state.batch_size for state in states) / seconds
        postfix = f"loss {statistics.fmean(losses):.3f}, {rows_per_second:.1f} rows/s"
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update()

    def log_validation(self, state: TaskState, metrics: dict[str, float], is_best: bool) -> None:
        record = self._record(state, "validation", metrics)
        self.history.validations.append(record)
        if is_best:
            self.history.best[state.name] = record
        shown = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        suffix = " (best)" if is_best else ""
        self.say(f"{state.name}, step {state.progress.step}: validation {shown}{suffix}")

    def say(self, message: str) -> None:
        if self._verbose:
            tqdm.write(message, file=sys.stderr)

    def _record(self, state: TaskState, split: str, metrics: dict[str, float]) -> Record:
        step = state.progress.step
        if self._accelerator is not None:
            values = {f"{state.name}/{split}/{name}": value for name, value in metrics.items()}
            self._accelerator.log(values, step=step)
        seconds = time.monotonic() - self._start_time
        return {"task": state.name, "step": step, "seconds": seconds, **metrics}


@contextmanager
def tracking(
    processes: Processes, accelerator: Accelerator | None, log_with: Trackers | None, log_dir: str
) -> Iterator[Accelerator | None]:
    """Run the trackers that `log_with` names, and yield the accelerator that logs to them."""
    if not log_with:
        yield accelerator  # The user's own may have trackers, which are theirs to finish.
        return
    if accelerator is None:
        # Each run gets a folder, or TensorBoard would draw them all as one curve.
        folder = Path(log_dir) / datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")[:-3]
        try:
            with _ACCELERATE_LOCK:
                accelerator = Accelerator(log_with=log_with, project_dir=str(folder))
        except ValueError as error:
            raise SoftpromptError(f"Can't set up accelerate: {error}") from error
    run_on_main(processes, lambda: _start_trackers(accelerator, log_with))
    try:
        yield accelerator
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def _start_trackers(accelerator: Accelerator, log_with: Trackers) -> None:
    try:
        accelerator.init_trackers("softprompt")
    except OSError as error:
        raise SoftpromptError(f"Can't write the logs: {error}. Choose another log_dir.") from error
    if not accelerator.trackers:
        raise SoftpromptError(f"The tracker {short_repr(log_with)} is not installed. Install it.")
