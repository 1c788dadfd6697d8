"""What a recording needs of Python's state before a replay, and what it leaves there afterwards."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.backend.core import recording
from minidl.backend.core.recording import MISSING, Changes
from minidl.backend.core.view import Buffer
from minidl.compiler import trees
from minidl.compiler.arguments import ALIGNMENT
from minidl.compiler.guards import PLAIN, Guard, Guards, key_of, same
from minidl.compiler.reach import Path, Reach
from minidl.compiler.recorder import Recorder, Touched, attribute, own_attribute
from minidl.compiler.results import Results, buffers_in, filled_in
from minidl.tensors import Parameter, Tensor

SHARING = Guard("which gradients or attributes share memory", bool)


class _Place(NamedTuple):
    """An attribute of `owner`; or, if `argument` is not None, of each call's tensor argument with that number."""

    owner: Any
    name: str
    argument: int | None

    def holder(self, tensors: Sequence[Tensor]) -> Any:
        return self.owner if self.argument is None else tensors[self.argument]

    def value(self, tensors: Sequence[Tensor]) -> Any:
        return getattr(self.holder(tensors), self.name, MISSING)


def _owners(recorder: Recorder, stand_ins: Sequence[Tensor]) -> list[tuple[Any, int | None, Touched]]:
    """The touched objects that outlive the recording, each with its number if it stands for an argument."""
    numbers = {id(stand_in): number for number, stand_in in enumerate(stand_ins)}
    return [
        (owner, numbers.get(id(owner)), touched)
        for owner, touched in recorder.owners()
        if id(owner) in numbers or not isinstance(owner, Tensor) or owner._data.buffer.memory is not None
    ]


class Needs:
    """Guards, and carried tensors: gradients and reassigned attributes, which may be other tensors at every call.

    A replay binds the `carried` buffers as it binds arguments, so only their layouts and sharing must stay the same.
    """

    def __init__(self, recorder: Recorder, stand_ins: Sequence[Tensor], reach: Reach) -> None:
        self._counted_guards = list(recorder.counted_guards)
        self._of_arguments: list[tuple[int, Guard, str]] = []
        self._layouts: list[tuple[_Place, Any]] = []
        self._checked = -1
        moving = []
        for owner, number, touched in _owners(recorder, stand_ins):
            if not isinstance(owner, Tensor):
                reach.follow_class(type(owner), touched.named)
                self._counted_guards.append(Guard(_describe(owner, "class"), functools.partial(type, owner)))
            for name in sorted(touched.named.difference(touched.found, touched.replaced)):
                if name[0] != "_":  # A method, which an attribute could come to hide.
                    self._counted_guards.append(Guard(_describe(owner, name), functools.partial(vars(owner).get, name)))
            for name, value in touched.found.items():
                if (isinstance(owner, Tensor) or name in touched.replaced) and _can_carry(value):
                    moving.append((_Place(owner, name, number), value))
                else:
                    self._hold(_Place(owner, name, number), value, reach, name in touched.named)
        # A tensor that the function also reaches in another way must be the same one at every call.
        fixed = {one._data.buffer for one in (*stand_ins, *(tensor for tensor, _ in reach.tensors.values()))}
        carried: list[Buffer] = []
        for place, value in moving:
            if fixed.isdisjoint(buffers_in(value)):
                self._layouts.append((place, _layout(value, carried)))
            else:
                self._hold(place, value, reach, True)
        self.carried = list(dict.fromkeys(carried))
        self._sharing = _sharing(carried)
        # Gradients are replaced only by counted writes, so while there are none, they need no second look.
        self._counted = all(isinstance(place.owner, Tensor) and place.argument is None for place, _ in self._layouts)
        self._found: tuple[int, list[weakref.ref[Buffer]]] = (-1, [])

    def _hold(self, place: _Place, value: Any, reach: Reach, named: bool) -> None:
        """Guard an attribute. One that was not `named`, but only met in a walk over all, matters less."""
        owner, name, number = place
        line = reach.names.lines.get(name)
        getter = functools.partial(getattr, owner, name, MISSING)  # It runs no Python.
        if name == "__dict__":
            getter, value = functools.partial(operator.eq, vars(owner).keys(), value), True
        elif hasattr(type(owner), "__getattr__"):
            getter = functools.partial(attribute, owner, name)
        guard = Guard(_describe(owner, name), getter, value, line)
        if number is None:
            self._counted_guards.append(guard)
        else:
            self._of_arguments.append((number, guard, name))
        if type(value) not in PLAIN and (named or line or reach.names.reflective or isinstance(value, Tensor)):
            guarded = bool(line) or name[0] != "_" or isinstance(value, Tensor | tuple | list | dict | set)
            reach.follow(value, Path(guard.what.strip("`"), line, name if line else None, guarded))

    def add(self, reach: Reach, recorder: Recorder) -> None:
        """Take the guards of all that was reached."""
        for tensor, path in reach.tensors.values():
            touched = recorder.touched.get(id(tensor))
            before = touched.replaced if touched and touched.owner() is tensor else {}
            for name in ("_data", "_requires_grad"):
                getter = functools.partial(getattr, tensor, name)
                self._counted_guards.append(Guard(f"`{path.text}.{name[1:]}`", getter, before.get(name, getter())))
        self.always, self._on_change = Guards([*recorder.guards, *reach.guards]), Guards(self._counted_guards)

    def unmet(self, tensors: Sequence[Tensor]) -> Guard | None:
        """What is no longer as it was recorded, or None."""
        if broken := self.always.broken():
            return broken
        if self._checked != (count := Changes.count):
            if broken := self._on_change.broken():
                return broken
            self._checked = count
        for number, guard, name in self._of_arguments:
            if getattr(tensors[number], name) is not guard.value:
                return guard
        if not self._layouts or self._found[0] == count:
            return None
        buffers: list[Buffer] = []
        for place, expected in self._layouts:
            if _layout(place.value(tensors), buffers) != expected:
                return Guard(_describe(place.owner, place.name), bool)
        if _sharing(buffers) != self._sharing:
            return SHARING
        if self._counted:
            self._found = count, [*map(weakref.ref, dict.fromkeys(buffers))]
        return None

    def bound(self, tensors: Sequence[Tensor]) -> list[Buffer]:
        """The buffers that stand now where `carried` did."""
        count, references = self._found
        if count == Changes.count:
            return [*map(operator.call, references)]  # type: ignore[list-item]
        return list({buffer: None for place, _ in self._layouts for buffer in buffers_in(place.value(tensors))})


def _describe(owner: Any, name: str) -> str:
    kind = type(owner).__name__
    return f"which attributes {kind} has" if name == "__dict__" else f"`{kind}.{name.strip('_')}`"


def _can_carry(value: Any) -> bool:
    """Whether `value` holds tensors, and all that matters of them is their layout and elements."""
    tensors = [leaf for leaf in trees.leaves(value) if isinstance(leaf, Tensor)]
    return 0 < len(tensors) == len(buffers_in(value)) and not any(
        isinstance(one, Parameter) or one.requires_grad or one._data.buffer.address % ALIGNMENT for one in tensors
    )


def _layout(value: Any, buffers: list[Buffer]) -> Any:
    """All about a value but which buffers its tensors are in. Those are added to `buffers`."""
    if type(value) is Tensor:
        array, buffer = value._data, value._data.buffer
        buffers.append(buffer)
        where = array.offset, buffer.device, buffer.address % ALIGNMENT, buffer.memory is None
        return array.shape, array.element_strides, array.dtype, array.weak, value._requires_grad, where
    inside = trees.branches(value)
    return key_of(value) if inside is None else (type(value), [(key, _layout(item, buffers)) for key, item in inside])


def _sharing(buffers: Sequence[Buffer]) -> list[int]:
    first: dict[Buffer, int] = {}
    return [first.setdefault(buffer, number) for number, buffer in enumerate(buffers)]


class Effects:
    """The attributes that a recording set: to fixed values, or to tensors that each replay makes anew.

    Attributes:
        kept: The buffers of gradients that stay in the plan's memory, which is safe because `.grad` hands out copies.
            Each maps to the ids of its leaves.
        values: All that it set.
        stored: Where the Python stored one of its tensors, which no replay can repeat. The first run fills those in.
    """

    def __init__(
        self, recorder: Recorder, stand_ins: Sequence[Tensor], results: Results, reach: Reach, returned: Any
    ) -> None:
        self._fixed: list[tuple[Any, str, Any]] = []
        self._fresh: list[tuple[_Place, Any]] = []
        self._applied = -1
        self.values: list[Any] = []
        # A later call may write into an attribute's tensor, and that must not change what this one returned.
        results.borrowed.update(results.buffers)
        gradients = []
        for owner, number, touched in _owners(recorder, stand_ins):
            for name in touched.replaced:
                value, found = own_attribute(owner, name), touched.found.get(name)
                if name in touched.found and same(value, found):
                    continue
                self.values += [] if isinstance(owner, Tensor) else [value]
                if number is None and all(map(results.is_lasting, buffers_in(value))):
                    self._fixed.append((owner, name, value))
                elif number is None and isinstance(owner, Tensor) and not owner._grad_seen and found is None:
                    gradients.append((owner, name, value))
                else:
                    self._fresh.append((_Place(owner, name, number), results.template(value, keep_lasting=True)))
        self._find_stored(recorder, results, reach, [returned, *self.values])
        self.kept: dict[Buffer, tuple[int, ...]] = {}
        self._gradients: list[Tensor] = []
        for owner, name, value in gradients:
            self._fixed.append((owner, name, trees.mapped(value, functools.partial(self._keep, results, owner))))
        self._columns = [[entry[column] for entry in self._fixed] for column in range(3)]

    def _find_stored(self, recorder: Recorder, results: Results, reach: Reach, given_away: list[Any]) -> None:
        reach.names.reflective = True  # Whoever is given an object may read any part of it.
        for leaf in trees.leaves(given_away):
            if not isinstance(leaf, Tensor):
                reach.follow(leaf, Path(f"a {type(leaf).__name__}", recorder.watcher.line))
        self._stored, self.stored = [], None
        for key, (tensor, path) in list(reach.tensors.items()):
            buffer = tensor._data.buffer
            if buffer.memory is None and (buffer in recorder.written or buffer in results.borrowed):
                self._stored.append((tensor, results.template(tensor)))
                self.stored = path
                del reach.tensors[key]

    def _keep(self, results: Results, leaf: Tensor, part: Any) -> Any:
        if not isinstance(part, Tensor) or results.is_lasting(part._data.buffer):
            return part
        taken = part._data.buffer in results.borrowed or part._data.buffer in results.buffers
        array = results.copy(part._data) if taken else part._data
        self.kept[array.buffer] = (*self.kept.get(array.buffer, ()), id(leaf))
        self._gradients.append(Tensor(array))
        return self._gradients[-1]

    def keep_in(self, buffers: Sequence[Buffer]) -> None:
        """Let the gradients be in a program's buffers, one for each of `kept`."""
        moves = dict(zip(self.kept, buffers, strict=True))
        for gradient in self._gradients:
            gradient._data = gradient._data.moved(moves[gradient._data.buffer])

    def apply(self, tensors: Sequence[Tensor], fresh: dict[Buffer, Buffer]) -> None:
        """Leave Python's state as the recorded call did."""
        if self._applied != Changes.count:
            owners, names, values = self._columns
            if not all(map(operator.is_, map(getattr, owners, names, itertools.repeat(MISSING)), values)):
                for owner, name, value in self._fixed:
                    if not same(own_attribute(owner, name), value):
                        recording.write(owner, name, value)
            while self._stored:
                tensor, template = self._stored.pop()
                Tensor.__init__(tensor, filled_in(template, fresh)._data)
        for place, template in self._fresh:
            recording.write(place.holder(tensors), place.name, filled_in(template, fresh))
        self._applied = Changes.count
