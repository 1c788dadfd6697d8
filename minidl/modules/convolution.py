"""Convolution layers. Their weights have PyTorch's shapes, and lie channels-last in memory."""

import math
from typing import ClassVar

from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.layout import Shape
from minidl.functional import convolution
from minidl.functional.inputs import require_sizes, split_channels
from minidl.functional.padding import EDGE_MODES, pad
from minidl.functional.spatial import Layer, Sizes, per_axis, require_image
from minidl.modules import init
from minidl.modules.module import Module
from minidl.tensors import Parameter, Tensor, creation


class _Filters(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Layer]

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        super().__init__()
        name = type(self).__name__
        require_sizes(name, 1, in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._rank)
        self.stride = per_axis(name, "stride", stride, self._rank)
        self.dilation = per_axis(name, "dilation", dilation, self._rank)
        self.groups = split_channels(name, self.in_channels, groups)[0]
        split_channels(name, self.out_channels, groups)

    def _allocate(self, first: int, second: int, bias: bool, device: str | None, dtype: DTypeLike | None) -> None:
        filters = creation.zeros((first, *self.kernel_size, second // self.groups), dtype, device)
        self.weight = Parameter(filters.permute(0, self._rank + 1, *range(1, self._rank + 1)))
        self.bias = Parameter(creation.zeros((self.out_channels,), dtype, device)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly within ±1/√n, where n is the size of `weight[0]`."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        defaults = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}
        shown = super().extra_repr()
        for name, default in defaults.items():
            shown = shown.replace(f", {name}={(default,) * self._rank}", "")
        return shown


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode != "zeros" and padding_mode not in EDGE_MODES:
            raise ValueError(
                f'{type(self).__name__} needs the padding_mode "zeros", "reflect", "replicate" or "circular" '
                f"but got {padding_mode!r}."
            )
        before, _ = self._margins(padding)
        self.padding, self.padding_mode = padding if isinstance(padding, str) else before, padding_mode
        self._allocate(self.out_channels, self.in_channels, bias, device, dtype)

    def _margins(self, padding: Sizes | str) -> tuple[Shape, Shape]:
        return convolution.padding_for(type(self).__name__, padding, self.kernel_size, self.stride, self.dilation)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight, self.bias)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            require_image(type(self).__name__, x, self._rank)
            # The function refuses other inputs, and should name the shape that the user gave.
            if x.shape[-self._rank - 1] == weight.shape[1] * self.groups:
                pairs = list(zip(*self._margins(padding)))
                x, padding = pad(x, [amount for pair in reversed(pairs) for amount in pair], self.padding_mode), 0
        return type(self)._function(x, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """A convolution over (N, C, L) or (C, L). See `Conv2d`."""

    _rank, _function = 1, convolution.conv1d


class Conv2d(_Conv):
    """A convolution over (N, C, H, W) or (C, H, W). `weight` is (out_channels, in_channels / groups, *kernel_size).

    `padding` is numbers, "valid" for none, or "same" to keep the size. `padding_mode` is "zeros" or a mode of `F.pad`.

    >>> nn.Conv2d(3, 16, 3, stride=2, padding=1)(md.zeros((8, 3, 32, 32))).shape
    (8, 16, 16, 16)
    """

    _rank, _function = 2, convolution.conv2d


class Conv3d(_Conv):
    """A convolution over (N, C, D, H, W) or (C, D, H, W). See `Conv2d`."""

    _rank, _function = 3, convolution.conv3d


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        if padding_mode != "zeros":
            raise ValueError(f'{name} takes only the padding_mode "zeros" but got {padding_mode!r}. Use F.pad first.')
        self.padding, self.padding_mode = per_axis(name, "padding", padding, self._rank, least=0), padding_mode
        self.output_padding = convolution.output_padding_for(name, output_padding, self.stride, self.dilation)
        self._allocate(self.in_channels, self.out_channels, bias, device, dtype)

    def forward(self, x: Tensor, output_size: Shape | None = None) -> Tensor:
        """`output_size`, a whole shape or its spatial part, picks among the sizes that the stride leaves open."""
        extras = self.output_padding if output_size is None else self._output_padding(x, tuple(output_size))
        settings = (self.stride, self.padding, extras, self.groups, self.dilation)
        return type(self)._function(x, self.weight, self.bias, *settings)

    def _output_padding(self, x: Tensor, wanted: Shape) -> Shape:
        name, rank = type(self).__name__, self._rank
        require_image(name, x, rank)
        least = convolution.transposed_sizes(
            x.shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation
        )
        extras = tuple(size - low for size, low in zip(wanted[-rank:], least))
        if len(wanted) not in (rank, x.ndim) or not all(0 <= extra < step for extra, step in zip(extras, self.stride)):
            most = tuple(low + step - 1 for low, step in zip(least, self.stride))
            raise ValueError(f"{name} of {x.shape} needs an output_size from {least} to {most} but got {wanted}.")
        return extras


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution over (N, C, L) or (C, L). See `ConvTranspose2d`."""

    _rank, _function = 1, convolution.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """The adjoint of a `Conv2d` with these settings. `weight` is (in_channels, out_channels / groups, *kernel_size).

    An axis of size n grows to (n - 1) stride - 2 padding + (kernel_size - 1) dilation + output_padding + 1.
    """

    _rank, _function = 2, convolution.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution over (N, C, D, H, W) or (C, D, H, W). See `ConvTranspose2d`."""

    _rank, _function = 3, convolution.conv_transpose3d
