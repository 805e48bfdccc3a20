"""The command line. Each command's module is imported only when it runs."""

import os
import re
import sys
import warnings
from collections.abc import Sequence

from softprompt.cli.console import say
from softprompt.cli.parser import build_parser
from softprompt.errors import SoftpromptError, first_line

_OUT_OF_MEMORY = re.compile("out of memory|allocate memory")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    arguments = build_parser(argv).parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            arguments.run(arguments)
            sys.stdout.flush()
    except SoftpromptError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130  # As a shell reports a program that SIGINT ended.
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        _discard_output()
        return 141
    except OSError as error:  # Such as a full disk under standard output.
        _discard_output()
        return _fail(f"Can't go on: {first_line(error)}.")
    except (MemoryError, RuntimeError) as error:
        # torch has a class for this on a GPU, but not on a CPU.
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        return _fail("Out of memory. Try a smaller model or batch, or --dtype bfloat16.")
    return 0


def _discard_output() -> None:
    """Point standard output at nothing, or Python would fail again as it flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1
