"""Parse a template. It is data: a field is only ever the name of a column."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from softprompt.errors import SoftpromptError, short_repr

MAX_SOFT_TOKENS = 4096
MAX_PLACEHOLDERS = 100
SEPARATOR = "\n\n"
"""What stands, by default, between the instruction, each demonstration and the row."""
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


@dataclass(frozen=True)
class Field:
    """`{column}`: a cell of the row."""

    column: str


@dataclass(frozen=True)
class Soft:
    """`{soft:N}`, or `{soft}` with no count: learned tokens."""

    count: int | None


@dataclass(frozen=True)
class Mask:
    """`{mask}`: the answer's place."""


Piece = str | Field | Soft | Mask


def parse(template: str) -> tuple[Piece, ...]:
    """Split a template into literal text, fields, learned tokens and the mask."""
    pieces: list[Piece] = []
    pending: list[str] = []  # The literal text since the last placeholder.
    for index, part in enumerate(_BRACES.split(template)):
        if index % 2 == 0:
            pending.append(part)
        elif part in ("{{", "}}"):
            pending.append(part[0])
        else:
            placeholder = _parse_placeholder(part)
            text = "".join(pending)
            if not isinstance(placeholder, Field):
                text = text.rstrip(" ")  # Or the space would be a token by itself.
            pieces += [text, placeholder]
            pending = []

    num_placeholders = len(pieces) // 2
    if num_placeholders > MAX_PLACEHOLDERS:
        raise SoftpromptError(
            f"A template has at most {MAX_PLACEHOLDERS} fields, not {num_placeholders:,}."
        )
    num_masks = pieces.count(Mask())
    if num_masks > 1:
        raise SoftpromptError(f"A template has at most one {{mask}}, but this one has {num_masks}.")
    ending = "".join(pending)
    # Without a mask the answer comes last, and brings its own space.
    pieces.append(ending if num_masks else ending.rstrip(" "))
    return tuple(piece for piece in pieces if piece != "")


def escape(text: str) -> str:
    """Text as a template spells it, with no field in it."""
    return text.replace("{", "{{").replace("}", "}}")


def show(
    pieces: Sequence[Piece],
    fields: Mapping[str, str],
    answer: str,
    literal: Callable[[str], str] = str,
) -> str:
    """A demonstration: the filled template, with its answer and no learned tokens.

    The template's text, but not the row's, passes through `literal`.
    """
    if Mask() not in pieces:
        pieces = (*pieces, Mask())
    text = ""
    for piece in pieces:
        if isinstance(piece, Mask):
            text += answer if text.endswith("\n") else " " + answer
        elif isinstance(piece, Field):
            text += fields[piece.column]
        elif isinstance(piece, str):
            text += literal(piece)
    return text


def count_soft(pieces: Sequence[Piece], length: int) -> list[int]:
    """The number of tokens at each `{soft}`; those with no count share what the others leave."""
    counts = [piece.count for piece in pieces if isinstance(piece, Soft)]
    if not counts:
        return []
    if not length:
        raise SoftpromptError(
            "The template has {soft}, but the task learns no input tokens to put there. "
            "Use PromptTuning or PTuning, or remove {soft}."
        )
    if None in counts:
        remaining = length - sum(count for count in counts if count is not None)
        default = max(remaining // counts.count(None), 1)
    else:
        default = 0
    resolved = [default if count is None else count for count in counts]
    if sum(resolved) != length:
        raise SoftpromptError(
            f"The template places {sum(resolved)} learned tokens, but the prompt's length "
            f"is {length}. Make the counts in {{soft:N}} sum to the length."
        )
    return resolved


def _parse_placeholder(part: str) -> Field | Soft | Mask:
    name = part[1:-1].strip()
    if not name:
        raise SoftpromptError(
            f"Expected a field such as {{text}} in the template, but found {short_repr(part)}. "
            "Write {{ or }} for a literal brace."
        )
    if name == "mask":
        return Mask()
    if name == "soft":
        return Soft(None)
    if not name.startswith("soft:"):
        return Field(name)
    count = name.removeprefix("soft:").strip()
    if not re.fullmatch(r"[0-9]{1,4}", count) or not 1 <= int(count) <= MAX_SOFT_TOKENS:
        raise SoftpromptError(
            f"Expected {{soft:N}} with N from 1 to {MAX_SOFT_TOKENS}, but found {short_repr(part)}."
        )
    return Soft(int(count))
