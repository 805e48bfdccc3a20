"""What `PromptModel.collate` makes, and what `PromptModel.forward` returns for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from softprompt.tasks import Example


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
