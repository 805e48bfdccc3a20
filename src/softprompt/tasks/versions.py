"""All that differs between the versions of rendering.

A learned prompt only works on the tokens that it was trained with. So a task keeps, for good, the
rules under which it was made, even where later ones are better. Version 1 is that of every prompt
file and checkpoint of format 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

from softprompt.tasks.answers.text import strip_keeping_indent
from softprompt.tasks.chat import (
    ANSWER,
    SYSTEM,
    USER,
    ChatFormat,
    ChatTemplate,
    read_chat_format,
    require_once,
    require_system,
)


@dataclass(frozen=True)
class RenderingRules:
    """The choices in which two versions differ."""

    read_chat_format: Callable[[ChatTemplate, str | None], ChatFormat]
    strip_answer: Callable[[str], str]
    fixes_chat_date: bool
    """A chat template prints the day on which the task was made, and not today."""
    splits_merged_tokens: bool
    """An answer whose first token would swallow the input's last is tokenised apart from it."""
    sets_token_types: bool
    """The second text of a pair has token type 1."""
    hides_duplicates: bool
    """No row is shown a demonstration with its text. Otherwise that holds only in training."""
    pools_as_declared: bool
    """The embedder behind `nearest` pools as its checkpoint says. Otherwise it takes the mean."""
    refuses_unknown_labels: bool
    """A label word that is wholly `<unk>` is an error. Otherwise it is a warning."""
    reads_conversations: bool
    """A chat task's lone field may hold a list of messages. Otherwise it is always text."""
    demonstrates_in_turns: bool
    """A chat task's demonstrations are earlier turns. Otherwise they are in the user's message."""


def _read_chat_format_1(template: ChatTemplate, system: str | None) -> ChatFormat:
    """The answer follows the generation prompt, and takes a space unless it starts a line."""
    padded_system, padded_user = f" {SYSTEM} ", f" {USER} "
    question = [("user", padded_user)]
    if system is not None:
        question.insert(0, ("system", padded_system))
    prompt = require_once(USER, template.render(question, add_generation_prompt=True))
    trims_user = padded_user not in prompt
    before_user, _, after_user = prompt.partition(USER if trims_user else padded_user)
    if system is not None and padded_system in before_user:
        before_user = before_user.replace(padded_system, system)
    elif system is not None:
        require_system(prompt)
        before_user = before_user.replace(SYSTEM, system.strip())

    answered = template.render([*question, ("assistant", ANSWER)])
    [closing] = template.vocabulary.encode([answered.rpartition(ANSWER)[2]])
    end_id = next((token for token in closing if token in template.vocabulary.special), None)
    return ChatFormat(before_user, after_user, trims_user, end_id)


CURRENT_VERSION = 2
RULES = {
    1: RenderingRules(
        read_chat_format=_read_chat_format_1,
        strip_answer=str.strip,
        fixes_chat_date=False,
        splits_merged_tokens=False,
        sets_token_types=False,
        hides_duplicates=False,
        pools_as_declared=False,
        refuses_unknown_labels=False,
        reads_conversations=False,
        demonstrates_in_turns=False,
    ),
    2: RenderingRules(
        read_chat_format=read_chat_format,
        strip_answer=strip_keeping_indent,
        fixes_chat_date=True,
        splits_merged_tokens=True,
        sets_token_types=True,
        hides_duplicates=True,
        pools_as_declared=True,
        refuses_unknown_labels=True,
        reads_conversations=True,
        demonstrates_in_turns=True,
    ),
}
