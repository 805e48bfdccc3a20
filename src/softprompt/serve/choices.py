"""Write a row's output as one of OpenAI's `choices`, whole or a piece at a time."""

import json
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from softprompt.bound_task import BoundTask
from softprompt.serve.async_engine import RowOutput

MIN_LOGPROB = -9999.0
"""What OpenAI reports for a token that has no chance. JSON has no infinity."""


class Token(NamedTuple):
    """A token's text and log-probability, and those of the likeliest tokens in its place."""

    text: str
    logprob: float
    top: list[tuple[str, float]]


def prediction_text(prediction: object) -> str:
    """A label or a text as it is, and a list, spans or an abstention as JSON."""
    if isinstance(prediction, str | int | float):
        return str(prediction)
    return json.dumps(prediction, ensure_ascii=False)


class ChoiceWriter(ABC):
    """Follows one row. Each call of `write` gives what is new since the last.

    Args:
        top_logprobs: How many of the likeliest tokens to list, or None for no log-probabilities.
        streams: Whether the choices are chunks of a stream.
    """

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    input_name: ClassVar[str]
    """The request's field that holds the input."""

    def __init__(self, bound_task: BoundTask, top_logprobs: int | None, streams: bool) -> None:
        self._renderer = bound_task.renderer
        self._top_logprobs = top_logprobs
        self._streams = streams
        self._characters_sent = 0
        self._tokens_sent = 0

    def write(self, row: RowOutput) -> dict[str, Any] | None:
        """The next choice, or None if the row goes on and has no new text."""
        text = prediction_text(row.output.prediction)[self._characters_sent :]
        if not text and row.output.finish_reason is None:
            return None
        logprobs = None
        if self._top_logprobs is not None:
            logprobs = self._format_logprobs(self._new_tokens(row))
        choice = {
            "index": row.index,
            **self._format_text(text),
            "logprobs": logprobs,
            "finish_reason": row.output.finish_reason,
        }
        self._characters_sent += len(text)
        return choice

    def opening(self, index: int) -> dict[str, Any] | None:
        """The choice, if any, with which a stream begins before there is any text."""
        return None

    @abstractmethod
    def _format_text(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _format_logprobs(self, tokens: list[Token]) -> dict[str, Any]: ...

    def _new_tokens(self, row: RowOutput) -> list[Token]:
        if not row.logprobs:
            return self._label_tokens(row)
        new_entries = row.logprobs[self._tokens_sent :]
        self._tokens_sent += len(new_entries)
        tokens = []
        for token_id, logprob, top in new_entries:
            if token_id not in self._renderer.layout.eos_ids:
                spelled = [(self._spell(other), max(value, MIN_LOGPROB)) for other, value in top]
                tokens.append(Token(self._spell(token_id), max(logprob, MIN_LOGPROB), spelled))
        return tokens

    def _label_tokens(self, row: RowOutput) -> list[Token]:
        """Each label that was chosen counts as one token, with the likeliest labels beside it."""
        logprobs = {
            label: math.log(probability) if probability > 0 else MIN_LOGPROB
            for label, probability in (row.output.probabilities or {}).items()
        }
        ranked = sorted(logprobs, key=logprobs.__getitem__, reverse=True)
        top = [(str(label), logprobs[label]) for label in ranked[: self._top_logprobs]]
        prediction = row.output.prediction
        chosen = prediction if isinstance(prediction, list) else [prediction]
        return [Token(str(label), logprobs[label], top) for label in ranked if label in chosen]

    def _spell(self, token_id: int) -> str:
        vocabulary = self._renderer.vocabulary
        return vocabulary.dropped_spaces([token_id]) + str(vocabulary.tokenizer.decode([token_id]))


class CompletionWriter(ChoiceWriter):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"
    input_name = "prompt"
    _text_offset = 0

    def _format_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _format_logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._text_offset)
            self._text_offset += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{**dict(token.top), token.text: token.logprob} for token in tokens],
            "text_offset": offsets,
        }


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    input_name = "messages"

    def opening(self, index: int) -> dict[str, Any]:
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _format_text(self, text: str) -> dict[str, Any]:
        if self._streams:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def _format_logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        content = []
        for token in tokens:
            top = [_chat_logprob(text, logprob) for text, logprob in token.top]
            content.append({**_chat_logprob(token.text, token.logprob), "top_logprobs": top})
        return {"content": content}


def _chat_logprob(text: str, logprob: float) -> dict[str, Any]:
    is_part_of_a_character = "\ufffd" in text
    utf8 = None if is_part_of_a_character else list(text.encode())
    return {"token": text, "logprob": logprob, "bytes": utf8}
