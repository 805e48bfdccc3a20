"""Turn a task's rows into examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.demonstrations import DemonstrationSelector
from softprompt.tasks.example import Example, ModelSpec, TokenIds
from softprompt.tasks.generation import GenerationOptions
from softprompt.tasks.layout import Layout
from softprompt.tasks.rows import Row, map_rows
from softprompt.tasks.task import Task
from softprompt.tasks.truncation import Draft, TruncationStats, Truncator
from softprompt.tasks.verbalizer import Verbalizer
from softprompt.tasks.vocabulary import Vocabulary

CHARACTERS_PER_TOKEN = 64
"""Text is clipped at this rate before it is tokenised, so that a huge cell costs little."""
CONTENT_FREE = ("N/A", "", "[MASK]")


class Renderer:
    """A task bound to a tokenizer, with `soft` learned tokens and `prefix` positions taken.

    With `label_vectors`, the labels are learned instead of spelt.
    Its methods take `row_locations`, which name the rows in errors.
    """

    def __init__(
        self,
        task: Task,
        vocabulary: Vocabulary,
        spec: ModelSpec,
        soft: int = 0,
        prefix: int = 0,
        label_vectors: bool = False,
        before_bos: bool = False,
        embed: Callable[[Sequence[str]], Any] | None = None,
    ) -> None:
        self.task = task
        self.vocabulary = vocabulary
        self.kind = spec.kind
        usual = vocabulary.tokenizer.model_max_length
        usual = spec.positions or (usual if usual < 10**6 else 512)
        self.limit = min(task.max_length or usual, spec.positions or 10**9) - prefix
        most = max(self.limit, 0) * CHARACTERS_PER_TOKEN
        self.layout = Layout(task, vocabulary, spec, soft, before_bos, most)
        self.truncator = Truncator(self.layout, task.columns, self.limit)
        self._shots = DemonstrationSelector(task, self.layout.shots, embed)
        self._label_vectors = label_vectors
        self._verbalizers: dict[bool, Verbalizer] = {}
        if label_vectors:
            self._verbalizers = dict.fromkeys((False, True), Verbalizer.learned(len(task.labels)))
        empty = self.truncator.draft(dict.fromkeys(task.columns, ""), ())
        self.truncator.room(self._verbalizer("", empty).longest if task.labels else 1)

    def generation(self, options: Mapping[str, Any]) -> GenerationOptions:
        """The task's options under a call's, with a default length that leaves room for input."""
        merged = {**self.task.generation, **options}
        if merged.get("max_new_tokens") is None:
            fitting = min(
                GenerationOptions.max_new_tokens, self.limit // 4, self.limit - self.truncator.bare
            )
            merged["max_new_tokens"] = max(fitting, merged.get("min_new_tokens") or 1)
        # A call that asks for one way of decoding overrides the task's other way.
        if (options.get("num_beams") or 1) > 1:
            merged["do_sample"] = GenerationOptions.parse(options).do_sample
        elif GenerationOptions.parse(options).do_sample:
            merged |= {"num_beams": 1, "do_sample": True}
        generation = GenerationOptions.parse(merged)
        if self.kind == "masked":
            return replace(generation, max_new_tokens=1, num_beams=1)
        return generation

    def clean_answer(self, text: str, tokens: Sequence[int], example: Example) -> str:
        """The answer in `text`, which was decoded from the `tokens` generated for `example`."""
        return text.strip()

    def encode_for_generation(
        self,
        rows: Sequence[Row],
        row_locations: Sequence[str],
        stats: TruncationStats,
        new_tokens: int,
    ) -> list[Example]:
        """Inputs to generate from, with room for the new tokens."""
        self.truncator.room(new_tokens)
        [drafts] = self._drafts(rows, row_locations, [0], teaching=False)
        return self.truncator.fit(drafts, [new_tokens] * len(rows), row_locations, stats)

    def encode_for_scoring(
        self, rows: Sequence[Row], row_locations: Sequence[str], stats: TruncationStats
    ) -> list[tuple[tuple[Example, ...], ...]]:
        """Per row and draw, its input with every candidate and then any that calibrate it."""
        turns = self._drafts(rows, row_locations, range(self.task.draws or 1), teaching=False)
        draws = [
            self._calibrated(rows, drafts, row_locations, TruncationStats() if turn else stats)
            for turn, drafts in enumerate(turns)
        ]
        return list(zip(*draws, strict=True))

    def _calibrated(
        self,
        rows: Sequence[Row],
        drafts: list[Draft],
        row_locations: Sequence[str],
        stats: TruncationStats,
    ) -> list[tuple[Example, ...]]:
        columns = [[example for example, _ in self._questions(rows, drafts, row_locations, stats)]]
        for text in CONTENT_FREE if self.task.calibrate else ():
            blanks = [self.truncator.draft(dict.fromkeys(d.fields, text), d.shots) for d in drafts]
            columns.append(
                [e for e, _ in self._questions(rows, blanks, row_locations, TruncationStats())]
            )
            if not self._label_vectors:  # Their raw probabilities are averaged.
                columns[-1] = [replace(example, absolute=True) for example in columns[-1]]
        return list(zip(*columns, strict=True))

    def encode_for_training(
        self,
        rows: Sequence[Row],
        row_locations: Sequence[str],
        stats: TruncationStats,
        exact: bool = False,
        turn: int = 0,
    ) -> list[Example]:
        """Inputs with their right answers. `exact` keeps every label, however costly.

        Each `turn` has other demonstrations, if the task draws them.
        """
        [drafts], scored = (
            self._drafts(rows, row_locations, [turn], teaching=True),
            self.task.scored,
        )
        if scored is None:
            return self._targets(rows, drafts, row_locations, stats)
        golds, lessons = map_rows(scored.gold, rows, row_locations), []
        questions = self._questions(rows, drafts, row_locations, stats)
        for row, (example, words), gold in zip(rows, questions, golds, strict=True):
            answers, labels, shares = words.answers, words.labels, scored.target_probs(row)
            if words.costly and not (exact or shares):
                answers, labels, gold = words.cheaper(gold, example.tokens)
            lessons.append(
                replace(example, answers=answers, labels=labels, gold=gold, target_probs=shares)
            )
        return lessons

    def _drafts(
        self,
        rows: Sequence[Row],
        row_locations: Sequence[str],
        turns: Sequence[int],
        teaching: bool,
    ) -> Iterator[list[Draft]]:
        """The rows' filled templates, for each turn at drawing their demonstrations."""
        fields = map_rows(self.task.fields, rows, row_locations)
        for shots in self._shots.choose(fields, turns, teaching):
            yield [self.truncator.draft(*pair) for pair in zip(fields, shots, strict=True)]

    def _questions(
        self,
        rows: Sequence[Row],
        drafts: list[Draft],
        row_locations: Sequence[str],
        stats: TruncationStats,
    ) -> list[tuple[Example, Verbalizer]]:
        verbalizers = map_rows(
            lambda pair: self._verbalizer(*pair), zip(rows, drafts, strict=True), row_locations
        )
        examples = self.truncator.fit(
            drafts, [words.longest for words in verbalizers], row_locations, stats
        )
        mean = bool(self.task.choices) and self.task.normalize
        return [
            (replace(example, answers=words.answers, labels=words.labels, mean=mean), words)
            for example, words in zip(examples, verbalizers, strict=True)
        ]

    def _targets(
        self,
        rows: Sequence[Row],
        drafts: list[Draft],
        row_locations: Sequence[str],
        stats: TruncationStats,
    ) -> list[Example]:
        def encode(pair: tuple[Row, Draft]) -> tuple[TokenIds, ...]:
            targets = [self.truncator.clip(text) for text in self.task.answers.reference(pair[0])]
            answers = self.vocabulary.encode_answers(
                targets, self.layout.after_newline(pair[1].text)
            )
            for answer in answers:
                stats.count(answer, self.vocabulary.unknown)
            if self.kind != "masked":
                return tuple((*answer, self.layout.eos_ids[0]) for answer in answers)
            if any(len(answer) != 1 for answer in answers):
                raise SoftpromptError(
                    f"a masked LM fills its mask with one token, but {short_repr(targets)} is not one. "
                    "Give the task labels=, or use a model that generates."
                )
            return tuple(answers)

        answers = map_rows(encode, zip(rows, drafts, strict=True), row_locations)
        examples = self.truncator.fit(
            drafts, [max(map(len, a)) for a in answers], row_locations, stats
        )
        return [replace(e, answers=a) for e, a in zip(examples, answers, strict=True)]

    def _verbalizer(self, row: Row, draft: Draft) -> Verbalizer:
        after_newline, scored = self.layout.after_newline(draft.text), self.task.scored
        if after_newline in self._verbalizers:
            return self._verbalizers[after_newline]
        assert scored is not None
        end = None if self.kind == "masked" else self.layout.eos_ids[0]
        words = [[*map(self.truncator.clip, own)] for own in scored.candidates(row).values()]
        built = Verbalizer.build(words, self.vocabulary, after_newline, end)
        if self.task.labels:
            self._verbalizers[after_newline] = built
        return built
