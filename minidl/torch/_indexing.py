"""Where PyTorch's indexing and views differ from NumPy's, which are minidl's own."""

import functools
import operator
from collections.abc import Callable
from types import EllipsisType
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from minidl.backend.core import dtypes, layout, recording
from minidl.backend.core.view import Buffer
from minidl.tensors import Tensor
from minidl.tensors.tensor import ARRAY_INDICES, is_tracked
from minidl.torch._functions import sizes_of
from minidl.torch._spelling import caller_spelling

# The copies that PyTorch has as views, each with what stores it back, given any view of it.
_originals: WeakKeyDictionary[Buffer, Callable[[Tensor], Any]] = WeakKeyDictionary()

_NOT_NUMBERS = Tensor | np.ndarray | list | tuple | range | slice | EllipsisType | None


def view(x: Tensor, *shape: Any) -> Tensor:
    """`reshape`. Convolutions' weights and results lie channels-last, so PyTorch's view of them may be a copy here."""
    if shape and isinstance(shape[0], np.dtype):
        raise NotImplementedError("view cannot reinterpret bits as another dtype. The nearest is x.to(dtype).")
    result = x.reshape(sizes_of(shape))
    if result.data.buffer is not x.data.buffer:
        # Held weakly if it has a gradient, or each flattened activation would be kept twice until the backward pass.
        original, shape = ref(x) if is_tracked(x) else lambda: x, x.shape

        def store(written: Tensor) -> None:
            if (target := original()) is not None:
                target.copy_(_whole(written, shape, layout.dense_strides(shape), 0))

        _originals[result.data.buffer] = store
    return result


def _whole(part: Tensor, shape: layout.Shape, strides: layout.Shape, offset: int) -> Tensor:
    """The copy of which `part` is a view, in this layout."""
    owner = part if part._base is None else part._base
    return owner._view(shape, strides, offset - owner.data.offset)


def writing_through(write: Callable[..., Any]) -> Callable[..., Any]:
    """A function that writes to its first argument, and then updates the original of such a copy."""

    @functools.wraps(write)
    def method(tensor: Tensor, *args: Any, **named: Any) -> Any:
        result = write(tensor, *args, **named)
        if _originals and isinstance(tensor, Tensor) and (store := _originals.get(tensor.data.buffer)):
            store(tensor)
        return result

    return method


def _is_number(item: Any) -> bool:
    if isinstance(item, Tensor):
        return not item.ndim and item.dtype.kind == "i"
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _is_bytes(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == dtypes.uint8


def _differs(items: tuple[Any, ...]) -> bool:
    """Whether the two libraries may give other elements, or in another order."""
    if any(map(_is_bytes, items)):
        return True
    places = [place for place, item in enumerate(items) if isinstance(item, ARRAY_INDICES) or _is_number(item)]
    arrays = [place for place in places if not _is_number(items[place])]
    # NumPy counts numbers among the arrays, and puts the arrays' axes first if a slice parts any two.
    return 0 < len(arrays) < len(places) <= places[-1] - places[0]


def _numbers_first(items: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """An index as two that are applied in turn: its numbers, and the rest."""
    first: list[Any] = []
    for item in items:
        if _is_number(item) or item is Ellipsis:
            first.append(item)
        elif item is not None:
            array = item if isinstance(item, Tensor) else np.asarray(item)
            first += [slice(None)] * (array.ndim if array.dtype == dtypes.bool_ else 1)
    return tuple(first), tuple(item for item in items if not _is_number(item))


def indexing(index_with: Callable[..., Any]) -> Callable[..., Any]:
    """`__getitem__` or `__setitem__`, by PyTorch's rules if the calling file has its spelling."""

    @functools.wraps(index_with)
    def method(x: Tensor, index: Any, *value: Any) -> Any:
        # To PyTorch a short list of anything but numbers is a tuple: `x[[rows, columns]]`.
        listed = type(index) is list and len(index) < 32 and any(isinstance(item, _NOT_NUMBERS) for item in index)
        items = index if type(index) is tuple else tuple(index) if listed else (index,)
        if not (listed or any(isinstance(item, ARRAY_INDICES) for item in items)):
            return index_with(x, index, *value)
        # To PyTorch a 0-d tensor is a number, so it gives a view: `counts[label][guess] += 1`.
        viewed = not value and all(_is_number(item) or not isinstance(item, ARRAY_INDICES) for item in items)
        if not (listed or viewed or _differs(items)) or (spelling := caller_spelling()) == "minidl":
            return index_with(x, index, *value)
        if viewed and not listed:
            return _viewed(x, items)
        if spelling != "pytorch":
            raise IndexError(
                "PyTorch and minidl read this index differently, and this file imports both or neither. Convert a "
                "uint8 index with .bool() or .long(); write x[0, :, indices] as x[0][:, indices], and "
                "x[[rows, columns]] as x[rows, columns] or with one tensor."
            )
        first, rest = _numbers_first(tuple(item != 0 if _is_bytes(item) else item for item in items))
        return index_with(_viewed(x, first), rest, *value)

    return method


def _viewed(x: Tensor, items: tuple[Any, ...]) -> Tensor:
    """`x[items]` for numbers and slices. In a recording, a tensor's number is not known, so it gives a copy."""
    if recording.current.recorder is None or not any(isinstance(item, Tensor) for item in items):
        return x[tuple(operator.index(item) if isinstance(item, Tensor) else item for item in items)]
    return standing_in(x[items], functools.partial(x.__setitem__, items))


def standing_in(copy: Tensor, store: Callable[[Tensor], Any]) -> Tensor:
    """`copy`, which from now on is given to `store` after each write to a part of it."""
    place = copy.shape, copy.element_strides, copy.data.offset
    _originals[copy.data.buffer] = lambda written: store(_whole(written, *place))
    return copy
