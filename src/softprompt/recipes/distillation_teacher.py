"""What a teacher answers, and how much longer its prompt is than a student's."""

import warnings
from collections.abc import Iterator, Sequence

from torch import Tensor

from softprompt.batch import Batch
from softprompt.data.records import row_locations, with_location
from softprompt.data.sources import Data, read_rows
from softprompt.errors import SoftpromptError, SoftpromptWarning
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import temporary_task, without_demonstrations
from softprompt.tasks import Task
from softprompt.tasks.example import TokenProbs
from softprompt.tasks.rows import Row, normalize_name
from softprompt.tasks.template import Soft
from softprompt.tasks.token_probs import TOKEN_PROBS_COLUMN

TOP_TOKENS = 64
"""How many of the teacher's likeliest tokens are kept at each place. The others count as one."""
ROWS_PER_CALL = 8
"""Each token has a vocabulary of log-probabilities, so only a few rows' are held at once."""


def label_with_teacher(model: PromptModel, teacher: str, data: Data) -> list[Row]:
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


def with_soft_targets(model: PromptModel, teacher: str, rows: Sequence[Row]) -> list[Row]:
    """If the teacher generates, add its distribution at each token of each row's answer."""
    if not model.get_task(teacher).answers.generates:
        return list(rows)
    with_targets: list[Row] = []
    all_log_probs = token_log_probs(model, teacher, rows)
    for row, location, log_probs in zip(rows, row_locations(rows), all_log_probs, strict=True):
        assert not isinstance(row, str)
        top = log_probs.topk(min(TOP_TOKENS, log_probs.shape[1] - 1))  # [tokens, top]
        targets = TokenProbs(top.indices.int().numpy(), top.values.exp().numpy())
        with_targets.append(with_location({**row, TOKEN_PROBS_COLUMN: targets}, location))
    return with_targets


def token_log_probs(model: PromptModel, name: str, rows: Sequence[Row]) -> Iterator[Tensor]:
    """Yield a task's `[tokens, vocabulary]` log-probabilities for each row's answer."""
    batch = model.collate(rows, name)  # At once, so that rows that are cut give one warning.
    for start in range(0, len(rows), ROWS_PER_CALL):
        chunk = slice(start, start + ROWS_PER_CALL)
        yield from model.token_log_probs(Batch(batch.tasks[chunk], batch.rows[chunk]))


def can_be_hard(task: Task) -> bool:
    """Whether the task can answer with nothing learned."""
    return task.extract is None and not any(isinstance(piece, Soft) for piece in task.pieces)


def without_prompt(model: PromptModel, task: Task, row: Row) -> Task:
    """The task with no instruction, demonstrations or system message. `row` has its answer."""
    bare_task = without_demonstrations(task).replace(instruction=None, system=None)
    if task.system is None or not can_be_hard(task):
        return bare_task
    # Given no system message, some chat templates write their own, which the teacher never saw.
    empty_system = bare_task.replace(system="")
    with temporary_task(model, bare_task) as default, temporary_task(model, empty_system) as empty:
        is_shorter = count_tokens(model, empty, row) < count_tokens(model, default, row)
    return empty_system if is_shorter else bare_task


def shortest_row(task: Task, rows: Sequence[Row]) -> Row:
    """The row that is least likely to crowd any of the prompt out, and so to hide its length."""
    return min(rows, key=lambda row: sum(map(len, task.fields(row).values())))


def count_tokens(model: PromptModel, name: str, row: Row) -> int:
    """How many tokens a task reads for a row that has its answer, with those of any prefix."""
    with warnings.catch_warnings(action="ignore", category=SoftpromptWarning):
        example = model.collate([row], name).examples[0]
    file = model.prompt_file(name)
    prefix_length = 0 if "embeddings" in file.tensors else file.length
    return len(example.tokens) + prefix_length


def _input_cells(task: Task, row: Row) -> dict[str, object]:
    if isinstance(row, str):
        return dict(task.fields(row))
    target = normalize_name(task.target)
    return {column: value for column, value in row.items() if normalize_name(column) != target}
