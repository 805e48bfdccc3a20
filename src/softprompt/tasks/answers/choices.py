"""An answer that is one of the row's options: multiple choice."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from numbers import Integral
from typing import TYPE_CHECKING

from softprompt import metrics
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.answers.scored import LabelWords, Scored
from softprompt.tasks.cells import parse_nested
from softprompt.tasks.example import Example
from softprompt.tasks.rows import Row, as_text, get_cell, normalize_name
from softprompt.tasks.truncation import FilledTemplate
from softprompt.tasks.verbalizer import Verbalizer

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer


class Choices(Scored):
    """One of the options that each row brings.

    Args:
        target: The column that names the right option, by its text, its column or its index.
        columns: One column that holds a list of options, or several with an option each.
        normalize: Score an option by the mean of its tokens' log-probabilities, not their sum.
        threshold: If the likeliest option has a lower probability, the prediction is None.
    """

    default_metrics = (metrics.accuracy,)

    def __init__(
        self, target: str, columns: str | Sequence[str], normalize: bool, threshold: float | None
    ) -> None:
        super().__init__(target, threshold)
        if not columns or not all(isinstance(column, str) for column in columns):
            raise SoftpromptError(f"choices must name columns, but is {short_repr(columns)}.")
        self.columns = columns
        self.length_normalized = normalize

    def options(self, row: Row) -> list[str]:
        """The text of each of the row's options, empty ones included."""
        if not isinstance(self.columns, str):
            return [as_text(get_cell(row, column), column).strip() for column in self.columns]
        cell = parse_nested(get_cell(row, self.columns))
        if isinstance(cell, str | Mapping) or not isinstance(cell, Iterable):
            raise SoftpromptError(
                f"expected a list of options in {self.columns!r}, but found {short_repr(cell)}. "
                "If each option has a column, give choices= a list of the columns."
            )
        return [as_text(value, self.columns).strip() for value in cell]

    def candidates(self, row: Row) -> LabelWords:
        # A table leaves cells empty where a row has fewer options than others.
        words: LabelWords = {option: (option,) for option in self.options(row) if option}
        if len(words) < 2:
            raise SoftpromptError(f"expected at least two options, but found {format_list(words)}.")
        return words

    def answer_index(self, row: Row) -> int:
        cell = get_cell(row, self.target)
        options = self.options(row)
        matches = self._matching_options(cell, options)
        if len(matches) != 1:
            advice = " Give the column's name instead." if matches else ""
            raise SoftpromptError(
                f"expected {self.target!r} to name one of {format_list(options)}, by its text, its "
                f"column or its place from 0, but {short_repr(cell)} names "
                f"{format_list(sorted(matches))}.{advice}"
            )
        return list(self.candidates(row)).index(matches.pop())

    def demonstration_cells(self, row: Row) -> dict[str, object]:
        options = self.options(row)
        answer = str(self.reference(row))
        if answer.isdigit() and not isinstance(self.columns, str):  # It could pass for an index.
            answer = self.columns[options.index(answer)]
        return {**self._as_cells(options), self.target: answer}

    def sample_cells(self) -> dict[str, object]:
        return self._as_cells(["option a", "option b"])

    def verbalizer(self, renderer: "Renderer", row: Row, filled: FilledTemplate) -> Verbalizer:
        context = renderer.layout.answer_context(filled.text)
        return Verbalizer.from_words(self.candidates(row).values(), renderer.layout, context)

    def encode_candidates(
        self, renderer: "Renderer", batch: "FilledRows"
    ) -> list[tuple[Example, Verbalizer]]:
        encoded = super().encode_candidates(renderer, batch)
        # Options are the row's text, so what the tokenizer loses of them is reported with the rest.
        for example, _ in encoded:
            for ids in example.answers:
                batch.stats.count_tokens(ids, renderer.vocabulary.unknown)
        return encoded

    def _matching_options(self, cell: object, options: list[str]) -> set[str]:
        """Every option that an answer cell could mean."""
        text = as_text(cell, self.target).strip()
        column_each = not isinstance(self.columns, str)
        matches = {option for option in options if option == text}
        if column_each and not matches:
            for column, option in zip(self.columns, options, strict=True):
                if normalize_name(column) == normalize_name(text):
                    matches.add(option)
        # In a table a number is text too, and so may be either an option or its index.
        if isinstance(cell, Integral) or column_each or not matches:
            matches |= {option for index, option in enumerate(options) if str(index) == text}
        return matches - {""}

    def _as_cells(self, options: list[str]) -> dict[str, object]:
        if isinstance(self.columns, str):
            return {self.columns: options}
        return dict(zip(self.columns, chain(options, repeat("")), strict=False))
