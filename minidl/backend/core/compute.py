"""Turns a formula and its operands into a kernel, and launches it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from minidl.backend.core import dtypes, layout, nodes
from minidl.backend.core.device import Device, launch
from minidl.backend.core.dtypes import DType
from minidl.backend.core.kernel import Kernel, Launch, Slot, Store, footprint, renumbered
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import Fixed, Formula
from minidl.backend.core.scalar import Scalar, TableSymbol, Write, argument, as_scalar, index_nodes
from minidl.backend.core.view import Buffer, View

_Array = TypeVar("_Array", bound=View)


class Table(NamedTuple):
    """An operand whose last `axes` axes the formula indexes itself. The others broadcast as usual."""

    view: View
    axes: int = 1


class Position(NamedTuple):
    """An operand whose value is the sum of coordinate * step. It takes no memory."""

    shape: Shape
    element_strides: Shape

    @property
    def dtype(self) -> DType:
        """int32 where that is enough."""
        low, high = layout.extent(self.shape, self.element_strides)
        return dtypes.index_dtype(max(high, -low))


@functools.lru_cache(maxsize=4096)
def position(shape: Shape, *axes: int) -> Position:
    """Each element's number in C order among `axes` of `shape`; with no axes named, among all."""
    chosen = {axis % len(shape) for axis in axes} if axes else range(len(shape))
    own = tuple(size if axis in chosen else 1 for axis, size in enumerate(shape))
    return Position(own, layout.dense_strides(own))


class _Recipe(NamedTuple):
    kernel: Kernel
    arguments: Callable[[list[Any]], Sequence[Any]]  # Picks the slots' from the operands followed by the outputs.
    fresh: list[tuple[int, tuple[Shape, DType, Shape, bool]]]  # The outputs to make: their places and layouts.
    single: bool
    narrowed: list[tuple[int, DType]]  # The places of Python integers that the kernel converts to a smaller type.


_recipes: dict[tuple[Any, ...], _Recipe] = {}
_MOST_RECIPES = 8192


def compute(
    formula: Formula,
    *operands: Any,
    axis: Shape = (),
    out: Sequence[View | Table | None] = (),
    shape: Shape = (),
    like: Shape | None = None,
    device: Device | None = None,
) -> Any:
    """Run `formula` over broadcast operands and return its array, or a tuple of them. The options are `describe`'s."""
    device, work, results = describe(formula, operands, axis, out, shape, like, device)
    if work.kernel.outer_size and work.kernel.stores:
        launch(device, work)
    return results


def describe(
    formula: Formula,
    operands: Sequence[Any],
    axis: Shape = (),
    out: Sequence[View | Table | None] = (),
    shape: Shape = (),
    like: Shape | None = None,
    device: Device | None = None,
) -> tuple[Device, Launch, Any]:
    """The launch for a formula, not yet made, with its device and its results.

    The formula gets a symbol for each view, `Position`, int and float, and a `TableSymbol` for each `Table`. Anything
    else (None, bools, strings, dtypes, tuples, functions) is passed as it is, and selects a kernel of its own. The
    formula is traced once for each layout, so it must be a lasting, pure function, not a fresh closure.

    The kernel's shape is that of the operands, `out` and `shape` broadcast together; reductions run over `axis`, which
    counts from the front. Result i goes to `out[i]`, or where that is None or absent, to a new array: of size 1 along
    `axis` unless it varies there, and laid out as the strides `like`, or else as the largest operand.
    """
    aliases: tuple[int | None, ...] = ()
    if out:
        operands, aliases = _separate(operands, out)
    # Every eager operation passes here, so the key is one flat tuple, made in one pass.
    first = len(operands)
    values: list[Any] = [*operands, *out]
    key: list[Any] = [formula, axis, shape, like, aliases, first]
    for place, operand in enumerate(values):
        if not isinstance(operand, View):
            kind = type(operand)
            if kind is float or kind is int:
                key.append(kind)
                continue
            if kind is not Table:
                key += (kind, operand, type(operand.value)) if kind is Fixed else (kind, operand)
                values[place] = 0
                continue
            key += kind, operand.axes
            operand = values[place] = operand.view
        if operand.buffer.device is not device:
            device = operand.buffer.device if device is None else _refuse_devices(formula, device, operand)
        key += operand.dtype, operand.shape, operand.element_strides, operand.weak
    assert device is not None, "a kernel with no array among its operands needs a device"
    recipe = _recipes.get(frozen := tuple(key))
    if recipe is None:
        if len(_recipes) >= _MOST_RECIPES:
            _recipes.clear()
        recipe = _recipes[frozen] = _trace(formula, operands, axis, out, shape, like, aliases)
    kernel, arguments, fresh, single, narrowed = recipe
    for place, dtype in narrowed:
        dtypes.check_fits(values[place], dtype)
    for place, output in fresh:
        values[place : place + 1] = [device.empty(*output)]
    return device, Launch(kernel, arguments(values)), values[first] if single else tuple(values[first:])


def identity(x: Scalar) -> Scalar:
    """The formula of a copy."""
    return x


identity.__name__ = "copy"


def convert(x: Scalar, dtype: DType) -> Scalar:
    """The formula of a cast."""
    return as_scalar(x).astype(dtype)


def widened(x: Scalar) -> Scalar:
    """The formula of a cast to the dtype in which arithmetic is done: float32 for a 16-bit float."""
    return x.astype(dtypes.wide(x.dtype))


def arranged(array: _Array, strides: Shape | None = None) -> _Array:
    """`array` with these dense strides, by default in C order: itself if it already is, else a copy."""
    strides = layout.dense_strides(array.shape) if strides is None else strides
    if layout.same_strides(array.shape, array.element_strides, strides):
        return array if array.element_strides == strides else array.restride(array.shape, strides)
    return compute(identity, array, out=[array.buffer.device.empty(array.shape, array.dtype, strides)])


def name_of(formula: Formula) -> str:
    """What messages and profiles call a formula."""
    return getattr(formula, "__name__", type(formula).__name__).strip("_<>")


def symbol_for(slot: int, operand: Any) -> Any:
    """What a formula is given for one of its operands."""
    if isinstance(operand, Table):
        return TableSymbol(slot, operand.view.dtype)
    if isinstance(operand, View | Position):
        return argument(slot, operand.dtype, isinstance(operand, View) and operand.weak)
    if type(operand) in (int, float):
        return argument(slot, dtypes.of_number(operand), weak=True)
    return operand.value if isinstance(operand, Fixed) else operand


def settle(result: Any, operands: Sequence[Any]) -> Scalar:
    """A formula's result with a definite dtype: a weak one takes the operands' float type, if they are not all weak."""
    result = as_scalar(result)
    firm = [operand.dtype for operand in operands if isinstance(operand, View) and not operand.weak]
    if not result._weak or (not firm and any(isinstance(operand, View) for operand in operands)):
        return result
    if not dtypes.is_float(result.dtype):
        return result.astype(result.dtype)
    return result.astype(dtypes.result_type([(dtypes.float64, True), *((x, False) for x in [dtypes.bool_, *firm])])[0])


def _refuse_devices(formula: Formula, device: Device, view: View) -> NoReturn:
    raise ValueError(
        f"{name_of(formula)} got tensors on {device} and on {view.buffer.device}. Move one with .to(device)."
    )


def _separate(operands: Sequence[Any], out: Sequence[Any]) -> tuple[list[Any], tuple[int | None, ...]]:
    """Copy any operand that an output overlaps; and for each output, find the operand that it exactly is."""
    targets: dict[Buffer, list[tuple[int, Any, View]]] = {}
    for number, target in enumerate(out):
        if target is not None:
            written = target.view if type(target) is Table else target
            targets.setdefault(written.buffer, []).append((number, target, written))
    operands = list(operands)
    aliases: list[int | None] = [None] * len(operands)
    for place, operand in enumerate(operands):
        view = operand.view if type(operand) is Table else operand
        if not isinstance(view, View) or view.buffer not in targets:
            continue
        for number, target, written in targets[view.buffer]:
            if target is operand or (view is operand and written is target and view.coincides(written)):
                aliases[place] = number
            elif view.overlaps(written):
                copy = compute(identity, view)
                operands[place], aliases[place] = Table(copy, operand.axes) if view is not operand else copy, None
                break
    return operands, tuple(aliases)


def _own_shape(operand: Any) -> Shape:
    if isinstance(operand, Table):
        return operand.view.shape[: -operand.axes]
    return operand.shape if isinstance(operand, View | Position) else ()


def _slot(operand: Any, ndim: int) -> Slot:
    if isinstance(operand, Table):
        view, split = operand.view, -operand.axes
        table = tuple(zip(view.shape[split:], view.element_strides[split:], strict=True))
        return Slot(
            True, view.dtype, layout.broadcast_strides(view.shape[:split], view.element_strides[:split], ndim), table
        )
    if isinstance(operand, View | Position):
        strides = layout.broadcast_strides(operand.shape, operand.element_strides, ndim)
        return Slot(isinstance(operand, View), operand.dtype, strides)
    return Slot(False, dtypes.of_number(operand), (0,) * ndim)


def _trace(
    formula: Formula,
    operands: Sequence[Any],
    axis: Shape,
    out: Sequence[Any],
    shape: Shape,
    like: Shape | None,
    aliases: Sequence[int | None],
) -> _Recipe:
    shape = layout.broadcast_shapes(shape, *map(_own_shape, operands), *map(_own_shape, out))
    first = len(operands)
    # An operand that is also an output is loaded through the output's slot.
    places = [place if not aliases or aliases[place] is None else first + aliases[place] for place in range(first)]  # type: ignore[operator]
    returned = formula(*(symbol_for(place, operand) for place, operand in zip(places, operands, strict=True)))
    single = not isinstance(returned, tuple | list) or isinstance(returned, Write)
    results = [one if isinstance(one, Write) else Write(one) for one in ([returned] if single else returned)]
    slots = [_slot(operand, len(shape)) for operand in (*operands, *out, *[None] * (len(results) - len(out)))]
    if like is None:
        arrays = [slot.strides for slot in slots[:first] if slot.memory]
        like = max(arrays, key=lambda strides: footprint(shape, strides), default=None)

    stores, outputs = [], []
    for number, result in enumerate(results):
        target = out[number] if number < len(out) else None
        value = settle(result.value, operands) if target is None else as_scalar(result.value)
        dtype = value.dtype if target is None else slots[first + number].dtype
        condition = None if result.when is None else as_scalar(result.when).astype(dtypes.bool_)._node
        stored = nodes.cast(value._node, dtypes.wide(dtype))
        stores.append(Store(first + number, stored, index_nodes(result.at), condition, result.flag))
        under = nodes.walk([stored], enter=lambda node: node.op != "reduce")
        varies = any(node.op == "load" and slots[node.detail].strides[one] for node in under for one in axis)
        own = tuple(1 if one in axis and not varies else size for one, size in enumerate(shape))
        strides = layout.dense_strides(own, like)
        outputs.append((own, dtype, strides, value._weak))
        if target is None:
            slots[first + number] = Slot(True, dtype, layout.broadcast_strides(own, strides, len(shape)))
        elif not result.flag and not isinstance(target, Table):
            _check_target(formula, target.shape, own, shape)
    if math.prod(shape) == 0:
        stores = [store for store in stores if math.prod(outputs[store.slot - first][0])]

    final, sources = renumbered(stores, range(len(slots)))
    kernel = Kernel([name_of(formula)], shape, axis, tuple(slots[source] for source in sources), final)
    numbers = {slot for slot, source in enumerate(sources) if source < first and type(operands[source]) is int}
    casts = [node for node in kernel.nodes if node.op == "cast" and node.dtype.kind in "iu"]
    loaded = [(node.args[0].detail, node.dtype) for node in casts if node.args[0].op == "load"]
    narrowed = [(sources[slot], dtype) for slot, dtype in loaded if slot in numbers]
    fresh = [(first + number, one) for number, one in enumerate(outputs) if number >= len(out) or out[number] is None]
    arguments = operator.itemgetter(*sources) if len(sources) > 1 else lambda values: [values[one] for one in sources]
    return _Recipe(kernel, arguments, fresh, single, narrowed)


def _check_target(formula: Formula, target: Shape, result: Shape, whole: Shape) -> None:
    padded = (1,) * (len(whole) - len(target)) + target
    if padded not in (result, whole):
        raise ValueError(f"{name_of(formula)} cannot write a result of shape {result} into an array of shape {target}.")
