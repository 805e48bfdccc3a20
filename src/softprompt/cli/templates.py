"""Build a template from the names of a table's columns."""

import re
from collections.abc import Sequence

from softprompt.errors import SoftpromptError
from softprompt.tasks.template import escape


def build_template(inputs: Sequence[str], target: str) -> str:
    """Return a template with a line `Column: {column}` for each input, and one for the answer."""
    lines = [f"{as_words(name).capitalize()}: {_field(name)}" for name in inputs]
    lines.append(f"{escape(as_words(target).capitalize())}:")
    return "\n".join(lines)


def bare_template(inputs: Sequence[str]) -> str:
    """Return a template that is only the inputs, with a line for each."""
    return "\n".join(map(_field, inputs))


def _field(name: str) -> str:
    if re.search(r"[{}]|^(mask$|soft(:|$))", name.strip()):
        raise SoftpromptError(f"A template can't name the column {name!r}. Rename it.")
    return f"{{{name}}}"


def as_words(name: object) -> str:
    """Return a column's or label's name as the model reads it: `top_up` is `top up`."""
    return " ".join(str(name).replace("_", " ").split()) or str(name)
