"""What softprompt raises and warns of."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Integral


class SoftpromptError(Exception):
    """The base of every error that a user can cause."""


class SoftpromptWarning(UserWarning):
    """The work went on, but its result may not be what was meant."""


def overflow() -> SoftpromptError:
    return SoftpromptError(
        "The model's scores are NaN. Load it with dtype='float32' or, if it already is, replace "
        "the prompt, whose values are too large."
    )


@contextmanager
def error_context(place: str) -> Iterator[None]:
    """Say in an error where it came from."""
    try:
        yield
    except SoftpromptError as error:
        raise SoftpromptError(f"{place}: {error}") from None


def format_list(names: Iterable[object], most: int = 12) -> str:
    """Name a few things in a message."""
    shown = [short_repr(name) for name in islice(names, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "none"


def short_repr(value: object, most: int = 80) -> str:
    """Quote a user's value without flooding the message."""
    text = repr(value).replace("\n", " ")
    return text if len(text) <= most else text[:most] + "..."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_count(name: str, value: object, least: int = 1, most: int = 10**9) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise SoftpromptError(
            f"{name} must be a whole number from {least} to {most:,}, but is {short_repr(value)}."
        )
    return int(value)
