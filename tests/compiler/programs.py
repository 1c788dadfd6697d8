"""Seeded random programs, and the check that compiling one changes none of its results."""

import math
import random

import numpy as np

import minidl as md
from minidl import functional as F, modules as nn, optim

TINY = [(2, 3, 4, 4), (4, 4, 2, 2), (1, 2, 6, 5), (3, 1, 2, 8), (8, 8, 4, 4)]
LARGE = [(16, 8, 32, 32), (2, 3, 128, 160), (96, 32, 8, 8)]
STATISTICS = 32  # Channels that have running statistics.


class Writer:
    """Applies random operations to a growing list of tensors."""

    most_steps = 20

    def __init__(self, chance, values, weights, statistics, number, halves):
        self.statistics = statistics
        self.chance, self.values, self.weights, self.number, self.halves = chance, values, weights, number, halves
        self.limit = 2 * values[0].size

    def pick(self):
        return self.chance.choice(self.values[-3:] if self.chance.random() < 0.7 else self.values)

    def axis(self, x):
        return self.chance.randrange(x.ndim)

    def partner(self, x):
        """Something that broadcasts to the shape of `x`."""
        fitting = [
            one
            for one in self.values
            if one.ndim <= x.ndim and all(a in (1, b) for a, b in zip(one.shape[::-1], x.shape[::-1]))
        ]
        if fitting and self.chance.random() < 0.75:
            return self.chance.choice(fitting)
        return self.weight([size if self.chance.random() < 0.5 else 1 for size in x.shape])

    def weight(self, shape):
        """A stretch of a parameter, which other operations share."""
        size, start = math.prod(shape), self.chance.choice([0, 0, 1, 4])
        source = self.chance.choice([one for one in self.weights if one.size >= size + start] or [None])
        return md.ones(tuple(shape), self.values[0].dtype) if source is None else source[start:][:size].reshape(shape)

    def unary(self, x):
        choices = [
            md.tanh,
            F.relu,
            md.sigmoid,
            md.sin,
            F.gelu,
            lambda x: x * self.number,
            lambda x: 1 - x,
            lambda x: -x,
        ]
        return self.chance.choice([*choices, md.Tensor.clone, md.Tensor.detach])(x)

    def binary(self, x):
        y = self.partner(x)
        choices = [lambda: x + y, lambda: y - x, lambda: x * md.tanh(y), lambda: x / (y * y + 1)]
        return self.chance.choice([*choices, lambda: md.where(y > 0.123, x, y)])()

    def view(self, x):
        kind = self.chance.randrange(6) if x.ndim else 5
        if kind == 0:
            return x.permute(self.chance.sample(range(x.ndim), x.ndim))
        if kind in (1, 2):
            axis = self.axis(x)
            size = x.shape[axis]
            cuts = [slice(size // 2, None), slice(None, None, 2), slice(None, None, -1), slice(0, size // 2 + 1)]
            return x[(slice(None),) * axis + (self.chance.choice([*cuts, size - 1]),)]
        if kind in (3, 4):
            first = self.chance.choice([size for size in (1, 2, 3, 4, 6, 8, 16, x.shape[0]) if x.size % size == 0])
            return x.reshape(first, -1) if kind == 3 else x.reshape(-1, first)
        return md.broadcast_to(x, (2, *x.shape)) if x.ndim < 4 and 2 * x.size <= self.limit else x

    def reduce(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.chance.random() < 0.5) or None
        name = self.chance.choice(["sum", "mean", "mean", "max", "var", "logsumexp"])
        result = getattr(x, name)(axes, keepdims=(keep := self.chance.random() < 0.7))
        result = result * (result.size / x.size) if name == "sum" else result
        return x - result if keep and self.chance.random() < 0.5 else result

    def softmax(self, x):
        return self.chance.choice([F.softmax, F.log_softmax])(x, self.axis(x)) if x.ndim else x

    def product(self, x):
        x = x.reshape(self.chance.choice([x.shape[0], x.size // x.shape[-1]]), -1) if x.ndim else x.reshape(1, 1)
        kind, width = self.chance.randrange(4), min(self.chance.choice([1, 3, 8]), x.shape[1])
        if kind == 0:
            return (x @ x.T if x.shape[0] < x.shape[1] else x.T @ x) / max(x.shape)
        result = F.linear(x, self.weight((width, x.shape[1])), self.weight((width,)) if kind > 1 else None)
        return md.tanh((F.relu(result) if self.chance.random() < 0.5 else result) / x.shape[1] ** 0.5)

    def half_products(self, x):
        """Two bfloat16 layers and a gradient, on small whole numbers, whose sums are exact in any order."""

        def whole(values):
            leaf = (
                (md.where(values > 0.123, 1.0, 0.0) - md.where(values < -0.321, 1.0, 0.0)).astype("bfloat16").detach()
            )
            leaf.requires_grad = True
            return leaf

        rows = whole(x.reshape(-1, x.shape[-1]) if x.ndim else x.reshape(1, 1))
        if rows.shape[0] > 64 or rows.shape[1] > 64:
            return x
        hidden, last = self.chance.choice([3, 8, 10]), self.chance.choice([1, 5, 8])
        shapes = [(hidden, rows.shape[1]), (hidden,), (last, hidden), (last,)]
        weights = [whole(self.weight(shape)) for shape in shapes]
        middle = self.chance.choice([F.relu, md.Tensor.clone, lambda x: F.dropout(x, 0.5)])
        results = [F.linear(middle(F.linear(rows, *weights[:2])), *weights[2:])]
        if self.taping:
            results += md.grad(results[0], [rows, *weights], grad_output=md.sign(results[0].detach()))
        chosen = self.chance.sample(results, min(len(results), 3))
        self.values += [md.tanh(one.detach().astype(x.dtype) / 8) for one in chosen]
        return self.values.pop()

    def window(self, x):
        x = x if x.ndim == 4 and min(x.shape[2:]) > 1 else self.values[0]
        kind = self.chance.randrange(3)
        if kind == 0:
            size, stride = self.chance.choice([(3, 1), (3, 1), (3, 2), (1, 1)])
            bias = self.weight((2,)) if self.chance.random() < 0.5 else None
            return F.conv2d(x, self.weight((2, x.shape[1], size, size)), bias, stride, size // 2) / x.shape[1]
        return (F.max_pool2d, F.avg_pool2d)[kind - 1](x, *self.chance.choice([(2, 2, 0), (3, 2, 1), (2, 1, 0)]))

    def normalise(self, x):
        """The large eps keeps a channel of equal values from magnifying rounding."""
        x = x if x.ndim > 1 and x.size > x.shape[1] else self.values[0]
        if self.chance.random() < 0.25:
            return F.layer_norm(x, x.shape[-1:], self.weight(x.shape[-1:]), eps=0.1)
        size = x.shape[1]
        running = (self.statistics[0][:size], self.statistics[1][:size]) if size <= STATISTICS else (None, None)
        training = running[0] is None or self.chance.random() < 0.8
        if not training:  # Its gradient needs the statistics, which a later operation may write.
            running = [one.clone() for one in running]
        return F.batch_norm(x, *running, self.weight((size,)), self.weight((size,)), training, eps=0.1)

    def block(self, x):
        """What convolutional networks are made of."""
        x = F.relu(self.normalise(self.window(x)))
        return F.max_pool2d(x, 2) if min(x.shape[2:]) > 1 else x

    def gather(self, x):
        if not x.ndim:
            return x
        kind, axis = self.chance.randrange(4), self.axis(x)
        if kind == 0:
            return x[md.randint(0, x.shape[0], (min(x.shape[0], 5),))]
        if kind == 1:
            shape = tuple(1 if number == axis else size for number, size in enumerate(x.shape))
            return md.take_along_axis(x, md.randint(0, x.shape[axis], shape), axis)
        if kind == 2:
            return md.cumsum(x, axis) / x.shape[axis]
        return md.concatenate([x, md.sin(x)], axis) if 2 * x.size <= self.limit else x

    def dropout(self, x):
        return F.dropout(x, 0.25)

    def cast(self, x):
        return x.astype(self.chance.choice(["bfloat16", "float16", "float32"])).astype(x.dtype) if self.halves else x

    def write(self, x):
        """On the tape only a new clone may change. Off it, anything may."""
        whole = x.clone() if self.taping or 0 in x.steps else x
        target = whole
        if whole.ndim and self.chance.random() < 0.6:
            cut = self.chance.choice([slice(whole.shape[-1] // 2, None), slice(None, None, 2), slice(None, None, -1)])
            target = whole[..., cut]
        kind = self.chance.randrange(5)
        if kind == 0:
            target[...] = 0.5
        elif kind == 1:
            target *= 0.75
        elif kind == 2 and target.ndim:
            target[1:] = target[:-1]
        elif kind == 3:
            target += self.partner(target)
        else:
            target.copy_(self.partner(target))
        return whole

    def chain(self, x):
        """Each link reads the last twice, so anything that is copied along with it doubles."""
        x = md.sigmoid(x)
        for _ in range(self.chance.choice([3, 30, 90])):
            x = x * (1 - x)
        return x

    def empty(self, x):
        """A sum or a product over an axis with no elements."""
        none = md.broadcast_to(x, (1, *x.shape))[:0]
        if self.chance.random() < 0.5:
            return (none * self.partner(x)).sum(0) + self.gather(x).mean()
        return x + (none.reshape(0, x.size).T @ self.weight((0, 1))).reshape(x.shape)

    def unrolled(self, x):
        """A recurrent cell in a Python loop."""
        inputs, weight = x.reshape(1, -1)[:, :4], self.weight((min(x.size, 4),) * 2)
        hidden = inputs
        for _ in range(self.chance.choice([2, self.most_steps])):
            hidden = md.tanh(hidden @ weight / 8 + inputs)
        return hidden

    def extend(self, count, taping):
        self.taping = taping
        operations = [self.unary, self.binary, self.view, self.reduce] * 3 + [self.write] * (2 if taping else 8)
        operations += [self.softmax, self.product, self.product, self.window, self.gather, self.dropout, self.cast]
        operations += [self.normalise, self.block, self.half_products, self.chain, self.empty, self.unrolled]
        for _ in range(count):
            self.values.append(self.chance.choice(operations)(self.pick()))


def run(seed, wrap, calls=2, parameters=0):
    """Everything that calls of program `seed` return or change, as NumPy arrays."""
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    large = seed % 10 == 9
    shape = chance.choice(LARGE if large else TINY)
    # In float32 a last-bit difference would now and then flip a ReLU or a 16-bit rounding.
    dtype = "float32" if seed % 3 == 0 and not large else "float64"

    def fresh(*shape):
        return md.tensor(numbers.normal(size=shape), dtype)

    weights = [nn.Parameter(fresh(size)) for size in (40, 2 * math.prod(shape))]
    own, state = nn.Parameter(fresh(shape[1], 1, 1)), fresh(*shape[1:])
    statistics = [fresh(STATISTICS), md.ones((STATISTICS,), dtype)]
    many = [nn.Parameter(fresh(1 + number % 3)) for number in range(parameters)]
    optimizer = optim.SGD([*weights, own, *many], lr=0.01, momentum=0.5)

    def program(x, y, number):
        chance = random.Random(seed)
        writer = Writer(chance, [x, own, state, y, x * own], weights, statistics, number, dtype == "float64")
        trains = chance.random() < 0.6 or bool(many)
        if trains:
            if chance.random() < 0.7:
                optimizer.zero_grad()
            writer.extend(chance.randrange(2, 10), taping=True)
            last = [writer.values[4], *writer.values[-2:], *many]
            last += [writer.unrolled(last[0]) for _ in range(2 * bool(many))]
            sum(md.sin(one).mean() for one in last).backward()
            if chance.random() < 0.6 or many:
                optimizer.step()
        with md.no_grad():
            writer.values = [one.detach() for one in writer.values]
            writer.extend(chance.randrange(4) if trains else chance.randrange(3, 14), taping=False)
        return [writer.values[-1], *chance.sample(writer.values, chance.randrange(3))]

    step, seen = wrap(program), []
    md.seed(seed)
    for call in range(calls):
        x = fresh(*shape) if seed % 4 else fresh(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
        y = x[-1] if seed % 7 == 0 else fresh(shape[-1] + 1)[call % 2 :][: shape[-1]]
        results = step(x, y, 0.5 + call)
        seen += [one.numpy() for one in (*results, x, y, state, own, *weights, *statistics, *many)]
    return seen + [one.grad.numpy() for one in (own, *weights) if one.grad is not None]


def check(seed, parameters=0):
    expected, found = (run(seed, wrap, parameters=parameters) for wrap in (lambda function: function, md.compile))
    for number, (wanted, actual) in enumerate(zip(expected, found, strict=True)):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        tolerance = 2e-4 if wanted.dtype == np.float32 else 1e-7
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=f"value {number} of program {seed}")
