"""Where a prompt starts. An initialiser maps a setting and a length to that many embeddings."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor

from softprompt.encoders.base import Setting
from softprompt.errors import SoftpromptError, short_repr

Initialiser = Callable[[Setting, int], Tensor]


def task(setting: Setting, length: int) -> Tensor:
    """The label words, or a plain instruction and the template's words; then sampled vocabulary."""
    words = " ".join(setting.label_words)
    ids = setting.tokenize(words or f"Write the answer to the following. {setting.template_text}")
    # Repeating the words instead would start tokens alike, and set the model to copying.
    return torch.cat([setting.embed(ids[:length]), vocabulary(setting, length)[len(ids) :]])


def text(words: str) -> Initialiser:
    """The given text, repeated or cut to the prompt's length."""
    return partial(_repeat, words)


def labels(setting: Setting, length: int) -> Tensor:
    """One token per label, the mean of its word's embeddings, and then sampled vocabulary."""
    if not setting.label_words:
        raise SoftpromptError("init.labels needs a task with labels. Use init.text(...) instead.")
    means = [setting.embed(setting.tokenize(word)).mean(0) for word in setting.label_words[:length]]
    return torch.cat([torch.stack(means), vocabulary(setting, length)[len(means) :]])


def vocabulary(setting: Setting, length: int) -> Tensor:
    """Common tokens, drawn without replacement."""
    tokens = setting.ordinary_tokens()
    drawn = cycle(torch.randperm(len(tokens)).tolist())
    return setting.embed([tokens[index] for index in islice(drawn, length)])


def noise(setting: Setting, length: int) -> Tensor:
    """Gaussian noise, as large as real embeddings."""
    return torch.randn(length, setting.width) * setting.embed(setting.ordinary_tokens()).std()


def checked(init: object) -> Initialiser:
    """Return a method's `init` argument, or refuse it if it is not an initialiser."""
    if not callable(init) or init is text:
        raise SoftpromptError(
            "init must be sp.init.text('...'), sp.init.labels, sp.init.vocabulary, sp.init.noise "
            f"or a function like them, but is {short_repr(init)}."
        )
    return init


def _repeat(words: str, setting: Setting, length: int) -> Tensor:
    ids = setting.tokenize(words)
    if not ids:
        raise SoftpromptError(
            f"A prompt can't start from {short_repr(words)}, which has no tokens."
        )
    return setting.embed(list(islice(cycle(ids), length)))
