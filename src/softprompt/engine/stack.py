"""One stack of transformer layers, run on a packed row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from softprompt.engine import quirks
from softprompt.engine.attention import NAME, ForwardContext
from softprompt.engine.cpu.linear import is_plain_linear
from softprompt.engine.patching import clone, current_forward, override
from softprompt.engine.transfer import to_device


class UnsupportedModel(Exception):
    """Why a backbone can't be run exactly."""


class Stack:
    """`site` names its self-attention. With `memory_width` it also attends to an encoder."""

    def __init__(
        self,
        patched_model: Any,
        site: str,
        own_positions: bool = False,
        memory_width: int | None = None,
    ) -> None:
        self.patched_model = patched_model
        self.site = site
        self.embedding = patched_model.get_input_embeddings()
        self.first_position = quirks.first_position(patched_model)
        self._positions = quirks.detach_positions(patched_model) if own_positions else None
        self.sites: dict[str, tuple[int, int, int]] = {}
        """The layers, key heads and head size of each attention site."""
        self._survey(memory_width)

    @property
    def device(self) -> torch.device:
        # An offloaded weight is on no device until its layer runs.
        hook = getattr(self.embedding, "_hf_hook", None)
        return torch.device(getattr(hook, "execution_device", None) or self.embedding.weight.device)

    def embed(self, ids: Sequence[int] | Any) -> Tensor:
        return self.embedding(to_device(ids, self.device)).detach()

    def __call__(
        self, embeddings: Tensor, positions: Tensor, state: Any, memory: Tensor | None = None
    ) -> Tensor:
        """From `[tokens, width]` to `[tokens, hidden]`."""
        positions = positions + self.first_position
        inputs = embeddings[None]
        if self._positions is not None:
            inputs = inputs + self._positions(inputs, position_ids=positions)
        extra = {} if memory is None else {"encoder_hidden_states": memory[None]}
        return self.patched_model(
            inputs_embeds=inputs,
            position_ids=positions[None],
            # Given no mask, transformers would look for packed rows itself.
            attention_mask=torch.ones_like(positions, dtype=torch.bool)[None],
            use_cache=False,
            **extra,
            **{NAME: state},
        ).last_hidden_state.squeeze(0)

    @torch.no_grad()
    def _survey(self, memory_width: int | None) -> None:
        """Run once to learn the attention sites and their shapes; configs don't always tell."""
        survey = _Survey(self.site)
        linears = [m for m in self.patched_model.modules() if isinstance(m, nn.Linear | Conv1D)]
        hooks = [linear.register_forward_hook(survey.note_linear) for linear in linears]
        try:
            embeddings = self.embed([0, 0])
            memory = None if memory_width is None else embeddings.new_zeros(3, memory_width)
            survey.memory = memory
            output = self(embeddings, torch.arange(2, device=self.device), survey, memory)
        finally:
            for hook in hooks:
                hook.remove()
        self.width, self.hidden = embeddings.shape[-1], output.shape[-1]
        if not survey.modules:
            raise UnsupportedModel(
                "it doesn't compute attention through transformers' AttentionInterface"
            )
        for site, shapes in survey.shapes.items():
            if len(set(shapes)) > 1:
                raise UnsupportedModel("its keys and values don't have one shape in every layer")
            self.sites[site] = (len(shapes) // 2, *shapes[0])
        self.folds = survey.folds and not any(p.is_meta for p in self.patched_model.parameters())
        """Whether cross-attention's keys and values are plain projections of the memory."""

        blocks = [_block_of(self.patched_model, module) for module in survey.modules]
        for block in blocks:
            late = [
                name
                for name, module in block.named_modules()
                # A mixture's experts each see other tokens than the block does.
                if block is blocks[-1] and module in survey.late and "expert" not in name
            ]
            override(block, _run_block, late)


class _Survey:
    """Stands in for a `ForwardContext`, and gives each attention module its site and layer."""

    def __init__(self, site: str) -> None:
        self.site = site
        self.modules: list[nn.Module] = []
        self.shapes: dict[str, list[tuple[int, int]]] = {}
        self.late: set[nn.Module] = set()
        """The linear layers that ran after the last attention."""
        self.memory: Tensor | None = None
        self.folds = True
        self._projections: dict[int, tuple[nn.Module, Tensor]] = {}

    def note_linear(self, module: Any, inputs: Any, output: Tensor) -> None:
        self.late.add(module)
        plain = isinstance(module, nn.Linear) and is_plain_linear(module)
        if plain and self.memory is not None and inputs[0].data_ptr() == self.memory.data_ptr():
            self._projections[output.data_ptr()] = module, output  # Held, so its address is too.

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        if module in self.modules:
            raise UnsupportedModel("it runs one attention layer several times")
        site = self.site if len(key) == len(query) else "cross"
        shapes = self.shapes.setdefault(site, [])
        module.softprompt_site = (site, len(shapes) // 2)
        shapes += [(key.shape[1], key.shape[2]), (value.shape[1], value.shape[2])]
        if site == "cross":
            found = [self._projections.get(x.data_ptr()) for x in (key, value)]
            module.softprompt_projections = tuple(entry[0] for entry in found if entry)
            simple = all(found) and query.shape[1:] == key.shape[1:] and not options.get("softcap")
            self.folds &= simple
        self.modules.append(module)
        self.late.clear()
        return query.new_zeros(*query.shape[:2], value.shape[2])


def _block_of(stack: nn.Module, attention: nn.Module) -> nn.Module:
    lists = (module for module in stack.modules() if isinstance(module, nn.ModuleList))
    return next(block for layers in lists for block in layers if attention in block.modules())


def _run_block(block: nn.Module, late: list[str], *args: Any, **kwargs: Any) -> Any:
    state: ForwardContext = kwargs[NAME]
    if late and state.read is not None:
        # After the last attention, tokens no longer affect each other.
        block = clone(block)
        for name in late:
            linear = block.get_submodule(name)
            override(linear, _only_read, current_forward(linear), state.read)
    forward = partial(type(block).forward, block, **kwargs)
    if state.checkpoint and torch.is_grad_enabled():
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False)
    return forward(*args)


def _only_read(
    linear: nn.Module, forward: Callable[[Tensor], Tensor], read: Tensor, x: Tensor
) -> Tensor:
    read = read.to(x.device)
    output = forward(x.index_select(-2, read))
    return output.new_zeros(*x.shape[:-1], output.shape[-1]).index_copy_(-2, read, output)
