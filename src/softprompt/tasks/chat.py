"""Find what a chat template puts around the user's turn."""

from dataclasses import dataclass

from jinja2 import TemplateError

from softprompt.errors import SoftpromptError, first_line
from softprompt.tasks.vocabulary import Vocabulary

_SYSTEM, _USER, _REPLY = "\ue002", "\ue003", "\ue004"


@dataclass(frozen=True)
class Chat:
    before: str = ""
    after: str = ""
    trims: bool = False
    """Whether the template strips the space around a message."""
    end: int | None = None
    """The token that closes the assistant's turn."""


def read_chat(vocabulary: Vocabulary, system: str | None) -> Chat:
    """Render the template once around stand-ins, so that no user's text passes through it."""
    tokenizer = vocabulary.tokenizer
    if not tokenizer.chat_template:
        raise SoftpromptError(
            "The task has chat=True, but this model's tokenizer has no chat template. "
            "Use a chat model, or leave chat off."
        )
    messages = [] if system is None else [{"role": "system", "content": f" {_SYSTEM} "}]
    messages.append({"role": "user", "content": f" {_USER} "})
    try:
        asked = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        messages.append({"role": "assistant", "content": _REPLY})
        answered = tokenizer.apply_chat_template(messages, tokenize=False)
    except TemplateError as error:
        raise SoftpromptError(
            f"The model's chat template refused the task: {first_line(error)}. "
            "If it has no system role, move that text into the template."
        ) from error
    if asked.count(_USER) != 1 or (system is not None and _SYSTEM not in asked):
        raise SoftpromptError(
            "The model's chat template drops or repeats a message. "
            "Leave chat off, and write the turns in the task's template."
        )
    asked = vocabulary.literal(asked)
    trims = f" {_USER} " not in asked
    before, _, after = asked.partition(_USER if trims else f" {_USER} ")
    if system is not None:
        kept = f" {_SYSTEM} " in before
        before = before.replace(*((f" {_SYSTEM} ", system) if kept else (_SYSTEM, system.strip())))
    [closing] = vocabulary.encode([vocabulary.literal(answered.rpartition(_REPLY)[2])])
    return Chat(before, after, trims, next((i for i in closing if i in vocabulary.special), None))
