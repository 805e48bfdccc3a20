"""Measure how closely a student answers as its teacher does, beside two baselines."""

import statistics
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch

from softprompt.data.sources import Data
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel
from softprompt.recipes.distillation_teacher import (
    can_be_hard,
    count_tokens,
    label_with_teacher,
    shortest_row,
    token_log_probs,
    without_prompt,
)
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import Row


class Closeness(NamedTuple):
    """How close one prompt comes to the teacher.

    Attributes:
        tokens: How many tokens it adds to the bare template, learned ones included.
        agreement: The share of rows on which it gives the teacher's answer. If the teacher
            generates, it is the share of the tokens of the teacher's text at which both find the
            same token likeliest.
        kl: The mean KL divergence from the teacher's probabilities, in nats for a row or, if the
            teacher generates, for a token. It is None for answers that are extracted.
    """

    tokens: int
    agreement: float
    kl: float | None


@dataclass(frozen=True)
class Agreement:
    """A student's closeness to its teacher, beside two baselines. Print it for a table.

    Attributes:
        student: The student's scores.
        no_prompt: Those of the bare template. It is None if a hard prompt can't give the answer.
        cut_prompt: Those of the teacher's prompt, cut to the student's length, or None likewise.
        teacher_tokens: How many tokens the teacher adds to the bare template.
        num_rows: How many rows were compared.
    """

    student: Closeness
    no_prompt: Closeness | None
    cut_prompt: Closeness | None
    teacher_tokens: int
    num_rows: int

    @property
    def gap_closed(self) -> float | None:
        """The share of the bare template's KL divergence that the student removes, if any."""
        if self.no_prompt is None or not self.no_prompt.kl or self.student.kl is None:
            return None
        return 1 - self.student.kl / self.no_prompt.kl

    def __str__(self) -> str:
        lines = [
            f"Against a teacher of {self.teacher_tokens:,} tokens, on {self.num_rows:,} rows:",
            f"{'':10}  tokens  agreement      KL",
        ]
        named = {
            "no prompt": self.no_prompt,
            "cut prompt": self.cut_prompt,
            "student": self.student,
        }
        for name, scores in named.items():
            if scores is not None:
                kl = "" if scores.kl is None else f"{scores.kl:.4f}"
                lines.append(f"{name:10}  {scores.tokens:6}  {scores.agreement:9.1%}  {kl:>6}")
        return "\n".join(lines)


def agreement(model: PromptModel, teacher: str, student: str, inputs: Data) -> Agreement:
    """Compare a student with its teacher, as well as no prompt and the teacher's prompt cut short.

    Args:
        model: The model that holds both tasks.
        teacher: The name of the task that was imitated.
        student: The name of the task that `distil` made from it.
        inputs: Rows that the student wasn't trained on. They need no answers.

    Returns:
        The agreement and the KL divergence of each, which print as a table.
    """
    return measure_agreement(model, teacher, student, label_with_teacher(model, teacher, inputs))


def measure_agreement(
    model: PromptModel, teacher: str, student: str, rows: Sequence[Row]
) -> Agreement:
    """Do as `agreement` does, for rows that hold the teacher's answers."""
    if not rows:
        raise SoftpromptError("There are no rows to compare the student on.")
    task = model.get_task(teacher)
    row = shortest_row(task, rows)
    bare_task = without_prompt(model, task, row)
    student_tokens = count_tokens(model, student, row)
    teacher_tokens = count_tokens(model, teacher, row)
    has_baselines = can_be_hard(task)
    with ExitStack() as cleanup:
        names = [student]
        if has_baselines:
            for baseline in (bare_task, _cut_prompt(model, task, bare_task, row, student_tokens)):
                names.append(cleanup.enter_context(temporary_task(model, baseline)))
        tokens = [count_tokens(model, name, row) for name in names]
        compare = _compare_tokens if task.answers.generates else _compare_answers
        results = compare(model, teacher, names, rows)

    bare_tokens = student_tokens - model.prompt_file(student).length
    if has_baselines:
        bare_tokens = tokens[1]
    closeness = [
        Closeness(count - bare_tokens, *result)
        for count, result in zip(tokens, results, strict=True)
    ]
    no_prompt, cut_prompt = closeness[1:] or (None, None)
    return Agreement(closeness[0], no_prompt, cut_prompt, teacher_tokens - bare_tokens, len(rows))


def _compare_tokens(
    model: PromptModel, teacher: str, names: Sequence[str], rows: Sequence[Row]
) -> list[tuple[float, float | None]]:
    """Each task's agreement and KL divergence, over the tokens of the teacher's texts."""
    totals = torch.zeros(len(names), 2)  # Agreeing tokens, and the summed divergence.
    num_tokens = 0
    streams = [token_log_probs(model, name, rows) for name in (teacher, *names)]
    for expected, *others in zip(*streams, strict=True):  # Each is [tokens, vocabulary].
        num_tokens += len(expected)
        probs = expected.exp()
        for index, found in enumerate(others):
            totals[index, 0] += (found.argmax(1) == expected.argmax(1)).sum()
            totals[index, 1] += (probs * (expected - found)).nansum()
    return [(agreeing, kl) for agreeing, kl in (totals / num_tokens).tolist()]


def _compare_answers(
    model: PromptModel, teacher: str, names: Sequence[str], rows: Sequence[Row]
) -> list[tuple[float, float | None]]:
    """Each task's agreement and KL divergence, over rows."""
    task = model.get_task(teacher)
    expected_answers, expected_probs = _answers_and_probs(model, teacher, rows)
    results: list[tuple[float, float | None]] = []
    for name in names:
        answers, probs = _answers_and_probs(model, name, rows)
        agreeing = [a == b for a, b in zip(answers, expected_answers, strict=True)]
        kl = None
        if task.scored:
            kl = statistics.fmean(map(_kl_divergence, expected_probs, probs))
        results.append((statistics.fmean(agreeing), kl))
    return results


def _answers_and_probs(
    model: PromptModel, name: str, rows: Sequence[Row]
) -> tuple[list[object], list[list[float]]]:
    """Each row's answer, and the probabilities of its outcomes if it has candidates."""
    task = model.get_task(name)
    answers: list[object] = []
    all_probs = []
    for output in model.answer(rows, name):
        probs = list(output.get("probabilities", {}).values())
        # Two numbers never agree exactly, so a regression's answer is the end that it is nearer.
        answers.append(probs.index(max(probs)) if task.regression else output["prediction"])
        if task.multi_label:  # Each label is a yes or a no, and their divergences add up.
            probs += [1 - prob for prob in probs]
        all_probs.append(probs)
    return answers, all_probs


def _kl_divergence(expected: Sequence[float], found: Sequence[float]) -> float:
    p = torch.tensor(expected, dtype=torch.float64)
    q = torch.tensor(found, dtype=torch.float64).clamp(min=1e-30)  # It may have rounded to 0.
    return (torch.xlogy(p, p) - torch.xlogy(p, q)).sum().item()


def _cut_prompt(model: PromptModel, task: Task, bare_task: Task, row: Row, max_tokens: int) -> Task:
    """Keep as much of the system message, instruction and demonstrations as fits, in that order."""
    system, instruction = task.system or "", task.instruction or ""
    num_demonstrations = min(len(task.demonstrations), task.nearest or max_tokens)

    def cut(size: int) -> Task:
        """`size` counts characters of the two texts, and then whole demonstrations."""
        instruction_size = max(size - len(system), 0)
        num_kept = max(instruction_size - len(instruction), 0)
        return bare_task.replace(
            system=system[:size] or bare_task.system,
            instruction=instruction[:instruction_size] or None,
            demonstrations=task.demonstrations[:num_kept],
        )

    def num_tokens(size: int) -> int:
        try:
            with temporary_task(model, cut(size)) as name:
                return count_tokens(model, name, row)
        except SoftpromptError:  # It leaves no room for the row.
            return max_tokens + 1

    sizes = range(len(system) + len(instruction) + num_demonstrations + 1)
    return cut(max(bisect_right(sizes, max_tokens, key=num_tokens) - 1, 0))
