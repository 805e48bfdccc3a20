"""An answer that is generated as free text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from softprompt import metrics
from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.answers import squad_metrics
from softprompt.tasks.answers.base import Answers
from softprompt.tasks.cells import parse_nested
from softprompt.tasks.example import Example, TokenIds
from softprompt.tasks.rows import Row, as_text, find_column, get_cell, normalize_name
from softprompt.tasks.truncation import FilledTemplate, TruncationStats

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer


class Text(Answers):
    """Free text. A row may have several references, each of them right.

    Args:
        target: The column that holds a text or a list of texts.
        strip: Removes the white space that is no part of an answer.
    """

    generates = True
    default_metrics = (metrics.exact_match, metrics.bleu, metrics.rouge)

    def __init__(self, target: str, strip: Callable[[str], str]) -> None:
        super().__init__(target)
        self._strip = strip

    def reference(self, row: Row) -> list[str]:
        column = self.target
        if not find_column(row, column) and find_column(row, "references"):
            column = "references"
        cell = get_cell(row, column)
        if normalize_name(column) == "references":
            # A table saves its lists as text. Any other column may hold JSON that is to be written.
            parsed = parse_nested(cell)
            cell = parsed if isinstance(parsed, list) else cell
        values = cell if isinstance(cell, list | tuple) else [cell]
        texts = [self._strip(as_text(value, column)) for value in values]
        if not any(texts):
            raise SoftpromptError(f"expected an answer in {column!r}, but it is empty.")
        return [text for text in texts if text]

    def answer_text(self, row: Row) -> str:
        return self.reference(row)[0]

    def demonstration_cells(self, row: Row) -> dict[str, object]:
        return {self.target: self.answer_text(row)}

    def encode_for_training(
        self, renderer: "Renderer", batch: "FilledRows", exact: bool
    ) -> Sequence[Example | tuple[Example, ...]]:
        targets = batch.map(lambda row, filled: self._encode(renderer, row, filled, batch.stats))
        lengths = [max(map(len, answers)) for answers in targets]
        examples = renderer.fit(batch, lengths)
        pairs = zip(examples, targets, strict=True)
        return [replace(example, answers=answers) for example, answers in pairs]

    def error(self, prediction: object, reference: object) -> float:
        assert isinstance(prediction, str) and isinstance(reference, list)
        if prediction in reference:
            return 0.0
        # A text that differs only in case or punctuation is still wrong, if only just.
        return max(1 - squad_metrics.f1([prediction], [reference]), 0.01)

    def to_evaluate_format(
        self, predictions: Sequence[object], references: Sequence[object]
    ) -> tuple[Sequence[object], Sequence[object]]:
        # Its metrics take a lone reference as a string.
        lone = [texts[0] for texts in references if isinstance(texts, list) and len(texts) == 1]
        return predictions, (lone if len(lone) == len(references) else references)

    def _encode(
        self, renderer: "Renderer", row: Row, filled: FilledTemplate, stats: TruncationStats
    ) -> tuple[TokenIds, ...]:
        """The tokens to learn for each of the row's references."""
        layout, vocabulary = renderer.layout, renderer.vocabulary
        texts = [layout.clip(text) for text in self.reference(row)]
        answers = vocabulary.encode_answers(texts, layout.answer_context(filled.text))
        for text, ids in zip(texts, answers, strict=True):
            layout.chat.check_answer(text)
            stats.count_tokens(ids, vocabulary.unknown)
            has_layout = "\n" in text or text[0].isspace()
            if has_layout and not vocabulary.keeps_line_breaks:
                stats.answers_flattened += 1
        if renderer.kind != "masked":
            return tuple(ids + layout.closing_ids for ids in answers)
        if any(len(ids) != 1 for ids in answers):
            raise SoftpromptError(
                f"a masked LM fills its mask with one token, but {short_repr(texts)} is not one. "
                "Give the task labels=, or use a model that generates."
            )
        return tuple(answers)


def strip_keeping_indent(text: str) -> str:
    """Remove the white space around an answer, but not the indent of its first line."""
    content = text.strip()
    if not content:
        return ""
    leading = text[: len(text) - len(text.lstrip())]
    indent = leading[len(leading.rstrip(" \t")) :]
    # A lone space is what follows a comma in a table, or a prompt's last word.
    return content if indent == " " else indent + content
