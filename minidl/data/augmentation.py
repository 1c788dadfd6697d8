"""Normalising and augmenting a batch on the device, in the kernel that gathers it."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl.backend.core import dtypes, layout, random, recording
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import Table, compute, identity, position
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.data import warps
from minidl.functional.inputs import require_number
from minidl.functional.spatial import per_axis
from minidl.tensors.gradients import row_table
from minidl.tensors.tensor import Tensor, require_tensor


def _gather(table: TableSymbol, row: Scalar, gain: Scalar | None, offset: Scalar | None, dtype: DType) -> Scalar:
    value = table[row]
    return (value if gain is None else value.astype(gain.dtype) * gain + offset).astype(dtype)


def _augment(
    images: TableSymbol,
    row: Scalar,
    channel: Scalar,
    y: Scalar,
    x: Scalar,
    gain: Scalar,
    offset: Scalar,
    settings: tuple[Any, ...],
    *stream: Scalar,
) -> Scalar:
    height, width, flip, shift, cutout, dtype = settings
    # An image's five choices are the digits of one random number, in a mixed radix.
    bits, choices = random.random_bits(stream) & (2**63 - 1), []
    for count in (2, 2 * shift + 1, 2 * shift + 1, height, width):
        choices.append((bits % count).astype(dtypes.int32))
        bits = bits // count
    mirrored, down, across, hole_y, hole_x = choices
    source_y, source_x = y, where(mirrored == 1, width - 1 - x, x) if flip else x
    if shift:
        source_y, source_x = source_y + down - shift, source_x + across - shift
    value = images[row, channel, source_y, source_x].astype(gain.dtype) * gain + offset
    if cutout:
        top, left = hole_y - cutout // 2, hole_x - cutout // 2
        value = where(warps.within(y, x, top, left, top + cutout, left + cutout), 0, value)
    return value.astype(dtype)


def _along_samples(rows: Array | None, samples: Array) -> Any:
    """Row numbers as an operand that varies along the first of the samples' axes. None stands for all, in order."""
    return position(samples.shape, 0) if rows is None else rows.reshape(-1, *[1] * (samples.ndim - 1))


def gather(samples: Array, rows: Array | None, dtype: DType, gain: Any = None, offset: Any = None) -> Tensor:
    """`samples[rows] * gain + offset` in `dtype`. Images come out channels-last, as convolutions want them."""
    shape = (samples.shape[0] if rows is None else rows.size, *samples.shape[1:])
    operands = (row_table(samples), _along_samples(rows, samples), gain, offset, dtype)
    return Tensor(compute(_gather, *operands, like=_strides(shape)))


def _strides(shape: layout.Shape) -> layout.Shape:
    return layout.channels_last(shape) if len(shape) == 4 else layout.dense_strides(shape)


@functools.cache
def _beta_quantiles(device: Device, *alphas: float) -> Array:
    """A row for each Beta(α, α); ones where α is 0."""
    rows = np.ones((len(alphas), warps.QUANTILES))
    for row in np.flatnonzero(alphas):
        from scipy.special import betaincinv

        rows[row] = betaincinv(alphas[row], alphas[row], (np.arange(warps.QUANTILES) + 0.5) / warps.QUANTILES)
    with recording.paused():
        return from_host(rows, device, dtypes.float32)


class Augment:
    """(x·scale − mean)/std for every sample, and in training random changes to each image.

    Images are (N, C, H, W) or (N, H, W). Pass it to `Trainer.fit` as `augment`, or call it on a batch.

    Args:
        scale: Multiplies the stored values first: 1/255 for 8-bit pixels.
        mean: A number, or one for each channel (axis 1).
        std: A number, or one for each channel.
        flip: Whether to mirror half of the images from left to right.
        shift: The most pixels by which an image moves along each axis. Stored zeros move in.
        cutout: The side of a square that is set to the mean. Its centre is anywhere in the image.
        crop: The least and the most of an image's area that a random resized crop shows, such as (0.08, 1).
        aspect: The largest factor by which that crop is wider or taller than the image's own proportions.
        size: The result's side, or (height, width); by default the stored one. With no random crop it is the centre.
        rotate: The most degrees by which an image turns either way. Stored zeros fill the corners.
        brightness: An image is multiplied by a factor within this of 1.
        contrast: The same for its distances from its mean grey.
        saturation: The same for each pixel's distance from its own grey.
        hue: The largest share of a full turn, up to 0.5, by which colours go round the grey axis.
        mixup: α of the Beta(α, α) share in which an image is blended with another. `Trainer` mixes their losses alike.
        cutmix: The same for the share of a box that is pasted from the other. With both, each image gets one of them.

    >>> augment = data.Augment(scale=1 / 255, crop=(0.5, 1), size=24, flip=True, brightness=0.2)
    >>> augment(md.zeros((8, 3, 32, 32), "uint8")).shape
    (8, 3, 24, 24)
    """

    def __init__(
        self,
        scale: float = 1.0,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        flip: bool = False,
        shift: int = 0,
        cutout: int = 0,
        *,
        crop: tuple[float, float] | None = None,
        aspect: float = 4 / 3,
        size: int | tuple[int, int] | None = None,
        rotate: float = 0.0,
        brightness: float = 0.0,
        contrast: float = 0.0,
        saturation: float = 0.0,
        hue: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
    ) -> None:
        for name, pixels in (("shift", shift), ("cutout", cutout)):
            if not isinstance(pixels, numbers.Integral) or pixels < 0:
                raise ValueError(f"Augment needs a whole number of pixels, 0 or more, as {name} but got {pixels!r}.")
        means, stds = (np.asarray(values, np.float64).reshape(-1) for values in (mean, std))
        if means.size != stds.size and 1 not in (means.size, stds.size):
            raise ValueError(f"Augment got {means.size} means but {stds.size} stds. Give one of each for a channel.")
        if not (np.isfinite([scale, *means, *stds]).all() and (stds > 0).all()):
            raise ValueError(
                f"Augment needs a finite scale and mean and a std above 0 but got {scale}, {means}, {stds}."
            )
        self._line = np.broadcast_arrays(scale / stds, -means / stds)
        self._moves = (bool(flip), int(shift), int(cutout))
        if crop is not None and not (np.shape(crop) == (2,) and 0 < crop[0] <= crop[1] <= 1):
            raise ValueError(f"Augment needs crop=(least, most), shares of the area in (0, 1], but got {crop!r}.")
        given = dict(rotate=rotate, brightness=brightness, contrast=contrast, saturation=saturation)  # noqa: C408
        given |= {"hue": require_number("Augment", "hue", hue, 0, 0.5), "mixup": mixup, "cutmix": cutmix}
        self._warps: dict[str, Any] = {name: require_number("Augment", name, one) for name, one in given.items() if one}
        if crop is not None:
            self._warps |= {"crop": tuple(map(float, crop)), "aspect": require_number("Augment", "aspect", aspect, 1)}
        self._size = None if size is None else per_axis("Augment", "size", size, 2)
        self._uploaded: dict[tuple[Device, DType], list[Array]] = {}
        self._text = f"Augment({scale=}, {mean=}, {std=}, {flip=}, {shift=}, {cutout=}"
        self._text += "".join(f", {name}={one}" for name, one in {**self._warps, "size": size}.items() if one) + ")"

    def __call__(self, x: Tensor, training: bool = True) -> Tensor:
        """A new floating batch, with no gradient. With `training=False` it is only scaled and normalised."""
        batch, shares = self.mix(x, training)
        if shares is not None:
            raise ValueError("Mixed images need mixed losses. Call augment.mix(x), which also gives the shares.")
        return batch

    def mix(self, x: Tensor, training: bool = True) -> tuple[Tensor, Tensor | None]:
        """As a call, and under mixup or cutmix each image's own share. The rest is from that row of `x[::-1]`."""
        require_tensor("Augment", x)
        return self._gather(x.data, None, x.dtype if dtypes.is_float(x.dtype) else dtypes.float32, training)

    def __repr__(self) -> str:
        return self._text

    def _gather(self, samples: Array, rows: Array | None, dtype: DType, training: bool) -> tuple[Tensor, Tensor | None]:
        """The augmented `samples[rows]`, and the shares of mixed images."""
        changes = training and (any(self._moves) or self._warps)
        if not (changes or self._size):
            return gather(samples, rows, dtype, *self._line_for(samples, dtype)), None
        if samples.ndim == 3:
            batch, shares = self._gather(samples.unsqueeze(1), rows, dtype, training)
            return batch.squeeze(1), shares
        if samples.ndim != 4:
            raise ValueError(
                "Augment flips, shifts and cuts images of shape (N, C, H, W) or (N, H, W) but got samples of shape "
                f"{samples.shape[1:]}. Reshape them, or keep only scale, mean and std."
            )
        size, centre = self._size or samples.shape[2:], self._centre(samples)
        if not changes:
            return gather(centre, rows, dtype, *self._line_for(samples, dtype)), None
        shape = (samples.shape[0] if rows is None else rows.size, samples.shape[1], *size)
        if self._moves[1] >= min(shape[2:]):
            raise ValueError(
                f"Augment(shift={self._moves[1]}) can move an image of {shape[2]} x {shape[3]} pixels out of sight. "
                "Lower the shift, and check that the channels are on axis 1."
            )
        if self._warps or self._size:
            return self._warped(samples, rows, shape, dtype)
        places = (_along_samples(rows, samples), *(position(shape, axis) for axis in (1, 2, 3)))
        stream = random.draw(samples.buffer.device, (shape[0], 1, 1, 1))
        operands = (*places, *self._line_for(samples, dtype), (*shape[2:], *self._moves, dtype), *stream)
        return Tensor(compute(_augment, Table(samples, 4), *operands, shape=shape, like=_strides(shape))), None

    def _warped(self, samples: Array, rows: Array | None, shape: layout.Shape, dtype: DType) -> tuple[Tensor, Any]:
        how = warps.Settings(*self._moves, **self._warps, stored=samples.shape[1:], size=shape[2:])
        device, each = samples.buffer.device, (shape[0], 1, 1, 1)
        row = compute(identity, position(each), device=device) if rows is None else rows.reshape(each)
        mean = None
        if how.contrast:
            mean = compute(warps.mean_grey, row_table(samples), row, position(samples.shape, 1), how, axis=(1, 2, 3))
        betas = Table(_beta_quantiles(device, how.mixup, how.cutmix), 2)
        own: list[Any] = [row, mean, *compute(warps.choose, how, betas, *random.draw(device, each))]
        partner = [None if one is None else one[::-1] for one in own] if how.mixup or how.cutmix else []
        operands = (*self._line_for(samples, dtype), how, dtype, *(position(shape, axis) for axis in (1, 2, 3)))
        batch = compute(warps.warp, Table(samples, 4), *operands, *own, *partner, shape=shape, like=_strides(shape))
        return Tensor(batch), Tensor(own[-1].reshape(shape[0])) if partner else None

    def _centre(self, images: Any) -> Any:
        sides = [*zip(self._size or (), images.shape[-2:])]
        if any(side > stored for side, stored in sides):
            raise ValueError(f"Augment(size={self._size}) needs images at least that large, not {images.shape[-2:]}.")
        return images[..., *(slice((stored - side) // 2, (stored + side) // 2) for side, stored in sides)]

    def _normalised(self, x: Tensor) -> Tensor:
        """What eval mode does to a floating batch, in operations that an exporter sees."""
        gain, offset = map(Tensor, self._line_for(x.data, x.dtype))
        return self._centre(x) * gain + offset

    def _line_for(self, samples: Array, dtype: DType) -> list[Array]:
        """The gain and the offset, shaped to broadcast along the channels."""
        count, key = self._line[0].size, (samples.buffer.device, dtypes.wide(dtype))
        if count > 1 and samples.shape[1:2] != (count,):
            raise ValueError(
                f"Augment has a mean or std for each of {count} channels but got samples of shape {samples.shape[1:]}. "
                "Channels come first: see minidl.data.as_images."
            )
        if key not in self._uploaded:
            with recording.paused():
                self._uploaded[key] = [from_host(values, *key) for values in self._line]
        return [one.reshape((count, *[1] * (samples.ndim - 2)) if count > 1 else ()) for one in self._uploaded[key]]
