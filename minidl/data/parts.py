"""A batch's `x` and `y`, each one array or a tuple or dict of them, as a flat dict of named parts."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from minidl.tensors import Tensor

Parts: TypeAlias = dict[str, Tensor]

WEIGHTS = "sample_weight"
_TARGETS = ("y", "label", "labels", "target", "targets")
_TUPLES = "A tuple stands for several arrays, so pass samples as a list or an array."


def parts_of(x: Any, y: Any = None, weights: Any = None, *, single: bool = False) -> dict[str, Any]:
    """The arrays in `x` and `y`, each an array, a tuple or dict of them or None, by the names that messages use.

    A dict `x` may hold the target and the weights too. With `single` they are one sample's, so numbers are welcome.
    """
    if isinstance(x, Mapping):
        x = dict(x)
        weights = x.pop(WEIGHTS, weights)
        y = next((x.pop(key) for key in _TARGETS if key in x), None) if y is None else y
    parts = {}
    for name, value in (("x", x), ("y", y), (WEIGHTS, weights)):
        if isinstance(value, Mapping):
            if not value or not all(isinstance(key, str) for key in value):
                raise TypeError(f"{name} is a dict, so it needs arrays under names, but its keys are {[*value]}.")
            parts.update({f"{name}['{key}']": one for key, one in value.items()})
        elif isinstance(value, tuple) and name != WEIGHTS:
            if not value or (not single and any(isinstance(one, numbers.Number | str) for one in value)):
                raise TypeError(f"{name} is a tuple of single values. {_TUPLES}")
            parts.update({f"{name}[{number}]": one for number, one in enumerate(value)})
        elif value is not None or name == "x":
            parts[name] = value
    return parts


def regroup(parts: Mapping[str, Any]) -> tuple[Any, Any]:
    """The `x` and `y` that `parts_of` took apart."""

    def group(name: str) -> Any:
        named = {key[3:-2]: value for key, value in parts.items() if key.startswith(f"{name}['")}
        members = tuple(value for key, value in parts.items() if key.startswith(f"{name}["))
        return parts.get(name, named or members or None)

    return group("x"), group("y")


def common_length(parts: Mapping[str, Any]) -> int:
    """How many samples all parts have."""
    lengths = {name: part.shape[0] for name, part in parts.items()}
    if len(set(lengths.values())) != 1:
        listed = [f"{name} has {length}" for name, length in lengths.items()]
        raise ValueError(
            f"The lengths differ: {', '.join(listed if len(listed) < 8 else [*listed[:6], '...', listed[-1]])}. "
            f"Each needs one entry for each sample, along its first axis.{f' {_TUPLES}' if len(listed) > 2 else ''}"
        )
    if 0 in lengths.values():
        raise ValueError("x is empty, but at least one sample is needed.")
    return next(iter(lengths.values()))


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a value, or of each member of a tuple, list or dict."""
    if isinstance(value, Mapping):
        return {key: function(one) for key, one in value.items()}
    return tuple(map(function, value)) if isinstance(value, tuple | list) else function(value)


def first(value: Any) -> Any:
    """The first member of a tuple or dict; anything else itself."""
    if isinstance(value, Mapping):
        return next(iter(value.values()))
    return value[0] if isinstance(value, tuple | list) else value
