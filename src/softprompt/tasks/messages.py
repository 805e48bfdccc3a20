"""Read a conversation's messages, in OpenAI's form or ShareGPT's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from softprompt.errors import SoftpromptError, error_context, format_list, short_repr
from softprompt.tasks.rows import as_python, as_text

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
"""From each spelling of a role to the one that chat templates know."""


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str
    text: str
    learned: bool = False
    """Whether it is an assistant's turn that training should teach."""


def read_messages(cell: Sequence[object]) -> list[Message]:
    """Check a list of messages, and return them with their roles under the standard names."""
    messages = []
    for number, value in enumerate(cell, 1):
        with error_context(f"message {number}"):
            messages.append(_read_message(value))
    if not any(message.role == "user" for message in messages):
        raise SoftpromptError("expected a conversation, but it has no message from the user.")
    return messages


def read_reply(cell: Sequence[object]) -> str:
    """Return the text of a list that holds only the assistant's answer, as TRL's `completion`."""
    messages = [_read_message(value) for value in cell]
    roles = [message.role for message in messages]
    if roles != ["assistant"]:
        raise SoftpromptError(
            f"expected one assistant's message as the answer, but found {format_list(roles)}."
        )
    return messages[0].text


def _read_message(value: object) -> Message:
    if not isinstance(value, Mapping):
        raise SoftpromptError(
            f"expected a dict with 'role' and 'content', but found {short_repr(value)}."
        )
    # A table that mixes both forms has every key in every message, with None for those unused.
    is_sharegpt = value.get("role") is None and value.get("from") is not None
    role_key, text_key = ("from", "value") if is_sharegpt else ("role", "content")
    spelling = value.get(role_key)
    role = ROLES.get(spelling.strip().lower()) if isinstance(spelling, str) else None
    if role is None:
        raise SoftpromptError(
            f"expected one of the roles {format_list(ROLES)}, but found {short_repr(spelling)}. "
            "Rename the role, or leave the message out."
        )
    if as_python(value.get("tool_calls")) or value.get("function_call"):
        raise SoftpromptError("tool calls are not supported. Write the call in the message's text.")

    text = _read_content(as_python(value.get(text_key)), text_key)
    if role != "assistant":
        return Message(role, text)
    thoughts_key = "reasoning_content" if value.get("reasoning_content") else "thinking"
    if value.get(thoughts_key):
        thoughts = as_text(value[thoughts_key], thoughts_key)
        text = f"<think>\n{thoughts.strip()}\n</think>\n\n{text}"
    weight = value.get("weight")
    if weight not in (None, 0, 1):
        raise SoftpromptError(f"expected a weight of 0 or 1, but found {short_repr(weight)}.")
    return Message(role, text, learned=weight != 0)


def _read_content(content: object, key: str) -> str:
    """A message's text, which OpenAI's form may give as a list of parts."""
    if not isinstance(content, list | tuple):
        return as_text(content, key)
    texts = []
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            found = part.get("type") if isinstance(part, Mapping) else part
            raise SoftpromptError(
                f"expected parts of the type 'text', but found {short_repr(found)}. Remove it."
            )
        texts.append(as_text(part.get("text"), "text"))
    return "\n".join(texts)
