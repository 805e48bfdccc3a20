"""Learn a short prompt that answers as a long one does."""

from collections.abc import Sequence
from typing import Any

from softprompt.data.records import row_locations, with_location
from softprompt.data.sources import Data, read_rows
from softprompt.encoders import PrefixTuning, PromptEncoder
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import without_demonstrations
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, normalize_name
from softprompt.training import Trainer
from softprompt.training.history import History


def distil(
    model: PromptModel,
    teacher: str,
    name: str,
    inputs: Data,
    validation: Data | None = None,
    *,
    encoder: PromptEncoder | None = None,
    replace: bool = False,
    **training: Any,
) -> History:
    """Replace a task's instruction, system message and demonstrations by a short learned prompt.

    The new task, the student, keeps the teacher's template and labels. It learns the teacher's
    probabilities or, if the teacher generates, its text. If training fails, the model's tasks are
    left as they were.

    Args:
        model: The model that holds the teacher, and gains the student.
        teacher: The name of the task to imitate.
        name: The name of the student.
        inputs: Rows to train on. They need no answers.
        validation: Further such rows. Accuracy on them means agreement with the teacher.
        encoder: The student's method; by default a prefix of 10 tokens.
        replace: Allow `name` to be that of an existing task, other than the teacher.
        training: Options for the `Trainer`, such as `steps`.

    Returns:
        The history of the student's training.
    """
    student = without_demonstrations(model.get_task(teacher)).replace(instruction=None, system=None)
    if name == teacher:
        raise SoftpromptError(f"The student can't replace its teacher, {name!r}. Rename it.")
    replaced_task = model.tasks.get(name)
    replaced_encoder = None if replaced_task is None else _encoder_if_learned(model, name)
    model.add_task(name, student, encoder or PrefixTuning(10), replace=replace)
    try:
        trainer = Trainer(model, name, **training)
        train_rows = _label_with_teacher(model, teacher, inputs)
        if validation is None:
            return trainer.fit(train_rows)
        return trainer.fit(train_rows, _label_with_teacher(model, teacher, validation))
    except BaseException:
        model.remove_task(name)  # So that the same call can be made again, and resume.
        if replaced_task is not None:
            model.add_task(name, replaced_task, replaced_encoder)
        raise


def _encoder_if_learned(model: PromptModel, name: str) -> PromptEncoder | None:
    try:
        return model.encoder(name)
    except SoftpromptError:  # It is a hard prompt.
        return None


def _label_with_teacher(model: PromptModel, teacher: str, data: Data) -> list[Row]:
    """Give each row the teacher's answer, and leave out those for which it wrote nothing."""
    task = model.get_task(teacher)
    rows = read_rows(data, task.columns)
    answers: Sequence[object]
    if task.scored and not task.regression:
        answers = model.predict_proba(rows, teacher)
    else:
        answers = model.predict(rows, teacher)

    labelled: list[Row] = []
    for row, answer, location in zip(rows, answers, row_locations(rows), strict=True):
        if isinstance(answer, str) and not answer.strip():
            continue
        cells = {**_input_cells(task, row), task.target: answer}
        labelled.append(with_location(cells, location))
    if rows and not labelled:
        raise SoftpromptError(
            f"{teacher!r} wrote nothing for any input, so there is nothing to learn. "
            "Check its template and stop strings."
        )
    return labelled


def _input_cells(task: Task, row: Row) -> dict[str, Any]:
    if isinstance(row, str):
        return task.fields(row)
    target = normalize_name(task.target)
    return {column: value for column, value in row.items() if normalize_name(column) != target}
