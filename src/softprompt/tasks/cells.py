"""Read a list or a dict that was saved as text, as a table's cells must be."""

import ast
import json
import re
import warnings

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
