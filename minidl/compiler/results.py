"""Turns the values that a recording gives away into templates, and templates into each call's own values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from minidl.backend.core import recording
from minidl.backend.core.array import Array
from minidl.backend.core.view import Buffer
from minidl.compiler import trees
from minidl.compiler.recorder import Recorder
from minidl.tensors import Parameter, Tensor


def array_of(value: Any) -> Array | None:
    """The array behind a tensor or an array."""
    return value._data if isinstance(value, Tensor) else value if isinstance(value, Array) else None


def buffers_in(value: Any) -> list[Buffer]:
    """The buffer of each tensor and array in a tree."""
    return [array.buffer for array in map(array_of, trees.leaves(value)) if array is not None]


class _Marked:
    """In a template, an array of a result buffer."""

    __slots__ = ("array", "wrapped")

    def __init__(self, array: Array, wrapped: bool) -> None:
        self.array, self.wrapped = array, wrapped


class Results:
    """Each replay makes `buffers` anew. `borrowed` ones are not the step's to give away, so they are copied first."""

    def __init__(self, recorder: Recorder, borrowed: Iterable[Buffer]) -> None:
        self._recorder = recorder
        self.buffers: dict[Buffer, None] = {}
        self.differentiable: list[Buffer] = []  # Those whose tensors were on the tape.
        self.borrowed = {*borrowed, *(array.buffer for array, _ in recorder.late_values.values())}

    def is_lasting(self, buffer: Buffer) -> bool:
        """Whether every replay means this very memory by `buffer`."""
        return buffer.memory is not None and buffer not in self.borrowed

    def copy(self, array: Array) -> Array:
        """A copy, made at the end of the step."""
        with recording.using(self._recorder):
            return array.copy()

    def template(self, value: Any, keep_lasting: bool = False) -> Any:
        """`value` with its tensors marked."""

        def mark(leaf: Any) -> Any:
            if isinstance(leaf, Iterator) and not keep_lasting:
                raise TypeError(
                    f"A compiled function cannot return a {type(leaf).__name__}, whose work would be done after the "
                    "recording. Return a list or a tuple."
                )
            array = array_of(leaf)
            if array is None or (keep_lasting and self.is_lasting(array.buffer)):
                return leaf
            if isinstance(leaf, Parameter) and array.buffer.memory is None:
                raise RuntimeError("A parameter cannot be created inside md.compile. Create it before the first call.")
            if array.buffer.memory is not None or array.buffer in self.borrowed or not array.covers_buffer():
                array = self.copy(array)
            self.buffers[array.buffer] = None
            self.differentiable += [array.buffer] if getattr(leaf, "requires_grad", False) else []
            return _Marked(array, isinstance(leaf, Tensor))

        return trees.mapped(value, mark)


def filled_in(template: Any, fresh: dict[Buffer, Buffer]) -> Any:
    """A template's value, in this call's buffers."""
    if type(template) is _Marked:
        array = template.array.moved(fresh[template.array.buffer])
        return Tensor(array) if template.wrapped else array
    if template is None:
        return None
    if type(template) is tuple:
        return tuple([filled_in(item, fresh) for item in template])
    return trees.mapped(template, lambda leaf: filled_in(leaf, fresh) if type(leaf) is _Marked else leaf)
