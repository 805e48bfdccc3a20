"""Results go to standard output and messages to standard error, once however many processes run."""

import os
import sys

from softprompt.data.results import json_line


def is_main() -> bool:
    """Whether this is the only process, or the first of those that a launcher started."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print a message for the user."""
    if is_main():
        print(message, file=sys.stderr)


def show(text: object) -> None:
    """Print a result as text. What the console's encoding lacks, such as an emoji, is escaped."""
    if is_main():
        encoding = sys.stdout.encoding
        print(str(text).encode(encoding, "backslashreplace").decode(encoding))


def report(values: object) -> None:
    """Print a result as one line of JSON."""
    if is_main():
        sys.stdout.buffer.write(json_line(values))
