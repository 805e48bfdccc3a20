"""The assistant's turns of a conversation."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from softprompt.errors import SoftpromptError, error_context
from softprompt.tasks.answers.text import Text
from softprompt.tasks.cells import parse_nested
from softprompt.tasks.conversation import ConversationEncoder
from softprompt.tasks.example import Example
from softprompt.tasks.messages import Message, read_messages, read_reply
from softprompt.tasks.rows import Row, as_text, find_cell, find_column, get_cell, normalize_name

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer


CONVERSATION_COLUMNS = ("messages", "conversation", "conversations")
"""In these a table's text may spell out a list of messages. In any other, text stays text."""


class Conversation(Text):
    """The answers of a chat task whose template is one field.

    Where that field holds a list of messages, every assistant's turn is learned, and the last is
    the row's answer. Where it holds text, that is one user's message, as in any other chat task.

    Args:
        target: The column that holds the answer, if the conversation doesn't end with it.
        strip: Removes the white space that is no part of an answer.
        column: The template's field.
    """

    def __init__(self, target: str, strip: Callable[[str], str], column: str) -> None:
        super().__init__(target, strip)
        self.column = column
        self._expects_messages = normalize_name(column) in CONVERSATION_COLUMNS

    @property
    def target_columns(self) -> list[str]:
        return [] if self._expects_messages else [self.target]

    def field_text(self, cell: object, column: str) -> str:
        if not isinstance(cell, list | tuple):
            return as_text(cell, column)
        return "\n".join(f"{message.role}: {message.text}" for message in read_messages(cell))

    def check_input(self, row: Row) -> None:
        self._messages(row)

    def reference(self, row: Row) -> list[str]:
        messages = self._messages(row)
        if messages is None or self._answer_is_apart(row, messages):
            return self._answers_apart(row)
        last = self._with_answers(row, messages)[-1]
        if last.role != "assistant":
            raise SoftpromptError("expected the conversation to end with the assistant's answer.")
        return [last.text]

    def as_labelled(self, row: Row) -> Row:
        """Messages after the last answer teach nothing, and `predict` would answer them instead."""
        try:
            messages = self._messages(row)
        except SoftpromptError:
            return row  # The error is raised again where the row's place is known.
        if messages is None or self._answer_is_apart(row, messages) or not isinstance(row, dict):
            return row
        answers = [n for n, message in enumerate(messages) if message.role == "assistant"]
        if not answers or answers[-1] == len(messages) - 1:
            return row
        trimmed = copy.copy(row)
        column = find_column(row, self.column) or self.column
        trimmed[column] = self._cell(row)[: answers[-1] + 1]
        return trimmed

    def encode_for_training(
        self, renderer: "Renderer", batch: "FilledRows", exact: bool
    ) -> Sequence[Example | tuple[Example, ...]]:
        def encode_messages(row: Row, messages: list[Message]) -> Example | tuple[Example, ...]:
            messages = self._with_answers(row, messages)
            return ConversationEncoder(renderer, messages, batch.stats).for_training()

        encode_texts = super().encode_for_training
        return self._encode_each(batch, encode_messages, lambda b: encode_texts(renderer, b, exact))

    def encode_for_generation(
        self, renderer: "Renderer", batch: "FilledRows", new_tokens: int
    ) -> list[Example]:
        def encode_messages(row: Row, messages: list[Message]) -> Example:
            return ConversationEncoder(renderer, messages, batch.stats).for_generation(new_tokens)

        encode_texts = super().encode_for_generation
        return self._encode_each(
            batch, encode_messages, lambda texts: encode_texts(renderer, texts, new_tokens)
        )

    def _encode_each[Encoded](
        self,
        batch: "FilledRows",
        encode_messages: Callable[[Row, list[Message]], Encoded],
        encode_texts: Callable[["FilledRows"], Sequence[Encoded]],
    ) -> list[Encoded]:
        """Encode the conversations one by one, and the rows of plain text together."""
        encoded: dict[int, Encoded] = {}
        for index, row in enumerate(batch.rows):
            with error_context(batch.locations[index]):
                messages = self._messages(row)
                if messages is not None:
                    encoded[index] = encode_messages(row, messages)
        plain = [index for index in range(len(batch.rows)) if index not in encoded]
        texts = replace(
            batch,
            rows=[batch.rows[index] for index in plain],
            inputs=[batch.inputs[index] for index in plain],
            locations=[batch.locations[index] for index in plain],
        )
        encoded.update(zip(plain, encode_texts(texts), strict=True))
        return [encoded[index] for index in range(len(batch.rows))]

    def _cell(self, row: Row) -> Sequence[object]:
        """The field's text, or its list."""
        if isinstance(row, str):
            return row  # It may be a stranger's, so it is never read as messages.
        cell = get_cell(row, self.column)
        nested = parse_nested(cell) if self._expects_messages else cell
        return nested if isinstance(nested, list | tuple) else as_text(cell, self.column)

    def _messages(self, row: Row) -> list[Message] | None:
        cell = self._cell(row)
        return None if isinstance(cell, str) else read_messages(cell)

    def _answer_is_apart(self, row: Row, messages: list[Message]) -> bool:
        return messages[-1].role != "assistant" and find_cell(row, self.target) is not None

    def _answers_apart(self, row: Row) -> list[str]:
        """The target column's texts, or the text of the assistant's message that it holds."""
        cell = find_cell(row, self.target)
        if isinstance(cell, list) and cell and isinstance(cell[0], Mapping):
            row = {self.target: read_reply(cell)}
        return super().reference(row)

    def _with_answers(self, row: Row, messages: list[Message]) -> list[Message]:
        """The messages with any answer from the target column, checked for training."""
        if self._answer_is_apart(row, messages):
            messages = [*messages, Message("assistant", self._answers_apart(row)[0], learned=True)]
        checked = []
        has_question = False
        for number, message in enumerate(messages, 1):
            has_question = has_question or message.role == "user"
            if message.role == "assistant":
                learned = message.learned and has_question  # An opening greeting answers nothing.
                message = Message(message.role, self._strip(message.text), learned)
            if message.learned and not message.text:
                raise SoftpromptError(f"message {number}: expected an answer, but it is empty.")
            checked.append(message)
        if not any(message.learned for message in checked):
            raise SoftpromptError(
                "expected an assistant's message that answers the user's, but found none to learn."
            )
        return checked
