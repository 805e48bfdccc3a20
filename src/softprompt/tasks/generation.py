"""Options for generating text, under transformers' names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.tasks.rows import as_python, as_unicode

_MIN_TEMPERATURE = 1e-12
"""Any colder would overflow, and is taken to mean greedy decoding."""
_INTEGER_RANGES = {
    "max_new_tokens": (1, 10**6),
    "min_new_tokens": (0, 10**6),
    "num_beams": (1, 256),
    "top_k": (0, 10**9),
    "no_repeat_ngram_size": (0, 10**6),
    "seed": (0, 2**63),
}
_FLOAT_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "length_penalty": (-10, 10),
}


@dataclass(frozen=True)
class GenerationOptions:
    """How to decode. Each option means what it does in transformers' `generate`."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    stop_strings: tuple[str, ...] = ()

    @classmethod
    def check(cls, options: Mapping[str, object]) -> dict[str, Any]:
        """Check a user's options, and return those that were given as plain values."""
        parsed = cls.parse(options)
        return {name: getattr(parsed, name) for name, value in options.items() if value is not None}

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> "GenerationOptions":
        """Check a user's options. Shaping the distribution implies sampling from it."""
        known = [field.name for field in fields(cls)]
        unknown = [name for name in options if name not in known]
        if unknown:
            raise SoftpromptError(
                f"Unknown generation option {format_list(unknown)}. Choose from {', '.join(known)}."
            )
        given: dict[str, Any] = {
            name: _parse_option(name, value) for name, value in options.items() if value is not None
        }
        if "do_sample" not in given:
            given["do_sample"] = any(name in given for name in ("temperature", "top_k", "top_p"))
        if given.get("temperature", 1) <= _MIN_TEMPERATURE:
            given["do_sample"] = False

        parsed = cls(**given)
        if parsed.do_sample and parsed.num_beams > 1:
            raise SoftpromptError(
                "Beam search does not sample. Pass num_beams=1 to sample, or do_sample=False."
            )
        if "max_new_tokens" in given and parsed.min_new_tokens > parsed.max_new_tokens:
            raise SoftpromptError("min_new_tokens is more than max_new_tokens. Change one of them.")
        return parsed


def _parse_option(name: str, value: object) -> int | float | tuple[str, ...]:
    if name in _INTEGER_RANGES:
        return require_count(name, value, *_INTEGER_RANGES[name])
    if name in _FLOAT_RANGES:
        low, high = _FLOAT_RANGES[name]
        number = as_python(value)
        if isinstance(number, int | float) and low <= number <= high:
            return float(number)
        expected = f"a number from {low:g} to {high:g}"
    elif name == "stop_strings":
        strings = [value] if isinstance(value, str) else value
        if isinstance(strings, list | tuple) and all(isinstance(s, str) and s for s in strings):
            return tuple(as_unicode(string, name) for string in strings)
        expected = "a string or a list of strings, none empty"
    elif isinstance(value, bool):
        return value
    else:
        expected = "True or False"
    raise SoftpromptError(f"{name} must be {expected}, but is {short_repr(value)}.")
