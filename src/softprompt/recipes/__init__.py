"""Ways of using tasks, built on the model's public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from softprompt.recipes.vllm import vllm_requests as vllm_requests
    from softprompt.recipes.words import nearest_words as nearest_words

_HOMES = {"nearest_words": "words", "vllm_requests": "vllm"}


def __getattr__(name: str) -> Any:
    # Some commands use a recipe that needs no torch, and should start at once.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
