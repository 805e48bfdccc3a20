"""Results go to standard output and messages to standard error, once however many processes run."""

import os
import sys
from typing import Any

from softprompt.data.results import json_line


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_main():
        print(message, file=sys.stderr)


def report(values: Any) -> None:
    if is_main():
        sys.stdout.buffer.write(json_line(values))
