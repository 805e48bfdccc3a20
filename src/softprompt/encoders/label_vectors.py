"""Where label vectors start: the learned output embeddings that take the label words' place."""

from collections.abc import Mapping

import torch
from torch import Tensor

from softprompt.encoders.base import Setting
from softprompt.tasks import Label
from softprompt.tasks.verbalizer import MANY_LABELS


def needs_label_vectors(setting: Setting) -> bool:
    """Whether the task has so many labels that scoring their words would be slow."""
    return len(setting.label_words) > MANY_LABELS


def initial_label_vectors(
    setting: Setting, learned: Mapping[Label, Tensor] | None = None
) -> Tensor:
    """Return `[labels, features]`: for each label, the mean output embedding of its word's tokens.

    A label that is in `learned` starts from the vector given there instead.
    """
    vectors = [setting.embed_output(setting.tokenize(word)).mean(0) for word in setting.label_words]
    for index, label in enumerate(setting.labels):
        if learned and label in learned:
            vectors[index] = learned[label].cpu()
    return torch.stack(vectors)
