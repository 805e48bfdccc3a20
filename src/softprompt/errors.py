"""What softprompt raises and warns of, and helpers for writing those messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Integral


class SoftpromptError(Exception):
    """The base of every error that a user can cause."""


class SoftpromptWarning(UserWarning):
    """The work went on, but its result may not be what was meant."""


def overflow() -> SoftpromptError:
    """The error for scores that are not numbers."""
    return SoftpromptError(
        "The model's scores are NaN. Load it with dtype='float32' or, if it already is, replace "
        "the prompt, whose values are too large."
    )


def missing_packages(purpose: str, *packages: str) -> SoftpromptError:
    """The error for a feature whose optional packages are not installed."""
    # The packages are named, since `pip install '.[extra]'` works only inside a checkout.
    return SoftpromptError(
        f"{purpose} needs {' and '.join(packages)}. Install with: pip install {' '.join(packages)}"
    )


@contextmanager
def error_context(location: str) -> Iterator[None]:
    """Begin the message of any `SoftpromptError` from the block with `location`."""
    try:
        yield
    except SoftpromptError as error:
        raise SoftpromptError(f"{location}: {error}") from None


def format_list(names: Iterable[object], max_items: int = 12) -> str:
    """Quote the first few of `names` for a message."""
    quoted = [short_repr(name) for name in islice(names, max_items + 1)]
    if len(quoted) > max_items:
        quoted[max_items] = "..."
    return ", ".join(quoted) if quoted else "none"


def short_repr(value: object, max_length: int = 80) -> str:
    """Quote a user's value without flooding the message."""
    text = repr(value).replace("\n", " ")
    return text if len(text) <= max_length else text[:max_length] + "..."


def one_line(text: str, max_length: int = 80) -> str:
    """A user's text as one short line, with escapes for whatever a terminal would act on."""
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return escape_unprintable(text)


def escape_unprintable(text: str) -> str:
    """A stranger's text must not be able to steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_line(error: BaseException) -> str:
    """The first line of an error's message or, if it has none, the name of its class."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def require_count(name: str, value: object, minimum: int = 1, maximum: int = 10**9) -> int:
    """Return the option called `name` as an `int`, if it is a whole number within the bounds."""
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if number is not None and minimum <= number <= maximum:
        return number
    raise SoftpromptError(
        f"{name} must be a whole number from {minimum} to {maximum:,}, but is {short_repr(value)}."
    )
