"""What every kind of answer provides."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, ClassVar

from softprompt.metrics import MetricFunction
from softprompt.tasks.encoded_row import EncodedRow
from softprompt.tasks.example import Example, Objective
from softprompt.tasks.rows import Row, as_text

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
    needs_label_vectors: ClassVar[bool] = False
    """Whether the kind is scored with label vectors and a bias, whatever the backbone or method."""
    objective: ClassVar[Objective] = "answers"
    """Which scores its examples get, and so what its label vectors are compared with."""
    default_metrics: tuple[MetricFunction, ...]
    """What `evaluate` reports, the main one first."""
    other_metrics: tuple[MetricFunction, ...] = ()
    """What can also be asked for by name."""
    extract: str | None = None
    """The column in which the answer is found, if it is read off that column's tokens."""

    def __init__(self, target: str) -> None:
        self.target = target

    @property
    def target_columns(self) -> list[str]:
        """The columns, besides the template's fields, that a labelled row needs."""
        return [self.target]

    def as_labelled(self, row: Row) -> Row:
        """The row as it is trained on and scored, less anything that follows its answer."""
        return row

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
    ) -> Sequence[Example | tuple[Example, ...]]:
        """Each row's input with its right answer. `exact` forbids an approximate objective.

        A row gives a tuple if it makes several examples, such as one for each window of its text.
        """

    def encode_for_prediction(
        self, renderer: "Renderer", draws: Sequence["FilledRows"]
    ) -> Sequence[EncodedRow]:
        """Each row's inputs to score, given the rows under each draw of demonstrations.

        By default these are the candidates of a `Scored` kind. A kind that generates isn't asked.
        """
        return renderer.encode_candidates(draws)

    def encode_for_generation(
        self, renderer: "Renderer", batch: "FilledRows", new_tokens: int
    ) -> list[Example]:
        """Each row's input to generate from, with room for `new_tokens`."""
        return renderer.fit(batch, [new_tokens] * len(batch.rows))

    def field_text(self, cell: object, column: str) -> str:
        """The text that a cell gives to one of the template's fields."""
        return as_text(cell, column)

    def label_vector_words(self) -> dict[Label, str]:
        """The name of each label vector, in order, with the words from which it starts."""
        return {}

    def labelled_parts(self, answer: object) -> dict[Hashable, Label]:
        """The labels in a prediction or a reference, each under the part of the row that has it.

        Per-label scores, the confusion matrix and stratified splits are made from these.
        """
        return {}

    def error(self, prediction: object, reference: object) -> float:
        """How wrong one prediction is, for sorting a report's errors. It is 0 if it is right."""
        return float(prediction != reference)

    def show(self, answer: object, row: Row) -> str:
        """A prediction or a reference as a person reads it in a report."""
        return ", ".join(map(str, answer)) if isinstance(answer, list | tuple) else str(answer)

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
