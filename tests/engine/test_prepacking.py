"""When a linear layer keeps reordered copies of its weight."""

import pytest
import torch
from mixed import close
from torch import nn

from softprompt.engine.cpu import kernels, linear, prepacking

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def packed_shapes(monkeypatch):
    """The shape of each weight that gets packed."""
    shapes = []
    pack = prepacking.pack

    def record_and_pack(weight, *args):
        shapes.append(tuple(weight.shape))
        return pack(weight, *args)

    monkeypatch.setattr(prepacking, "pack", record_and_pack)
    monkeypatch.setattr(linear, "choose_matmul", lambda *_: linear.onednn_matmul)
    return shapes


def assert_true_gradient(layer):
    x, upstream = torch.randn(3, 48, requires_grad=True), torch.randn(3, 64)
    [gradient] = torch.autograd.grad(layer(x), x, upstream)
    close(gradient, upstream @ layer.weight)


@pytest.mark.parametrize("copies", [0, 1, 2])
def test_copies_stay_within_the_limit(copies, packed_shapes, monkeypatch):
    layer = nn.Linear(48, 64).requires_grad_(False)
    monkeypatch.setattr(prepacking, "MAX_PREPACKED_BYTES", copies * layer.weight.nbytes)
    kernels.speed_up(layer)
    assert_true_gradient(layer)
    assert_true_gradient(layer)
    assert packed_shapes == [(64, 48), (48, 64)][:copies]

    layer.weight.data.add_(1)
    assert_true_gradient(layer)


def test_a_pass_that_runs_once_makes_no_copy(packed_shapes):
    layer = nn.Linear(48, 64).requires_grad_(False)
    kernels.speed_up(layer)
    with prepacking.no_new_copies():
        assert_true_gradient(layer)
    assert not packed_shapes
