"""The tensor: an array that remembers how it was computed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from minidl.autograd.hooks import Handle
from minidl.autograd.modes import modes
from minidl.autograd.observing import composite
from minidl.autograd.tape import Edge
from minidl.backend import devices
from minidl.backend.core import dtypes, layout, recording, severed
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import identity, name_of
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Axes, Shape
from minidl.backend.core.methods import REDUCTIONS, Methods
from minidl.backend.core.operators import Formula


class Tensor(Methods):
    """An array on a device, with NumPy's methods and with gradients. Make one with `md.tensor`."""

    __slots__ = (
        "__weakref__",
        "_base",
        "_base_edge",
        "_data",
        "_edge",
        "_grad",
        "_grad_seen",
        "_hooks",
        "_requires_grad",
    )
    _priority = 2
    _keeps_copy: ClassVar[bool] = False

    def __init__(self, data: Array) -> None:
        if not isinstance(data, Array):
            raise TypeError(f"Tensor wraps a minidl array but got {dtypes.kind_of(data)}. Use md.tensor(values).")
        self._data = data
        self._requires_grad = False
        self._edge: Edge | None = None  # The operation that made it; None for a leaf.
        self._grad: Any = None  # As its producer left it: any float dtype, maybe shared, maybe `Rows`.
        self._grad_seen = False  # Whether `_grad` is instead this tensor's own, as `.grad` hands it out.
        self._hooks: tuple[Any, ...] = ()  # A leaf's. A computed tensor's are kept on the tape.
        self._base: Tensor | None = None  # For a view, the tensor that owns the elements, and its edge back then.
        self._base_edge: Edge | None = None

    @property
    def data(self) -> Array:
        """The array that holds the elements: a `GPUArray` on CUDA. Writes to it are not taped."""
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        if array is not self._data:
            recording.refuse("Replacing a tensor's data", "Write into it with copy_().")
            self._base = None
            recording.write(self, "_data", array._data if isinstance(array, Tensor) else Tensor(array)._data)

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        """The size of each axis."""
        return self._data.shape

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        """The element type, a NumPy dtype."""
        return self._data.dtype

    @property
    def element_strides(self) -> Shape:  # type: ignore[override]
        """How many elements lie between neighbours in memory along each axis."""
        return self._data.element_strides

    @property
    def steps(self) -> Shape:
        """Another name for `element_strides`."""
        return self._data.element_strides

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._data.shape)

    @property
    def device(self) -> str:
        """The device's name: "cpu", "cuda:0", ..."""
        return self._data.buffer.device.name

    @property
    def requires_grad(self) -> bool:
        """Whether `backward` reaches this tensor. Settable on a tensor that no taped operation made."""
        if self._base is not None and self._base._edge is not self._base_edge:
            views.retrace(self)
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if bool(wanted) == self.requires_grad:
            return
        if self._edge is not None:
            raise ValueError("requires_grad cannot be turned off on a computed tensor. Use detach().")
        if not dtypes.is_float(self.dtype):
            raise TypeError(f"Only a floating tensor can have a gradient, but this one is {self.dtype}. Use astype.")
        self._base = None
        recording.write(self, "_requires_grad", bool(wanted))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` accumulated, in this tensor's shape and dtype, or None."""
        return gradients.read_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        gradients.set_grad(self, value)

    def backward(self, grad: Tensor | None = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that requires one. `grad` weights the elements."""
        gradients.backward(self, grad, retain_graph)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Handle:
        """Call `hook` on this tensor's gradient, until the result's `remove()`. It may return a new gradient."""
        return hooks.add_hook(self, hook)

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` of this tensor, though it is a computed one."""
        hooks.retain(self)

    @composite
    def numpy(self) -> np.ndarray[Any, Any]:
        """A NumPy copy of the values. Waits for the device."""
        return self._data.get()

    @composite
    def item(self) -> Any:
        """The only element, as a Python number. Waits for the device."""
        return self._data.item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.numpy().astype(dtypes.wide(self.dtype)).tolist()

    def to(self, device: str) -> Tensor:
        """This tensor if it is on `device`, else a copy there, through which gradients flow back."""
        target = devices.resolve(device)
        return self if target is self._data.buffer.device else views.to(self, target)

    def detach(self) -> Tensor:
        """A tensor that shares these elements, and through which no gradient flows."""
        if severed.marks and not self._requires_grad:
            severed.marks.pop(id(self._data.buffer), None)
        return Tensor(self._data)

    def clone(self) -> Tensor:
        """A copy, through which gradients flow back."""
        return elementwise.apply(identity, (self,))

    def copy_(self, source: Any) -> Self:
        """Overwrite the elements with a tensor, array or number, which broadcasts and is converted to this dtype."""
        self._assign(identity, (source.to(self.device) if isinstance(source, Tensor) else source,))
        return self

    @composite
    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The product over `axis`. Bools and integers give int64."""
        axes = layout.as_axes(axis, self.ndim)
        result = reductions.product(with_headroom(self), axes)
        return result if keepdims else result.squeeze(axes)

    def __matmul__(self, other: Any) -> Tensor:
        return matmul.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return matmul.matmul(other, self)

    reshape = composite(Methods.reshape)
    _select = composite(Methods._select)
    _reduced = composite(Methods._reduced)

    @composite
    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if _is_basic(index) else indexing.read(self, index)

    @composite
    def __setitem__(self, index: Any, value: Any) -> None:
        if _is_basic(index):
            super().__setitem__(index, value)
        else:
            indexing.write(self, index, value)

    def __index__(self) -> int:
        return operator.index(self.item())

    @composite
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return self._data.__array__(dtype, copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._data.__dlpack__(**options)  # type: ignore[attr-defined]

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()  # type: ignore[attr-defined]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._data.__cuda_array_interface__  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return _rebuild(type(self), self._data.copy(), self.device, self.requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.numpy(), self.device, self.requires_grad)

    def __format__(self, specification: str) -> str:
        readable = not self.shape and recording.current.recorder is None and self._data.buffer.memory is not None
        return format(self.item(), specification) if specification or readable else repr(self)

    def __repr__(self) -> str:
        flag = ", requires_grad=True" if self.requires_grad else ""
        return f"{type(self).__name__}({self._data._contents()}, device={self.device!r}{flag})"

    @classmethod
    def _apply(cls, formula: Formula, operands: tuple[Any, ...]) -> Any:
        if modes.autocast is not None and _outgrows(formula, operands):
            operands = tuple(map(with_headroom, operands))
        return elementwise.evaluate(formula, operands)

    def _view(self, shape: Shape, strides: Shape, shift: int = 0) -> Any:
        return views.view(self, shape, strides, shift)

    def _contiguous(self) -> Any:
        return elementwise.arranged(self)

    def _reduce(self, name: str, axes: Shape, *extras: Any) -> Any:
        return elementwise.evaluate(REDUCTIONS[name], (with_headroom(self) if name in _TOTALS else self, *extras), axes)

    def _assign(self, formula: Formula, operands: tuple[Any, ...]) -> None:
        views.assign(self, formula, operands)


class Parameter(Tensor):
    """A tensor that a module trains. Made from a tensor, whose elements it shares, or from host values."""

    __slots__ = ("__dict__",)  # Programs mark parameters with attributes, such as which to leave out of weight decay.
    _keeps_copy = True

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        array = data._data if isinstance(data, Tensor) else data
        super().__init__(array if isinstance(array, Array) else from_host(array, devices.resolve()))
        self.requires_grad = requires_grad


_TOTALS = ("sum", "var")


def _outgrows(formula: Formula, operands: tuple[Any, ...]) -> bool:
    """Whether the formula is a power, a square or an exponential, which are often summed."""
    name = name_of(formula)
    return name in ("power", "exp") or (name == "multiply" and operands[0] is operands[1])


def with_headroom(x: Any) -> Any:
    """Under float16 autocast, a float16 tensor in float32: for results that easily pass 65,504."""
    narrow = isinstance(x, Tensor) and x.dtype == dtypes.float16
    return x.astype(dtypes.float32) if narrow and modes.autocast is not None and modes.autocast == x.dtype else x


def _rebuild(kind: type[Any], values: Any, device: str, requires_grad: bool) -> Any:
    tensor = object.__new__(kind)
    Tensor.__init__(tensor, values if isinstance(values, Array) else from_host(values, devices.resolve(device)))
    tensor._requires_grad = requires_grad
    return tensor


ARRAY_INDICES = (Tensor, Array, np.ndarray, list, tuple, range, bool, np.bool_)


def _is_basic(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(item, ARRAY_INDICES) for item in items)


def require_tensor(name: str, value: Any) -> None:
    """Raise unless `value`, which the function `name` was given, is a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} needs a tensor but got {dtypes.kind_of(value)}. Convert it with md.tensor.")


def edge_of(operand: Any) -> Edge | None:
    """Where the gradient of an operand goes, if it needs one."""
    if not isinstance(operand, Tensor):
        return None
    if operand._edge is None and recording.current.recorder is not None:
        recording.current.recorder.read(operand, "_requires_grad")
    wanted = operand._requires_grad if operand._base is None else operand.requires_grad
    return (operand._edge or (operand, None)) if wanted else None


def edges_of(operands: Sequence[Any]) -> list[Edge | None]:
    """`edge_of` each operand."""
    return [edge_of(one) if isinstance(one, Tensor) else None for one in operands]


def is_tracked(*operands: Any) -> bool:
    """Whether an operation on these operands goes on the tape."""
    return modes.taping and any(map(edge_of, operands))


# These modules hold the operations behind the methods above, and are themselves written with tensors.
from minidl.tensors import elementwise, gradients, hooks, indexing, matmul, reductions, views  # noqa: E402
