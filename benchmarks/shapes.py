"""The sweep's problems: sizes that models use, usual and awkward ones, in seeded combinations."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple


class Problem(NamedTuple):
    """`function(library, *operands)`, for operands of these shapes. If it `trains`, their gradients are taken too."""

    family: str
    name: str
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    channels_last: bool = True
    trains: bool = True


@functools.cache
def problems(elements: int = 2**24) -> list[Problem]:
    """All of them. The batch is chosen so that the largest activation has about so many elements."""
    pick = random.Random(0).choice
    makers = {_dense: 50, _depthwise: 40, _grouped: 20, _other_convolution: 20, _product: 45, _norm: 36}
    makers |= {_pooling: 24, _transposition: 16, _reduction: 29}
    found: list[Problem] = []
    for make, count in makers.items():
        own: dict[str, Problem] = {}
        while len(own) < count:
            problem = make(pick, lambda *sizes: max(elements // math.prod(sizes), 2))
            own[problem.name] = problem
        found += own.values()
    return found


Pick = Callable[[Any], Any]
Batch = Callable[..., int]


def _layer(family: str, name: str, x: tuple[int, ...], *others: tuple[int, ...], **settings: Any) -> Problem:
    def function(library: Any, *operands: Any) -> Any:
        return getattr(library.nn.functional, name)(*operands, **settings)

    listed = "".join(f", {key}={value}" for key, value in settings.items())
    return Problem(family, f"{name}({', '.join(map(str, (x, *others)))}{listed})", function, (x, *others))


def _convolution(
    family: str, batch: Batch, inputs: int, outputs: int, size: int, taps: int, **settings: int
) -> Problem:
    x = batch(max(inputs, outputs // settings["stride"] ** 2, 16), size, size), inputs, size, size
    weight = outputs, inputs // settings.get("groups", 1), taps, taps
    return _layer(family, "conv2d", x, weight, padding=taps // 2 * settings.get("dilation", 1), **settings)


def _dense(pick: Pick, batch: Batch) -> Problem:
    inputs, outputs = pick([1, 3, 12, 20, 32, 58, 64, 100, 128, 256]), pick([3, 21, 32, 48, 58, 64, 128, 255, 256])
    settings = {"stride": pick([1, 1, 2])} | pick([{}, {}, {}, {"dilation": 2}])
    taps = pick([3, 5, 7] if inputs < 32 else [1, 1, 3, 3])
    return _convolution("dense convolutions", batch, inputs, outputs, pick([14, 17, 32, 56]), taps, **settings)


def _depthwise(pick: Pick, batch: Batch) -> Problem:
    channels = pick([16, 27, 40, 58, 96, 240, 672, 1152])
    settings = {"stride": pick([1, 1, 2]), "groups": channels} | pick([{}, {}, {}, {}, {"dilation": 2}])
    outputs, size = channels * pick([1, 1, 1, 1, 1, 2]), pick([7, 14, 19, 28, 56])
    return _convolution("depthwise convolutions", batch, channels, outputs, size, pick([3, 3, 5, 7, 9]), **settings)


def _grouped(pick: Pick, batch: Batch) -> Problem:
    groups, width = pick([(32, 2), (32, 4), (32, 8), (32, 16), (3, 20), (4, 24), (8, 16), (2, 48), (13, 8)])
    sizes = groups * width, groups * width, pick([14, 28]), pick([3, 3, 1])
    return _convolution("grouped convolutions", batch, *sizes, groups=groups, stride=pick([1, 1, 2]))


def _other_convolution(pick: Pick, batch: Batch) -> Problem:
    family, channels, taps = "1-D, 3-D and transposed", pick([16, 64, 80, 256]), pick([3, 5, 15, 31])
    line, groups = (batch(channels, 500), channels, 500), pick([1, channels])
    image, outputs = (batch(4, channels, 16, 16), channels, 16, 16), pick([3, channels // 2])
    volume = batch(channels, 8, 14, 14), channels, 8, 14, 14
    return pick(
        [
            _layer(family, "conv1d", line, (channels, channels // groups, taps), padding=taps // 2, groups=groups),
            _layer(family, "conv_transpose2d", image, (channels, outputs, 4, 4), stride=2, padding=1),
            _layer(family, "conv3d", volume, (channels, channels // groups, 3, 3, 3), padding=1, groups=groups),
        ]
    )


def _product(pick: Pick, batch: Batch) -> Problem:
    k, n = pick([13, 64, 100, 300, 384, 650, 1024, 4096]), pick([1, 10, 96, 250, 768, 1000, 2600, 10_001, 30_522])
    if pick(range(5)):
        return _layer("products", "linear", (batch(max(k, n, 256)), k), (n, k), (n,))
    length, width = pick([49, 128, 197, 577]), pick([26, 32, 64])
    shapes = (batch(length, length), length, width), (batch(length, length), width, length)
    return Problem("products", f"{shapes[0]} @ {shapes[1]}", lambda _, a, b: a @ b, shapes)


def _norm(pick: Pick, batch: Batch) -> Problem:
    channels, size, width = pick([24, 64, 58, 320, 1024]), pick([7, 28, 75]), pick([30, 96, 384, 1000, 4096, 12_289])
    images, kind = (batch(channels, size, size), channels, size, size), pick(["batch", "layer", "group"])
    functions = {
        "batch": lambda torch, x, *affine: torch.nn.functional.batch_norm(x, None, None, *affine, training=True),
        "layer": lambda torch, x, *affine: torch.nn.functional.layer_norm(x, (width,), *affine),
        "group": lambda torch, x, *affine: torch.nn.functional.group_norm(x, math.gcd(channels, 32), *affine),
    }
    x, last = (batch(width), width) if kind == "layer" else images, kind == "layer" or pick([True, True, False])
    return Problem("norms", f"{kind}_norm({x}){', NCHW' * (not last)}", functions[kind], (x, x[1:2], x[1:2]), last)


def _pooling(pick: Pick, batch: Batch) -> Problem:
    channels, size = pick([3, 30, 64, 256]), pick([13, 28, 112])
    window = dict(zip(("kernel_size", "stride", "padding"), pick([(2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2)])))
    name, settings = pick(
        [
            *[("max_pool2d", window), ("avg_pool2d", window)] * 2,
            ("adaptive_avg_pool2d", {"output_size": pick([1, 6])}),
            ("interpolate", {"scale_factor": 2, "mode": pick(["nearest", "bilinear"])}),
        ]
    )
    count = batch(channels, size, size, 4 if name == "interpolate" else 1)
    return _layer("pooling and resizing", name, (count, channels, size, size), **settings)


def _transposition(pick: Pick, batch: Batch) -> Problem:
    sizes, order = pick([(3, 224, 224), (64, 56, 56), (197, 12, 64), (49, 7, 33), (1, 1001, 999)]), pick(_ORDERS)
    x = batch(*sizes), *sizes
    function = lambda _, x: x.permute(*order).contiguous()  # noqa: E731
    if [axis for axis in order if x[axis] > 1] == [axis for axis in range(4) if x[axis] > 1]:
        return _transposition(pick, batch)
    return Problem("transpositions", f"{x} to {order}", function, (x,), False, False)


_ORDERS = (0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1, 3), (0, 1, 3, 2), (3, 1, 2, 0)


def _reduction(pick: Pick, batch: Batch) -> Problem:
    sizes = pick([(5,), (100,), (1000,), (50_257,), (2**21,), (77, 64), (1000, 3)])
    x, name = (batch(*sizes), *sizes), pick(["sum", "amax", "var", "softmax", "logsumexp"])
    axis = pick(range(len(x)))
    return Problem(
        "reductions", f"{name}({x}, {axis})", lambda torch, x: getattr(torch, name)(x, dim=axis), (x,), False
    )
