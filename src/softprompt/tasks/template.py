"""Parse a template. It is data: a field is only ever the name of a column."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from softprompt.errors import SoftpromptError, short_repr

MAX_SOFT_TOKENS = 4096
MOST_PLACEHOLDERS = 100
_SYNTAX = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


@dataclass(frozen=True)
class Field:
    column: str


@dataclass(frozen=True)
class Soft:
    count: int | None


@dataclass(frozen=True)
class Mask:
    pass


Piece = str | Field | Soft | Mask


def parse(template: str) -> tuple[Piece, ...]:
    """Split a template into literal text, fields, learned tokens and the mask."""
    pieces: list[Piece] = []
    literal: list[str] = []
    for index, part in enumerate(_SYNTAX.split(template)):
        if index % 2 == 0:
            literal.append(part)
        elif part in ("{{", "}}"):
            literal.append(part[0])
        else:
            piece, text = _placeholder(part), "".join(literal)
            pieces += [text if isinstance(piece, Field) else text.rstrip(" "), piece]
            literal = []
    if (count := len(pieces) // 2) > MOST_PLACEHOLDERS:
        raise SoftpromptError(f"A template has at most {MOST_PLACEHOLDERS} fields, not {count:,}.")
    masks = pieces.count(Mask())
    if masks > 1:
        raise SoftpromptError(f"A template has at most one {{mask}}, but this one has {masks}.")
    # Without a mask the answer comes last, and brings its own space.
    pieces.append("".join(literal) if masks else "".join(literal).rstrip(" "))
    return tuple(piece for piece in pieces if piece != "")


def escape(text: str) -> str:
    """Text as a template spells it, with no field in it."""
    return text.replace("{", "{{").replace("}", "}}")


def _placeholder(part: str) -> Piece:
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
    if name.startswith("soft:"):
        count = name.removeprefix("soft:").strip()
        if not re.fullmatch(r"[0-9]{1,4}", count) or not 1 <= int(count) <= MAX_SOFT_TOKENS:
            raise SoftpromptError(
                f"Expected {{soft:N}} with N from 1 to {MAX_SOFT_TOKENS}, but found {short_repr(part)}."
            )
        return Soft(int(count))
    return Field(name)


def show(
    pieces: Sequence[Piece],
    fields: Mapping[str, str],
    answer: str,
    literal: Callable[[str], str] = str,
) -> str:
    """A demonstration: the filled template, with its answer and no learned tokens."""
    text = ""
    for piece in pieces if Mask() in pieces else (*pieces, Mask()):
        if isinstance(piece, Mask):
            text += answer if text.endswith("\n") else " " + answer
        elif isinstance(piece, Field):
            text += fields[piece.column]
        elif isinstance(piece, str):
            text += literal(piece)
    return text


def count_soft(pieces: tuple[Piece, ...], length: int) -> list[int]:
    """The number of tokens at each `{soft}`; those with no count share what the others leave."""
    counts = [piece.count for piece in pieces if isinstance(piece, Soft)]
    if counts and not length:
        raise SoftpromptError(
            "The template has {soft}, but the task learns no input tokens to put there. "
            "Use PromptTuning or PTuning, or remove {soft}."
        )
    fixed, bare = sum(count or 0 for count in counts), counts.count(None)
    share = max((length - fixed) // bare, 1) if bare else 0
    if counts and fixed + bare * share != length:
        raise SoftpromptError(
            f"The template places {fixed + bare * share} learned tokens, but the prompt's length "
            f"is {length}. Make the counts in {{soft:N}} sum to the length."
        )
    return [count or share for count in counts]
