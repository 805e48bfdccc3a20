"""Options for generating text, under transformers' names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from softprompt.errors import SoftpromptError, format_list, require_count, short_repr

_COUNTS = {
    "max_new_tokens": (1, 10**6),
    "min_new_tokens": (0, 10**6),
    "num_beams": (1, 256),
    "top_k": (0, 10**9),
    "no_repeat_ngram_size": (0, 10**6),
    "seed": (0, 2**63),
}
_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "length_penalty": (-10, 10),
}


@dataclass(frozen=True)
class GenerationOptions:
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
    def parse(cls, options: Mapping[str, Any]) -> "GenerationOptions":
        """Check a user's options. Shaping the distribution implies sampling from it."""
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise SoftpromptError(
                f"Unknown generation option {format_list(unknown)}. Choose from {', '.join(known)}."
            )
        given = {name: _checked(name, v) for name, v in options.items() if v is not None}
        given.setdefault("do_sample", bool(given.keys() & {"temperature", "top_k", "top_p"}))
        given["do_sample"] &= given.get("temperature", 1) > 1e-12  # Any colder would overflow.
        if given["do_sample"] and given.get("num_beams", 1) > 1:
            raise SoftpromptError(
                "Beam search does not sample. Pass num_beams=1 to sample, or do_sample=False."
            )
        if given.get("min_new_tokens", 0) > given.get("max_new_tokens", 10**6):
            raise SoftpromptError("min_new_tokens is more than max_new_tokens. Change one of them.")
        return cls(**given)


def _checked(name: str, value: Any) -> Any:
    if name in _COUNTS:
        return require_count(name, value, *_COUNTS[name])
    if name in _RANGES:
        low, high = _RANGES[name]
        if isinstance(value, Real) and low <= float(value) <= high:
            return float(value)
        expected = f"a number from {low:g} to {high:g}"
    elif name == "stop_strings":
        strings = [value] if isinstance(value, str) else value
        if isinstance(strings, list | tuple) and all(isinstance(s, str) and s for s in strings):
            return tuple(strings)
        expected = "a string or a list of strings, none empty"
    elif isinstance(value, bool):
        return value
    else:
        expected = "True or False"
    raise SoftpromptError(f"{name} must be {expected}, but is {short_repr(value)}.")
