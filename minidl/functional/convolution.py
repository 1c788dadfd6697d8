"""Convolutions and their transposes over 1 to 3 spatial axes. Shapes are (N, C, ...); in memory, channels come last."""

from typing import Literal, NamedTuple

from minidl.backend.calls import Convolution
from minidl.backend.core.array import Array
from minidl.backend.core.compute import convert
from minidl.backend.core.device import launch
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape, channels_last
from minidl.backend.core.operators import add
from minidl.functional.inputs import require_floating, require_same_device, require_sizes
from minidl.functional.padding import pad_constant
from minidl.functional.spatial import AXES, Layer, Sizes, named, per_axis, require_image
from minidl.functional.windows import slides_for
from minidl.tensors.elementwise import apply, arranged
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.precision import as_factor, compute_dtype, uses_tf32
from minidl.tensors.tensor import Tensor


class _Settings(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int


def _prepared(x: Tensor, dtype: DType) -> Tensor:
    """`x` dense and channels-last in `dtype`, by at most one kernel."""
    strides = channels_last(x.shape)
    return arranged(x, strides) if x.dtype == dtype else apply(convert, (x, dtype), like=strides)


def _as_stated(array: Array) -> Array:
    """A prepared array with the strides that the call states, also along axes of size 1."""
    strides = channels_last(array.shape)
    return array if array.element_strides == strides else array.restride(array.shape, strides)


@Operation
def _convolve(a: Tensor, b: Tensor, role: Literal["forward", "input", "weight"], shape: Shape, how: _Settings) -> Array:
    """One role of the `Convolution` call, on prepared tensors. The gradients of each role are the other two."""
    first, second = a.data, b.data
    device, dtype = first.buffer.device, first.dtype
    result = device.empty(shape, dtype, channels_last(shape))
    if 0 not in first.shape + second.shape + shape:
        inputs = _as_stated(first), _as_stated(second)
        launch(device, Convolution(inputs, (result,), role, *how, uses_tf32(dtype)))
    else:
        result.fill(0)
    return result


@_convolve.gradient("a", "b")
def _(taped: Taped, grad: Tensor, a: Tensor, b: Tensor, role: str, shape: Shape, how: _Settings) -> Gradients:
    grad = _prepared(grad, a.dtype)
    recipes = {
        "forward": ((grad, b, "input"), (grad, a, "weight")),
        "input": ((grad, b, "forward"), (a, grad, "weight")),
        "weight": ((b, grad, "forward"), (a, grad, "input")),
    }[role]
    return [
        _convolve(*recipe, x.shape, how) if need else None for recipe, x, need in zip(recipes, (a, b), taped.needed)
    ]


_convolve.name = "convolution"


def _factors(
    name: str, rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias in the dtype of the product, once all operands are known to fit together."""
    require_image(name, x, rank)
    for other in (weight,) if bias is None else (weight, bias):
        require_floating(name, other)
        require_same_device(name, x, other)
    if weight.ndim != rank + 2 or not weight.size:
        raise ValueError(f"{name} needs a weight with {rank + 2} axes, none empty, but got the shape {weight.shape}.")
    require_sizes(name, 1, groups=groups)
    if len(weight) % groups:
        raise ValueError(
            f"{name} needs groups that divide the first axis of the weight {weight.shape} but got {groups}."
        )
    inputs, outputs = (len(weight), weight.shape[1] * groups)[:: 1 if transposed else -1]
    if x.shape[-rank - 1] != inputs:
        fix = f"Use in_channels={x.shape[-rank - 1]}."
        if x.shape[-1] == inputs:
            fix = "Channels come second: move them there with permute."
        elif inputs == 1 and x.ndim == rank + 1:
            fix = "For a batch with one channel, add that axis with unsqueeze(1)."
        raise ValueError(
            f"{name} with a weight of shape {weight.shape} and groups={groups} needs inputs of shape "
            f"(N, {inputs}, {AXES[rank]}) but got {x.shape}. {fix}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(
            f"{name} needs a bias of shape ({outputs},), one for each output channel, but got {bias.shape}."
        )
    dtype = compute_dtype(weight.dtype)
    return _prepared(as_factor(weight, dtype), dtype), None if bias is None else as_factor(bias, dtype)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else add(y, bias.reshape(-1, *(1,) * (y.ndim - 2)))


def padding_for(name: str, padding: Sizes | str, taps: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, Shape]:
    """The padding before and after each axis. They differ only for "same" with a kernel that has no centre."""
    if not isinstance(padding, str) or padding == "valid":
        margins = per_axis(name, "padding", 0 if padding == "valid" else padding, len(taps), least=0)
        return margins, margins
    if padding != "same":
        raise ValueError(f'{name} needs numbers, "same" or "valid" as padding but got {padding!r}.')
    if max(stride) > 1:
        raise ValueError(
            f'{name} takes padding="same" only with stride 1 but got {stride}. Give the padding as numbers.'
        )
    totals = [(count - 1) * gap for count, gap in zip(taps, dilation)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


def _convolution(rank: int) -> Layer:
    name = f"conv{rank}d"

    def conv(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """y[n, k, p] = bias[k] + the sum over c and t of weight[k, c, t] x[n, c, p stride + t dilation - padding].

        `x` is (N, C, ...) or (C, ...), and `weight` (K, C / groups, ...). `padding` is zeros: numbers, "valid" for
        none, or "same" to keep the size. The input is cast to the weight's dtype, or under `autocast` to that dtype.
        """
        weight, bias = _factors(name, rank, x, weight, bias, groups, transposed=False)
        batch, taps = x if x.ndim == rank + 2 else x.unsqueeze(0), weight.shape[2:]
        steps, gaps = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
        before, after = padding_for(name, padding, taps, steps, gaps)
        if before != after:
            sizes = tuple(size + end - start for size, start, end in zip(x.shape[-rank:], before, after))
            batch = pad_constant(batch, (0,) * rank, sizes)
        slides = slides_for(name, batch.shape[2:], taps, steps, before, gaps)
        shape = (len(batch), len(weight), *(slide.places for slide in slides))
        how = _Settings(steps, before, gaps, int(groups))
        y = _biased(_convolve(_prepared(batch, weight.dtype), weight, "forward", shape, how), bias)
        return y if x.ndim == y.ndim else y.squeeze(0)

    return named(conv, name)


def output_padding_for(name: str, output_padding: Sizes, stride: Shape, dilation: Shape) -> Shape:
    """A transposed convolution's extra size along each axis, checked."""
    extras = per_axis(name, "output_padding", output_padding, len(stride), least=0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, stride, dilation)):
        raise ValueError(
            f"{name} needs an output_padding below the stride {stride} or the dilation {dilation} but got {extras}."
        )
    return extras


def transposed_sizes(sizes: Shape, taps: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Shape:
    """The sizes of a transposed convolution's result, before any `output_padding`."""
    axes = zip(sizes, taps, stride, padding, dilation, strict=True)
    return tuple((size - 1) * step - 2 * margin + (count - 1) * gap + 1 for size, count, step, margin, gap in axes)


def _transposed_convolution(rank: int) -> Layer:
    name = f"conv_transpose{rank}d"

    def conv_transpose(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The adjoint of the convolution with these settings, plus `bias`. `weight` is (C, K / groups, ...).

        An axis of size n grows to (n - 1) stride - 2 padding + (kernel size - 1) dilation + output_padding + 1.
        """
        weight, bias = _factors(name, rank, x, weight, bias, groups, transposed=True)
        batch, old = x if x.ndim == rank + 2 else x.unsqueeze(0), x.shape[-rank:]
        steps, gaps = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
        margins = per_axis(name, "padding", padding, rank, least=0)
        extras = output_padding_for(name, output_padding, steps, gaps)
        least = transposed_sizes(old, weight.shape[2:], steps, margins, gaps)
        sizes = tuple(size + extra for size, extra in zip(least, extras))
        if min(sizes) < 1:
            raise ValueError(f"{name} with padding {margins} leaves nothing of inputs of size {old}. Use less padding.")
        # An output_padding of a whole stride makes room for another window, which the call expects a value for.
        places = tuple(size + extra // step for size, extra, step in zip(old, extras, steps))
        batch = batch if places == old else pad_constant(batch, (0,) * rank, places)
        shape, how = (len(batch), weight.shape[1] * int(groups), *sizes), _Settings(steps, margins, gaps, int(groups))
        y = _biased(_convolve(_prepared(batch, weight.dtype), weight, "input", shape, how), bias)
        return y if x.ndim == y.ndim else y.squeeze(0)

    return named(conv_transpose, name)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))
