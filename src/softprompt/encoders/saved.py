"""A prompt that came from a file."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.label_vectors import initial_label_vectors
from softprompt.encoders.prefix_tuning import PrefixTuning
from softprompt.encoders.prompt_tuning import PromptTuning
from softprompt.encoders.reparameterization import Reparameterized
from softprompt.tasks import Label


class SavedPrompt(PromptEncoder):
    """Finished tensors. They are buffers, and become parameters only to be trained further.

    Args:
        prompt: The tensors.
        method: The name of the method that learned them.
        labels: The labels that the prompt was trained on, in order, if it is to start another
            task. Those that the new task shares keep their label vectors, and its others start
            from their words. If it shares none, it gets no label vectors.
    """

    def __init__(self, prompt: Prompt, method: str, labels: Sequence[Label] | None = None) -> None:
        super().__init__(_length(prompt))
        self.method = method
        self.placement = prompt.placement
        self.learning_rate = (PrefixTuning if prompt.prefixes else PromptTuning).learning_rate
        self.source_labels = labels
        self._store(prompt)

    def build(self, setting: Setting) -> None:
        prompt = self()
        if self.source_labels is None or prompt.label_vectors is None:
            return
        learned = dict(zip(self.source_labels, prompt.label_vectors, strict=True))
        vectors = None
        if any(label in learned for label in setting.labels):
            vectors = initial_label_vectors(setting, learned)
        was_trainable = bool(self.trainable)
        self._store(replace(prompt, label_vectors=vectors))
        if was_trainable:
            self.unfreeze()

    def unfreeze(self) -> None:
        if not self.trainable:
            self.source = self().digest()
            self.trainable.extend(map(Reparameterized, self().tensors().values()))
            self._drop_buffers()
        super().unfreeze()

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

    def _drop_buffers(self) -> None:
        for name, _ in list(self.named_buffers(recurse=False)):
            delattr(self, name)


def _length(prompt: Prompt) -> int:
    if prompt.embeddings is not None:
        return len(prompt.embeddings)
    return max((prefix.shape[2] for prefix in prompt.prefixes.values()), default=1)
