"""A call's arguments: the key that selects a recording, and the memory and numbers that a replay binds."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from minidl.backend import devices
from minidl.backend.core import dtypes, layout
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.view import Buffer
from minidl.compiler import trees
from minidl.compiler.guards import Identity, key_of
from minidl.compiler.recorder import Recorder
from minidl.tensors import Parameter, Tensor

ALIGNMENT = 16  # Kernels assume it of every address that a replay binds.
_FLOATS = (float, np.floating)


class Arguments:
    """Tensors and arrays are replaced by stand-ins, floats by late values, and all else is part of the key.

    `blocks` are the stretches of memory that the stand-ins stand for: one for each set of tensors that overlap. Those
    in `pinned` buffers have none: the recording holds their addresses, as it holds those of parameters.
    """

    __slots__ = ("_call", "_pinned", "aliasing", "blocks", "copied", "floats", "given", "objects", "tensors", "tokens")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], pinned: Collection[Buffer] = ()) -> None:
        self._call, self._pinned = (args, kwargs), pinned
        self.tokens: list[Any] = []
        self.given: list[Any] = []  # The tensors and arrays that get stand-ins.
        self.tensors: list[Tensor] = []  # The same, each as a tensor.
        self.floats: list[float] = []
        self.objects: list[Any] = []  # What is keyed by identity, and the classes of containers.
        self.blocks: list[tuple[Buffer, int]] = []
        self.copied: dict[int, tuple[Array, Any]] = {}  # By an array's id: the copy that a replay binds, and the array.
        self.aliasing: list[tuple[Any, int, int]] | None = None  # None where each tensor starts a block of its own.
        if kwargs or pinned or (args and not self._take_usual(args)):
            self._take_any(args, kwargs)

    def _take_usual(self, args: tuple[Any, ...]) -> bool:
        """What `_take_any` does, sooner, if there are only floats and separate tensors that need no gradient."""
        buffers = set()
        for value in args:
            if type(value) is Tensor and not value.requires_grad:
                array = value._data
                buffer, strides, start = array.buffer, array.element_strides, array.offset * array.dtype.itemsize
                if buffer in buffers or buffer.memory is None or (buffer.address + start) % ALIGNMENT:
                    return False
                for step in strides:
                    if step < 0:
                        return False
                buffers.add(buffer)
                self.tokens.append((array.shape, array.dtype, strides, array.weak, buffer.device, False))
                self.tensors.append(value)
                self.blocks.append((buffer, start))
            elif type(value) is float:
                self.tokens.append(float)
                self.floats.append(value)
            else:
                return False
        self.given = self.tensors
        return True

    def _take_any(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors, self.floats, self.blocks = [], [], []
        self.tokens = [*map(self._token, args), *[(name, self._token(value)) for name, value in kwargs.items()]]
        aliasing = self._find_blocks()
        self.aliasing = None if aliasing == self._separate() else aliasing

    def _separate(self) -> list[tuple[Any, int, int]]:
        return [(number, 0, number) for number in range(len(self.tensors))]

    def _token(self, value: Any) -> Any:
        if self._has_stand_in(value):
            tensor = value if isinstance(value, Tensor) else self._as_tensor(value)
            self.given.append(value)
            self.tensors.append(tensor)
            array = tensor._data
            if array.buffer.memory is None:
                array.buffer.require_memory()
            tracking = tensor.requires_grad and (True, tensor._edge is None)
            return array.shape, array.dtype, array.element_strides, array.weak, array.buffer.device, tracking
        if isinstance(value, _FLOATS):
            self.floats.append(float(value))
            return float
        if (branches := trees.branches(value)) is not None:
            self.objects += [] if type(value) in (tuple, list, dict) else [type(value)]
            return type(value), *[(name, self._token(item)) for name, item in branches]
        if type(key := key_of(value)) is Identity:
            self.objects.append(value)
        return key

    def _has_stand_in(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return isinstance(value, (np.ndarray, Array))
        # A leaf that the function also reaches by itself must stay one leaf, with one gradient.
        return not (isinstance(value, Parameter) or (value._requires_grad and value._data.buffer in self._pinned))

    def _as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, Array):
            return Tensor(value)
        if id(value) not in self.copied:
            self.copied[id(value)] = from_host(value, devices.resolve()), value
        return Tensor(self.copied[id(value)][0])

    def _find_blocks(self) -> list[tuple[Any, int, int]]:
        """For each tensor: its block or pinned buffer, the bytes from its start to the tensor, and its first twin."""
        arrays = [tensor._data for tensor in self.tensors]
        if not self._pinned and len({array.buffer for array in arrays}) == len(arrays):
            return [(number, self._add_block(array), number) for number, array in enumerate(arrays)]
        places: dict[int, tuple[Any, int]] = {}
        home: Buffer | int
        for group in _overlapping(arrays):
            first = arrays[group[0]]
            if first.buffer in self._pinned:
                home, start = first.buffer, 0
            elif len(group) == 1:
                places[group[0]] = len(self.blocks), self._add_block(first)
                continue
            else:
                low = min(arrays[number].span()[0] for number in group)
                home, start = len(self.blocks), low - (first.buffer.address + low) % ALIGNMENT
                self.blocks.append((first.buffer, start))
            places.update({one: (home, arrays[one].offset * arrays[one].dtype.itemsize - start) for one in group})
        twins: dict[int, int] = {}
        return [(*places[number], twins.setdefault(id(value), number)) for number, value in enumerate(self.given)]

    def _add_block(self, array: Array) -> int:
        """Give an array a block of its own. Returns the bytes from the block's start to the first element."""
        first = array.offset * array.dtype.itemsize
        low = array.span()[0] if array.element_strides and min(array.element_strides) < 0 else first
        if (array.buffer.address + low) % ALIGNMENT:
            copy = _aligned_copy(array)
            self.copied[id(array)] = copy, array
            self.blocks.append((copy.buffer, 0))
        else:
            self.blocks.append((array.buffer, low))
        return first - low

    def originals(self, written: Collection[Buffer]) -> list[tuple[Array, Any]]:
        """The copies in these buffers, each with the caller's array, which must get what a replay writes."""
        found = [(copy, original) for copy, original in self.copied.values() if copy.buffer in written]
        hosted = [original for _, original in self.copied.values() if isinstance(original, np.ndarray)]
        for original in (original for _, original in found if isinstance(original, np.ndarray)):
            if not original.flags.writeable or any(
                one is not original and np.shares_memory(one, original) for one in hosted
            ):
                raise ValueError(
                    "The compiled function writes into a NumPy argument that is read-only or overlaps another. "
                    "Pass a copy, or views of one tensor."
                )
        return found

    def stand_ins(self, recorder: Recorder) -> tuple[Any, list[Buffer], list[Tensor]]:
        """The (args, kwargs) to record with, the buffers that stand for `blocks`, and what stands for `tensors`."""
        buffers = [Buffer(buffer.device, 0) for buffer, _ in self.blocks]
        stand_ins: list[Tensor] = []
        for tensor, (home, start, twin) in zip(self.tensors, self.aliasing or self._separate(), strict=True):
            array = tensor._data
            if not isinstance(home, Buffer):
                array = array.moved(buffers[home], start // array.dtype.itemsize)
                array.buffer.nbytes = max(array.buffer.nbytes, array.span()[1])
            stand_in = Tensor(array)
            for name in ("_requires_grad", "_edge", "_grad", "_grad_seen", "_hooks"):
                setattr(stand_in, name, getattr(tensor, name))
            stand_ins.append(stand_ins[twin] if twin < len(stand_ins) else stand_in)
        device = self.tensors[0]._data.buffer.device if self.tensors else devices.resolve()
        remaining, numbers = iter(stand_ins), itertools.count()

        def replace(value: Any) -> Any:
            if self._has_stand_in(value):
                return next(remaining)._data if isinstance(value, Array) else next(remaining)
            if isinstance(value, _FLOATS):
                return Tensor(recorder.late_array(device, next(numbers), dtypes.float64))
            return value

        return trees.mapped(self._call, replace), buffers, stand_ins


def _overlapping(arrays: list[Array]) -> list[list[int]]:
    """The arrays' numbers, in groups that share no memory with each other."""
    by_buffer: dict[Buffer, list[list[int]]] = {}
    for number, array in enumerate(arrays):
        groups = by_buffer.setdefault(array.buffer, [])
        joined = [group for group in groups if any(array.overlaps(arrays[other]) for other in group)]
        groups[:] = [*(group for group in groups if group not in joined), [*itertools.chain(*joined), number]]
    return sorted(itertools.chain(*by_buffer.values()), key=min)


def _aligned_copy(array: Array) -> Array:
    """The same layout at the start of a new buffer, so that a slice's place does not call for a new recording."""
    low, high = layout.extent(array.shape, array.element_strides)
    copy = array.buffer.device.empty((high - low,), array.dtype).restride(array.shape, array.element_strides, -low)
    copy[...] = array
    return copy
