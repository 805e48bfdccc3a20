"""A prompt that came from a file."""

from collections.abc import Sequence
from typing import cast

from torch import nn

from softprompt.encoders import init
from softprompt.encoders.base import LearnedLabels, Prompt, PromptEncoder, Setting
from softprompt.encoders.label_vectors import LabelHead
from softprompt.encoders.prefix_tuning import DEFAULT_LENGTH, PrefixTuning
from softprompt.encoders.prompt_tuning import PromptTuning
from softprompt.encoders.reparameterization import Reparameterized, rms
from softprompt.tasks import Label


class SavedPrompt(PromptEncoder):
    """Finished tensors. They are buffers, and become parameters only to be trained further.

    Args:
        prompt: The tensors.
        method: The name of the method that learned them.
        labels: The labels that the prompt was trained on, in order, if it is to start another
            task. Those that the new task shares keep their label vectors, and its others start
            afresh. If it shares none, it gets label vectors only if it needs them.
    """

    is_saved = True

    def __init__(self, prompt: Prompt, method: str, labels: Sequence[Label] | None = None) -> None:
        super().__init__(_length(prompt))
        self.method = method
        self.placement = prompt.placement
        self.learning_rate = (PrefixTuning if prompt.prefixes else PromptTuning).learning_rate
        self._learned_labels: LearnedLabels = {}
        if labels is not None and prompt.label_vectors is not None:
            self._learned_labels = _by_label(prompt, labels)
        self._store(prompt)

    def build(self, setting: Setting) -> None:
        """There is nothing to create."""

    def learned_labels(self) -> LearnedLabels:
        return self._learned_labels

    def drop_label_vectors(self) -> None:
        self._modules.pop("labels", None)
        was_trainable = bool(self.trainable)
        self._store(self.forward().without_labels())
        if was_trainable:
            self._make_trainable()

    def unfreeze(self) -> None:
        if not self.trainable:
            prompt = self()
            self.source = prompt.digest()
            if prompt.label_vectors is not None and prompt.label_bias is not None:
                self._store(prompt.without_labels())
                is_learned = [True] * len(prompt.label_vectors)
                self.add_label_head(LabelHead(prompt.label_vectors, prompt.label_bias, is_learned))
            self._make_trainable()
        super().unfreeze()

    def scale_steps(self, setting: Setting) -> None:
        """Measure a prefix's steps by real keys and values, where its own are smaller.

        A prefix that learned from few rows is still weak, and would otherwise hardly move.
        """
        prefixes = {}
        for name, module in zip(self.tensor_names, self.trainable, strict=False):
            if name.startswith("prefix."):
                prefixes[name.removeprefix("prefix.")] = cast(Reparameterized, module)
        if not prefixes or setting.kind == "sentence-encoder":
            return
        real = setting.activations(init.task(setting, min(DEFAULT_LENGTH, setting.spare)))
        for site, prefix in prefixes.items():
            if not prefix.delta.any():
                real_scale = rms(real[site]).to(prefix.scale)
                prefix.restart(prefix.origin, prefix.scale.maximum(real_scale))

    def token_parameters(self) -> list[nn.Parameter]:
        named = zip(self.tensor_names, self.trainable.parameters(), strict=False)
        return [parameter for name, parameter in named if name != "label_vectors"]

    def forward(self) -> Prompt:
        if self.trainable:
            tensors = [module() for module in self.trainable]
        else:
            tensors = [self.get_buffer(f"saved_{n}") for n in range(len(self.tensor_names))]
        named = dict(zip(self.tensor_names, tensors, strict=True))
        return Prompt.from_tensors(named, **self.placement)

    def _store(self, prompt: Prompt) -> None:
        self._drop_buffers()
        self.trainable = nn.ModuleList()  # One module per tensor, once it is unfrozen.
        self.tensor_names = list(prompt.tensors())
        for index, tensor in enumerate(prompt.tensors().values()):
            self.register_buffer(f"saved_{index}", tensor.detach())

    def _make_trainable(self) -> None:
        self.trainable.extend(map(Reparameterized, self.forward().tensors().values()))
        self._drop_buffers()

    def _drop_buffers(self) -> None:
        for name, _ in list(self.named_buffers(recurse=False)):
            delattr(self, name)


def _by_label(prompt: Prompt, labels: Sequence[Label]) -> LearnedLabels:
    assert prompt.label_vectors is not None
    learned = {}
    for index, label in enumerate(labels):
        bias = None if prompt.label_bias is None else prompt.label_bias[index].detach().cpu()
        learned[label] = (prompt.label_vectors[index].detach().cpu(), bias)
    return learned


def _length(prompt: Prompt) -> int:
    if prompt.embeddings is not None:
        return len(prompt.embeddings)
    return max((prefix.shape[2] for prefix in prompt.prefixes.values()), default=1)
