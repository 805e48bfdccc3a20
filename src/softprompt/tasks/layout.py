"""Fill a template and place its special, learned and mask tokens, for one kind of backbone."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.chat import ChatFormat, ChatTemplate
from softprompt.tasks.example import Example, ModelSpec, TokenIds
from softprompt.tasks.template import SEPARATOR, Field, Mask, Piece, Soft, count_soft, show
from softprompt.tasks.vocabulary import (
    AFTER_NEWLINE,
    AFTER_WORD,
    SOFT,
    AnswerContext,
    Offsets,
    Vocabulary,
    common_length,
)

if TYPE_CHECKING:
    from softprompt.tasks.task import Task

_VARIES = "\0"
"""Stands for text that differs from row to row."""


class Layout:
    """A task's template, arranged for one backbone.

    Args:
        task: The task whose rows are to be laid out.
        vocabulary: The backbone's tokenizer.
        spec: The backbone's kind and its start and end tokens.
        num_soft_tokens: How many learned tokens the input holds.
        before_bos: Whether they precede the tokenizer's first token, if the template has no {soft}.
        max_characters: A longer text can't fit, and so need not be tokenised.
    """

    def __init__(
        self,
        task: "Task",
        vocabulary: Vocabulary,
        spec: ModelSpec,
        num_soft_tokens: int,
        before_bos: bool,
        max_characters: int,
    ) -> None:
        self.vocabulary = vocabulary
        self.spec = spec
        self.max_characters = max_characters
        self.chat = _read_chat(task, vocabulary, spec)
        self.head = vocabulary.leading_ids
        self.tail = () if spec.kind == "decoder" else vocabulary.trailing_ids
        self._extract = task.answers.extract
        self._before_bos = before_bos
        self._adds_head = not task.chat  # A chat template writes its own.

        pieces = self._place_mask(task.pieces)
        soft_counts = count_soft(pieces, num_soft_tokens)
        self.has_mask = Mask() in pieces
        self._pieces = self._mark_pieces(pieces, soft_counts)
        self._has_inline_soft = bool(soft_counts)
        self._leading_soft_ids = () if soft_counts else tuple(range(-1, -1 - num_soft_tokens, -1))

        # LM-BFF's masked LM reads the row first, and each demonstration as a sentence of its own.
        self._row_first = bool(task.draws) and spec.kind == "masked"
        separator = task.separator
        if self._row_first and separator == SEPARATOR:
            separator = vocabulary.tokenizer.sep_token or SEPARATOR
        self._separator = vocabulary.literal(separator)
        self._instruction = ""
        if task.instruction:
            self._instruction = vocabulary.literal(task.instruction) + self._separator
        self._before_earlier_answer: str | None = None
        if task.chat and task.demonstrations and task.rules.demonstrates_in_turns:
            self._before_earlier_answer, self._separator = self.chat.around_earlier_answer()
        self.demonstrations = [
            self._show(pieces, task.fields(row), task.answers.answer_text(row))
            for row in task.demonstrations
        ]
        """The text of each of the task's demonstrations."""

        split_merged = task.rules.splits_merged_tokens
        self._after_word = AFTER_WORD._replace(split_merged=split_merged)
        self._after_newline = AFTER_NEWLINE._replace(split_merged=split_merged)
        self.eos_ids = self._find_eos_ids()
        """Tokens that end an answer. The first is the one that training teaches."""
        self.closing_ids = self.chat.space_before_end + self.eos_ids[:1]
        """What follows a whole answer."""
        self.shared_prefix = self._find_shared_prefix(task)
        """The tokens with which nearly every row begins."""
        self._ending_ids = self._find_ending_ids(task)
        self._pair_separator_index = None
        if task.rules.sets_token_types and spec.has_token_types and vocabulary.has_token_types:
            self._pair_separator_index = self._find_pair_separator()

    def clip(self, text: str) -> str:
        """No more of a text than could possibly fit."""
        return text[: self.max_characters]

    def clip_demonstrations(self, demonstrations: Sequence[str]) -> list[str]:
        """The last demonstrations, back to the first one that can't possibly fit."""
        clipped = []
        room = self.max_characters
        for text in reversed(demonstrations):
            if room <= 0:
                break
            clipped.append(text[-room:])
            room -= len(text) + len(self._separator)
        return clipped[::-1]

    def fill(self, fields: Mapping[str, str], demonstrations: Sequence[str] = ()) -> str:
        """A row's whole input as text: the instruction, demonstrations and filled template."""
        row = self._fill_template(fields)
        if demonstrations and self._before_earlier_answer is not None:
            row = self.chat.trim(row)
        parts = [row, *demonstrations] if self._row_first else [*demonstrations, row]
        return self.chat.wrap(self._instruction + self._separator.join(parts))

    def count_uses(self, column: str) -> int:
        """How many times the template shows a column."""
        return self._pieces.count(Field(column))

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        """The ids of texts from `fill`, with the special and learned tokens around them."""
        encoded = [self._add_tokens(ids) for ids in self.vocabulary.encode(texts)]
        # A model can't continue from nothing, so an empty row reads as the start of a document.
        return [ids if ids else self.eos_ids[:1] for ids in encoded]

    def encode_with_offsets(self, texts: Sequence[str]) -> Iterator[tuple[TokenIds, Offsets]]:
        """Do as `encode` does, and say where each token is. An added one has no characters."""
        for ids, text_offsets in self.vocabulary.encode_with_offsets(texts):
            tokens = self._add_tokens(ids)
            # Tokens are added at the end, and before the first that a field can give.
            added_before = len(tokens) - len(ids) - len(self.tail)
            yield tokens, [(0, 0)] * added_before + [*text_offsets] + [(0, 0)] * len(self.tail)

    def offsets_in_field(self, fields: Mapping[str, str], offsets: Offsets, column: str) -> Offsets:
        """From offsets into `fill(fields)` to offsets into one field's text, at its last use."""
        original = fields[column]
        escaped = self.chat.escape(original)
        origin = self._locate(fields, column, escaped)
        shifted = [(start - origin, end - origin) for start, end in offsets]
        if escaped == original:
            return shifted
        inserted: list[int] = []  # The characters of `escaped` that the row doesn't have.
        for index, character in enumerate(escaped):
            original_index = index - len(inserted)
            if original[original_index : original_index + 1] != character:
                inserted.append(index)
        return [
            (start - bisect_left(inserted, start), end - bisect_left(inserted, end))
            for start, end in shifted
        ]

    def answer_context(self, text: str) -> AnswerContext:
        """How the answer joins a text from `fill`."""
        if self.chat.answer_context is not None:
            return self.chat.answer_context
        if self.has_mask:
            text = text.partition(self.vocabulary.mask)[0]
        elif self.spec.kind != "decoder":
            return self._after_word
        return self._after_newline if text.endswith("\n") else self._after_word

    def example(self, tokens: TokenIds, text: str) -> Example:
        """The input `tokens`, which were made from `text`, with the indices the engine needs."""
        prefix_length = len(self.shared_prefix)
        if len(tokens) <= prefix_length or tokens[:prefix_length] != self.shared_prefix:
            prefix_length = 0
        fills_mask = self.has_mask and self.spec.kind == "masked"
        ending_length = common_length(tokens[: -len(self._ending_ids) - 1 : -1], self._ending_ids)
        return Example(
            tokens,
            shared_prefix_length=prefix_length,
            mask_index=tokens.index(self.vocabulary.mask_id) if fills_mask else 0,
            decoder_start_ids=self._decoder_start_ids(tokens),
            second_segment_start=self._second_segment_start(tokens),
            answer_prefix=self.answer_context(text).prefix,
            text_end=len(tokens) - ending_length,
        )

    def _fill_template(self, fields: Mapping[str, str]) -> str:
        escape = self.chat.escape
        return "".join(p if isinstance(p, str) else escape(fields[p.column]) for p in self._pieces)

    def _show(self, pieces: Sequence[Piece], fields: Mapping[str, str], answer: str) -> str:
        """A demonstration's text. In a chat, it runs from the user's message to its answer."""
        if self._before_earlier_answer is not None:
            # Learned tokens stand only in the row itself.
            question = self.chat.trim(self._fill_template(fields).replace(self.vocabulary.soft, ""))
            answer = self.chat.trim(self.chat.escape(answer))
            return question + self._before_earlier_answer + answer
        escaped = {column: self.chat.escape(text) for column, text in fields.items()}
        return show(pieces, escaped, self.chat.escape(answer), self.vocabulary.literal)

    def _locate(self, fields: Mapping[str, str], column: str, value: str) -> int:
        """Where in `fill(fields)` the last use of a field, whose text is `value`, begins."""
        marker = self.vocabulary.marker
        marked = self.fill({**fields, column: marker})
        origin = len(marked.rpartition(marker)[0].replace(marker, value))
        opens_message = marked.startswith(marker, len(self.chat.before_user))
        if self.chat.trims_user and opens_message:
            origin -= len(value) - len(value.lstrip())
        return origin

    def _decoder_start_ids(self, tokens: TokenIds) -> TokenIds:
        """What an encoder-decoder's decoder reads before it answers."""
        start_ids = self.spec.decoder_start_ids
        if not start_ids or not self.has_mask:
            return start_ids
        if self.vocabulary.sentinels:
            return (*start_ids, self.vocabulary.sentinels[0])
        # BART fills a mask by writing its whole input again.
        mask_index = tokens.index(self.vocabulary.mask_id)
        before_mask = [token for token in tokens[:mask_index] if token >= 0]
        return (*start_ids, *before_mask[len(self.head) :])

    def _second_segment_start(self, tokens: TokenIds) -> int | None:
        if self._pair_separator_index is None:
            return None
        sep_id = self.vocabulary.tokenizer.sep_token_id
        positions = [position for position, token in enumerate(tokens) if token == sep_id]
        return positions[self._pair_separator_index] + 1

    def _add_tokens(self, ids: TokenIds) -> TokenIds:
        if self._has_inline_soft:
            soft_ids = count(-1, -1)
            ids = tuple(next(soft_ids) if token == SOFT else token for token in ids)
        if self._adds_head:
            ids = self.head + ids
        start = 0
        if ids[: len(self.head)] == self.head and not self._before_bos:
            start = len(self.head)
        return ids[:start] + self._leading_soft_ids + ids[start:] + self.tail

    def _place_mask(self, pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
        """A masked LM has a mask wherever it must give an answer, and a decoder never."""
        if self._extract is not None and Mask() in pieces:
            raise SoftpromptError(
                f"With extract=, the answer is found in {{{self._extract}}}. Remove {{mask}}."
            )
        if self.spec.kind == "sentence-encoder":
            return tuple(piece for piece in pieces if piece != Mask())
        if self.spec.kind == "decoder":
            return _remove_final_mask(pieces)
        spelling = self.vocabulary.tokenizer.mask_token or "<extra_id_0>"
        if any(isinstance(piece, str) and spelling in piece for piece in pieces):
            raise SoftpromptError(f"The template spells out {spelling}. Write {{mask}} instead.")
        if self.spec.kind == "masked" and Mask() not in pieces and self._extract is None:
            pieces = (*pieces, Mask(), ".")
        if Mask() in pieces and self.vocabulary.mask_id is None:
            raise SoftpromptError("The task needs a {mask}, but this tokenizer has no mask token.")
        return pieces

    def _mark_pieces(self, pieces: Sequence[Piece], soft_counts: list[int]) -> list[str | Field]:
        """The template with all but its fields as text that `Vocabulary` reads."""
        remaining_counts = iter(soft_counts)
        marked: list[str | Field] = []
        for piece in pieces:
            if isinstance(piece, Soft):
                marked.append(self.vocabulary.soft * next(remaining_counts))
            elif isinstance(piece, Mask):
                marked.append(self.vocabulary.mask)
            elif isinstance(piece, str):
                marked.append(self.vocabulary.literal(piece))
            else:
                marked.append(piece)
        return marked

    def _find_eos_ids(self) -> TokenIds:
        ids = [self.chat.end_id, self.vocabulary.tokenizer.eos_token_id, *self.spec.eos_ids]
        if self.has_mask:
            ids = self.vocabulary.sentinels[1:] + ids
        eos_ids = tuple(dict.fromkeys(token for token in ids if token is not None))
        if not eos_ids and self.spec.kind in ("decoder", "encoder-decoder"):
            raise SoftpromptError("The tokenizer has no end token. Set its eos_token.")
        return eos_ids

    def _find_shared_prefix(self, task: "Task") -> TokenIds:
        if task.nearest or task.draws:
            demonstrations = [_VARIES]
        else:
            demonstrations = self.clip_demonstrations(self.demonstrations)
        filled = self.fill(dict.fromkeys(task.columns, _VARIES), demonstrations)
        text = filled.partition(_VARIES)[0].rstrip()
        ids = self.encode([text])[0] if text else self._add_tokens(())
        ids = ids[: len(ids) - len(self.tail)]
        if text and ids[-1] >= 0:
            return ids[:-1]  # The last token before a field may merge with the row's text.
        return ids

    def _find_ending_ids(self, task: "Task") -> TokenIds:
        """The tokens that follow the template's last field, last first."""
        marker = self.vocabulary.marker
        ending = self.fill(dict.fromkeys(task.columns, marker)).rpartition(marker)[2]
        [ids] = self.vocabulary.encode_answers([ending], AnswerContext("a", prefix=""))
        [tokens] = self.encode([self.fill(dict.fromkeys(task.columns, "a"))])
        return tokens[::-1][: len(ids) + len(self.tail)]

    def _find_pair_separator(self) -> int | None:
        """Which of an input's [SEP] tokens is the first between two of the row's fields.

        Demonstrations bring a varying number of others. So the index counts from the start if they
        follow the row, and otherwise it is negative, and counts from the end.
        """
        tokenizer = self.vocabulary.tokenizer
        fields = {piece.column: _VARIES for piece in self._pieces if isinstance(piece, Field)}
        # The fixed text before, between and after the fields.
        spans = self.vocabulary.encode(self.fill(fields).split(_VARIES))
        counts = [ids.count(tokenizer.sep_token_id) for ids in spans]
        if not any(counts[1:-1]):
            return None
        if self._row_first:
            return counts[0]
        return -sum(counts[1:]) - self.tail.count(tokenizer.sep_token_id)


def _read_chat(task: "Task", vocabulary: Vocabulary, spec: ModelSpec) -> ChatFormat:
    if not task.chat:
        return ChatFormat()
    if spec.kind != "decoder":
        raise SoftpromptError(f"chat=True needs a decoder, but this model is {spec.kind}.")
    template = ChatTemplate(vocabulary, task.chat_options, task.chat_date)
    return task.rules.read_chat_format(template, task.system)


def _remove_final_mask(pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
    if Mask() not in pieces:
        return pieces
    if pieces[-1] != Mask():
        following = pieces[pieces.index(Mask()) + 1]
        raise SoftpromptError(
            "A decoder reads left to right, so nothing may follow {mask}, but "
            f"{short_repr(following)} does. End the template at {{mask}}."
        )
    return pieces[:-1]
