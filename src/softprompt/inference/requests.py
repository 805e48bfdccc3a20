"""What a row asks of the model, and how the model's result becomes the row's output.

The model does two things: it scores given answers, and it generates. A new kind of answer is a
`ScoringRequest` or a `TextRequest`, and the scheduler needs no change for it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from softprompt import engine
from softprompt.encoders import Prompt
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, Label, Renderer, TokenIds
from softprompt.tasks.answers import Scored
from softprompt.tasks.rows import Row

Probabilities = dict[Label, float]


@dataclass(frozen=True)
class RequestOutput:
    """A row's answer or, while it is streamed, the part of it that can no longer change.

    Attributes:
        prediction: Whatever the task's kind of answer is: a label, a number or a text.
        probabilities: Each candidate's, if the answer was chosen among some.
        loss: The loss of the row's right answer, if that was asked for.
        finish_reason: `"length"` if the text was cut short, and None while more is to come.
    """

    prediction: Any
    probabilities: Probabilities | None = None
    loss: float = math.nan
    finish_reason: Literal["stop", "length"] | None = "stop"
    num_prompt_tokens: int = 0
    num_new_tokens: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The form that `PromptModel.answer` and the server return."""
        if self.probabilities is None:
            return {"prediction": self.prediction}
        return {"prediction": self.prediction, "probabilities": self.probabilities}


class InputScores(NamedTuple):
    """The model's result for one input."""

    scores: np.ndarray  # [labels]
    loss: float


class ScoringRequest(ABC):
    """A row whose output follows from the scores of any number of model inputs."""

    needs_loss: ClassVar[bool] = False
    """If so, NaN scores give a NaN loss. Otherwise they are an error."""

    @property
    @abstractmethod
    def inputs(self) -> list[engine.ModelInput]:
        """What the model must score."""

    @abstractmethod
    def output(self, results: Sequence[InputScores]) -> RequestOutput:
        """The row's output, from the result of each of its `inputs`."""

    def sole_input(self) -> engine.ModelInput:
        """The input that holds the row, which is refused if there are several."""
        return self.inputs[0]


@dataclass(frozen=True)
class LabelRequest(ScoringRequest):
    """A row whose answer is chosen among candidates."""

    answers: Scored
    row: Row
    prompts: Sequence[Prompt]
    """The task's prompt, or each of an ensemble's."""
    draws: Sequence[Sequence[Example]]
    """For each draw of demonstrations: the row, then any content-free rows that calibrate it."""

    @property
    def inputs(self) -> list[engine.ModelInput]:
        examples = [example for draw in self.draws for example in draw]
        return [engine.ModelInput(prompt, e) for prompt in self.prompts for e in examples]

    def sole_input(self) -> engine.ModelInput:
        if len(self.prompts) > 1 or len(self.draws) > 1:
            raise SoftpromptError("An ensemble, or a task with draws=, has several inputs a row.")
        return self.inputs[0]

    def output(self, results: Sequence[InputScores]) -> RequestOutput:
        shape = (len(self.prompts), len(self.draws), len(self.draws[0]), -1)
        table = np.stack([result.scores for result in results]).reshape(shape)
        scores = table[:, :, 0]  # [prompts, draws, candidates]
        if table.shape[2] > 1:
            scores = scores - np.logaddexp.reduce(table[:, :, 1:], axis=2)
        prediction, probabilities = _choose(self.answers, self.row, scores.mean(axis=1))
        return RequestOutput(
            prediction, probabilities, num_prompt_tokens=len(self.draws[0][0].tokens)
        )


@dataclass(frozen=True)
class LossRequest(ScoringRequest):
    """A row with its right answer. Given `answers`, the same scores also yield a prediction."""

    needs_loss: ClassVar[bool] = True

    answers: Scored | None
    row: Row
    model_input: engine.ModelInput

    @property
    def inputs(self) -> list[engine.ModelInput]:
        return [self.model_input]

    def output(self, results: Sequence[InputScores]) -> RequestOutput:
        [(scores, loss)] = results
        if self.answers is None:
            return RequestOutput(None, loss=loss)
        with np.errstate(invalid="ignore"):
            prediction, _ = _choose(self.answers, self.row, scores[None])
        return RequestOutput(prediction, loss=loss)


def _choose(answers: Scored, row: Row, scores: np.ndarray) -> tuple[Any, Probabilities]:
    """The task's kind of answer decides, from `[prompts, candidates]` scores."""
    voted = answers.vote([answers.to_probabilities(prompt_scores) for prompt_scores in scores])
    probabilities = dict(zip(answers.candidates(row), voted.tolist(), strict=True))
    return answers.decide(probabilities), probabilities


@dataclass(frozen=True)
class TextRequest:
    """A row whose answer is generated."""

    generation: engine.GenerationRequest
    renderer: Renderer

    def sole_input(self) -> engine.ModelInput:
        """The input that holds the row."""
        return self.generation.row

    def output(self, token_ids: TokenIds) -> RequestOutput:
        """The text of a finished generation, up to its end token or first stop string."""
        has_eos = token_ids[-1] in self.generation.eos_ids
        text_ids = token_ids[:-1] if has_eos else token_ids
        text = self.generation.detokenize(text_ids)
        stops = [text.find(stop) for stop in self.generation.options.stop_strings if stop in text]
        example = self.generation.row.example
        return RequestOutput(
            self.renderer.clean_answer(text[: min(stops, default=None)], text_ids, example),
            finish_reason="stop" if has_eos or stops else "length",
            num_prompt_tokens=len(example.tokens),
            num_new_tokens=len(token_ids),
        )

    def partial_output(self, token_ids: TokenIds) -> RequestOutput:
        """The text so far, less half a character and whatever may begin a stop string."""
        text = self.generation.detokenize(token_ids).rstrip("\ufffd")
        held_back = 0
        for stop in self.generation.options.stop_strings:
            for length in range(held_back + 1, len(stop) + 1):
                if text.endswith(stop[:length]):
                    held_back = length
        settled = text[: len(text) - held_back]
        example = self.generation.row.example
        return RequestOutput(
            self.renderer.clean_answer(settled, token_ids, example), finish_reason=None
        )


Request = ScoringRequest | TextRequest
