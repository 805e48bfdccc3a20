"""Kernels that are faster than torch's defaults on a CPU."""

from typing import Any

type AutogradContext = Any
"""The `ctx` of a `torch.autograd.Function`, whose own type declares none of its attributes."""
