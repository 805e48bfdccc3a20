"""Turn a conversation into tokens, through the model's chat template.

Each assistant's turn is learned after exactly the input from which `predict` would write it. Most
templates only add to that input as the conversation goes on, and then one pass holds every turn.
Others rewrite earlier turns, as Qwen 3's does by dropping their thoughts, and take several passes.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from softprompt.errors import SoftpromptError
from softprompt.tasks.example import Example, TokenIds
from softprompt.tasks.messages import Message
from softprompt.tasks.truncation import TruncationStats

if TYPE_CHECKING:
    from softprompt.tasks.renderer import Renderer


class ConversationEncoder:
    """Encodes one conversation, and counts in `stats` what had to be left out of it."""

    def __init__(
        self, renderer: "Renderer", messages: Sequence[Message], stats: TruncationStats
    ) -> None:
        self._layout = renderer.layout
        self._chat = renderer.layout.chat
        self._truncator = renderer.truncator
        self._stats = stats
        num_system = next(n for n, message in enumerate(messages) if message.role != "system")
        system_texts = [message.text for message in messages[:num_system]]
        task_system = renderer.task.system
        if task_system is not None and task_system not in system_texts:
            system_texts.insert(0, task_system)
        self._system = [Message("system", "\n\n".join(system_texts))] if system_texts else []
        self._turns = messages[num_system:]
        self._start = 0  # The turns before this one have been dropped.
        self._was_cut = False

    def for_generation(self, new_tokens: int) -> Example:
        """The input from which to write the next turn, or the last if that is the assistant's."""
        end = len(self._turns)
        if self._turns[-1].role == "assistant":
            end -= 1  # It is the row's answer, which is never shown to the model.
        tokens = self._fit_input(end, new_tokens)
        self._count(tokens)
        return self._example(tokens)

    def for_training(self) -> tuple[Example, ...]:
        """As few examples as can hold every turn that is to be learned."""
        passes: list[tuple[TokenIds, list[int]]] = []  # Tokens, and the indices of those learned.
        for end, turn in enumerate(self._turns):
            if not turn.learned:
                continue
            answer = self._encode_answer(turn.text)
            tokens = self._fit_input(end, len(answer))
            indices = list(range(len(tokens), len(tokens) + len(answer)))
            if passes and tokens[: len(passes[-1][0])] == passes[-1][0]:
                _, earlier_indices = passes.pop()
                indices = earlier_indices + indices
            passes.append((tokens + answer, indices))
        self._count(passes[-1][0])
        return tuple(
            replace(self._example(tokens), objective="next_tokens", token_indices=tuple(indices))
            for tokens, indices in passes
        )

    def _encode_answer(self, text: str) -> TokenIds:
        layout = self._layout
        text = self._chat.prepare_answer(layout.clip(text))
        [ids] = layout.vocabulary.encode_answers([text], layout.answer_context(""))
        return ids + layout.closing_ids

    def _fit_input(self, end: int, answer_length: int) -> TokenIds:
        """The turns before `end`, less as many old exchanges as leaves room for the answer."""
        max_length = self._truncator.max_input_length(answer_length)
        tokens = self._encode_if_fits(self._turns[self._start : end], max_length)
        if tokens is not None:
            return tokens

        def fits(start: int) -> bool:
            return self._encode_if_fits(self._turns[start:end], max_length) is not None

        starts = [n for n in range(self._start, end) if self._turns[n].role == "user"]
        first_that_fits = bisect_left(starts, True, key=fits)
        if first_that_fits < len(starts):
            self._start = starts[first_that_fits]
            return self._encode(self._turns[self._start : end])
        self._start = starts[-1]
        return self._cut_question(self._turns[self._start : end], max_length)

    def _cut_question(self, turns: Sequence[Message], max_length: int) -> TokenIds:
        """With no older turn left to drop, the end of the user's message goes."""
        self._was_cut = True
        question, *later_turns = turns

        def shortened(length: int) -> list[Message]:
            return [question._replace(text=question.text[:length]), *later_turns]

        def is_too_long(length: int) -> bool:
            return self._encode_if_fits(shortened(length), max_length) is None

        lengths = range(len(self._layout.clip(question.text)) + 1)
        length = bisect_left(lengths, True, key=is_too_long) - 1
        if length < 0:
            raise SoftpromptError(
                f"the system message leaves no room for a turn in {max_length:,} tokens. "
                "Shorten it, or the answer (max_new_tokens, when generating)."
            )
        return self._encode(shortened(length))

    def _encode_if_fits(self, turns: Sequence[Message], max_length: int) -> TokenIds | None:
        # These two are checked first, so that a huge conversation is never rendered.
        if len(turns) > max_length:
            return None
        if sum(len(turn.text) for turn in [*self._system, *turns]) > self._layout.max_characters:
            return None
        tokens = self._encode(turns)
        return tokens if len(tokens) <= max_length else None

    def _encode(self, turns: Sequence[Message]) -> TokenIds:
        messages = [(message.role, message.text) for message in [*self._system, *turns]]
        [tokens] = self._layout.encode([self._chat.render_conversation(messages)])
        return tokens

    def _example(self, tokens: TokenIds) -> Example:
        # The turns interleave with the answers, so the text has no end after which to read them.
        example = replace(self._layout.example(tokens, ""), text_end=0)
        if example.shared_prefix_length:
            return example
        # With a system message of its own, a row still shares the learned tokens that lead it.
        last_learned = max((n for n, token in enumerate(tokens) if token < 0), default=-1)
        return replace(example, shared_prefix_length=last_learned + 1)

    def _count(self, tokens: TokenIds) -> None:
        self._stats.rows += 1
        self._stats.cut += self._was_cut
        self._stats.lost_turns += self._start > 0
        self._stats.count_tokens(tokens, self._layout.vocabulary.unknown)
