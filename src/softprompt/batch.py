"""A batch of rows with their answers: how it is made, and what the model returns for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from softprompt import engine, inference
from softprompt.bound_task import BoundTask
from softprompt.data.sources import Data
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.inference.task_set import TaskNames, TaskSet
from softprompt.tasks import Example, TruncationStats
from softprompt.tasks.rows import Row


@dataclass(frozen=True)
class Batch:
    """Rows as token ids, each with its task's name. It needs no moving to a device.

    Attributes:
        tasks: Each row's task.
        rows: Each row's examples. A long text has one for each window, and most rows have one.
    """

    tasks: Sequence[str]
    rows: Sequence[tuple[Example, ...]]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def examples(self) -> list[Example]:
        """The examples of all its rows, in order."""
        return [example for examples in self.rows for example in examples]

    def row_means(self, values: Tensor) -> Tensor:
        """From `[examples]` values to `[rows]`: the mean over each row's examples."""
        if len(values) == len(self.rows):
            return values
        by_row = values.split([len(examples) for examples in self.rows])
        return torch.stack([row_values.mean() for row_values in by_row])

    # transformers' `Trainer` treats a batch as a dict of arguments, and calls `model(**batch)`.

    def keys(self) -> list[str]:
        return ["batch"]

    def __contains__(self, key: object) -> bool:
        return key == "batch"

    def __getitem__(self, key: str) -> Self:
        if key not in self:
            raise KeyError(key)
        return self

    def get(self, key: str, default: object = None) -> object:
        return self if key in self else default


class Output(NamedTuple):
    """What `PromptModel.forward` returns.

    Attributes:
        loss: The mean of `losses`.
        losses: One for each row.
    """

    loss: Tensor
    losses: Tensor


def collate(tasks: TaskSet, data: Data, task: TaskNames) -> Batch:
    """Tokenise rows that hold their answers, each for its task."""
    stats = TruncationStats()

    def encode(
        bound_task: BoundTask, rows: list[Row], locations: list[str]
    ) -> list[tuple[Example, ...]]:
        return bound_task.renderer.training_examples(rows, locations, stats)

    rows, names = tasks.read_with_names(data, task)
    # These are the only columns that transformers' Trainer keeps by default.
    if rows and isinstance(rows[0], Mapping) and rows[0].keys() <= {"label", "label_ids"}:
        found = f"only {format_list(rows[0])}" if rows[0] else "no columns"
        raise SoftpromptError(
            f"Expected rows with their inputs, but found {found}. With transformers' Trainer, "
            "set TrainingArguments(remove_unused_columns=False)."
        )
    examples = inference.map_by_task(rows, tasks.get_each(names), encode)
    stats.warn()
    return Batch(names, examples)


def batch_inputs(tasks: TaskSet, batch: Batch) -> list[engine.ModelInput]:
    """Pair each of a batch's examples with its task's prompt, which is computed once."""
    if not isinstance(batch, Batch) or not batch:
        raise SoftpromptError(
            f"Expected rows from model.collate(...), but found {short_repr(batch)}."
        )
    prompts = {name: tasks.get(name).prompt() for name in dict.fromkeys(batch.tasks)}
    inputs = []
    for name, examples in zip(batch.tasks, batch.rows, strict=True):
        inputs += [engine.ModelInput(prompts[name], example) for example in examples]
    return inputs
