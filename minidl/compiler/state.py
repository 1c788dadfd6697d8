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
from minidl.compiler.guards import Guard, Guards, attribute, contents, key_of, same
from minidl.compiler.recorder import Recorder, Touched, describe, own_attribute
from minidl.compiler.results import Results, buffers_in, filled_in
from minidl.tensors import Parameter, Tensor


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

    def __init__(self, recorder: Recorder, stand_ins: Sequence[Tensor]) -> None:
        always, on_change = list(recorder.guards), list(recorder.counted_guards)
        self._of_arguments: list[tuple[int, str, Any]] = []
        self._layouts: list[tuple[_Place, Any]] = []
        self._checked = -1
        found = [
            (_Place(owner, name, number), value, (isinstance(owner, Tensor) or name in touched.replaced))
            for owner, number, touched in _owners(recorder, stand_ins)
            for name, (value, _) in touched.found.items()
        ]
        found = [(place, value, moves and _can_carry(value)) for place, value, moves in found]
        shown = [*(value for _, value, moves in found if not moves), *(guard.value for guard in always)]
        # A tensor that the function also reaches in another way must be the same one at every call.
        fixed = {tensor._data.buffer for value in (*shown, *stand_ins) for tensor in _tensors_near(value)}
        carried: list[Buffer] = []
        for place, value, moves in found:
            if moves and fixed.isdisjoint(buffers_in(value)):
                self._layouts.append((place, _layout(value, carried)))
                continue
            shown += [value] if moves else []
            if place.argument is not None:
                self._of_arguments.append((place.argument, place.name, value))
            else:
                guard = _guard(place.owner, place.name, value)
                counted = guard.contents is None and not _is_users_class_attribute(place.owner, place.name)
                (on_change if counted else always).append(guard)
        for owner, touched in recorder.owners():
            for name in sorted(touched.methods.difference(touched.replaced)):
                on_change.append(Guard(describe(owner, name), functools.partial(vars(owner).get, name), deep=False))
        for tensor in {id(tensor): tensor for value in shown for tensor in _tensors_near(value)}.values():
            on_change.append(Guard(describe(tensor, "data"), functools.partial(getattr, tensor, "_data")))
        self._always, self._on_change = Guards(always), Guards(on_change)
        self.carried = list(dict.fromkeys(carried))
        self._sharing = _sharing(carried)
        # Gradients are replaced only by counted writes, so while there are none, they need no second look.
        self._counted = all(isinstance(place.owner, Tensor) and place.argument is None for place, _ in self._layouts)
        self._found: tuple[int, list[weakref.ref[Buffer]]] = (-1, [])

    def unmet(self, tensors: Sequence[Tensor]) -> str | None:
        """What is no longer as it was recorded, or None."""
        if broken := self._always.broken():
            return broken.change()
        if self._checked != (count := Changes.count):
            if broken := self._on_change.broken():
                return broken.change()
            self._checked = count
        for number, name, value in self._of_arguments:
            if getattr(tensors[number], name) is not value:
                return f"an argument's {name.strip('_')}"
        if not self._layouts or self._found[0] == count:
            return None
        buffers: list[Buffer] = []
        for place, expected in self._layouts:
            if _layout(place.value(tensors), buffers) != expected:
                return describe(place.owner, place.name)
        if _sharing(buffers) != self._sharing:
            return "which gradients or attributes share memory"
        if self._counted:
            self._found = count, [*map(weakref.ref, dict.fromkeys(buffers))]
        return None

    def bound(self, tensors: Sequence[Tensor]) -> list[Buffer]:
        """The buffers that stand now where `carried` did."""
        count, references = self._found
        if count == Changes.count:
            return [*map(operator.call, references)]  # type: ignore[list-item]
        return list({buffer: None for place, _ in self._layouts for buffer in buffers_in(place.value(tensors))})


def _guard(owner: Any, name: str, value: Any) -> Guard:
    """A guard that an attribute is still `value`. Its getter runs no Python if that can be helped."""
    if name == "__dict__":
        return Guard(describe(owner, name), functools.partial(operator.eq, vars(owner).keys(), value), True)
    if hasattr(type(owner), "__getattr__"):
        return Guard(describe(owner, name), functools.partial(attribute, owner, name), value)
    return Guard(describe(owner, name), functools.partial(getattr, owner, name, MISSING), value)


def _is_users_class_attribute(owner: Any, name: str) -> bool:
    """Whether an attribute comes from a class on which the user may set it, unseen."""
    homes = [kind for kind in type(owner).__mro__[:-1] if name in vars(kind) and name != "__dict__"]
    return bool(homes) and not homes[0].__module__.startswith("minidl.") and own_attribute(owner, name) is MISSING


def _can_carry(value: Any) -> bool:
    """Whether `value` holds tensors, and all that matters of them is their layout and elements."""
    tensors = [leaf for leaf in trees.leaves(value) if isinstance(leaf, Tensor)]
    return 0 < len(tensors) == len(buffers_in(value)) and not any(
        isinstance(one, Parameter) or one.requires_grad or one._data.buffer.address % ALIGNMENT for one in tensors
    )


def _tensors_near(value: Any) -> list[Tensor]:
    """`value` if it is a tensor, else the tensors one level inside it."""
    inside = value if isinstance(value, tuple) else contents(value) or (value,)
    return [one for one in inside if isinstance(one, Tensor)]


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

    `kept` buffers hold gradients that stay in the plan's memory, which is safe because `.grad` hands out copies.
    """

    def __init__(self, recorder: Recorder, stand_ins: Sequence[Tensor], results: Results) -> None:
        self._fixed: list[tuple[Any, str, Any]] = []
        self._fresh: list[tuple[_Place, Any]] = []
        self._applied = -1
        self.kept: set[Buffer] = set()
        # A later call may write into an attribute's tensor, and that must not change what this one returned.
        results.borrowed.update(results.buffers)
        gradients = []
        for owner, number, touched in _owners(recorder, stand_ins):
            for name in touched.replaced:
                value, (found, _) = own_attribute(owner, name), touched.found.get(name, (None, None))
                if name in touched.found and same(value, found):
                    continue
                if number is None and all(map(results.is_lasting, buffers_in(value))):
                    self._fixed.append((owner, name, value))
                elif number is None and isinstance(owner, Tensor) and not owner._grad_seen and found is None:
                    gradients.append((owner, name, value))
                else:
                    self._fresh.append((_Place(owner, name, number), results.template(value, keep_lasting=True)))

        def keep(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and not results.is_lasting(leaf._data.buffer):
                taken = leaf._data.buffer in results.borrowed or leaf._data.buffer in results.buffers
                leaf = Tensor(results.copy(leaf._data)) if taken else leaf
                self.kept.add(leaf._data.buffer)
            return leaf

        self._fixed += [(owner, name, trees.mapped(value, keep)) for owner, name, value in gradients]
        self._columns = [[entry[column] for entry in self._fixed] for column in range(3)]

    def apply(self, tensors: Sequence[Tensor], fresh: dict[Buffer, Buffer]) -> None:
        """Leave Python's state as the recorded call did."""
        if self._applied != Changes.count:
            owners, names, values = self._columns
            if not all(map(operator.is_, map(getattr, owners, names, itertools.repeat(MISSING)), values)):
                for owner, name, value in self._fixed:
                    if not same(own_attribute(owner, name), value):
                        recording.write(owner, name, value)
        for place, template in self._fresh:
            recording.write(place.holder(tensors), place.name, filled_in(template, fresh))
        self._applied = Changes.count
