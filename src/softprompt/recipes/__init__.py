"""Ways of using tasks, built on the model's public interface."""

from importlib import import_module
from typing import Any

_HOMES = {
    name: home
    for home, names in {
        "comparison": ["compare", "variants"],
        "contest": ["Found", "Trial", "choose"],
        "distilling": ["distil"],
        "ensembles": ["ensemble"],
        "instructions": ["INSTRUCTED", "Source", "hold_out", "mixture", "with_options"],
        "label_words": ["search_label_words"],
        "reasoning": ["chain_of_thought", "final_number", "final_words", "reason"],
        "reranking": ["fluency_scorer", "label_scorer", "rerank", "similarity_scorer"],
        "searching": ["search"],
        "demonstrations": ["draw", "order_by_entropy", "reorder"],
        "splitting": ["across", "split", "splits"],
        "templates": ["generate_templates"],
        "transferring": ["most_similar", "start_from"],
        "full_tuning": ["save_backbone", "tune_backbone"],
        "vllm": ["vllm_requests"],
        "words": ["nearest_words"],
    }.items()
    for name in names
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Some commands use a recipe that needs no torch, and should start at once.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
