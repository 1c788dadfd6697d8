"""Layers that shrink or enlarge images, and have no weights."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from minidl.functional import adaptive, pooling, resampling
from minidl.functional.spatial import Layer, Sizes
from minidl.modules.module import Module
from minidl.tensors import Tensor


class _MaxPool(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        pooling.window_settings(type(self).__name__, self._rank, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.return_indices, self.ceil_mode = padding, dilation, return_indices, ceil_mode

    def forward(self, x: Tensor) -> Any:
        settings = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices)
        return type(self)._function(x, *settings)


class MaxPool1d(_MaxPool):
    """The largest value in each window of (N, C, L) or (C, L). See `MaxPool2d`."""

    _rank, _function = 1, pooling.max_pool1d


class MaxPool2d(_MaxPool):
    """The largest value in each window of (N, C, H, W) or (C, H, W). The first maximum takes the gradient.

    `stride` defaults to `kernel_size`. `ceil_mode` keeps a last window that fits only partly. `return_indices` also
    returns where each maximum lies in its flattened plane.
    """

    _rank, _function = 2, pooling.max_pool2d


class MaxPool3d(_MaxPool):
    """The largest value in each window of (N, C, D, H, W) or (C, D, H, W). See `MaxPool2d`."""

    _rank, _function = 3, pooling.max_pool3d


class _AvgPool(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Layer]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        pooling.window_settings(type(self).__name__, self._rank, kernel_size, stride, padding)
        pooling.check_divisor(type(self).__name__, divisor_override)
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, x: Tensor) -> Tensor:
        windows = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return type(self)._function(x, *windows, self.count_include_pad, self.divisor_override)


class AvgPool1d(_AvgPool):
    """The mean of each window of (N, C, L) or (C, L). See `AvgPool2d`."""

    _rank, _function = 1, pooling.avg_pool1d


class AvgPool2d(_AvgPool):
    """The mean of each window of (N, C, H, W) or (C, H, W); with `divisor_override`, its sum divided by that.

    `stride` defaults to `kernel_size`. Padding counts as zeros if `count_include_pad`, and otherwise not at all.
    """

    _rank, _function = 2, pooling.avg_pool2d


class AvgPool3d(_AvgPool):
    """The mean of each window of (N, C, D, H, W) or (C, D, H, W). See `AvgPool2d`."""

    _rank, _function = 3, pooling.avg_pool3d


class AdaptiveAvgPool2d(Module):
    """Averages (N, C, H, W) of any size down to `output_size`, in which None keeps an axis as it is."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        adaptive.adaptive_sizes("AdaptiveAvgPool2d", output_size, (1, 1))
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return adaptive.adaptive_avg_pool2d(x, self.output_size)


class Upsample(Module):
    """Resizes the spatial axes of (N, C, ...) to `size` or by `scale_factor`. See `F.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        resampling.check_resizing("Upsample", size, scale_factor, mode, align_corners)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Tensor) -> Tensor:
        settings = (self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor)
        return resampling.interpolate(x, *settings)
