"""The strided array that both devices share: NumPy's manners, with no gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from minidl.backend.core import dtypes, layout, recording
from minidl.backend.core.compute import arranged, compute, identity
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType, DTypeLike
from minidl.backend.core.layout import Shape
from minidl.backend.core.methods import REDUCTIONS, Methods
from minidl.backend.core.operators import Formula
from minidl.backend.core.view import View


class Array(View, Methods):
    """Elements on a device, with NumPy's arithmetic, views and reductions.

    Attributes:
        shape: The size of each axis.
        dtype: The element type, a NumPy dtype.
    """

    __slots__ = ()
    _priority = 1

    @property
    def strides(self) -> Shape:
        """The bytes from one element to the next along each axis."""
        return tuple(step * self.dtype.itemsize for step in self.element_strides)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return self.size * self.dtype.itemsize

    def get(self) -> np.ndarray[Any, Any]:
        """A NumPy copy, in C order. Waits for the device, and raises any fault that its kernels found."""
        if (recorder := recording.current.recorder) is not None and recorder.knows(self.buffer):
            with recording.paused():
                return self.get()
        recording.refuse(
            "Reading a value on the host (item(), numpy(), `if tensor:`, a boolean mask)",
            "Return the tensor and read it outside, or choose with md.where.",
        )
        self.buffer.require_memory()
        device = self.buffer.device
        data = device.download(*_bytes_of(arranged(self))) if self.size else np.empty(0, np.uint8)
        device.status.raise_fault()
        return data.view(self.dtype).reshape(self.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return from_host, (self.get(), self.buffer.device)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"item() needs exactly one element but got the shape {self.shape}. Reduce or index first.")
        return self.get().astype(dtypes.wide(self.dtype)).item()

    def set(self, values: Any) -> Self:
        """Overwrite the elements with host values, which broadcast and are converted to this dtype."""
        self._assign(identity, (values if isinstance(values, Array) else to_numpy(values, self.dtype),))
        return self

    def fill(self, value: float) -> Self:
        """Set every element to `value`."""
        self._assign(identity, (value,))
        return self

    def copy(self) -> Self:
        """A new array with the same values, laid out in the same order."""
        return compute(identity, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("NumPy can only get a copy of a minidl array. Leave out copy=False.")
        return self.get() if dtype is None else self.get().astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._contents()})"

    def _contents(self) -> str:
        if self.buffer.memory is None or recording.current.recorder is not None:
            return f"shape={self.shape}, dtype={self.dtype}"
        return f"{np.array2string(self.get().astype(dtypes.wide(self.dtype)), separator=', ')}, dtype={self.dtype}"

    @classmethod
    def _apply(cls, formula: Formula, operands: tuple[Any, ...]) -> Any:
        return compute(formula, *as_operands(operands))

    def _view(self, shape: Shape, strides: Shape, shift: int = 0) -> Self:
        return self.restride(shape, strides, shift)

    def _contiguous(self) -> Any:
        return arranged(self)

    def _reduce(self, name: str, axes: Shape, *extras: Any) -> Self:
        return compute(REDUCTIONS[name], self, *extras, axis=axes)

    def _assign(self, formula: Formula, operands: tuple[Any, ...]) -> None:
        if formula is identity and isinstance(operands[0], (np.ndarray, list, tuple)):
            operands = (from_host(operands[0], self.buffer.device, self.dtype),)
        # A tensor stands for its array, as in `weight.data -= 0.1 * weight.grad`.
        arrays = [getattr(one, "_data", one) if isinstance(one, Methods) else one for one in operands]
        _, *converted = as_operands((self, *arrays))
        if not (formula is identity and isinstance(converted[0], View) and converted[0].coincides(self)):
            compute(formula, *converted, out=[self])


def _bytes_of(array: Array) -> tuple[Any, int, int]:
    return array.buffer, *array.span()


def as_operands(operands: Sequence[Any]) -> list[Any]:
    """What `compute` takes for users' operands: NumPy's scalars become numbers, and its arrays move to the device."""
    converted = list(operands)
    for place, operand in enumerate(operands):
        if isinstance(operand, View) or operand is None or type(operand) is float:
            continue
        if isinstance(operand, np.generic):
            operand = converted[place] = operand.item()
        elif isinstance(operand, int) and type(operand) not in (int, bool):
            operand = converted[place] = int(operand)
        if type(operand) is int and not -(2**63) <= operand < 2**63:
            raise OverflowError(f"The integer {operand} does not fit in 64 bits. Pass it as a float.")
        if isinstance(operand, (np.ndarray, list)):
            converted[place] = from_host(operand, next(one for one in operands if isinstance(one, View)).buffer.device)
    return converted


def to_numpy(values: Any, dtype: DTypeLike | None = None) -> np.ndarray[Any, Any]:
    """Host values as an array of a supported dtype. NumPy's dtypes are kept, and Python floats become float32."""
    host = np.asarray(values)
    if host.dtype.kind in "OUSc" or host.dtype.names:
        raise TypeError(
            f"A tensor holds real numbers, but these values have the dtype {host.dtype}. Convert them first."
        )
    if dtype is None:
        dtype = dtypes.float32 if host.dtype == np.float64 and not hasattr(values, "__array__") else host.dtype
    elif host.dtype.kind in "iu" and host.size and not hasattr(values, "__array__"):
        for extreme in (host.min(), host.max()):
            dtypes.check_fits(extreme, dtypes.as_dtype(dtype))
    return host.astype(dtypes.as_dtype(dtype), copy=False)


def from_host(values: Any, device: Device, dtype: DTypeLike | None = None) -> Array:
    """A new array in C order with a copy of host values. In a recording they are a constant of the step."""
    host = to_numpy(values, dtype)
    with recording.paused():
        array = device.empty(layout.as_shape(host.shape), dtypes.as_dtype(host.dtype))
        if host.size:
            device.upload(array.buffer, 0, np.ascontiguousarray(host).reshape(-1).view(np.uint8))
    if recording.current.recorder is None:
        return array
    recording.current.recorder.constants[array.buffer] = host.tobytes()
    return array.copy()


def filled(device: Device, shape: Shape, value: float, dtype: DType, strides: Shape | None = None) -> Array:
    """A new array with every element equal to `value`."""
    return device.empty(shape, dtype, strides).fill(value)


def empty_rows(device: Device, shape: Shape, dtype: DType) -> Array:
    """An uninitialised array in C order. If it is 16-bit, each row starts on 16 bytes, as tensor cores want."""
    pitch = -(-shape[-1] // 8) * 8 if dtype in dtypes.HALVES else shape[-1]
    return device.empty((*shape[:-1], pitch), dtype)[..., : shape[-1]]
