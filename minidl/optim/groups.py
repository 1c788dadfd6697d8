"""What an optimizer holds: groups of parameters with their hyperparameters, and each parameter's state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from minidl.backend.core import dtypes, layout, recording
from minidl.backend.core.array import Array, filled, to_numpy
from minidl.backend.core.kernel import Launch
from minidl.tensors.tensor import Tensor


def plain(value: Any) -> Any:
    """`value` with NumPy's scalars as Python's, and lists as tuples, so that it can change only by being replaced."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def unique_tensors(owner: str, parameters: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    """The tensors in order, a shared one only once."""
    if not isinstance(parameters, Iterable) or isinstance(parameters, set | frozenset | Mapping):
        raise TypeError(
            f"{owner} needs tensors in a fixed order but got a {type(parameters).__name__}. Pass model.parameters()."
        )
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for one in listed:
        if not isinstance(one, Tensor):
            raise TypeError(f"{owner} needs tensors but got a {type(one).__name__}. Pass model.parameters().")
    return tuple({id(one): one for one in listed}.values())


def trainable(owner: str, parameters: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    """`unique_tensors`, checked to be ones in which gradients can collect."""
    tensors = unique_tensors(owner, parameters)
    for one in tensors:
        if not dtypes.is_float(one.dtype):
            raise TypeError(f"{owner} trains floating tensors but got one of {one.dtype}. Convert it with astype.")
        if one._edge is not None:
            raise ValueError(
                f"{owner} got a computed tensor of shape {one.shape}, which never receives a gradient. "
                "Wrap it in nn.Parameter."
            )
    return tensors


def parameters_of(optimizer: Any) -> list[Tensor]:
    """The parameters of all groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParamGroup(dict[str, Any]):
    """A dict of "params" and their hyperparameters. A write is checked first, and compiled steps follow it."""

    def __init__(self, values: Mapping[str, Any], check: Callable[[Mapping[str, Any]], None]) -> None:
        super().__init__({name: plain(value) for name, value in values.items()})
        self._check = check
        check(self)

    def update(self, *other: Any, **values: Any) -> None:
        """Change several hyperparameters, or none if one is wrong."""
        changes = {name: plain(value) for name, value in dict(*other, **values).items()}
        recording.refuse(f"Setting an optimizer's {', '.join(changes)}", "Set it between calls, which records nothing.")
        if list(map(id, changes.pop("params", self["params"]))) != list(map(id, self["params"])):
            raise ValueError("A group's params cannot be replaced. Use add_param_group, or make a new optimizer.")
        self._check({**self, **changes})
        super().update(changes)
        recording.Changes.count += 1

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self

    def setdefault(self, name: str, value: Any = None) -> Any:
        """The value of `name`, set to `value` first if it has none."""
        if name not in self:
            self[name] = value
        return self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamGroup, (dict(self), self._check)

    def __delitem__(self, *arguments: Any) -> NoReturn:
        raise TypeError("Nothing can be removed from a parameter group. Set the entry to another value.")

    pop = popitem = clear = __delitem__


def checked_values(owner: str, what: str, values: Any, shape: tuple[int, ...]) -> Any:
    """Saved `values` as a tensor or a NumPy array, which must have this shape."""
    values = values if isinstance(values, Tensor) else to_numpy(np.asarray(values))
    if values.shape != shape:
        raise ValueError(
            f"{owner} needs the shape {shape} for {what} but the saved one is {values.shape}. "
            "Load state that was saved for the same model."
        )
    return values


def overwrite(array: Array, values: Any) -> None:
    """Copy a number, or what `checked_values` returned, into `array`."""
    Tensor(array).copy_(values.detach() if isinstance(values, Tensor) else values)


class Updates:
    """Each parameter's last eager launches. Describing them takes longer than running them, and they seldom change."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, tuple[Any, ...]] = {}

    def keep(self, parameter: Tensor, facts: Any, gradient: Array, count: Launch | None, update: Launch) -> None:
        """Remember them without the gradient, unless it shares memory with another argument and so was set apart."""
        places = [place for place, one in enumerate(update.arguments) if one is gradient]
        others = [one for one in update.arguments if one is not gradient]
        buffers = {one.buffer for one in others if isinstance(one, Array)}
        if len(places) == 1 and gradient.buffer not in buffers:
            key = facts, gradient.dtype, gradient.shape, gradient.element_strides, gradient.weak
            self._kept[parameter] = key, buffers, count, update.kernel, others, places[0]

    def again(self, parameter: Tensor, facts: Any, gradient: Array) -> tuple[Launch | None, Launch] | None:
        """Those launches for a new gradient, if it is laid out alike and the other `facts` are the same."""
        if kept := self._kept.get(parameter):
            key, buffers, count, kernel, others, place = kept
            same = key == (facts, gradient.dtype, gradient.shape, gradient.element_strides, gradient.weak)
            if same and gradient.buffer not in buffers:
                return count, Launch(kernel, [*others[:place], gradient, *others[place:]])
            del self._kept[parameter]
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Updates, ()


class State:
    """Each parameter's arrays by name. They outlive any recording, so they are made outside it, unwatched."""

    def __init__(self) -> None:
        self._arrays: dict[Tensor, dict[str, Array]] = {}
        self.updates = Updates()

    def existing(self, parameter: Tensor) -> dict[str, Array]:
        """The arrays made so far."""
        return self._arrays.get(parameter, {})

    def arrays(self, parameter: Tensor, starts: Mapping[str, float]) -> list[Array]:
        """The arrays that `starts` names. New ones are filled from it; old ones follow a parameter that was moved."""
        arrays, weight = self._arrays.setdefault(parameter, {}), parameter.data
        device, wide = weight.buffer.device, dtypes.wide(weight.dtype)
        for name, start in starts.items():
            shape, dtype = ((), dtypes.int64) if name == "step" else (weight.shape, wide)
            old = arrays.get(name)
            if old is not None and old.shape != shape:
                raise ValueError(f"A parameter's shape changed from {old.shape} to {shape}. Make a new optimizer.")
            if old is None or old.buffer.device is not device or old.dtype != dtype:
                with recording.paused():
                    strides = layout.dense_strides(shape, weight.element_strides) if shape else ()
                    arrays[name] = filled(device, shape, start, dtype, strides)
                    if old is not None:
                        overwrite(arrays[name], Tensor(old))
        return [arrays[name] for name in starts]
