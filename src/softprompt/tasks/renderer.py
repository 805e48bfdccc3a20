"""Turn a task's rows into examples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from softprompt.errors import SoftpromptError, brief
from softprompt.tasks.example import Example, Frame, Ids
from softprompt.tasks.fitting import Draft, Fitter, Notes
from softprompt.tasks.generation import Generation
from softprompt.tasks.layout import Layout
from softprompt.tasks.rows import Row, each
from softprompt.tasks.shots import Shots
from softprompt.tasks.task import Task
from softprompt.tasks.verbalizer import Verbalizer
from softprompt.tasks.vocabulary import Vocabulary

CHARACTERS_PER_TOKEN = 64
"""Text is clipped at this rate before it is tokenised, so that a huge cell costs little."""
CONTENT_FREE = ("N/A", "", "[MASK]")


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
        usual = vocabulary.tokenizer.model_max_length
        usual = frame.positions or (usual if usual < 10**6 else 512)
        self.limit = min(task.max_length or usual, frame.positions or 10**9) - prefix
        most = max(self.limit, 0) * CHARACTERS_PER_TOKEN
        self.layout = Layout(task, vocabulary, frame, soft, before_bos, most)
        self.fitter = Fitter(self.layout, task.columns, self.limit)
        self._shots = Shots(task, self.layout.shots)
        self._label_vectors = label_vectors
        self._verbalizers: dict[bool, Verbalizer] = {}
        if label_vectors:
            self._verbalizers = dict.fromkeys((False, True), Verbalizer.learned(len(task.labels)))
        empty = self.fitter.draft(dict.fromkeys(task.columns, ""), ())
        self.fitter.room(self._verbalizer("", empty).longest if task.labels else 1)

    def generation(self, options: Mapping[str, Any]) -> Generation:
        """The task's options under a call's, with a default length that leaves room for input."""
        merged = {**self.task.generation, **options}
        if merged.get("max_new_tokens") is None:
            fitting = min(Generation.max_new_tokens, self.limit // 4, self.limit - self.fitter.bare)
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
        self.fitter.room(new_tokens)
        [drafts] = self._drafts(rows, places, [0], teaching=False)
        return self.fitter.fit(drafts, [new_tokens] * len(rows), places, notes)

    def questions(
        self, rows: Sequence[Row], places: Sequence[str], notes: Notes
    ) -> list[tuple[tuple[Example, ...], ...]]:
        """Per row and draw, its input with every candidate and then any that calibrate it."""
        turns = self._drafts(rows, places, range(self.task.draws or 1), teaching=False)
        draws = [
            self._calibrated(rows, drafts, places, Notes() if turn else notes)
            for turn, drafts in enumerate(turns)
        ]
        return list(zip(*draws, strict=True))

    def _calibrated(
        self, rows: Sequence[Row], drafts: list[Draft], places: Sequence[str], notes: Notes
    ) -> list[tuple[Example, ...]]:
        columns = [[example for example, _ in self._questions(rows, drafts, places, notes)]]
        for text in CONTENT_FREE if self.task.calibrate else ():
            blanks = [self.fitter.draft(dict.fromkeys(d.fields, text), d.shots) for d in drafts]
            columns.append([e for e, _ in self._questions(rows, blanks, places, Notes())])
            if not self._label_vectors:  # Their raw probabilities are averaged.
                columns[-1] = [replace(example, absolute=True) for example in columns[-1]]
        return list(zip(*columns, strict=True))

    def lessons(
        self,
        rows: Sequence[Row],
        places: Sequence[str],
        notes: Notes,
        exact: bool = False,
        turn: int = 0,
    ) -> list[Example]:
        """Inputs with their right answers. `exact` keeps every label, however costly.

        Each `turn` has other demonstrations, if the task draws them.
        """
        [drafts], scored = self._drafts(rows, places, [turn], teaching=True), self.task.scored
        if scored is None:
            return self._targets(rows, drafts, places, notes)
        golds, lessons = each(scored.gold, rows, places), []
        questions = self._questions(rows, drafts, places, notes)
        for row, (example, words), gold in zip(rows, questions, golds, strict=True):
            answers, labels, shares = words.answers, words.labels, scored.shares(row)
            if words.costly and not (exact or shares):
                answers, labels, gold = words.cheaper(gold, example.tokens)
            lessons.append(
                replace(example, answers=answers, labels=labels, gold=gold, shares=shares)
            )
        return lessons

    def _drafts(
        self, rows: Sequence[Row], places: Sequence[str], turns: Sequence[int], teaching: bool
    ) -> Iterator[list[Draft]]:
        """The rows' filled templates, for each turn at drawing their demonstrations."""
        fields = each(self.task.fields, rows, places)
        for shots in self._shots.choose(fields, turns, teaching):
            yield [self.fitter.draft(*pair) for pair in zip(fields, shots, strict=True)]

    def _questions(
        self, rows: Sequence[Row], drafts: list[Draft], places: Sequence[str], notes: Notes
    ) -> list[tuple[Example, Verbalizer]]:
        verbalizers = each(
            lambda pair: self._verbalizer(*pair), zip(rows, drafts, strict=True), places
        )
        examples = self.fitter.fit(drafts, [words.longest for words in verbalizers], places, notes)
        mean = bool(self.task.choices) and self.task.normalize
        return [
            (replace(example, answers=words.answers, labels=words.labels, mean=mean), words)
            for example, words in zip(examples, verbalizers, strict=True)
        ]

    def _targets(
        self, rows: Sequence[Row], drafts: list[Draft], places: Sequence[str], notes: Notes
    ) -> list[Example]:
        def encode(pair: tuple[Row, Draft]) -> tuple[Ids, ...]:
            targets = [self.fitter.clip(text) for text in self.task.answers.reference(pair[0])]
            answers = self.vocabulary.encode_answers(
                targets, self.layout.after_newline(pair[1].text)
            )
            for answer in answers:
                notes.count(answer, self.vocabulary.unknown)
            if self.kind != "masked":
                return tuple((*answer, self.layout.ends[0]) for answer in answers)
            if any(len(answer) != 1 for answer in answers):
                raise SoftpromptError(
                    f"a masked LM fills its mask with one token, but {brief(targets)} is not one. "
                    "Give the task labels=, or use a model that generates."
                )
            return tuple(answers)

        answers = each(encode, zip(rows, drafts, strict=True), places)
        examples = self.fitter.fit(drafts, [max(map(len, a)) for a in answers], places, notes)
        return [replace(e, answers=a) for e, a in zip(examples, answers, strict=True)]

    def _verbalizer(self, row: Row, draft: Draft) -> Verbalizer:
        after_newline, scored = self.layout.after_newline(draft.text), self.task.scored
        if after_newline in self._verbalizers:
            return self._verbalizers[after_newline]
        assert scored is not None
        end = None if self.kind == "masked" else self.layout.ends[0]
        words = [[*map(self.fitter.clip, own)] for own in scored.candidates(row).values()]
        built = Verbalizer.build(words, self.vocabulary, after_newline, end)
        if self.task.labels:
            self._verbalizers[after_newline] = built
        return built
