"""Augmentation that resamples, recolours or mixes images: one kernel draws each image's choices, and one gathers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from minidl.backend.core import dtypes, random
from minidl.backend.core.dtypes import DType
from minidl.backend.core.operators import abs, clip, cos, exp, floor, maximum, minimum, sin, sqrt, where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol, as_scalar

QUANTILES = 1024  # A Beta variable is looked up among this many, since rejection sampling needs a loop.
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601.
_MOST_DRAWS = 32


class Settings(NamedTuple):
    """`Augment`'s settings, with the stored images' (channels, height, width) and the result's (height, width)."""

    flip: bool = False
    shift: int = 0
    cutout: int = 0
    crop: tuple[float, float] | None = None
    aspect: float = 1.0
    rotate: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    stored: tuple[int, ...] = ()
    size: tuple[int, ...] = ()


class Choices(NamedTuple):
    """What is drawn for one image. A step down or across the result moves (y, x) in the source by its two numbers."""

    centre_y: Any
    centre_x: Any
    down_y: Any
    down_x: Any
    across_y: Any
    across_x: Any
    brightness: Any
    contrast: Any
    saturation: Any
    hue_cos: Any
    hue_sin: Any
    hole_y: Any
    hole_x: Any
    top: Any  # The box that cutmix takes from the partner.
    left: Any
    bottom: Any
    right: Any
    blend: Any  # The image's own share of each pixel outside the box.
    share: Any  # Its own share of the whole result.


def choose(how: Settings, betas: TableSymbol, *stream: Scalar) -> tuple[Scalar, ...]:
    """The formula of an image's `Choices`. `betas` has a row of quantiles for mixup, and one for cutmix."""
    draws = (random.uniform((*stream[:-1], stream[-1] * _MOST_DRAWS + number)) for number in range(_MOST_DRAWS))

    def between(low: Any, high: Any) -> Any:
        return low + (high - low) * next(draws)

    def beta(row: int) -> Scalar:
        return betas[row, between(0, QUANTILES).astype(dtypes.int32)]

    (_, full_height, full_width), (height, width) = how.stored, how.size
    tall, wide, centre = height, width, [(full_height - height) // 2, (full_width - width) // 2]
    if how.crop:
        area, stretch = between(*how.crop), exp(between(-1, 1) * math.log(how.aspect))
        stretch = clip(stretch, area, 1 / area)  # Beyond these the crop would not fit.
        tall, wide = full_height * sqrt(area / stretch), full_width * sqrt(area * stretch)
        centre = [between(0, full_height - tall), between(0, full_width - wide)]
    centre = [
        low + (side - 1) / 2 + floor(between(-how.shift, how.shift + 1)) for low, side in zip(centre, (tall, wide))
    ]
    angle = between(-1, 1) * math.radians(how.rotate)
    down, across = tall / height, wide / width * (where(next(draws) < 0.5, -1.0, 1.0) if how.flip else 1.0)
    steps = down * cos(angle), down * sin(angle), -across * sin(angle), across * cos(angle)
    factors = [between(max(1 - most, 0), 1 + most) for most in (how.brightness, how.contrast, how.saturation)]
    turn = between(-1, 1) * (2 * math.pi * how.hue)
    hole = [floor(between(0, side)) - how.cutout // 2 for side in how.size]

    cuts = next(draws) < (0.5 if how.mixup and how.cutmix else float(how.cutmix > 0))
    half = where(cuts, sqrt(1 - beta(1)) / 2, 0)
    middle = [next(draws), next(draws)]
    box = [floor(clip(at + way * half, 0, 1) * side + 0.5) for way in (-1, 1) for at, side in zip(middle, how.size)]
    mixed = beta(0)
    blend = where(cuts, 1, maximum(mixed, 1 - mixed))  # The larger part is its own, so metrics stay meaningful.
    share = blend - (box[2] - box[0]) * (box[3] - box[1]) / (height * width)
    found = (*centre, *steps, *factors, cos(turn), sin(turn), *hole, *box, blend, share)
    return tuple(as_scalar(one).astype(dtypes.float32) for one in found)


def mean_grey(image: TableSymbol, row: Scalar, channel: Scalar, how: Settings) -> Scalar:
    """The formula of an image's mean, about which contrast changes."""
    channels, height, width = how.stored
    weight = _of_channel(channel, _LUMA) if channels == 3 else 1 / channels
    return sum_of(image[row].astype(dtypes.float32) * weight) / (height * width)


def _of_channel(channel: Scalar, values: Any) -> Scalar:
    return where(channel == 0, values[0], where(channel == 1, values[1], values[2]))


def _reader(images: TableSymbol, row: Scalar, y: Scalar, x: Scalar, how: Settings, dtype: DType) -> Any:
    """A function from a channel to its value at (y, x): between pixels bilinear, and outside the image 0."""
    if not (how.crop or how.rotate):
        at = floor(y + 0.5).astype(dtypes.int32), floor(x + 0.5).astype(dtypes.int32)
        return lambda channel: images[row, channel, *at].astype(dtype)
    taps = []
    for place, size in zip((y, x), how.stored[1:]):
        inside, place = abs(place - (size - 1) / 2) <= size / 2, clip(place, 0, size - 1)
        low, part = floor(place).astype(dtypes.int32), place - floor(place)
        taps.append([(low, where(inside, 1 - part, 0)), (minimum(low + 1, size - 1), where(inside, part, 0))])
    return lambda channel: sum(
        images[row, channel, i, j].astype(dtype) * (down * across) for i, down in taps[0] for j, across in taps[1]
    )


def _pixel(
    images: TableSymbol, place: tuple[Scalar, ...], gain: Scalar, offset: Scalar, how: Settings, *own: Any
) -> Scalar:
    (channel, y, x), (row, mean), drawn = place, own[:2], Choices(*own[2:])
    down, across = (at.astype(dtypes.float32) - (side - 1) / 2 for at, side in zip((y, x), how.size))
    source_y = drawn.centre_y + down * drawn.down_y + across * drawn.across_y
    source_x = drawn.centre_x + down * drawn.down_x + across * drawn.across_x
    read = _reader(images, row, source_y, source_x, how, gain.dtype)
    if how.stored[0] == 3 and (how.saturation or how.hue):
        red, green, blue = colours = [read(number) for number in range(3)]
        if how.hue:  # A turn about the grey axis, by Rodrigues' formula.
            axis, crossed = (red + green + blue) / 3, (blue - green, red - blue, green - red)
            colours = [axis + (a - axis) * drawn.hue_cos + b * drawn.hue_sin / 3**0.5 for a, b in zip(colours, crossed)]
        grey = sum(one * weight for one, weight in zip(colours, _LUMA))
        value = grey + (_of_channel(channel, colours) - grey) * drawn.saturation
    else:
        value = read(channel)
    value = mean + (value - mean) * drawn.contrast if how.contrast else value
    value = value * drawn.brightness if how.brightness else value
    value = (clip(value, 0, 255) if images.dtype == dtypes.uint8 else value) * gain + offset
    if not how.cutout:
        return value
    return where(
        within(y, x, drawn.hole_y, drawn.hole_x, drawn.hole_y + how.cutout, drawn.hole_x + how.cutout), 0, value
    )


def within(y: Scalar, x: Scalar, top: Scalar, left: Scalar, bottom: Scalar, right: Scalar) -> Scalar:
    """Whether a pixel is inside a box."""
    return (y >= top) & (y < bottom) & (x >= left) & (x < right)


def warp(images: TableSymbol, gain: Scalar, offset: Scalar, how: Settings, dtype: DType, *operands: Any) -> Scalar:
    """The formula of a result. `operands` are its (channel, y, x); its row, mean and `Choices`; and its partner's."""
    place, count = operands[:3], 2 + len(Choices._fields)
    own, partner = operands[3 : 3 + count], operands[3 + count :]
    value = _pixel(images, place, gain, offset, how, *own)
    if partner:
        drawn, other = Choices(*own[2:]), _pixel(images, place, gain, offset, how, *partner)
        boxed = within(place[1], place[2], drawn.top, drawn.left, drawn.bottom, drawn.right)
        value = where(boxed, other, value * drawn.blend + other * (1 - drawn.blend))
    return value.astype(dtype)
