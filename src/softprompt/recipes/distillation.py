"""Learn a short prompt that answers as a long one does."""

import random
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softprompt.batch import Batch
from softprompt.data.sources import Data
from softprompt.encoders import PrefixTuning, PromptEncoder, PromptTuning, Setting, init
from softprompt.errors import SoftpromptError, SoftpromptWarning, require_count
from softprompt.model import PromptModel
from softprompt.recipes.distillation_agreement import Agreement, measure_agreement
from softprompt.recipes.distillation_teacher import (
    can_be_hard,
    count_tokens,
    label_with_teacher,
    shortest_row,
    with_soft_targets,
    without_prompt,
)
from softprompt.recipes.model_tasks import temporary_task, without_demonstrations
from softprompt.tasks import Task
from softprompt.tasks.rows import Row
from softprompt.tasks.template import MAX_SOFT_TOKENS
from softprompt.training import Trainer
from softprompt.training.distillation_v1 import Format1StudentTrainer, resumes_format_1
from softprompt.training.history import History

MIN_LENGTH = 10
COMPRESSION = 10
"""By default the student has a token for this many of the teacher's."""
COMPACTION_ROWS = 256
COMPACTED_LEARNING_RATE = 0.01
"""A compacted prefix is nearly right, and the method's usual steps would undo that."""
HELD_OUT_SHARE = 0.1
MIN_HELD_OUT = 10
MAX_HELD_OUT = 200


@dataclass
class Distillation(History):
    """The history of a student's training, with its agreement on inputs that it didn't train on.

    Attributes:
        agreement: The student beside no prompt and the cut prompt. It is None if there was no
            validation data, and the inputs were too few to hold any out.
    """

    agreement: Agreement | None = None


def distil(
    model: PromptModel,
    teacher: str,
    name: str,
    inputs: Data,
    validation: Data | None = None,
    *,
    length: int | None = None,
    encoder: PromptEncoder | None = None,
    replace: bool = False,
    **training: Any,
) -> Distillation:
    """Replace a task's instruction, system message and demonstrations by a short learned prompt.

    The new task, the student, keeps the teacher's template and labels. On a decoder, its prefix
    starts from the teacher's own keys and values. It learns the teacher's probabilities: of the
    labels or, if the teacher generates, at each token of the teacher's text. If training fails, the
    model's tasks are left as they were.

    Args:
        model: The model that holds the teacher, and gains the student.
        teacher: The name of the task to imitate.
        name: The name of the student.
        inputs: Rows to train on. They need no answers.
        validation: Further such rows, which choose the best step and on which the agreement is
            measured. Without them, if there are 100 inputs or more, a tenth is held out for each of
            those purposes, up to 200 rows.
        length: The length of the student's prefix; by default a tenth of the tokens that it
            replaces, and at least 10.
        encoder: Another method for the student, which has its own length and start.
        replace: Allow `name` to be that of an existing task, other than the teacher.
        training: Options for the `Trainer`, such as `steps`.

    Returns:
        The history of the student's training, whose `agreement` compares it with the teacher.
    """
    task = model.get_task(teacher)
    if name == teacher:
        raise SoftpromptError(f"The student can't replace its teacher, {name!r}. Rename it.")
    if length is not None and encoder is not None:
        raise SoftpromptError("Give length= or encoder=, not both. An encoder has its own length.")
    if length is not None:
        length = require_count("length", length, 1, MAX_SOFT_TOKENS)
    replaced_task = model.tasks.get(name)
    replaced_encoder = None if replaced_task is None else _encoder_if_learned(model, name)

    # With a stand-in for the student, the options are checked before the teacher's long work.
    stand_in = without_demonstrations(task).replace(instruction=None, system=None)
    model.add_task(name, stand_in, encoder or _default_method(model)(1), replace=replace)
    try:
        trainer = Trainer(model, name, **training)
        rows = label_with_teacher(model, teacher, inputs)
        if not rows:
            raise SoftpromptError("The inputs have no rows.")
        if resumes_format_1(trainer):
            # It ends as it began: with the system message, on all rows, and from the usual start.
            student = without_demonstrations(task).replace(instruction=None)
            model.add_task(name, student, encoder or PrefixTuning(MIN_LENGTH), replace=True)
            if validation is not None:
                validation = label_with_teacher(model, teacher, validation)
            history = Format1StudentTrainer(model, name, **training).fit(rows, validation)
            return Distillation(**vars(history))
        if validation is None:
            rows, validation_rows, held_out = _hold_out(task, rows, trainer.seed)
            if validation_rows and trainer.metrics is None:
                trainer.metrics = "loss"  # On so few rows, agreement would choose by chance.
        else:
            validation_rows = held_out = label_with_teacher(model, teacher, validation)
        student = without_prompt(model, task, shortest_row(task, rows))
        encoder = encoder or _starting_prefix(model, teacher, student, rows, length)
        model.add_task(name, student, encoder, replace=True)

        rows = with_soft_targets(model, teacher, rows)
        if validation is None and not validation_rows:
            history = trainer.fit(rows)
        else:
            history = trainer.fit(rows, with_soft_targets(model, teacher, validation_rows))
    except BaseException:
        model.remove_task(name)  # So that the same call can be made again, and resume.
        if replaced_task is not None:
            model.add_task(name, replaced_task, replaced_encoder)
        raise

    result = Distillation(**vars(history))
    if held_out:
        result.agreement = measure_agreement(model, teacher, name, held_out)
        if trainer.progress:
            print(result.agreement, file=sys.stderr)
    return result


class _CompactedPrefix(PrefixTuning):
    """A decoder's prefix that starts from the given `[layers, 2, length, heads, size]` tensor."""

    learning_rate = COMPACTED_LEARNING_RATE

    def __init__(self, start: Tensor) -> None:
        # Label vectors would score the labels otherwise than the teacher does.
        super().__init__(start.shape[2], label_vectors=False)
        self.method = PrefixTuning.__name__
        self._start = start

    def build(self, setting: Setting) -> None:
        super().build(replace(setting, activations=self._activations, neutral_activations=None))

    def _activations(self, embeddings: Tensor) -> dict[str, Tensor]:
        return {"decoder": self._start}


def _default_method(model: PromptModel) -> type[PrefixTuning] | type[PromptTuning]:
    """A backbone with no attention, such as Mamba, takes no prefix."""
    return PrefixTuning if model.takes_prefix else PromptTuning


def _starting_prefix(
    model: PromptModel, teacher: str, student: Task, rows: Sequence[Row], length: int | None
) -> PromptEncoder:
    """The teacher's keys and values compacted or, failing that, those of its first tokens."""
    method = _default_method(model)
    if not can_be_hard(student):
        return method(length or MIN_LENGTH)
    task = model.get_task(teacher)
    sample = random.Random(0).sample(rows, min(len(rows), COMPACTION_ROWS))
    with temporary_task(model, student) as bare:
        if length is None:
            row = shortest_row(task, rows)
            replaced = count_tokens(model, teacher, row) - count_tokens(model, bare, row)
            length = min(max(replaced // COMPRESSION, MIN_LENGTH), MAX_SOFT_TOKENS)
        if _encoder_if_learned(model, teacher) is None:
            teacher_batch, student_batch = _paired_batches(model, teacher, bare, sample)
            start = model.compact_prefix(teacher_batch, student_batch, length)
            if start is not None:
                return _CompactedPrefix(start)
    text = task.separator.join(part for part in (task.system, task.spell()) if part)
    return method(length, init=partial(_first_tokens, text))


def _paired_batches(
    model: PromptModel, teacher: str, student: str, rows: Sequence[Row]
) -> list[Batch]:
    """The rows for each task. A long row keeps its first window, since their numbers differ."""
    # Any rows that are cut have been warned of already.
    with warnings.catch_warnings(action="ignore", category=SoftpromptWarning):
        batches = [model.collate(rows, name) for name in (teacher, student)]
    return [Batch(batch.tasks, [examples[:1] for examples in batch.rows]) for batch in batches]


def _first_tokens(text: str, setting: Setting, length: int) -> Tensor:
    """The embeddings of a text's first tokens and, if they are too few, the usual start."""
    token_ids = setting.tokenize(text)[:length] if text else ()
    usual = init.task(setting, length)
    if not token_ids:
        return usual
    return torch.cat([setting.embed(token_ids), usual])[:length]


def _hold_out(task: Task, rows: list[Row], seed: int) -> tuple[list[Row], list[Row], list[Row]]:
    """Split rows into those to train on, to validate on and to measure on. No two share a text."""
    texts = [tuple(task.fields(row).values()) for row in rows]
    distinct = dict(zip(texts, rows, strict=True))
    count = min(int(len(distinct) * HELD_OUT_SHARE), MAX_HELD_OUT)
    if count < MIN_HELD_OUT:
        return rows, [], []
    drawn = random.Random(seed).sample(list(distinct), 2 * count)
    held_out = {text: distinct[text] for text in drawn}
    kept = [row for row, text in zip(rows, texts, strict=True) if text not in held_out]
    held_out_rows = list(held_out.values())
    return kept, held_out_rows[:count], held_out_rows[count:]


def _encoder_if_learned(model: PromptModel, name: str) -> PromptEncoder | None:
    try:
        return model.encoder(name)
    except SoftpromptError:  # It is a hard prompt.
        return None
