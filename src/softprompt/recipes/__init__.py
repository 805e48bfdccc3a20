"""Ways of using tasks, built on the model's public interface."""

from importlib import import_module
from typing import Any

_HOMES = {
    name: home
    for home, names in {
        "comparison": ["compare", "variants"],
        "reasoning": ["chain_of_thought", "final_number", "final_words", "reason"],
        "reranking": ["fluency_scorer", "label_scorer", "rerank", "similarity_scorer"],
        "shots": ["draw", "order_by_entropy", "reorder"],
        "vllm": ["vllm_requests"],
        "words": ["nearest_words"],
    }.items()
    for name in names
}


def __getattr__(name: str) -> Any:
    # Some commands use a recipe that needs no torch, and should start at once.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
