"""Turn a task's rows into examples. This is where a row is tokenised."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from softprompt.errors import SoftpromptError
from softprompt.tasks.answers import Scored
from softprompt.tasks.demonstrations import DemonstrationSelector, Embed
from softprompt.tasks.encoded_row import CandidatesRow, EncodedRow
from softprompt.tasks.example import Example, ModelSpec
from softprompt.tasks.generation import GenerationOptions
from softprompt.tasks.layout import Layout
from softprompt.tasks.rows import Row, map_rows
from softprompt.tasks.task import Task
from softprompt.tasks.token_probs import with_token_probs
from softprompt.tasks.truncation import FilledTemplate, TruncationStats, Truncator
from softprompt.tasks.verbalizer import Verbalizer, check_spelling
from softprompt.tasks.vocabulary import AnswerContext, Vocabulary
from softprompt.tasks.windows import Window, split_into_windows

CHARACTERS_PER_TOKEN = 64
"""Text is clipped at this rate before it is tokenised, so that a huge cell costs little."""
DEFAULT_MAX_LENGTH = 512
"""The limit where neither the model nor its tokenizer states one."""
CONTENT_FREE = ("N/A", "", "[MASK]")
"""The inputs whose probabilities a calibrated task divides out."""


@dataclass(frozen=True)
class FilledRows:
    """Rows on their way to becoming examples."""

    rows: Sequence[Row]
    inputs: Sequence[FilledTemplate]
    locations: Sequence[str]
    stats: TruncationStats

    def map[Result](self, function: Callable[[Row, FilledTemplate], Result]) -> list[Result]:
        """Call `function` on each row and its input, and say in an error which row it was."""
        pairs = zip(self.rows, self.inputs, strict=True)
        return map_rows(lambda pair: function(*pair), pairs, self.locations)


class Renderer:
    """A task bound to a tokenizer.

    Its methods take `row_locations`, which name the rows in errors, and count losses in `stats`.

    Args:
        task: The task whose rows it renders.
        vocabulary: The backbone's tokenizer.
        spec: The backbone's kind and limits.
        num_soft_tokens: The number of learned tokens in the input.
        prefix_length: The number of positions that a learned prefix takes.
        label_vectors: Whether the labels are learned vectors, and not words.
        before_bos: Whether leading learned tokens precede the tokenizer's first token.
        embed: Embeds texts, for a task that picks demonstrations by similarity.
    """

    def __init__(
        self,
        task: Task,
        vocabulary: Vocabulary,
        spec: ModelSpec,
        num_soft_tokens: int = 0,
        prefix_length: int = 0,
        label_vectors: bool = False,
        before_bos: bool = False,
        embed: Embed | None = None,
    ) -> None:
        self.task = task
        self.vocabulary = vocabulary
        self.kind = spec.kind
        self._long_texts = task.long_texts
        if task.answers.generates:
            self._require_generation()
        self.limit = _max_length(task, vocabulary, spec) - prefix_length
        """How many tokens a row may take."""
        max_characters = max(self.limit, 0) * CHARACTERS_PER_TOKEN
        self.layout = Layout(task, vocabulary, spec, num_soft_tokens, before_bos, max_characters)
        self.truncator = Truncator(
            self.layout, task.columns, self.limit, self._long_texts == "keep_end"
        )
        self._selector = DemonstrationSelector(task, self.layout.demonstrations, embed)
        self._label_vectors = label_vectors
        self._verbalizers: dict[AnswerContext, Verbalizer] = {}

        # Refuse now a task whose labels can't be told apart, or that leaves no room for a row.
        answer_length = 1
        if task.labels and not label_vectors:
            answer_length = self.label_verbalizer(self.truncator.empty).max_length
            words = [self.layout.clip(w) for words in task.verbalizer.values() for w in words]
            check_spelling(words, vocabulary, refuse=task.rules.refuses_unknown_labels)
        self.truncator.max_input_length(answer_length)

    def generation(self, options: Mapping[str, object]) -> GenerationOptions:
        """The task's options under a call's, with a default length that leaves room for input."""
        requested = GenerationOptions.parse(options)
        merged = {**self.task.generation, **options}
        # A call that asks for one way of decoding overrides the task's other way.
        if requested.num_beams > 1:
            merged["do_sample"] = False
        elif requested.do_sample:
            merged.update(num_beams=1, do_sample=True)
        generation = GenerationOptions.parse(merged)
        if self.kind == "masked":
            return replace(generation, max_new_tokens=1, num_beams=1)
        if merged.get("max_new_tokens") is None:
            room = min(self.limit // 4, self.limit - self.truncator.min_length)
            length = max(min(generation.max_new_tokens, room), generation.min_new_tokens, 1)
            return replace(generation, max_new_tokens=length)
        return generation

    def encode_for_generation(
        self,
        rows: Sequence[Row],
        row_locations: Sequence[str],
        stats: TruncationStats,
        new_tokens: int,
    ) -> list[Example]:
        """Inputs to generate from, with room for `new_tokens`."""
        self._require_generation()
        self.truncator.max_input_length(new_tokens)  # If they can't fit, no one row is to blame.
        [batch] = self._fill(rows, row_locations, stats, draws=[0], training=False)
        return self.task.answers.encode_for_generation(self, batch, new_tokens)

    def encode_for_prediction(
        self, rows: Sequence[Row], row_locations: Sequence[str], stats: TruncationStats
    ) -> Sequence[EncodedRow]:
        """For a task that doesn't generate, each row's inputs and how to read their scores."""
        numbers = range(self.task.draws or 1)
        draws = list(self._fill(rows, row_locations, stats, numbers, training=False))
        return self.task.answers.encode_for_prediction(self, draws)

    def training_examples(
        self,
        rows: Sequence[Row],
        row_locations: Sequence[str],
        stats: TruncationStats,
        exact: bool = False,
        epoch: int = 0,
    ) -> list[tuple[Example, ...]]:
        """Each row's inputs with their right answers. Its loss is the mean of theirs.

        `exact` keeps every label, however many there are. If the task draws its demonstrations,
        each `epoch` has a draw of its own.
        """
        [batch] = self._fill(rows, row_locations, stats, draws=[epoch], training=True)
        batch, counts = self._as_windows(batch)
        encoded = self.task.answers.encode_for_training(self, batch, exact)
        tuples = [item if isinstance(item, tuple) else (item,) for item in encoded]
        by_row = [tuple(chain.from_iterable(group)) for group in _split(tuples, counts)]
        return list(map(with_token_probs, rows, by_row))

    def encode_candidates(self, draws: Sequence[FilledRows]) -> list[CandidatesRow]:
        """The rows with every candidate, in each of their windows and draws of demonstrations."""
        scored = self.task.scored
        assert scored is not None
        encoded: list[list[tuple[Example, ...]]] = [[] for _ in draws[0].rows]
        for draw in draws:
            batch, counts = self._as_windows(draw)
            variants = [[example for example, _ in scored.encode_candidates(self, batch)]]
            if self.task.calibrate:
                variants += [self._content_free(scored, batch, text) for text in CONTENT_FREE]
            by_window = list(zip(*variants, strict=True))
            for readings, windows in zip(encoded, _split(by_window, counts), strict=True):
                readings.extend(windows)
        pairs = zip(draws[0].rows, encoded, strict=True)
        return [CandidatesRow(scored, row, readings) for row, readings in pairs]

    def windows(self, batch: FilledRows, answer_lengths: Sequence[int]) -> list[list[Window]]:
        """Each row's windows over the column that is extracted from, or else its longest."""
        column = self.task.answers.extract
        return split_into_windows(
            self.truncator, batch.inputs, column, answer_lengths, batch.locations, batch.stats
        )

    def clean_answer(self, text: str, tokens: Sequence[int], example: Example) -> str:
        """The answer in `text`, which was decoded from the `tokens` generated for `example`."""
        text = self.vocabulary.dropped_spaces(tokens) + text
        return self.task.rules.strip_answer(text.removeprefix(example.answer_prefix))

    def fit(self, batch: FilledRows, answer_lengths: Sequence[int]) -> list[Example]:
        """Each row's input as tokens, cut to leave room for an answer of the given length."""
        return self.truncator.fit(batch.inputs, answer_lengths, batch.locations, batch.stats)

    def label_verbalizer(self, filled: FilledTemplate) -> Verbalizer:
        """The task's labels as the tokens that follow this input."""
        context = self.layout.answer_context(filled.text)
        if context not in self._verbalizers:
            label_words = self.task.verbalizer.values()
            if self._label_vectors:
                self._verbalizers[context] = Verbalizer.from_label_vectors(len(label_words))
            else:
                self._verbalizers[context] = Verbalizer.from_words(
                    label_words, self.layout, context
                )
        return self._verbalizers[context]

    def _fill(
        self,
        rows: Sequence[Row],
        row_locations: Sequence[str],
        stats: TruncationStats,
        draws: Sequence[int],
        training: bool,
    ) -> Iterator[FilledRows]:
        """The rows in their template, for each draw of demonstrations."""
        fields = map_rows(self.task.fields, rows, row_locations)
        for demonstrations in self._selector.choose(fields, draws, training, stats):
            inputs = list(map(self.truncator.fill, fields, demonstrations))
            yield FilledRows(rows, inputs, row_locations, stats)
            stats = TruncationStats()  # A row's losses are counted for its first draw only.

    def _as_windows(self, batch: FilledRows) -> tuple[FilledRows, list[int]]:
        """If labels are read in windows, a row for each window. Also how many each row became."""
        scored = self.task.scored
        if scored is None or self._long_texts != "windows":
            return batch, [1] * len(batch.rows)
        lengths = batch.map(lambda row, filled: scored.verbalizer(self, row, filled).max_length)
        by_row = self.windows(batch, lengths)
        rows, inputs, locations = [], [], []
        for row, location, windows in zip(batch.rows, batch.locations, by_row, strict=True):
            rows += [row] * len(windows)
            locations += [location] * len(windows)
            inputs += [window.filled for window in windows]
        batch.stats.rows -= len(rows) - len(batch.rows)  # `fit` will count each window as a row.
        return FilledRows(rows, inputs, locations, batch.stats), [len(w) for w in by_row]

    def _require_generation(self) -> None:
        if self.kind == "sentence-encoder":
            raise SoftpromptError(
                "This model is a sentence encoder, so it can't write text. Give the task labels= "
                "or extract=, or use a model that generates."
            )
        if self.task.answers.extract is not None:
            raise SoftpromptError("A task with extract= writes no text. Use predict.")

    def _content_free(self, scored: Scored, batch: FilledRows, text: str) -> list[Example]:
        """Each row with `text` in all its fields, under the same demonstrations."""
        fields = dict.fromkeys(self.task.columns, text)
        inputs = [self.truncator.fill(fields, filled.demonstrations) for filled in batch.inputs]
        blanks = replace(batch, inputs=inputs, stats=TruncationStats())
        examples = [example for example, _ in scored.encode_candidates(self, blanks)]
        if self._label_vectors:
            return examples
        # Their raw probabilities are averaged, so scores up to a constant won't do.
        return [replace(example, absolute=True) for example in examples]


def _split[Result](items: Sequence[Result], counts: Sequence[int]) -> list[list[Result]]:
    """Consecutive groups of `items`, of the given sizes."""
    remaining = iter(items)
    return [list(islice(remaining, count)) for count in counts]


def _max_length(task: Task, vocabulary: Vocabulary, spec: ModelSpec) -> int:
    wanted = task.max_length or spec.max_length
    if spec.positions:
        return min(wanted or spec.positions, spec.positions)
    if wanted:
        return wanted
    stated = vocabulary.tokenizer.model_max_length  # A huge number means that there is none.
    return stated if stated < 10**6 else DEFAULT_MAX_LENGTH
