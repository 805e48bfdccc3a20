"""Stop where the data can be read in several ways, and print the options that settle it."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from softprompt.errors import SoftpromptError

_MAX_READINGS = 8


class Reading(NamedTuple):
    """One way to understand the data."""

    options: list[str]
    """The words to add to the command."""
    meaning: str


def doubt(question: str, readings: Sequence[Reading], note: str = "") -> SoftpromptError:
    """Return an error that names a doubt, with the options for each reading ready to paste."""
    lines = [f"{question} Add one of these to the command:"]
    for options, meaning in readings[:_MAX_READINGS]:
        typed = shlex.join(options).replace("\n", r"\n")
        lines.append(f"  {typed}    # {meaning}")
    if note:
        lines.append(note)
    return SoftpromptError("\n".join(lines))
