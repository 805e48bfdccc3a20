"""What a row asks of the model, and how the model's result becomes the row's output.

The model does two things: it scores given answers, and it generates. A kind of answer turns
its inputs' scores into a prediction (see `EncodedRow`), so nothing here changes for a new one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from softprompt import engine
from softprompt.encoders import Prompt
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, Label, Renderer, TokenIds
from softprompt.tasks.encoded_row import EncodedRow

Probabilities = dict[Label, float]


@dataclass(frozen=True)
class RequestOutput:
    """A row's answer or, while it is streamed, the part of it that can no longer change.

    Attributes:
        prediction: Whatever the task's kind of answer is: a label, a number, a text or spans.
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

    scores: np.ndarray  # The example's `scores_shape`.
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
    """A row whose answer is found by scoring: a label, some labels, or spans of its text."""

    encoded: EncodedRow
    prompts: Sequence[Prompt]
    """The task's prompt, or each of an ensemble's."""
    temperature: float = 1.0

    @property
    def inputs(self) -> list[engine.ModelInput]:
        examples = self.encoded.examples
        return [engine.ModelInput(prompt, e) for prompt in self.prompts for e in examples]

    def sole_input(self) -> engine.ModelInput:
        if len(self.prompts) > 1:
            raise SoftpromptError("An ensemble has several inputs a row.")
        return engine.ModelInput(self.prompts[0], self.encoded.sole_example())

    def output(self, results: Sequence[InputScores]) -> RequestOutput:
        examples = self.encoded.examples
        scores = []  # For each example, [prompts, *scores_shape].
        for index in range(len(examples)):
            scores.append(np.array([result.scores for result in results[index :: len(examples)]]))
        prediction, probabilities = self.encoded.decode(scores, self.temperature)
        return RequestOutput(prediction, probabilities, num_prompt_tokens=len(examples[0].tokens))


@dataclass(frozen=True)
class ValidationRequest(ScoringRequest):
    """A labelled row's loss, which is the mean of its examples', and perhaps its prediction.

    Attributes:
        examples: The row's `training_examples`, with `exact=True`.
        prediction: The request for its prediction. Where that reads the same inputs, as it does
            without calibration, draws or an ensemble, they are run only once.
    """

    needs_loss: ClassVar[bool] = True

    prompt: Prompt
    examples: Sequence[Example]
    prediction: LabelRequest | None = None

    @property
    def inputs(self) -> list[engine.ModelInput]:
        inputs = [engine.ModelInput(self.prompt, example) for example in self.examples]
        if self.prediction is None or self._shares_inputs(self.prediction):
            return inputs
        return inputs + self.prediction.inputs

    def output(self, results: Sequence[InputScores]) -> RequestOutput:
        loss = fmean(result.loss for result in results[: len(self.examples)])
        if self.prediction is None or math.isnan(loss):
            return RequestOutput(None, loss=loss)
        predicted = self.prediction.output(results[len(self.examples) :] or results)
        return RequestOutput(predicted.prediction, predicted.probabilities, loss)

    def _shares_inputs(self, prediction: LabelRequest) -> bool:
        def model_reads(examples: Sequence[Example]) -> list[object]:
            return [(e.tokens, e.answers, e.token_indices) for e in examples]

        is_same = model_reads(self.examples) == model_reads(prediction.encoded.examples)
        return is_same and len(prediction.prompts) == 1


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
            self.renderer.clean_answer(settled, token_ids, example),
            finish_reason=None,
        )


Request = ScoringRequest | TextRequest
