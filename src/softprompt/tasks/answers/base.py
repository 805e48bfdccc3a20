"""What every kind of answer provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from softprompt.metrics import MetricFunction
from softprompt.tasks.example import Example
from softprompt.tasks.rows import Row

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer

Label = str | int | float


class Answers(ABC):
    """A kind of answer: how it is read from a row, shown, trained on and measured.

    To add a kind, subclass this (or `Scored`, if it chooses among candidates) in a file of its own,
    and build it from the task's options in `Task._make_answers`.

    Args:
        target: The column that holds a row's answer.
    """

    generates: ClassVar[bool] = False
    """Whether a prediction is decoded token by token."""
    default_metrics: ClassVar[tuple[MetricFunction, ...]]
    """What `evaluate` reports, the main one first."""
    other_metrics: ClassVar[tuple[MetricFunction, ...]] = ()
    """What can also be asked for by name."""

    def __init__(self, target: str) -> None:
        self.target = target

    @abstractmethod
    def reference(self, row: Row) -> object:
        """What the row's prediction is compared with. Raises if the row has no usable answer."""

    @abstractmethod
    def answer_text(self, row: Row) -> str:
        """The row's answer as a demonstration shows it."""

    @abstractmethod
    def demonstration_cells(self, row: Row) -> dict[str, object]:
        """The cells, besides the template's fields, that a saved demonstration needs."""

    @abstractmethod
    def encode_for_training(
        self, renderer: "Renderer", batch: "FilledRows", exact: bool
    ) -> list[Example]:
        """Each row's input with its right answer. `exact` forbids an approximate objective."""

    def check_input(self, row: Row) -> None:  # noqa: B027
        """Raise if the row lacks a cell, besides the template's fields, that predicting needs."""

    def sample_cells(self) -> dict[str, object]:
        """Made-up cells, besides the template's fields, without which a row can't be answered."""
        return {}

    def to_evaluate_format(
        self, predictions: Sequence[object], references: Sequence[object]
    ) -> tuple[Sequence[object], Sequence[object]]:
        """The predictions and references as the `evaluate` library's metrics take them."""
        return predictions, references
