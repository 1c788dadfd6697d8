"""einops for minidl's tensors. Import its functions, and its layers `Rearrange` and `Reduce`, from here."""

from typing import Any

import einops
from einops._backends import TorchBackend
from einops.layers import RearrangeMixin, ReduceMixin

import minidl.torch
from minidl.modules import Module
from minidl.torch._spelling import publish


class _Backend(TorchBackend):
    """einops finds a library through a subclass of its backends."""

    framework_name = "minidl.torch"

    def __init__(self) -> None:
        self.torch = minidl.torch


class Rearrange(RearrangeMixin, Module):
    """`rearrange` as a layer."""

    def forward(self, x: Any) -> Any:
        return einops.rearrange(x, self.pattern, **self.axes_lengths)


class Reduce(ReduceMixin, Module):
    """`reduce` as a layer."""

    def forward(self, x: Any) -> Any:
        return einops.reduce(x, self.pattern, self.reduction, **self.axes_lengths)


_FUNCTIONS = ("rearrange", "reduce", "repeat", "einsum", "pack", "unpack", "parse_shape")
publish(__name__, **{name: getattr(einops, name) for name in _FUNCTIONS}, Rearrange=Rearrange, Reduce=Reduce)
