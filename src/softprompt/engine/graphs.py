"""Replay small passes as CUDA graphs, since a GPU finishes them faster than Python can ask.

A graph has fixed shapes, so inputs are padded with zeros to a few sizes. A pass is padded in the
same way before it has a graph, so a result never depends on whether it was replayed.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import TorchDispatchMode

Work = Callable[[dict[str, Tensor]], Sequence[Tensor]]
"""It reads only its inputs and the weights, and only its first output has a gradient."""
SIGHTINGS = 3
"""Recording costs a few passes, so it waits until a shape has come up this often."""
MOST_GRAPHS = 64
MEMORY_SHARE = 1 / 4
"""Of the device's free memory, the most that one more graph may take."""
_WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Input(NamedTuple):
    tensor: Tensor
    free: tuple[int, ...] = ()
    """The dimensions that may be padded."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(rounded(n) if d in self.free else n for d, n in enumerate(self.tensor.shape))

    def padded(self) -> Tensor:
        extra = [wanted - size for wanted, size in zip(self.shape, self.tensor.shape, strict=True)]
        return F.pad(self.tensor, [n for more in reversed(extra) for n in (0, more)])


def rounded(size: int) -> int:
    """Powers of two up to 64, then multiples of 64, and four sizes to a doubling from 256."""
    step = max(64, 2 ** (size.bit_length() - 3))
    return min(-(-size // step) * step, 2 ** (size - 1).bit_length())


class Graphs:
    """One stack's graphs. They share their memory, so only the last one run has activations."""

    def __init__(self, module: nn.Module, bytes_per_token: int) -> None:
        self._arguments = module, bytes_per_token
        self._slots: list[tuple[Any, str]] = [
            (held, name)
            for part in module.modules()
            for held in (part._parameters, part._buffers)
            for name, tensor in held.items()
            if tensor is not None
        ]
        self._lock = threading.RLock()
        self._addresses: list[int] = []
        self._plain = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, self._arguments

    def usable(self) -> bool:
        """Whether the weights are plain and on the current GPU. If they have moved, start anew."""
        held, name = self._slots[0]
        if not held[name].is_cuda and not self._addresses:
            return False
        addresses = [held[name].data_ptr() for held, name in self._slots]
        with self._lock:
            if addresses != self._addresses:
                self._forget(addresses)
            return self._plain and self._device.index == torch.cuda.current_device()

    def _forget(self, addresses: list[int]) -> None:
        weights = [held[name] for held, name in self._slots]
        self._addresses, self._device = addresses, weights[0].device
        self._plain = self._device.type == "cuda" and all(
            type(w) in (Tensor, nn.Parameter) and w.device == self._device for w in weights
        )
        self._graphs: dict[Hashable, _Graph] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._recordable: bool | None = None
        self._place: tuple[Any, torch.cuda.Stream] | None = None
        self._last: object = None

    def run(
        self, work: Work, kind: Hashable, inputs: Mapping[str, Input], tokens: int
    ) -> Sequence[Tensor]:
        """The work's outputs for the padded inputs. Works of one `kind` are interchangeable."""
        learns = torch.is_grad_enabled()
        key = (
            kind,
            *(
                (name, given.shape, given.tensor.dtype, learns and given.tensor.requires_grad)
                for name, given in inputs.items()
            ),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.is_inference_mode_enabled(),
            torch.backends.cuda.matmul.fp32_precision,
        )
        if self._plain:
            with self._lock:
                if key not in self._graphs and self._pays(key, inputs, tokens * learns):
                    self._record(key, work, inputs)
                if key in self._graphs:
                    tensors = (given.tensor for given in inputs.values())
                    return _Replay.apply(self, self._graphs[key], *tensors)
        return work({name: given.padded() for name, given in inputs.items()})

    def _pays(self, key: Hashable, inputs: Mapping[str, Input], kept_tokens: int) -> bool:
        if self._recordable is False or len(self._graphs) >= MOST_GRAPHS:
            return False
        self._sightings[key] += 1
        if self._sightings[key] < SIGHTINGS:
            return False
        size = kept_tokens * self._arguments[1] + sum(4 * i.tensor.nbytes for i in inputs.values())
        return size < MEMORY_SHARE * torch.cuda.mem_get_info()[0]

    def _record(self, key: Hashable, work: Work, inputs: Mapping[str, Input]) -> None:
        self._place = self._place or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        pool, stream = self._place
        graph = _Graph(work, inputs)
        stream.wait_stream(torch.cuda.current_stream())
        # A cast that autocast had cached would be left out of the graph.
        casting = torch.is_autocast_enabled("cuda")
        with torch.cuda.stream(stream), torch.autocast("cuda", None, casting, False):
            # A trial also makes the libraries set themselves up, which a graph can't hold.
            with _Watch() if self._recordable is None else nullcontext() as watch:
                graph.trial()
            self._recordable = watch is None or not watch.needs_host
            if self._recordable:
                graph.record(pool)
                self._graphs[key] = graph
        torch.cuda.current_stream().wait_stream(stream)


class _Graph:
    def __init__(self, work: Work, inputs: Mapping[str, Input]) -> None:
        self._work = work
        self._inputs = {
            name: (padded := given.padded()).detach().requires_grad_(padded.requires_grad)
            for name, given in inputs.items()
        }
        self._learned = [tensor for tensor in self._inputs.values() if tensor.requires_grad]
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def trial(self) -> None:
        output = self._work(self._inputs)[0]
        if self._learned:
            self._incoming = torch.zeros_like(output)
            torch.autograd.grad(output, self._learned, self._incoming)

    def record(self, pool: Any) -> None:
        def capture(graph: torch.cuda.CUDAGraph, work: Callable[[], Any]) -> Any:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                graph.capture_end()

        outputs = capture(self._forward, lambda: self._work(self._inputs))
        if self._learned:
            with torch.autocast("cuda", enabled=False):
                self._gradients = capture(
                    self._backward,
                    lambda: torch.autograd.grad(outputs[0], self._learned, self._incoming),
                )
        self._outputs = [output.detach() for output in outputs]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for held, tensor in zip(self._inputs.values(), tensors, strict=True):
            _corner(held if held.shape == tensor.shape else held.zero_(), tensor).copy_(tensor)
        self._forward.replay()
        return self._outputs

    def backward(self, incoming: Tensor, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        self._incoming.copy_(incoming)
        self._backward.replay()
        gradients = iter(self._gradients)
        return [
            _corner(next(gradients), tensor).clone() if held.requires_grad else None
            for held, tensor in zip(self._inputs.values(), tensors, strict=True)
        ]


def _corner(padded: Tensor, like: Tensor) -> Tensor:
    return padded[tuple(map(slice, like.shape))]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Graphs, graph: _Graph, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.owner, ctx.graph = owner, graph
        owner._last = ctx.ticket = object()
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*tensors)
        return tuple(output.clone() for output in graph.forward(tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.owner._lock:
            if ctx.owner._last is not ctx.ticket:  # Another pass has overwritten the activations.
                ctx.graph.forward(ctx.saved_tensors)
            ctx.owner._last = None
            return None, None, *ctx.graph.backward(incoming, ctx.saved_tensors)


class _Watch(TorchDispatchMode):
    """Notices work that waits for the device or reads the host, as a mixture of experts does."""

    needs_host = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        tensors = [x for x in (*args, result) if isinstance(x, Tensor)]
        on_device = {x.is_cuda for x in tensors}
        if True in on_device:
            waits = any(tag in op.tags for tag in _WAITING)
            if op is torch.ops.aten.index.Tensor:  # Only a mask makes its shape depend on data.
                waits = any(i is not None and i.dtype == torch.bool for i in args[1])
            copies = op.overloadpacket.__name__ in ("_to_copy", "copy_") and False in on_device
            self.needs_host |= waits or copies or op is torch.ops.aten.lift_fresh.default
        return result
