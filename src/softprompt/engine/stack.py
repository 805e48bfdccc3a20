"""One stack of transformer layers, an encoder or a decoder, run on a packed row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from softprompt.engine import quirks
from softprompt.engine.attention import (
    NAME,
    ForwardContext,
    SlidingWindow,
    UnsupportedModel,
    context_of,
)
from softprompt.engine.cpu.linear import is_plain_linear
from softprompt.engine.embedding import device_of
from softprompt.engine.patching import clone, current_forward, override
from softprompt.engine.transfer import to_device


class Stack:
    """Calls a patched encoder or decoder of transformers on one row with no batch dimension.

    Args:
        patched_model: The stack, within a copy of the model that calls our attention function.
        site: The name of its self-attention, `"encoder"` or `"decoder"`.
        add_positions: Whether position embeddings are added here, if the stack has a table of
            them. An encoder-decoder's stacks may take no position ids.
        encoder_size: The hidden size of an encoder that this stack also attends to.

    Attributes:
        sites: `(layers, key heads, head size)` of each attention site. Where layers differ, or
            keys differ from values, these are the largest.
        width: The size of an input embedding.
        hidden_size: The size of a last hidden state.
        folds: Whether cross-attention's keys and values are plain projections of the encoder's
            states, as `cpu/folding.py` needs.
    """

    def __init__(
        self,
        patched_model: PreTrainedModel,
        site: str,
        add_positions: bool = False,
        encoder_size: int | None = None,
    ) -> None:
        self.patched_model = patched_model
        self.site = site
        self.embedding: nn.Embedding = patched_model.get_input_embeddings()
        self.first_position = quirks.first_position(patched_model)
        self._add_positions = quirks.detach_positions(patched_model) if add_positions else None
        self._per_layer_inputs = quirks.per_layer_inputs(patched_model)

        tracer, self.width, self.hidden_size = self._trace(encoder_size)
        self.sites = tracer.sites()
        is_offloaded = any(weight.is_meta for weight in patched_model.parameters())
        self.folds = tracer.can_fold and not is_offloaded
        self._patch_blocks(tracer)
        for projection in tracer.encoder_projections:
            override(projection, _project_encoder_states, current_forward(projection))

    @property
    def device(self) -> torch.device:
        return device_of(self.embedding)

    def embed(self, token_ids: ArrayLike) -> Tensor:
        """From `[tokens]` ids to `[tokens, width]` input embeddings."""
        return self.embedding(to_device(token_ids, self.device)).detach()

    def __call__(
        self,
        embeddings: Tensor,
        positions: Tensor,
        context: "ForwardContext | _Tracer",
        encoder_states: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        token_ids: ArrayLike | None = None,
    ) -> Tensor:
        """From `[tokens, width]` embeddings at `[tokens]` positions to `[tokens, hidden]`.

        `token_ids` are the embeddings' `[tokens]` ids, which are negative for learned tokens.
        """
        positions = positions + self.first_position
        embeddings = embeddings[None]
        if self._add_positions is not None:
            embeddings = self._add_positions(embeddings, positions)
        keywords: dict[str, object] = {NAME: context}
        if encoder_states is not None:
            keywords["encoder_hidden_states"] = encoder_states[None]
        if token_type_ids is not None:
            keywords["token_type_ids"] = token_type_ids[None]
        if self._per_layer_inputs is not None and token_ids is not None:
            device_ids = to_device(token_ids, self.device)[None]
            keywords["per_layer_inputs"] = self._per_layer_inputs(device_ids)
        output = self.patched_model(
            inputs_embeds=embeddings,
            position_ids=positions[None],
            # Given no mask, transformers would look for packed rows itself.
            attention_mask=torch.ones_like(positions, dtype=torch.bool)[None],
            use_cache=False,
            **keywords,
        )
        return output.last_hidden_state.squeeze(0)

    @torch.no_grad()
    def _trace(self, encoder_size: int | None) -> tuple["_Tracer", int, int]:
        """Run two tokens to learn the attention sites and the sizes; configs don't always tell."""
        token_ids = [0, 0]
        embeddings = self.embed(token_ids)
        positions = torch.arange(2, device=self.device)
        # The encoder gets another length, by which cross-attention is recognised.
        encoder_states = None if encoder_size is None else embeddings.new_zeros(3, encoder_size)
        tracer = _Tracer(self.site, encoder_states)
        linears = [m for m in self.patched_model.modules() if isinstance(m, nn.Linear | Conv1D)]
        hooks = [linear.register_forward_hook(tracer.record_linear) for linear in linears]
        try:
            output = self(embeddings, positions, tracer, encoder_states, None, token_ids)
        finally:
            for hook in hooks:
                hook.remove()
        return tracer, embeddings.shape[-1], output.shape[-1]

    def _patch_blocks(self, tracer: "_Tracer") -> None:
        blocks = [_block_of(self.patched_model, module) for module in tracer.attention_modules]
        for block in blocks[:-1]:
            override(block, _run_block, [])
        final_linears = [
            name
            for name, module in blocks[-1].named_modules()
            # A mixture's experts each see other tokens than the block does.
            if module in tracer.linears_since_attention and "expert" not in name
        ]
        override(blocks[-1], _run_block, final_linears)


class _Tracer:
    """Stands in for a `ForwardContext`, and gives each attention module its site and layer."""

    def __init__(self, site: str, encoder_states: Tensor | None) -> None:
        self.attention_modules: list[nn.Module] = []
        self.linears_since_attention: set[nn.Module] = set()
        self.encoder_projections: set[nn.Linear] = set()
        self.can_fold = True
        self._site = site
        self._encoder_states = encoder_states
        # For each site and layer, its `[tokens, heads, size]` keys and values.
        self._states: dict[str, list[tuple[Tensor, Tensor]]] = {}
        # The layers that projected the encoder's states, by their output's address.
        self._projections: dict[int, tuple[nn.Module, Tensor]] = {}

    def record_linear(self, module: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        if not isinstance(output, Tensor):
            return  # A mixture's router is a linear layer that also chooses the experts.
        self.linears_since_attention.add(module)
        if self._encoder_states is None:
            return
        reads_encoder = inputs[0].data_ptr() == self._encoder_states.data_ptr()
        if not reads_encoder or not isinstance(module, nn.Linear):
            return
        self.encoder_projections.add(module)
        if is_plain_linear(module):
            # The output is kept, so that no other tensor takes its address.
            self._projections[output.data_ptr()] = (module, output)

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: SlidingWindow | None,
        **options: object,
    ) -> Tensor:
        if module in self.attention_modules:
            raise UnsupportedModel("it runs one attention layer several times")
        if window is not None:
            _require_rule_of_positions(window)
        self.attention_modules.append(module)
        self.linears_since_attention.clear()

        site = self._site if len(key) == len(query) else "cross"
        vars(module)["softprompt_site"] = (site, self._layer_number(site, key, value))
        if site == "cross":
            found = [self._projections.get(states.data_ptr()) for states in (key, value)]
            vars(module)["softprompt_projections"] = tuple(entry[0] for entry in found if entry)
            has_one_shape = query.shape[1:] == key.shape[1:] == value.shape[1:]
            if not all(found) or not has_one_shape or options.get("softcap"):
                self.can_fold = False
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def _layer_number(self, site: str, key: Tensor, value: Tensor) -> int:
        layers = self._states.setdefault(site, [])
        for number, (earlier_key, earlier_value) in enumerate(layers):
            if key.is_set_to(earlier_key) and value.is_set_to(earlier_value):
                return number
        layers.append((key, value))
        return len(layers) - 1

    def sites(self) -> dict[str, tuple[int, int, int]]:
        """`(layers, key heads, head size)` of each attention site that ran."""
        if not self.attention_modules:
            raise UnsupportedModel(
                "it doesn't compute attention through transformers' AttentionInterface"
            )
        sites = {}
        for site, layers in self._states.items():
            heads = max(key.shape[1] for key, _ in layers)
            head_size = max(max(key.shape[2], value.shape[2]) for key, value in layers)
            sites[site] = (len(layers), heads, head_size)
        return sites


def no_encoder_states(like: Tensor, size: int) -> Tensor:
    """One `[1, size]` state of zeros, for a decoder whose cross-attention has its keys already."""
    return like.new_zeros(()).expand(1, size)


def _project_encoder_states(
    linear: nn.Linear, forward: Callable[[Tensor], Tensor], states: Tensor
) -> Tensor:
    """Project `no_encoder_states`, which alone has a stride of 0, without reading the weight."""
    if states.stride(-1) != 0:
        return forward(states)
    output = states.new_zeros(*states.shape[:-1], linear.out_features)
    if linear.bias is not None:
        output += linear.bias.detach()
    return output


def _require_rule_of_positions(window: SlidingWindow) -> None:
    """A mask function is given position ids, which may lie past the packed row's last index."""
    if not callable(window):
        raise UnsupportedModel("it makes an attention mask of its own")
    position = torch.tensor([2**20], device="cpu")
    try:
        window(0, 0, position, position)
    except IndexError:
        raise UnsupportedModel("its attention mask looks tokens up by their index") from None


def _block_of(stack: nn.Module, attention: nn.Module) -> nn.Module:
    """The transformer block that holds an attention module."""
    for layers in stack.modules():
        if isinstance(layers, nn.ModuleList):
            for block in layers:
                if attention in block.modules():
                    return block
    raise UnsupportedModel("its attention modules aren't in a list of layers")


def _run_block(block: nn.Module, final_linears: list[str], *args: Any, **kwargs: Any) -> Any:
    """A block's forward pass. `final_linears` name its layers after the stack's last attention."""
    context = context_of(kwargs)
    if final_linears and context.output_index is not None:
        # Tokens no longer affect each other, so those whose output isn't wanted are skipped.
        block = clone(block)
        for name in final_linears:
            linear = block.get_submodule(name)
            override(linear, _linear_on_outputs, current_forward(linear), context.output_index)
    forward = partial(type(block).forward, block, **kwargs)
    if context.checkpoint and torch.is_grad_enabled():
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False)
    return forward(*args)


def _linear_on_outputs(
    linear: nn.Module, forward: Callable[[Tensor], Tensor], output_index: Tensor, states: Tensor
) -> Tensor:
    """Apply a layer to the chosen tokens of `[..., tokens, features]`, and give the rest zeros."""
    output_index = output_index.to(states.device)
    output = forward(states.index_select(-2, output_index))
    zeros = output.new_zeros(*states.shape[:-1], output.shape[-1])
    return zeros.index_copy_(-2, output_index, output)
