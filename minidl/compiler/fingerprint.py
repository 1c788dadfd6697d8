"""Work as plain data, with its buffers numbered: the same in every process, so it can be hashed and kept on disk."""

import dataclasses
import hashlib
import importlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.core import dtypes, nodes
from minidl.backend.core.call import Work
from minidl.backend.core.device import Device
from minidl.backend.core.kernel import Kernel, Launch
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import Buffer, View

_PLAIN = frozenset({type(None), bool, int, float, str})


class Fingerprint(NamedTuple):
    """What a list of work does. Its `digest` leaves out which `objects` it is done to, and the values of `numbers`.

    There is one of `lines` for each work. `objects` are the buffers, and the settings of calls that are not plain data,
    in order of first use. `numbers` are the launches' plain numbers and the offsets of their views, keyed by the
    work's place and the slot.
    """

    digest: str
    lines: list[str]
    numbers: dict[tuple[int, int], float]
    objects: list[Any]


def fingerprint(works: Iterable[Work]) -> Fingerprint:
    """The fingerprint of recorded work."""
    encoder, lines, numbers = Encoder(), [], dict[tuple[int, int], float]()
    for place, work in enumerate(works):
        if not isinstance(work, Launch):
            known = len(encoder.shared)
            lines.append(repr([encoder.encode(work), work.pure, work.column_axis, encoder.shared[known:]]))
            continue
        operands = []
        for slot, argument in enumerate(work.arguments):
            if isinstance(argument, View):
                operands.append((encoder.number(argument.buffer), argument.buffer.nbytes))
                numbers[place, slot] = argument.offset
            elif any(work.kernel.slots[slot].strides):
                operands.append(argument)
            else:
                numbers[place, slot] = argument
        lines.append(f"{work.kernel.digest} {operands}")
    return Fingerprint(hashlib.sha256("\n".join(lines).encode()).hexdigest(), lines, numbers, list(encoder.objects))


class Encoder:
    """Turns values into JSON's. A tuple becomes a list, and anything else that is not plain {kind: fields}.

    Each node and kernel is listed once in `shared`. What is not data is numbered in `objects`.
    """

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self.objects = {one: number for number, one in enumerate(objects)}
        self.shared: list[Any] = []
        self._places: dict[Node | Kernel, int] = {}

    def number(self, value: Any) -> int:
        """The place of `value` among the objects."""
        return self.objects.setdefault(value, len(self.objects))

    def encode(self, value: Any) -> Any:
        """`value` as plain data."""
        if type(value) in _PLAIN:
            return value
        if type(value) in (tuple, list):
            return [*map(self.encode, value)]
        if isinstance(value, np.dtype):
            return {"dtype": [value.name]}
        if isinstance(value, Buffer):
            return {"buffer": [self.number(value), value.nbytes]}
        if isinstance(value, Node | Kernel):
            return {"shared": [self._place(value)]}
        if isinstance(value, type) and value.__module__.startswith("minidl.") and value.__qualname__.isidentifier():
            return {"class": [value.__module__, value.__name__]}
        fields = _fields(value)
        return {"object": [self.number(value)]} if fields is None else {"record": self.encode((type(value), *fields))}

    def _place(self, value: Node | Kernel) -> int:
        if value not in self._places:
            if isinstance(value, Node):
                entry = {"node": self.encode((value.op, value.args, value.dtype, value.detail))}
            else:
                self.encode(value.nodes)  # Arguments first, so that a long chain does not recurse.
                entry = {"record": self.encode((Kernel, *(_fields(value) or ())))}
            self._places[value] = len(self.shared)
            self.shared.append(entry)
        return self._places[value]


def _fields(value: Any) -> Sequence[Any] | None:
    """The arguments from which a value's class makes it again; None if it is not data."""
    if isinstance(value, View):
        return value.buffer, value.dtype, value.shape, value.element_strides, value.offset, value.weak
    if isinstance(value, Launch) or (dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, tuple) else None


def dumps(value: Any, objects: Sequence[Any]) -> bytes | None:
    """`value` as JSON, which names `objects` by their places. None if it holds any other but new buffers."""
    encoder = Encoder(objects)
    encoded = encoder.encode(value)
    if not all(type(new) is Buffer and new.memory is None for new in list(encoder.objects)[len(objects) :]):
        return None
    return json.dumps([encoder.shared, encoded], separators=(",", ":")).encode()


def loads(text: bytes, objects: Sequence[Any], device: Device) -> Any:
    """What `dumps` was given, on these objects, with tuples for lists. It makes nothing but minidl's own records."""
    known = dict(enumerate(objects))
    makers: dict[str, Any] = {
        "dtype": dtypes.ALL.__getitem__,
        "buffer": lambda number, nbytes: known.get(number) or known.setdefault(number, Buffer(device, nbytes)),
        "object": known.__getitem__,
        "shared": lambda place: shared[place],
        "class": _record_class,
        "node": nodes.node,
        "record": lambda kind, *fields: kind(*fields),
    }

    def decode(value: Any) -> Any:
        if type(value) is dict:
            ((kind, fields),) = value.items()
            return makers[kind](*map(decode, fields))
        return tuple(map(decode, value)) if type(value) is list else value

    entries, encoded = json.loads(text)
    shared: list[Any] = []
    for entry in entries:
        shared.append(decode(entry))
    return decode(encoded)


def _record_class(module: str, name: str) -> type:
    found = getattr(importlib.import_module(module), name) if module.startswith("minidl.") else object
    if not dataclasses.is_dataclass(found) and not issubclass(found, View | tuple):
        raise ValueError(f"A plan cannot hold a {module}.{name}.")
    return found
