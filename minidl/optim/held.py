"""The state of what a schedule holds in its attributes: other schedules, containers, arrays and callable objects."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.modules.module import Module
from minidl.optim.groups import plain
from minidl.optim.optimizer import Optimizer
from minidl.tensors.tensor import Tensor

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, deque, set)}


def is_plain(value: Any) -> bool:
    """Whether `value` is a number, a string or None, or lists and tuples of those."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | np.generic | None)


def state_of(value: Any, owners: tuple[Any, ...]) -> tuple[str, Any] | None:
    """A kind and a tree that can be saved; None for code, and for what is saved apart or holds `value` itself."""
    if isinstance(value, Optimizer | Module | type) or inspect.isroutine(value) or inspect.ismodule(value):
        return None
    if any(value is owner for owner in owners):
        return None
    owners = (*owners, value)
    if isinstance(value, np.ndarray | Tensor):
        return "value", np.array(value)
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return name, [state_of(item, owners) for item in value]
    if is_plain(value):
        return "value", plain(value)
    if isinstance(value, dict):
        return "dict", [(plain(key), state_of(item, owners)) for key, item in value.items() if is_plain(key)]
    if hasattr(value, "optimizer") and hasattr(value, "load_state_dict"):
        return "schedule", value.state_dict()
    attributes = getattr(value, "__dict__", {})
    return "object", {name: state_of(item, owners) for name, item in attributes.items() if is_plain(item)}


def restored(value: Any, state: Any) -> Any:
    """`value` as it was when `state_of` gave `state`: changed in place where others may share it."""
    if state is None:
        return value
    kind, saved = state
    if kind == "value":
        return value.copy_(saved) if isinstance(value, Tensor) else saved
    if kind == "dict":
        items = {key: restored(value.get(key) if isinstance(value, Mapping) else None, one) for key, one in saved}
        value = value if isinstance(value, dict) else {}
        for key in [key for key in value if is_plain(key) and key not in items]:
            del value[key]
        dict.update(value, items)
    elif kind in _SEQUENCES:
        olds = list(value) if isinstance(value, _SEQUENCES[kind]) else []
        news = [restored(old, one) for old, one in zip([*olds, *[None] * len(saved)], saved)]
        return deque(news, value.maxlen) if isinstance(value, deque) else _SEQUENCES[kind](news)
    elif kind == "schedule":
        if not hasattr(value, "load_state_dict"):
            raise ValueError(
                f"The saved schedule holds another, but this one has {value!r} in its place. Make it first."
            )
        value.load_state_dict(saved)
    elif hasattr(value, "__dict__"):
        vars(value).update({name: restored(vars(value).get(name), one) for name, one in saved.items()})
    return value
