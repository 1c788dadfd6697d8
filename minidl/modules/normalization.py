"""Normalisation layers."""

from typing import ClassVar

from minidl.autograd import undoing
from minidl.autograd.modes import modes
from minidl.backend.core import dtypes
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.layout import Shape
from minidl.functional import normalization, rescaling
from minidl.functional.inputs import require_floating, require_sizes, split_channels
from minidl.functional.spatial import Sizes
from minidl.modules import init
from minidl.modules.module import Module
from minidl.tensors import Parameter, Tensor, creation


class _Norm(Module):
    def __init__(
        self, shape: Shape, eps: float, affine: bool, bias: bool, device: str | None, dtype: DTypeLike | None
    ) -> None:
        super().__init__()
        normalization.check_settings(type(self).__name__, eps)
        self.eps = float(eps)
        self.weight = Parameter(creation.ones(shape, dtype, device)) if affine else None
        self.bias = Parameter(creation.zeros(shape, dtype, device)) if affine and bias else None

    def extra_repr(self) -> str:
        shown = super().extra_repr()
        return shown.replace(", bias=False", "") if self.weight is None else shown

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        shape = normalization.trailing_shape("LayerNorm", normalized_shape)
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.elementwise_affine = shape, bool(elementwise_affine)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return normalization.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """x / sqrt(mean(x²) + eps) * weight over the last axes, which have `normalized_shape`. See `F.rms_norm`."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        shape = normalization.trailing_shape("RMSNorm", normalized_shape)
        super().__init__(shape, eps or 0.0, elementwise_affine, False, device, dtype)
        self.normalized_shape, self.elementwise_affine = shape, bool(elementwise_affine)
        self.eps = eps  # type: ignore[assignment]
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return rescaling.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Normalises each sample of (N, C, ...) within `num_groups` groups of channels, then scales and shifts each."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        require_sizes("GroupNorm", num_channels=num_channels)
        split_channels("GroupNorm", num_channels, num_groups)
        super().__init__((num_channels,), eps, affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.affine = int(num_groups), int(num_channels), bool(affine)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        require_floating("GroupNorm", x)
        if x.shape[1:2] != (self.num_channels,):
            raise ValueError(f"{self} needs inputs of shape (N, {self.num_channels}, ...) but got {x.shape}.")
        return normalization.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _RunningNorm(_Norm):
    _shapes: ClassVar[dict[int, str]]  # What it takes, by number of axes.
    _running_names = ("running_mean", "running_var")
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        require_sizes(type(self).__name__, num_features=num_features)
        normalization.check_settings(type(self).__name__, eps, momentum)
        shape, tracks = (int(num_features),), bool(track_running_stats)
        super().__init__(shape, eps, affine, bias, device, dtype)
        self.num_features, self.momentum, self.affine = shape[0], momentum, bool(affine)
        self.track_running_stats = tracks
        dtype = None if dtype is None else dtypes.wide(dtypes.as_dtype(dtype))
        self.register_buffer("running_mean", creation.zeros(shape, dtype, device) if tracks else None)
        self.register_buffer("running_var", creation.ones(shape, dtype, device) if tracks else None)
        self.register_buffer("num_batches_tracked", creation.zeros((), "int64", device) if tracks else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Set the running mean and the count of batches to 0, and the running variance to 1."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                init.constant_(buffer, value)
                undoing.forget([buffer.data])

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0, and reset the running statistics."""
        super().reset_parameters()
        self.reset_running_stats()

    def _check_input_dim(self, x: Tensor, channel_axis: int = 1) -> None:
        require_floating(type(self).__name__, x)
        if x.ndim not in self._shapes or x.shape[channel_axis] != self.num_features:
            shapes = " or ".join(self._shapes.values()).replace("C", str(self.num_features))
            raise ValueError(
                f"{self} needs inputs of shape {shapes} but got {x.shape}. Arrange the axes with permute or reshape."
            )


class _BatchNorm(_RunningNorm):
    def forward(self, x: Tensor) -> Tensor:
        self._check_input_dim(x)
        held = self.training and not self.track_running_stats  # Turning it off holds the running statistics still.
        mean, variance = (None, None) if held else (self.running_mean, self.running_var)
        count = self.num_batches_tracked if self.training and mean is not None else None
        momentum = 1 / (count + 1) if self.momentum is None and count is not None else self.momentum or 0.0
        own = self.training or mean is None
        y = normalization.batch_norm(x, mean, variance, self.weight, self.bias, own, momentum, self.eps)
        if count is not None and not modes.recomputing:
            undoing.Kept(count.data).hang(y._edge, y.data)
            count += 1
        return y


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (N, C) or (N, C, L). See `BatchNorm2d`."""

    _shapes = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(_BatchNorm):
    """(x - mean) / sqrt(variance + eps) * weight + bias for each channel of (N, C, H, W).

    Training uses the batch's statistics, and moves the running ones towards them by the fraction `momentum`; with None
    they are the plain mean over batches. Eval mode uses the running ones.
    """

    _shapes = {4: "(N, C, H, W)"}


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of (N, C, D, H, W). See `BatchNorm2d`."""

    _shapes = {5: "(N, C, D, H, W)"}


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        batched = max(self._shapes)
        self._check_input_dim(x, 1 - batched)
        batch, own = x if x.ndim == batched else x.unsqueeze(0), self.training or not self.track_running_stats
        running = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        y = normalization.instance_norm(batch, *running, self.weight, self.bias, own, self.momentum or 0.0, self.eps)
        return y if x.ndim == batched else y.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of (N, C, L) or (C, L). See `InstanceNorm2d`."""

    _shapes = {3: "(N, C, L)", 2: "(C, L)"}


class InstanceNorm2d(_InstanceNorm):
    """Normalises each plane of (N, C, H, W) or (C, H, W) by itself; by default with no weight, bias or state."""

    _shapes = {4: "(N, C, H, W)", 3: "(C, H, W)"}


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of (N, C, D, H, W) or (C, D, H, W). See `InstanceNorm2d`."""

    _shapes = {5: "(N, C, D, H, W)", 4: "(C, D, H, W)"}
