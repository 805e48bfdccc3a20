"""Read cells as other programs save them: lists and dicts as text, spans, and numbers."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

DECIMAL_COMMA = re.compile(r"[-+]?\d{1,15},\d+")
GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<skip> array(?=\() | np\.\w+(?=\() | ,\s*dtype=(?:'[^']*'|\w+) )
      | (?P<value> '(?:[^'\\\n]|\\.)*+' | "(?:[^"\\\n]|\\.)*+" | True | False | None
                 | -?\d++\.?\d*+(?:e[-+]?\d+)? )
      | (?P<open> [\[{(] )
      | (?P<close> [\]})] )
      | (?P<separator> [,:] )
    )""",
    re.VERBOSE,
)


def parse_nested(cell: object) -> object:
    """Return the list or dict that a text spells out, or else the cell as it is.

    The text may be JSON, or what pandas writes for a list (`['a', 'b']`) or an array
    (`['a' 'b']`). Call this only where a list or a dict is expected, since any other cell that
    looks like one is text.
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return cell
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Of a stray backslash in a string.
            value = ast.literal_eval(_as_python_literal(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    return value if isinstance(value, list | dict) else cell


def parse_span(item: object) -> dict[str, Any] | None:
    """Return a span as a dict with `start`, `end` and `label`, or None if the item is no span.

    spaCy and doccano write `[start, end, label]`, doccano also `start_offset` and `end_offset`,
    and Label Studio a list of `labels`.
    """
    if isinstance(item, list | tuple) and len(item) == 3:
        return dict(zip(("start", "end", "label"), item, strict=True))
    if not isinstance(item, Mapping):
        return None
    span = dict(item)
    for name in ("start", "end"):
        if f"{name}_offset" in span:
            span.setdefault(name, span[f"{name}_offset"])
    labels = span.get("labels")
    if isinstance(labels, list) and len(labels) == 1:
        span.setdefault("label", labels[0])
    return span if {"start", "end", "label"} <= span.keys() else None


def parse_numbers(cell: object) -> list[float]:
    """Return each number that a cell could mean: `4,5` is 4.5, but `1,500` is 1.5 or 1500."""
    texts = [cell]
    if isinstance(cell, str) and "," in cell:
        texts = []
        if DECIMAL_COMMA.fullmatch(cell.strip()):
            texts.append(cell.replace(",", "."))
        if GROUPED_DIGITS.fullmatch(cell.strip()):
            texts.append(cell.replace(",", ""))
    try:
        return [float(text) for text in texts]  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return []


def _as_python_literal(text: str) -> str:
    """Drop NumPy's type names, and put in the commas that it leaves out.

    Without them, Python would read `['a' 'b']` as the one string `'ab'`.
    """
    parts = []
    previous = None
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None or token.lastgroup is None:
            raise ValueError("not a list or a dict")
        position = token.end()
        if token.lastgroup == "skip":
            continue
        if previous in ("value", "close") and token.lastgroup in ("value", "open"):
            parts.append(",")
        parts.append(token[token.lastgroup])
        previous = token.lastgroup
    return "".join(parts)
