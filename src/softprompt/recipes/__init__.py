"""Ways of using tasks, built on the public interface of `PromptModel` and `Trainer`."""

from softprompt.recipes.comparison import compare, variants
from softprompt.recipes.demonstrations import draw, order_by_entropy, reorder
from softprompt.recipes.distillation import Distillation, distil
from softprompt.recipes.distillation_agreement import Agreement, agreement
from softprompt.recipes.ensembles import ensemble
from softprompt.recipes.few_shot_splits import across, split, splits
from softprompt.recipes.instruction_tuning import (
    INSTRUCTED,
    Source,
    hold_out,
    mixture,
    with_options,
)
from softprompt.recipes.nearest_tokens import nearest_words
from softprompt.recipes.new_labels import add_labels
from softprompt.recipes.prompt_search.candidates import Found, Trial, choose
from softprompt.recipes.prompt_search.label_words import search_label_words
from softprompt.recipes.prompt_search.lm_bff import search
from softprompt.recipes.prompt_search.screening import shortlist
from softprompt.recipes.prompt_search.templates import generate_templates
from softprompt.recipes.reasoning import chain_of_thought, final_number, final_words, reason
from softprompt.recipes.reranking import fluency_scorer, label_scorer, rerank, similarity_scorer
from softprompt.recipes.transfer import most_similar, start_from
from softprompt.recipes.vllm import vllm_requests, vllm_sampling_params
from softprompt.training.full_tuning import save_backbone, tune_backbone

__all__ = [
    "INSTRUCTED",
    "Agreement",
    "Distillation",
    "Found",
    "Source",
    "Trial",
    "across",
    "add_labels",
    "agreement",
    "chain_of_thought",
    "choose",
    "compare",
    "distil",
    "draw",
    "ensemble",
    "final_number",
    "final_words",
    "fluency_scorer",
    "generate_templates",
    "hold_out",
    "label_scorer",
    "mixture",
    "most_similar",
    "nearest_words",
    "order_by_entropy",
    "reason",
    "reorder",
    "rerank",
    "save_backbone",
    "search",
    "search_label_words",
    "shortlist",
    "similarity_scorer",
    "split",
    "splits",
    "start_from",
    "tune_backbone",
    "variants",
    "vllm_requests",
    "vllm_sampling_params",
    "with_options",
]
