"""The command line. Each command's module is imported only when it runs."""

import os
import sys
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name

from softprompt.cli.console import say
from softprompt.cli.parser import build_parser
from softprompt.errors import SoftpromptError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            resolve_name(f"softprompt.cli.{arguments.run}")(arguments)
            sys.stdout.flush()
    except SoftpromptError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
