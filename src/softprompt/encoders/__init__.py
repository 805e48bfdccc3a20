"""Methods of learning a prompt. Each only produces tensors; the engine places them."""

from softprompt.encoders import init
from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.ensemble import Ensemble
from softprompt.encoders.p_tuning import PTuning
from softprompt.encoders.prefix_tuning import PrefixTuning
from softprompt.encoders.prompt_tuning import PromptTuning
from softprompt.encoders.saved import SavedPrompt

__all__ = [
    "Ensemble",
    "PTuning",
    "PrefixTuning",
    "Prompt",
    "PromptEncoder",
    "PromptTuning",
    "SavedPrompt",
    "Setting",
    "init",
]
