"""Recurrent networks. A cell is one formula, which gives its step, its loop over time and their gradients."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minidl.autograd.observing import composite
from minidl.backend.calls import Recurrence
from minidl.backend.core import dtypes, layout, status
from minidl.backend.core.array import Array, empty_rows, filled
from minidl.backend.core.compute import arranged, compute
from minidl.backend.core.derivative import tangent
from minidl.backend.core.device import launch
from minidl.backend.core.operators import relu, sigmoid, tanh, where
from minidl.backend.core.scalar import Scalar, Write, as_scalar
from minidl.functional.dense import linear
from minidl.tensors import creation
from minidl.tensors.elementwise import apply
from minidl.tensors.matmul import product
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.precision import as_factor, uses_tf32
from minidl.tensors.tensor import Tensor

Scalars = Sequence[Scalar]


def _lstm(inputs: Scalars, hiddens: Scalars, h: Scalar, c: Scalar) -> Scalars:
    admit, forget, candidate, output = map(operator.add, inputs, hiddens)
    c = sigmoid(forget) * c + sigmoid(admit) * tanh(candidate)
    return sigmoid(output) * tanh(c), c


def _gru(inputs: Scalars, hiddens: Scalars, h: Scalar) -> Scalars:
    reset, update = sigmoid(inputs[0] + hiddens[0]), sigmoid(inputs[1] + hiddens[1])
    candidate = tanh(inputs[2] + reset * hiddens[2])
    return (candidate + update * (h - candidate),)


class Cell(NamedTuple):
    """`rule(the input's gates, the hidden state's gates, *states)` gives the new states, of which the first is hidden.

    If `summed`, it uses only each gate's sum, so the two kinds have one gradient.
    """

    rule: Callable[..., Scalars]
    gates: int
    states: int
    summed: bool


CELLS = {
    "tanh": Cell(lambda inputs, hiddens, h: (tanh(inputs[0] + hiddens[0]),), 1, 1, True),
    "relu": Cell(lambda inputs, hiddens, h: (relu(inputs[0] + hiddens[0]),), 1, 1, True),
    "lstm": Cell(_lstm, 4, 2, True),
    "gru": Cell(_gru, 3, 1, False),
}


class Weights(NamedTuple):
    """One layer in one direction. The gates are stacked along the first axis, in PyTorch's order."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None


def step(cell: str, x: Tensor, states: Sequence[Tensor], weights: Weights) -> list[Tensor]:
    """The states after one input, (..., features)."""
    both = linear(x, weights.weight_ih, weights.bias_ih), linear(states[0], weights.weight_hh, weights.bias_hh)
    width = states[0].shape[-1]
    gates = [joined[..., start : start + width] for joined in both for start in range(0, joined.shape[-1], width)]
    return list(apply(_step, (cell, *gates, *states)))


@composite
def recurrent(
    cell: str, x: Tensor, states: Sequence[Tensor], weights: Weights, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, ...]:
    """The hidden state after each step of x, (time, batch, features), and then each last state, (batch, width).

    Past its length a sequence keeps its states and gives zeros. With `reverse` it runs from its end to its start.
    """
    active = None if lengths is None else within(lengths, len(x))
    gates = linear(x, weights.weight_ih, weights.bias_ih)
    weight, bias = as_factor(weights.weight_hh, gates.dtype), weights.bias_hh
    histories = recurrence(cell, gates, weight, bias, active, reverse, *states)
    output = _after(histories[0], reverse)
    last = [history[0 if reverse else -1].astype(gates.dtype) for history in histories]
    return output if active is None else where(active, output, 0), *last


def within(lengths: Tensor, count: int) -> Tensor:
    """(count, batch, 1): whether each step lies within each sequence."""
    return creation.arange(count, device=lengths.device).reshape(count, 1, 1) < lengths.unsqueeze(1)


def _check_length(length: Scalar, count: Scalar, code: Scalar) -> Write:
    return status.report((length < 0) | (length > count), length, code)


def check_lengths(layer: str, lengths: Tensor, count: int) -> None:
    """Raise, at the latest when a value is next read, unless every length is in [0, count]."""
    code = status.fault_code(
        ValueError, f"{layer} got the length {{value}}, which is negative or longer than its input."
    )
    compute(_check_length, lengths.data, count, code, out=[lengths.data.buffer.device.status.fault])


def _cut(parts: Scalars, *counts: int) -> list[Scalars]:
    """Runs of these many parts, and the rest."""
    runs = []
    for count in counts:
        runs.append(parts[:count])
        parts = parts[count:]
    return [*runs, parts]


def _advance(cell: Cell, inputs: Scalars, hiddens: Scalars, states: Scalars, active: Scalars = ()) -> Scalars:
    new = cell.rule(inputs, hiddens, *states)
    return [where(*active, fresh, old) for fresh, old in zip(new, states)] if active else new


def _step(name: str, *parts: Scalar) -> tuple[Scalar, ...]:
    cell = CELLS[name]
    return tuple(state.astype(parts[0].dtype) for state in _advance(cell, *_cut(parts, cell.gates, cell.gates)))


def _forward(name: str, *parts: Scalar) -> Scalars:
    cell = CELLS[name]
    products, states, inputs, biases, active = _cut(parts, cell.gates, cell.states, cell.gates, cell.gates)
    return _advance(cell, inputs, [*map(operator.add, products, biases)], states, active)


def _backward(name: str, pull: Scalar, *parts: Scalar) -> Scalars:
    """`pull` is the hidden state's gradient through the next step's gates, and `carried` those by any other way."""
    cell = CELLS[name]
    gates, count = cell.gates, cell.states
    _, carried, given, inputs, hiddens, states, active = _cut(parts, gates, count, count, gates, gates, count)
    grads = [*map(operator.add, carried, given)]
    grads[0] += pull
    total = functools.reduce(operator.add, map(operator.mul, grads, _advance(cell, inputs, hiddens, states, active)))
    sources = (*hiddens, *states, *(() if cell.summed else inputs))
    slopes = (tangent(total._node, source._node, as_scalar(1.0)._node) for source in sources)
    return [as_scalar(0.0) if slope is None else Scalar(slope) for slope in slopes]


@functools.cache
def _for_cell(formula: Callable[..., Scalars], cell: str) -> Callable[..., Scalars]:
    bound: Any = functools.partial(formula, cell)
    bound.__name__ = cell + formula.__name__
    return bound


def _before(history: Any, reverse: bool) -> Any:
    """The rows that each step starts from."""
    return history[1:] if reverse else history[:-1]


def _after(history: Any, reverse: bool) -> Any:
    return _before(history, not reverse)


def _loop(
    formula: Callable[..., Scalars],
    width: int,
    weight: Array,
    reverse: bool,
    firsts: Sequence[Array],
    sequences: Sequence[Array],
    results: Sequence[Array] = (),
) -> list[Array]:
    """Run a `Recurrence` from these first rows, and return its histories. Time rises along axis 0 of every array."""
    device, length, order = weight.buffer.device, len(sequences[0]), slice(None, None, -1 if reverse else 1)
    # Only what enters the product is rounded to 16 bits.
    kinds = [weight.dtype, *[dtypes.wide(weight.dtype)] * (len(firsts) - 1)]
    histories = [empty_rows(device, (length + 1, *first.shape), kind) for first, kind in zip(firsts, kinds)]
    for history, first in zip(histories, firsts):
        history[order][0] = first
    if sequences[0].size:
        kept, read, written = ([array[order] for array in group] for group in (histories, sequences, results))
        launch(device, Recurrence.of(formula, width, weight, kept, read, written, uses_tf32(weight.dtype)))
    return histories


def _repeated(array: Array, shape: tuple[int, ...]) -> Array:
    return array.restride(shape, layout.broadcast_strides(array.shape, array.element_strides, len(shape)))


@Operation
def recurrence(
    cell: str, gates: Tensor, weight: Tensor, bias: Tensor | None, active: Tensor | None, reverse: bool, *states: Tensor
) -> tuple[Array, ...]:
    """The history of each state, (time + 1, batch, width), given the input's share of the `gates`."""
    biases = filled(gates.data.buffer.device, (), 0, gates.dtype) if bias is None else bias.data
    sequences = [gates.data, _repeated(biases, gates.shape), *([] if active is None else [active.data])]
    firsts = [state.data for state in states]
    return tuple(_loop(_for_cell(_forward, cell), weight.shape[1], arranged(weight.data).T, reverse, firsts, sequences))


@recurrence.gradient("gates", "weight", "bias", "active", 0, 1, twice=False)
def _(
    taped: Taped,
    grads: list[Any],
    cell: str,
    gates: Tensor,
    weight: Tensor,
    bias: Any,
    active: Any,
    reverse: bool,
    *states: Any,
) -> Gradients:
    device, (_, batch, columns), width = gates.data.buffer.device, gates.shape, weight.shape[1]
    zero, shape = filled(device, (), 0, gates.dtype), taped.results[0].shape
    given = [_repeated(zero, shape) if grad is None else grad.data for grad in grads]
    previous = [_before(history.data, reverse) for history in taped.results]
    # With every state known, one product gives again what the loop computed a step at a time.
    rows = Tensor(previous[0].reshape(-1, width))
    hiddens = product(rows, weight, False, True, None if bias is None else as_factor(bias, gates.dtype))
    sequences = [*(_after(grad, reverse) for grad in given), gates.data, hiddens.data.reshape(gates.shape), *previous]
    sequences += [] if active is None else [active.data]
    firsts = [_repeated(zero, (batch, size)) for size in (columns, *[width] * len(states))]
    results = [] if CELLS[cell].summed else [empty_rows(device, gates.shape, gates.dtype)]
    slopes, *carried = _loop(
        _for_cell(_backward, cell), width, arranged(weight.data), not reverse, firsts, sequences, results
    )

    start, for_hiddens = -1 if reverse else 0, Tensor(_before(slopes, reverse))
    for_states = [Tensor(history[start] + grad[start]) for history, grad in zip(carried, given)]
    if taped.needed[6]:
        for_states[0] += product(Tensor(slopes[start]), weight, False, False)
    flat = for_hiddens.reshape(-1, columns)
    for_weight = product(flat, rows, True, False) if taped.needed[2] else None
    for_gates = Tensor(*results) if results else for_hiddens
    return [None, for_gates, for_weight, flat.sum(0) if taped.needed[3] else None, None, None, *for_states]
