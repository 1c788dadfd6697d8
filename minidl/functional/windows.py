"""Sliding windows as a tensor, and its adjoint. Pooling is a reduction over them."""

import functools
from typing import NamedTuple

from minidl.backend.core.array import Array
from minidl.backend.core.compute import Position, compute
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.functional.padding import read_or_fill
from minidl.functional.spatial import coordinate, table
from minidl.tensors.operation import Operation
from minidl.tensors.tensor import Tensor


class Slide(NamedTuple):
    """How `places` windows of `taps` elements slide along one axis of `size` elements."""

    size: int
    places: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        """The distance that one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the end of the axis."""
        return (self.places - 1) * self.stride + self.span - self.padding - self.size


@functools.lru_cache(maxsize=1024)
def slides_for(
    name: str, sizes: Shape, taps: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool = False
) -> tuple[Slide, ...]:
    """The windows that fit on each axis. `ceil_mode` adds one that fits partly, unless it would start past the end."""
    slides = []
    for size, count, step, margin, gap in zip(sizes, taps, stride, padding, dilation, strict=True):
        room = size + 2 * margin - (count - 1) * gap - 1
        places = (room + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (places - 1) * step >= size + margin:
            places -= 1
        if places < 1:
            raise ValueError(
                f"{name} cannot fit a kernel of size {taps} with dilation {dilation} into an input of size {sizes} "
                f"with padding {padding}. Use larger inputs, more padding or a smaller kernel."
            )
        slides.append(Slide(size, places, count, step, margin, gap))
    return tuple(slides)


def starts_of(slides: tuple[Slide, ...]) -> list[Position]:
    """Where each window starts along each padded axis, in a kernel whose last axes are those of the places."""
    return [coordinate(one.places, len(slides) - 1 - axis, one.stride) for axis, one in enumerate(slides)]


def _read(image: TableSymbol, fill: Scalar | None, slides: tuple[Slide, ...], *reaches: Scalar) -> Scalar:
    indices = [reach - slide.padding for reach, slide in zip(reaches, slides, strict=True)]
    return read_or_fill(image, indices, [slide.size for slide in slides], fill)


def windows(x: Tensor, slides: tuple[Slide, ...], fill: float | None = None) -> Tensor:
    """(..., H, W) as (..., places, taps, places, taps), with `fill` or else 0 outside. A view where possible."""
    rank, like = len(slides), x.element_strides
    if all(not one.padding and one.overhang <= 0 and (one.stride >= one.span or one.places == 1) for one in slides):
        sizes = (size for one in slides for size in (one.places, one.taps))
        steps = (step * factor for step, one in zip(like[-rank:], slides) for factor in (one.stride, one.dilation))
        return x._view((*x.shape[:-rank], *sizes), (*like[:-rank], *steps))
    return _copied_windows(x, slides, fill)


@Operation
def _copied_windows(x: Tensor, slides: tuple[Slide, ...], fill: float | None) -> Array:
    rank, like = len(slides), x.element_strides
    reaches = [
        Position((one.places, one.taps, *(1, 1) * after), (one.stride, one.dilation, *(0, 0) * after))
        for after, one in zip(reversed(range(rank)), slides)
    ]
    order = (*like[:-rank], *(step for step in like[-rank:] for _ in range(2)))
    return compute(_read, table(x.data, rank, 2 * rank), fill, slides, *reaches, like=order)


def _gather(values: TableSymbol, slides: tuple[Slide, ...], *coordinates: Scalar) -> Scalar:
    indices = []
    for slide, element, back in zip(slides, coordinates, coordinates[len(slides) :]):
        reach = element + slide.padding
        tap = reach % slide.stride + back * slide.stride
        if slide.dilation > 1:
            tap = where(tap % slide.dilation == 0, tap // slide.dilation, -1)
        indices += [reach // slide.stride - back, tap]
    return sum_of(values[tuple(indices)])


@Operation
def fold(values: Tensor, slides: tuple[Slide, ...], like: Shape) -> Array:
    """The adjoint of `windows`, laid out as the strides `like`.

    Each element adds up the few windows that cover it, so no two threads write to one place.
    """
    rank, ndim = len(slides), len(like)
    sizes = [slide.size for slide in slides] + [-(-one.span // one.stride) for one in slides]
    coordinates = [coordinate(size, 2 * rank - 1 - axis) for axis, size in enumerate(sizes)]
    operands = (table(values.data, 2 * rank, 2 * rank), slides, *coordinates)
    result = compute(_gather, *operands, axis=tuple(range(ndim, ndim + rank)), like=like + (0,) * rank)
    return result.restride(result.shape[:ndim], result.element_strides[:ndim])


_copied_windows.gradient()(lambda taped, grad, x, slides, fill: [fold(grad, slides, x.element_strides)])
fold.gradient()(lambda taped, grad, values, slides, like: [windows(grad, slides)])
