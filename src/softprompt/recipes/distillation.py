"""Learn a short prompt that answers as a long one does."""

from typing import Any

from softprompt.data.records import row_locations, with_location
from softprompt.data.sources import read_rows
from softprompt.encoders import PrefixTuning, PromptEncoder
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, normalize_name
from softprompt.training import Trainer
from softprompt.training.history import History


def distil(
    model: PromptModel,
    teacher: str,
    name: str,
    inputs: Any,
    validation: Any = None,
    *,
    encoder: PromptEncoder | None = None,
    replace: bool = False,
    **training: Any,
) -> History:
    """Add the teacher's task as `name`, with a learned prompt for its instruction and examples.

    The prompt learns the teacher's probabilities or text for `inputs`, which need no answers. On
    `validation` inputs, accuracy is agreement with the teacher. `training` is for the `Trainer`.
    """
    task = model.bound_task(teacher).task
    bare = task.replace(
        instruction=None, demonstrations=(), nearest=None, draws=None, calibrate=False
    )
    earlier = model.bound_task(name) if name in model.tasks else None
    model.add_task(name, bare, encoder or PrefixTuning(10), replace=replace and name != teacher)
    try:
        trainer = Trainer(model, name, **training)
        data = (None if d is None else _taught(model, teacher, d) for d in (inputs, validation))
        return trainer.fit(*data)
    except BaseException:
        model.remove_task(name)  # So that the same call can be made again, and resume.
        if earlier is not None:
            model.add_task(name, earlier.task, earlier.encoder)
        raise


def _taught(model: PromptModel, teacher: str, data: Any) -> list[Row]:
    task = model.tasks[teacher]
    rows = read_rows(data, task.columns)
    soft = task.scored and not task.regression
    answers: list[Any] = (model.predict_proba if soft else model.predict)(rows, teacher)
    if rows and not any(answer != "" for answer in answers):
        raise SoftpromptError(f"{teacher!r} wrote nothing for any input, so there is no lesson.")
    lessons = zip(rows, answers, row_locations(rows), strict=True)
    return [
        with_location({**_cells(task, row), task.target: answer}, place)
        for row, answer, place in lessons
        if answer != ""
    ]


def _cells(task: Task, row: Row) -> dict[str, Any]:
    if isinstance(row, str):
        return task.fields(row)
    return {
        name: value
        for name, value in row.items()
        if normalize_name(name) != normalize_name(task.target)
    }
