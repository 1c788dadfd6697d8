"""Work that reaches every kind of generated kernel. `scale` is 1 for two processors, and about 64 for a whole GPU."""

import numpy as np

import minidl as md
from minidl import optim
from minidl.backend.calls import Convolution
from minidl.backend.core import dtypes, random
from minidl.backend.core.array import from_host
from minidl.backend.core.compute import Position, Table, arranged, compute, describe, identity, position
from minidl.backend.core.device import launch
from minidl.backend.core.layout import channels_last
from minidl.backend.core.operators import float_bits, maximum, relu, rsqrt, where
from minidl.backend.core.primitives import PRIMITIVES
from minidl.backend.core.reductions import argmax_of, max_of, min_of, moments_of, softmax_of, sum_of
from minidl.backend.core.scalar import Write, apply_primitive
from minidl.backend.core.view import LateBuffer, View
from minidl.backend.devices import cpu
from minidl.compiler import compile as compiled
from minidl.costs import CrossEntropy
from minidl.functional.activations import relu as rectify
from minidl.functional.convolution import conv2d
from minidl.functional.dense import linear
from minidl.functional.pooling import max_pool2d
from minidl.functional.regularizers import dropout

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.75, 2.0, -3.0, 7.25, 100.0, -100.0, 1e-6, np.inf, -np.inf, np.nan]


def array(shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    if not dtypes.is_float(dtypes.as_dtype(dtype)):
        values = values > 1 if dtype == "bool" else np.asarray(values * 20).astype(np.int64)
    return from_host(values, cpu, dtype)


def integers(shape, low, high, dtype="int64"):
    return from_host(np.random.default_rng(shape).integers(low, high, shape), cpu, dtype)


def late(number):
    dtype = dtypes.of_number(number)
    return View(LateBuffer(cpu, 8, np.array([number], dtype).view(np.uint8)), dtype, (), (), weak=True)


def every_primitive(a, b):
    results = [where(a < b, a, b)]
    for name, primitive in PRIMITIVES.items():
        special = name in ("where", "philox", "float_bits", "fast_exp")
        if not special and not (primitive.typing == "bits" and dtypes.is_float(a.dtype)):
            results.append(apply_primitive(name, (a, b) if "{1}" in primitive.c else (a,)))
    return [*results, apply_primitive("fast_exp", (-abs(a.astype("float32")),))]


def every_cast(x):
    # C leaves it open what integer a float becomes that is out of range.
    safe = where((x >= 0) & (x < 128), x, 0) if dtypes.is_float(x.dtype) else x
    casts = [(safe if dtype.kind in "iu" else x).astype(dtype) for dtype in dtypes.ALL.values()]
    return [*casts, x.astype("float16") + x.astype("bfloat16").astype("float64"), float_bits(safe.astype("float64"))]


def extreme_constants(x):
    if dtypes.is_float(x.dtype):
        return [maximum(x, value) for value in (-np.inf, np.inf, np.nan, 1e-40, 1e30, -0.1)]
    limits = (False, True) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return [maximum(x, value) for value in limits]


def all_of_a_dtype(a, b):
    return [*every_primitive(a, b), *every_cast(a), *extreme_constants(a)]


def primitives(scale):
    for name, dtype in dtypes.ALL.items():
        values = np.array(SPECIAL if dtypes.is_float(dtype) else [0, 1, -1, 2, -2, 3, -7, 13, 100, 127, -127])
        a, b = (from_host(grid.ravel(), cpu, name) for grid in np.meshgrid(values, values))
        compute(all_of_a_dtype, a, b)


def affine(x, weight, bias):
    return relu(x * rsqrt(weight * weight + 1) + bias)


def mixed_widths(x, y):
    return x + y, x > y, (x * y).astype("bfloat16"), x.astype("float64")


def maps(scale):
    long = 4099 * scale + 2 * (scale > 1) + scale // 64
    for name in dtypes.ALL:
        compute(maximum, array((long,), name), array((long,), name, 1))
    for shape in [(), (1,), (257,), (4096,)]:
        compute(affine, array(shape), 0.5, -1)
    compute(affine, array((long,)), late(0.25), late(3))
    compute(mixed_widths, array((long,), "float16"), array((long,), "int8"))
    x = array((66 * scale, 72))
    for view in (x.T, x[::-1], x[:, ::-1], x[:, 1:], x[:, 4:], x[:, :70], x[::2, ::3], x.reshape(-1)[1:]):
        compute(affine, view, array(view.shape), array(view.shape[-1:]))
    compute(affine, x, array((len(x), 1)), array(()))
    compute(affine, array((5, 1, 36)), array((31 * scale, 1)), array((5, 1, 1)))
    compute(identity, array((72, len(x))).T, out=[x])
    compute(affine, x[:, 8:], 2.0, x[:, 8:], out=[x[:, 8:]])
    compute(lambda a, b: (b, a), x, (y := array(x.shape, seed=1)), out=[x, y])
    compute(identity, 1.5, out=[array((long,), "bfloat16")])
    compute(identity, array((len(x), 1)), out=[x])
    for name, rows, channels in [("float32", 1031, 32), ("bfloat16", 1024, 64)]:
        compute(affine, array((rows * scale, channels), name), array((channels,)), array((channels,), seed=1))
    compute(affine, array((3, 345 * scale, 32)), array((32,)), array((3, 1, 32)))
    for name, width in [("bfloat16", 5), ("bfloat16", 10), ("float32", 33)]:  # Too narrow for wide vectors.
        x = array((17_011 * scale // width * 2 + 1, width), name)
        compute(affine, x, array((width,), name), array((len(x), 1), name), out=[x])
        compute(identity, x, out=[array((len(x), 40), name)[:, :width]])


def every_reduction(x, place):
    return [sum_of(x), max_of(x), min_of(x), *argmax_of(x, place), *softmax_of(x), *moments_of(x)]


def exact_reductions(x, place):
    return [sum_of(x), max_of(x), min_of(x), *argmax_of(x, place)]


def reductions_of_special_values(x, place):
    return [*exact_reductions(x, place), *softmax_of(x), moments_of(x)[1]]


def layouts(scale):
    """Shapes and inner axes: rows, columns and windows, whole and split."""
    return [
        ((7, 3), (1,)),
        ((37, 10), (1,)),
        ((9, 101), (1,)),
        ((67 * scale, 520), (1,)),
        ((3, 16388), (1,)),
        ((40003 * scale,), (0,)),
        ((3, 1400 * scale), (0,)),
        ((13, 333), (0,)),
        ((301, 3), (0,)),
        ((130, 136 * scale), (0,)),
        ((4999 * scale, 8), (0,)),
        ((4999 * scale, 1), (0,)),
        ((6, 5, 148), (0, 2)),
        ((70 * scale, 2, 33, 3), (0, 2)),
        ((5 * scale, 6, 2, 7, 2, 16), (2, 4)),
    ]


def reductions(scale):
    for shape, axis in [*layouts(scale), ((), ()), ((4099, 1), (1,)), ((5,), ())]:
        compute(every_reduction, array(shape), position(shape, *axis), axis=axis)
    for x in (array((40, 131))[:, 1:], array((40, 132))[::-1, :130], array((20002 * scale, 1))[::-1].T):
        compute(every_reduction, x, position(x.shape, 1), axis=(1,))
    compute(sum_of, array((17_003 * scale, 5), "float16"), axis=(0,))
    for shape, axis in [((5, 0), (1,)), ((0, 5), (0,)), ((0,), (0,)), ((3, 0, 4), (1, 2))]:
        compute(lambda x: (sum_of(x), max_of(x), *moments_of(x)), array(shape), axis=axis)


def reductions_in_every_dtype(scale):
    shapes = [((40003 * scale,), (0,)), ((4999 * scale, 16), (0,)), ((21, 264), (1,))]
    for number, (name, dtype) in enumerate(dtypes.ALL.items()):
        formula = every_reduction if dtypes.is_float(dtype) else exact_reductions
        shape, axis = shapes[number % 3]
        compute(formula, array(shape, name), position(shape, *axis), axis=axis)
    values = np.random.default_rng(0).standard_normal((8, 300)).round()
    values[0], values[1, :200], values[2, 77], values[3, [5, 250]] = -np.inf, -np.inf, np.inf, np.inf
    values[4, [131, 290]], values[5], values[6, [0, 1]] = np.nan, np.nan, (np.inf, -np.inf)
    for host, axis, name in [(values, 1, "float32"), (values.T, 0, "float64")]:
        compute(reductions_of_special_values, from_host(host, cpu, name), position(host.shape, axis), axis=(axis,))


def standardised(x, weight, running):
    mean, variance = moments_of(x)
    return ((x - mean) * rsqrt(variance + 1) * weight).astype(x.dtype), mean, running * 0.5 + variance


def three_passes(x):
    shifted = x - max_of(x)
    share = shifted / (1 + sum_of(shifted * shifted))
    return share - min_of(share), sum_of(abs(share))


def passes(scale):
    for number, (shape, axis) in enumerate(layouts(scale)):
        own = tuple(1 if one in axis else size for one, size in enumerate(shape))
        x, running = array(shape, "bfloat16" if number % 3 == 1 else "float32"), array(own, seed=1)
        compute(standardised, x, array(shape[-1:], seed=2), running, axis=axis, out=[x, None, running])
        if number % 2 or len(shape) == 1:
            compute(three_passes, array(shape), axis=axis)
        if number % 3 == 2:
            compute(lambda x: (x * 2, sum_of(x)), array(shape), axis=axis)
    channels = array((32,))
    window = array((1031 * scale, 2, 32))
    compute(lambda x, weight, bias: max_of(affine(x, weight, bias)), window, channels, channels, axis=(1,))
    compute(lambda x, y: (x + y, y * 2), array((9, 300)), array((9, 1)), axis=(1,))


def lookup(table, index):
    return table[index]


def scatter(x, index):
    return Write(x, at=index)


def cross_entropy(logits, table, label, place):
    top, total = softmax_of(logits)
    return top + md.log(total) - table[label], md.exp(logits - top) / total - (place == label)


def costly_between_passes(x, gain):
    top, total = softmax_of(x)
    slope = md.sigmoid(md.log(total) + md.cos(gain)) / total
    return slope, (md.exp(x - top) * slope).astype(x.dtype)


def long_rows(scale):
    for shape, name in [((3, 2051), "float32"), ((2, 2**15), "bfloat16"), ((1, 70001), "float32")]:
        compute(costly_between_passes, array(shape, name), array((shape[0], 1)), axis=(1,))


def tables(scale):
    rows = 150 * scale
    for name, index_type in [("float32", "int64"), ("bfloat16", "int32"), ("uint8", "int16")]:
        weights = array((50, 48), name)
        compute(lookup, Table(weights.T), integers((rows, 1), -3, 54, index_type))
        compute(lookup, Table(weights.reshape(-1)), integers((rows, 48), -99, 2500, index_type))
        places = from_host(np.random.default_rng(0).permutation(rows + 9)[:rows, None] - 4, cpu, index_type)
        compute(scatter, array((rows, 48), name), places, out=[Table(array((rows, 48), name, 1).T)])
    compute(lookup, Table(array((9,))), from_host(np.array([2**32, 2**32 + 1, -(2**63), 8, 9]), cpu))
    compute(lookup, Table(array((0,))), integers((5,), -1, 2))
    image = Table(array((11, 13, 64)).permute(2, 0, 1), 2)
    taps = Position((11, 1, 3, 1, 1), (1, 0, 1, 0, 0)), Position((13, 1, 3, 1), (1, 0, 1, 0))
    compute(lambda x, row, column: sum_of(x[row - 1, column - 1]), image, *taps, axis=(2, 3), like=(99, 9, 0, 0, 1))
    for classes in (10, 1000):
        logits, labels = array((37, classes)), integers((37, 1), -1, classes + 1)
        compute(cross_entropy, logits, Table(logits[:, None]), labels, position(logits.shape, 1), axis=(1,))
    compute(lambda x, place: x + place, array((rows, 48), "int32"), position((rows, 48)))
    compute(identity, Position((70, 90), (2**33, -3)), device=cpu)


def convolve(channels, sizes, taps, stride=1, padding=0, dilation=1, inputs=1, outputs=1, dtype="float32"):
    """All three roles of a convolution with `channels` groups, as generated kernels."""
    settings = [(one,) * len(sizes) for one in (stride, padding, dilation)]
    places = [(size + 2 * padding - dilation * (count - 1) - 1) // stride + 1 for size, count in zip(sizes, taps)]
    shapes = (2, channels * inputs, *sizes), (channels * outputs, inputs, *taps), (2, channels * outputs, *places)
    x, w, y = (arranged(array(shape, dtype), channels_last(shape)) for shape in shapes)
    for role, first, second, result in [("forward", x, w, y), ("input", y, w, x), ("weight", y, x, w)]:
        target = cpu.empty(result.shape, result.dtype, channels_last(result.shape))
        Convolution((first, second), (target,), role, *settings, channels).lower()


def depthwise(scale):
    convolve(12 * scale, (13, 11), (3, 3), padding=1, dtype="bfloat16")
    convolve(6 * scale, (17, 14), (3, 2), stride=2, padding=1)
    convolve(5 * scale + (scale > 1), (59,), (53,), padding=20)


def small_groups(scale):
    convolve(3 * scale, (9, 10), (1, 3), dilation=2, inputs=2, outputs=4, dtype="float16")
    convolve(4 * scale, (5, 7, 11), (2, 1, 2), stride=3, padding=1, dtype="float64")


def pooling(scale):
    x = md.tensor(array((2, 15, 13, 8 * scale)).get(), requires_grad=True)
    compiled(lambda x: md.grad(max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).sum(), x))(x)


def turns(scale):
    compute(identity, array((3 * scale, 72, 40), "bfloat16").permute(0, 2, 1), like=(3, 2, 1))
    compute(affine, array((203 * scale, 44)), array((44, 203 * scale)).T, array((44,)))
    compute(identity, array((33, 320 * scale), "bfloat16").T, like=(2, 1))
    x = array((48 * scale, 172))
    compute(lambda x, y: standardised(x + y, 2, 1), x, array((172, 48 * scale), seed=1).T, axis=(1,))


def guarded(x, gate, limit):
    return Write(x * 2, when=gate), Write(x + 1, when=x > 0), Write(True, when=x > limit, flag=True)


def conditions(scale):
    for name, gate, limit in [("float32", True, 2.0), ("float32", False, 99.0), ("float16", True, 2.0)]:
        x, other = (array((4099 * scale,), name, seed) for seed in range(2))
        compute(guarded, x, from_host(np.array(gate), cpu), limit, out=[x, other, from_host(np.False_, cpu)])
    for shape, axis in [((9, 300), (1,)), ((4999 * scale, 8), (0,))]:
        compute(
            lambda x: (Write(sum_of(x), when=max_of(x) > 3), Write(7, when=x > 3, flag=True)),
            array(shape),
            axis=axis,
            out=[None, array((), "int64")],
        )


def noise(*stream):
    return random.random_bits(stream), random.uniform(stream), random.uniform(stream, dtypes.float64)


def philox(scale):
    compute(noise, 2**62 + 12345, 2**40, 3, position((33, 7)), device=cpu)
    x = array((4099 * scale,), "bfloat16")
    compute(lambda x, *stream: where(random.uniform(stream) < 0.3, 0, x), x, late(5), late(2**33), 1, position(x.shape))


def batches(scale):
    def batch(*jobs):
        launch(cpu, *(describe(formula, operands, axis)[1] for formula, operands, axis in jobs))

    batch(*((affine, (array((size,)), late(0.5), 0.25), ()) for size in (1, 5000 * scale, 300, 4097, 8192, 7)))
    batch(
        (sum_of, [array((40003 * scale,))], (0,)),
        (identity, [array((70, 72), "float16").T], ()),
        (three_passes, [array((4999 * scale, 8))], (0,)),
        (max_of, [array((3, 16388))], (1,)),
        (sum_of, [array((50001 * scale,))], (0,)),
        (moments_of, [array((37, 100))], (1,)),
        (identity, [array((0,))], ()),
        (affine, (array((1031 * scale, 32)), array((32,)), 1.0), ()),
    )
    batch(*((affine, (array((2 + number % 9,), seed=number), 0.5, 2.0), ()) for number in range(900)))


def training_step(scale, optimizer_type, **settings):
    md.seed(0)
    shapes = [(8, 1, 3, 3), (8,), (10, 8 * 4 * 4), (10,)]
    kernel, shift, weight, bias = parameters = [md.randn(shape) * 0.1 for shape in shapes]
    for parameter in parameters:
        parameter.requires_grad = True
    optimizer, cost = optimizer_type(parameters, lr=0.01, **settings), CrossEntropy()

    def step(images, labels):
        optimizer.zero_grad()
        x = max_pool2d(rectify(conv2d(images, kernel, shift, padding=1)), 3, 2, 1)
        loss = cost(linear(dropout(x.flatten(1), 0.25), weight, bias), labels)
        loss.backward()
        optimizer.step()
        return loss

    count = 8 * min(scale, 8)
    return step, md.randn((count, 1, 8, 8)), md.tensor(np.arange(count) % 10)


def training(scale):
    step, *batch = training_step(scale, optim.SGD, momentum=0.9)
    step(*batch)


def compiled_training(scale):
    step, *batch = training_step(scale, optim.Adam)
    compiled(step)(*batch)


CASES = [
    primitives,
    maps,
    reductions,
    reductions_in_every_dtype,
    passes,
    long_rows,
    tables,
    depthwise,
    small_groups,
    pooling,
    turns,
    conditions,
    philox,
    batches,
    training,
    compiled_training,
]
