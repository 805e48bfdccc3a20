"""A prompt that came from a file."""

from torch import nn

from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.prefix_tuning import PrefixTuning
from softprompt.encoders.prompt_tuning import PromptTuning
from softprompt.encoders.reparameterization import Reparameterized


class SavedPrompt(PromptEncoder):
    """Finished tensors. They become parameters only when they are trained further."""

    def __init__(self, prompt: Prompt, method: str) -> None:
        tensors = prompt.tensors()
        lengths = [prefix.shape[2] for prefix in prompt.prefixes.values()]
        super().__init__(
            max(lengths, default=1) if prompt.embeddings is None else len(prompt.embeddings)
        )
        self.method = method
        self.names = list(tensors)
        self.placement = prompt.placement
        self.anchors = nn.ModuleList()
        for index, tensor in enumerate(tensors.values()):
            self.register_buffer(f"saved_{index}", tensor)
        self.learning_rate = (PrefixTuning if prompt.prefixes else PromptTuning).learning_rate

    def build(self, setting: Setting) -> None:
        """There is nothing to create."""

    def unfreeze(self) -> None:
        self.source = self.source or self().digest()
        for name, tensor in list(self.named_buffers(recurse=False)):
            self.anchors.append(Reparameterized(tensor))
            delattr(self, name)
        super().unfreeze()

    def token_parameters(self) -> list[nn.Parameter]:
        named = zip(self.names, self.anchors.parameters(), strict=False)
        return [parameter for name, parameter in named if name != "label_vectors"]

    def forward(self) -> Prompt:
        tensors = [anchor() for anchor in self.anchors] or self.buffers(recurse=False)
        return Prompt.from_tensors(dict(zip(self.names, tensors, strict=True)), **self.placement)
