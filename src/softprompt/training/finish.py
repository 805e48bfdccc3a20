"""End a run: put each task's best prompt in the model, write the files, and warn."""

import warnings
from collections.abc import Sequence
from functools import partial

from softprompt.errors import SoftpromptWarning, format_list
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import Row
from softprompt.training.distributed import run_on_main
from softprompt.training.history import scores
from softprompt.training.loop import TrainingLoop
from softprompt.training.outputs import Outputs
from softprompt.training.task_state import TaskState
from softprompt.training.validation import validate


def finish(loop: TrainingLoop, outputs: Outputs, seed: int) -> None:
    """End a run that has taken its steps."""
    loop.check_not_replaced()
    for state in loop.states:
        _keep_best(loop, state)
        _record(loop, state, seed)
    _write(loop, outputs)
    for state in loop.states:
        _warn(loop, state)


def recover(loop: TrainingLoop, outputs: Outputs) -> str:
    """Put the last good prompts back after a divergence, and say where they are."""
    history = loop.logger.history
    for state in loop.states:
        state.encoder.load_state_dict(state.best.weights or state.last_finite_weights)
        last_good_step = max(state.progress.step - 1, 0)
        state.round_prompt(history.best.get(state.name, {}).get("step", last_good_step))
    if not outputs.prompts or not history.steps:
        return "The model keeps the last good prompt."
    spare = outputs.last_good()
    _write(loop, spare)
    return f"The last good prompt is in {', '.join(map(str, spare.prompts.values()))}."


def _keep_best(loop: TrainingLoop, state: TaskState) -> None:
    best = loop.logger.history.best.get(state.name)
    if best is None or state.validation is None:
        state.round_prompt(state.progress.step)
        return
    state.encoder.load_state_dict(state.best.weights)
    state.round_prompt(best["step"])
    if best["step"] == 0:
        loop.logger.say(f"{state.name}: no step validated better than the start, which is kept.")
    if state.calibrates and not state.keeps_start(best["step"]):
        with loop.autocast():
            state.bound_task.temperature = state.validation.fit_temperature(loop.processes)
    loop.logger.say(f"{state.name}: {loop.logger.history.summary(state.name)}")


def _record(loop: TrainingLoop, state: TaskState, seed: int) -> None:
    """Note how the prompt was made, for its file."""
    best = loop.logger.history.best.get(state.name, {})
    facts = {
        "steps": best.get("step", state.progress.step),
        "batch_size": state.batch_size,
        "learning_rate": state.learning_rate,
        "seed": seed,
    }
    if state.sampler.size is not None:
        facts["training_rows"] = state.sampler.size
    if state.validation is not None:
        facts["validation_rows"] = len(state.validation.rows)
    state.bound_task.record(facts, scores(best))


def _write(loop: TrainingLoop, outputs: Outputs) -> None:
    files = {name: loop.model.prompt_file(name) for name in outputs.prompts}
    loop.check_not_replaced()  # So the files hold the prompts that were trained.
    run_on_main(loop.processes, partial(outputs.write, files))


def _warn(loop: TrainingLoop, state: TaskState) -> None:
    """Warn of what only the finished run shows."""
    only_label, checked = state.progress.only_label, "validation data"
    if state.validation is None and state.bound_task.task.labels:
        only_label = validate(loop.model, state.name, state.sampler.sample_rows).only_label
        checked = "training data's sample"
    if not loop.processes.is_main_process:
        return
    state.sampler.stream_stats.warn()
    _warn_if_labels_went_unlearned(loop, state)
    if only_label is not None:
        message = (
            f"{state.name!r} predicts {only_label!r} for every row of the {checked}. "
            "Try more steps, other label words or a lower learning rate."
        )
        warnings.warn(message, SoftpromptWarning, stacklevel=4)


def _warn_if_labels_went_unlearned(loop: TrainingLoop, state: TaskState) -> None:
    """An earlier prompt may beat every step on validation rows that lack a new label."""
    best = loop.logger.history.best.get(state.name)
    if best is None or state.validation is None or not state.keeps_start(best["step"]):
        return
    task = state.bound_task.task
    if not task.labels or task.regression:
        return
    unchecked = _labels_in(state.sampler.rows, task) - _labels_in(state.validation.rows, task)
    if unchecked:
        names = format_list([label for label in task.labels if label in unchecked])
        message = (
            f"{state.name!r} keeps the prompt that it started from, but the validation data has "
            f"no rows of {names}, and so can't show what training gained on those. Add some to "
            "it, or train with no validation."
        )
        warnings.warn(message, SoftpromptWarning, stacklevel=5)


def _labels_in(rows: Sequence[Row], task: Task) -> set[Label]:
    labels: set[Label] = set()
    for row in rows:
        labels.update(task.answers.labelled_parts(task.answers.reference(row)).values())
    return labels
