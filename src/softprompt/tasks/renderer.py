"""Turn a task's rows into examples that fit the backbone."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from softprompt.errors import SoftpromptError, SoftpromptWarning, brief
from softprompt.tasks.example import Example, Frame, Ids
from softprompt.tasks.generation import Generation
from softprompt.tasks.layout import Layout
from softprompt.tasks.task import Row, Task
from softprompt.tasks.verbalizer import Verbalizer
from softprompt.tasks.vocabulary import Vocabulary

T = TypeVar("T")
CHARACTERS_PER_TOKEN = 64
"""Text is clipped at this rate before it is tokenised, so that a huge cell costs little."""


@dataclass
class Notes:
    """What rendering lost, gathered so that the user is told once."""

    rows: int = 0
    cut: int = 0
    tokens: int = 0
    unknown: int = 0

    def warn(self) -> None:
        if self.cut:
            message = f"{self.cut} of {self.rows} rows were too long, and cut in the longest field."
            warnings.warn(message, SoftpromptWarning, stacklevel=3)
        if self.unknown:
            message = (
                f"{self.unknown} of {self.tokens} tokens became <unk>: "
                "this model's vocabulary can't spell some of the text."
            )
            warnings.warn(message, SoftpromptWarning, stacklevel=3)


def each(read: Callable[[Any], T], rows: Iterable[Any], places: Iterable[str]) -> list[T]:
    """Read every row, and say in an error which row it was."""
    results = []
    for row, place in zip(rows, places, strict=True):
        try:
            results.append(read(row))
        except SoftpromptError as error:
            raise SoftpromptError(f"{place}: {error}") from None
    return results


class Renderer:
    """A task bound to a tokenizer, with `soft` learned tokens and `prefix` positions taken.

    With `label_vectors`, the labels are learned instead of spelt.
    Its methods take `places`, which name the rows in errors.
    """

    def __init__(
        self,
        task: Task,
        vocabulary: Vocabulary,
        frame: Frame,
        soft: int = 0,
        prefix: int = 0,
        label_vectors: bool = False,
        before_bos: bool = False,
    ) -> None:
        self.task = task
        self.vocabulary = vocabulary
        self.kind = frame.kind
        self.layout = Layout(task, vocabulary, frame, soft, before_bos)
        usual = vocabulary.tokenizer.model_max_length
        usual = frame.positions or (usual if usual < 10**6 else 512)
        self.limit = min(task.max_length or usual, frame.positions or 10**9) - prefix
        self._verbalizers: dict[bool, Verbalizer] = {}
        if label_vectors:
            self._verbalizers = dict.fromkeys((False, True), Verbalizer.learned(len(task.labels)))
        empty = dict.fromkeys(task.columns, "")
        [bare] = self.layout.encode([self.layout.fill(empty)])
        longest = 1
        if task.labels:
            verbalizer = self._verbalizer(self.layout.after_newline(self.layout.fill(empty)))
            longest = max(map(len, verbalizer.answers))
        self._bare = len(bare)
        self._room(longest)

    def generation(self, options: Mapping[str, Any]) -> Generation:
        """The task's options under a call's, with a default length that leaves room for input."""
        merged = {**self.task.generation, **options}
        if merged.get("max_new_tokens") is None:
            fitting = min(Generation.max_new_tokens, self.limit // 4, self.limit - self._bare)
            merged["max_new_tokens"] = max(fitting, merged.get("min_new_tokens") or 1)
        # A call that asks for one way of decoding overrides the task's other way.
        if (options.get("num_beams") or 1) > 1:
            merged["do_sample"] = Generation.parse(options).do_sample
        elif Generation.parse(options).do_sample:
            merged |= {"num_beams": 1, "do_sample": True}
        generation = Generation.parse(merged)
        if self.kind == "masked":
            return replace(generation, max_new_tokens=1, num_beams=1)
        return generation

    def prompts(
        self, rows: Sequence[Row], places: Sequence[str], notes: Notes, new_tokens: int
    ) -> list[Example]:
        """Inputs to generate from, with room for the new tokens."""
        self._room(new_tokens)
        fields, texts = self._fill(rows, places)
        return self._fit(fields, texts, [new_tokens] * len(rows), places, notes)

    def questions(self, rows: Sequence[Row], places: Sequence[str], notes: Notes) -> list[Example]:
        """Inputs with every label as a candidate."""
        return [example for example, _ in self._questions(rows, places, notes)]

    def lessons(
        self, rows: Sequence[Row], places: Sequence[str], notes: Notes, exact: bool = False
    ) -> list[Example]:
        """Inputs with their right answers. `exact` keeps every label, however costly."""
        if not self.task.labels:
            return self._targets(rows, places, notes)
        golds = each(self.task.label_index, rows, places)
        lessons = []
        for (example, words), gold in zip(self._questions(rows, places, notes), golds, strict=True):
            answers, labels = words.answers, words.labels
            if words.costly and not exact:
                answers, labels, gold = words.cheaper(gold, example.tokens)
            lessons.append(replace(example, answers=answers, labels=labels, gold=gold))
        return lessons

    def _questions(
        self, rows: Sequence[Row], places: Sequence[str], notes: Notes
    ) -> list[tuple[Example, Verbalizer]]:
        fields, texts = self._fill(rows, places)
        verbalizers = [self._verbalizer(self.layout.after_newline(text)) for text in texts]
        needs = [max(map(len, verbalizer.answers)) for verbalizer in verbalizers]
        examples = self._fit(fields, texts, needs, places, notes)
        return [
            (replace(example, answers=words.answers, labels=words.labels), words)
            for example, words in zip(examples, verbalizers, strict=True)
        ]

    def _targets(self, rows: Sequence[Row], places: Sequence[str], notes: Notes) -> list[Example]:
        fields, texts = self._fill(rows, places)

        def encode(pair: tuple[Row, str]) -> tuple[Ids, ...]:
            targets = [self._clip(text) for text in self.task.references(pair[0])]
            answers = self.vocabulary.encode_answers(targets, self.layout.after_newline(pair[1]))
            for answer in answers:
                self._count(answer, notes)
            if self.kind != "masked":
                return tuple((*answer, self.layout.ends[0]) for answer in answers)
            if any(len(answer) != 1 for answer in answers):
                raise SoftpromptError(
                    f"a masked LM fills its mask with one token, but {brief(targets)} is not one. "
                    "Give the task labels=, or use a model that generates."
                )
            return tuple(answers)

        answers = each(encode, zip(rows, texts, strict=True), places)
        examples = self._fit(fields, texts, [max(map(len, a)) for a in answers], places, notes)
        return [replace(e, answers=a) for e, a in zip(examples, answers, strict=True)]

    def _verbalizer(self, after_newline: bool) -> Verbalizer:
        if after_newline not in self._verbalizers:
            end = None if self.kind == "masked" else self.layout.ends[0]
            built = Verbalizer.build(self.task, self.vocabulary, after_newline, end)
            self._verbalizers[after_newline] = built
        return self._verbalizers[after_newline]

    def _fill(
        self, rows: Sequence[Row], places: Sequence[str]
    ) -> tuple[list[dict[str, str]], list[str]]:
        fields = each(self.task.fields, rows, places)
        clipped = ({name: self._clip(text) for name, text in row.items()} for row in fields)
        return fields, [self.layout.fill(row) for row in clipped]

    def _clip(self, text: str) -> str:
        return text[: self.limit * CHARACTERS_PER_TOKEN]

    def _room(self, answer: int) -> int:
        """How many input tokens fit beside an answer of this length."""
        if self.kind != "encoder-decoder":
            room = self.limit - answer + (self.kind == "masked")
        elif self.layout.frame.positions and self.layout.has_mask:
            room = self.limit - answer  # The decoder writes the input again before it answers.
        else:
            room = self.limit if answer + 1 <= self.limit else 0
        if room < self._bare:
            raise SoftpromptError(
                f"The template with its learned tokens ({self._bare}) and the answer ({answer}) "
                f"don't fit in {max(self.limit, 0)} tokens. Shorten the template, the prompt or "
                "the answer (max_new_tokens, when generating)."
            )
        return room

    def _fit(
        self,
        fields: list[dict[str, str]],
        texts: list[str],
        needs: list[int],
        places: Sequence[str],
        notes: Notes,
    ) -> list[Example]:
        layout, examples = self.layout, []
        rooms = each(self._room, needs, places)
        for row, tokens, room in zip(fields, layout.encode(texts), rooms, strict=True):
            notes.rows += 1
            notes.cut += len(tokens) > room or any(t != self._clip(t) for t in row.values())
            while len(tokens) > room:
                row = self._shorten(row, len(tokens) - room)
                [tokens] = layout.encode([layout.fill(row)])
            self._count(tokens, notes)
            leads = len(tokens) > len(layout.lead) and tokens[: len(layout.lead)] == layout.lead
            mask = tokens.index(self.vocabulary.mask_id) if self.kind == "masked" else 0
            examples.append(Example(tokens, len(layout.lead) * leads, mask, layout.opening(tokens)))
        return examples

    def _shorten(self, row: dict[str, str], excess: int) -> dict[str, str]:
        """Take tokens from the end of whichever field is longest at the time."""
        ends = {name: self.vocabulary.token_ends(self._clip(text)) for name, text in row.items()}
        uses = {name: self.layout.uses(name) for name in row}
        kept = {name: len(ends[name]) for name in row}
        while excess > 0 and any(kept.values()):
            longest = max(kept, key=kept.__getitem__)
            kept[longest] -= 1
            excess -= uses[longest]
        shorter = {}
        for name, text in row.items():
            if kept[name] < len(ends[name]):
                # Several tokens may spell one character, so make sure that something goes.
                text = text[: min(ends[name][kept[name] - 1], len(text) - 1)] if kept[name] else ""
            shorter[name] = self._clip(text) if ends[name] else ""
        return shorter

    def _count(self, ids: Ids, notes: Notes) -> None:
        notes.tokens += len(ids)
        notes.unknown += ids.count(self.vocabulary.unknown)
