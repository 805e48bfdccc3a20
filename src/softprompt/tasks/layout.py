"""Fill a template and place its special, learned and mask tokens, for one kind of backbone."""

from collections.abc import Mapping, Sequence
from itertools import count

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.chat import Chat, read_chat
from softprompt.tasks.example import ModelSpec, TokenIds
from softprompt.tasks.task import SEPARATOR, Task
from softprompt.tasks.template import Field, Mask, Piece, Soft, count_soft, show
from softprompt.tasks.vocabulary import SOFT, Vocabulary


class Layout:
    def __init__(
        self,
        task: Task,
        vocabulary: Vocabulary,
        spec: ModelSpec,
        soft: int,
        before_bos: bool,
        most: int,
    ) -> None:
        """Past `most` characters, a text can't fit, and so need not be tokenised."""
        self.vocabulary, self.most = vocabulary, most
        self.spec = spec
        if task.chat and spec.kind != "decoder":
            raise SoftpromptError(f"chat=True needs a decoder, but this model is {spec.kind}.")
        self.chat = read_chat(vocabulary, task.system) if task.chat else Chat()
        self.head = vocabulary.leading_ids
        self.tail = () if spec.kind == "decoder" else vocabulary.trailing_ids
        self._before_bos = before_bos
        self._adds_head = not task.chat  # A chat template writes its own.

        pieces = self._place_mask(task.pieces)
        counts = count_soft(pieces, soft)
        self._leading: TokenIds = () if counts else tuple(range(-1, -1 - soft, -1))
        self._inline = bool(counts)
        self.has_mask = Mask() in pieces
        self._pieces: list[str | Field] = []
        for piece in pieces:
            if isinstance(piece, Soft):
                piece = vocabulary.soft * counts.pop(0)
            elif isinstance(piece, Mask):
                piece = vocabulary.mask
            elif isinstance(piece, str):
                piece = vocabulary.literal(piece)
            self._pieces.append(piece)

        self._separator = vocabulary.literal(task.separator)
        # LM-BFF's masked LM reads the row first, and each demonstration as a sentence of its own.
        self._row_first = bool(task.draws) and spec.kind == "masked"
        if self._row_first and task.separator == SEPARATOR:
            self._separator = vocabulary.literal(vocabulary.tokenizer.sep_token or SEPARATOR)
        self._instruction = [vocabulary.literal(task.instruction)] if task.instruction else []
        self.shots = [
            show(pieces, task.fields(row), task.answers.answer_text(row), vocabulary.literal)
            for row in task.demonstrations
        ]

        eos_ids = [self.chat.end, vocabulary.tokenizer.eos_token_id, *spec.eos_ids]
        if self.has_mask:
            eos_ids[:0] = vocabulary.sentinels[1:]
        self.eos_ids: TokenIds = tuple(dict.fromkeys(end for end in eos_ids if end is not None))
        """Tokens that end an answer. The first is the one that training teaches."""
        if not self.eos_ids and spec.kind != "masked":
            raise SoftpromptError("The tokenizer has no end token. Set its eos_token.")

        # Demonstrations that are chosen by likeness differ by row, just as the fields do.
        shots = ["\0"] if task.nearest or task.draws else self.hopeful(self.shots)
        text = self.fill(dict.fromkeys(task.columns, "\0"), shots).partition("\0")[0]
        # The last token before a field may merge with the row's text.
        lead = self.encode([text.rstrip()])[0] if text.strip() else self._frame(())
        lead = lead[: len(lead) - len(self.tail)]
        self.lead: TokenIds = lead[:-1] if text.strip() and lead[-1] >= 0 else lead
        """The tokens with which nearly every row begins."""

    def hopeful(self, shots: Sequence[str]) -> list[str]:
        """The last demonstrations, up to the first that can't fit."""
        kept, room = [], self.most
        for shot in reversed(shots):
            if room <= 0:
                break
            kept.append(shot[-room:])
            room -= len(shot) + len(self._separator)
        return kept[::-1]

    def fill(self, fields: Mapping[str, str], shots: Sequence[str] = ()) -> str:
        text = "".join(p if isinstance(p, str) else fields[p.column] for p in self._pieces)
        parts = [text, *shots] if self._row_first else [*shots, text]
        text = self._separator.join([*self._instruction, *parts])
        return self.chat.before + (text.strip() if self.chat.trims else text) + self.chat.after

    def uses(self, column: str) -> int:
        return self._pieces.count(Field(column))

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        # A model can't continue from nothing, so an empty row reads as the start of a document.
        return [self._frame(ids) or self.eos_ids[:1] for ids in self.vocabulary.encode(texts)]

    def after_newline(self, text: str) -> bool:
        """Whether the answer to a filled template starts a line."""
        if self.has_mask:
            text = text.partition(self.vocabulary.mask)[0]
        elif self.spec.kind != "decoder":
            return False
        return text.endswith("\n")

    def decoder_start_ids(self, tokens: TokenIds) -> TokenIds:
        """What an encoder-decoder's decoder reads before it answers."""
        decoder_start_ids = self.spec.decoder_start_ids
        if not (decoder_start_ids and self.has_mask):
            return decoder_start_ids
        if self.vocabulary.sentinels:
            return (*decoder_start_ids, self.vocabulary.sentinels[0])
        # BART fills a mask by writing its whole input again.
        before = [token for token in tokens[: tokens.index(self.vocabulary.mask_id)] if token >= 0]
        return (*decoder_start_ids, *before[len(self.head) :])

    def _frame(self, ids: TokenIds) -> TokenIds:
        if self._inline:
            numbers = count(-1, -1)
            ids = tuple(next(numbers) if token == SOFT else token for token in ids)
        if self._adds_head:
            ids = self.head + ids
        at = len(self.head) if ids[: len(self.head)] == self.head and not self._before_bos else 0
        return ids[:at] + self._leading + ids[at:] + self.tail

    def _place_mask(self, pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
        spelling = self.vocabulary.tokenizer.mask_token or "<extra_id_0>"
        if self.spec.kind != "decoder" and any(
            isinstance(p, str) and spelling in p for p in pieces
        ):
            raise SoftpromptError(f"The template spells out {spelling}. Write {{mask}} instead.")
        if self.spec.kind == "masked" and Mask() not in pieces:
            pieces = (*pieces, Mask(), ".")
        if Mask() not in pieces:
            return pieces
        at = pieces.index(Mask())
        if self.spec.kind == "decoder":
            if pieces[at + 1 :]:
                raise SoftpromptError(
                    f"A decoder reads left to right, so nothing may follow {{mask}}, but "
                    f"{short_repr(pieces[at + 1])} does. End the template at {{mask}}."
                )
            return pieces[:at]
        if self.vocabulary.mask_id is None:
            raise SoftpromptError("The task needs a {mask}, but this tokenizer has no mask token.")
        return pieces
