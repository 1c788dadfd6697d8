"""Modules that hold others, under PyTorch's keys."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from minidl.modules.module import Module
from minidl.tensors import Parameter


class _Container(Module):
    """Its items are ordinary attributes, so whatever walks or watches a module sees them."""

    _holds: ClassVar[type] = Module

    def __len__(self) -> int:
        return len(self._items())

    def _items(self) -> list[tuple[str, Any]]:
        return self._members(self._holds)

    def _check_item(self, name: str, item: Any) -> None:
        if item is None:
            raise TypeError(
                f"{self._path(name)} must be a {self._holds.__name__} but got None. For no layer use Identity()."
            )
        self._check_member(name, item, self._holds)

    def _put(self, name: str, item: Any) -> None:
        self._check_item(name, item)
        setattr(self, name, item)


class _List(_Container):
    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in self._items())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(self._items()[index])
        return getattr(self, self._name_at(index))

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def append(self, item: Any) -> Self:
        """Add an item at the end."""
        self._put(next(name for name in map(str, itertools.count(len(self))) if name not in self.__dict__), item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        """Add items at the end."""
        for item in list(items):
            self.append(item)
        return self

    def insert(self, index: int, item: Any) -> Self:
        """Add an item before `index`. All are numbered anew, which changes their `state_dict` keys."""
        self._check_item(str(index), item)
        items = list(self)
        items.insert(index, item)
        self._renumber(items)
        return self

    def pop(self, index: int = -1) -> Any:
        """Remove an item and return it. The rest are numbered anew."""
        item = self[index]
        del self[index]
        return item

    def _part(self, members: list[tuple[str, Any]]) -> Any:
        return (ModuleList if self._holds is Module else ParameterList)(item for _, item in members)

    def _name_at(self, index: int) -> str:
        members = self._items()
        if not -len(members) <= operator.index(index) < len(members):
            raise IndexError(f"Index {index} is out of range for a {type(self).__name__} of {len(members)}.")
        return members[index][0]

    def _renumber(self, items: list[Any]) -> None:
        for name, _ in self._items():
            delattr(self, name)
        self.extend(items)


class Sequential(_List):
    """Calls its layers in turn. Give them as arguments, or as one dict to name them. It indexes like a list.

    >>> nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU())(md.zeros((5, 8, 8))).shape
    (5, 32)
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        if len(layers) == 1 and isinstance(layers[0], list | tuple):
            raise TypeError("Sequential takes its layers as separate arguments. Write Sequential(*layers).")
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        for name, layer in layers[0].items() if named else enumerate(layers):
            self._put(str(name), layer)

    def forward(self, x: Any) -> Any:
        for layer in self.__dict__.values():
            if isinstance(layer, Module):
                x = layer(x)
        return x

    def _part(self, members: list[tuple[str, Any]]) -> Any:
        return Sequential(dict(members))


class ModuleList(_List):
    """A list of modules that are trained and saved with the module that holds it. An item may be None."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _items(self) -> list[tuple[str, Any]]:
        return [(name, one) for name, one in self._members(Module | None) if one is not None or name.isdigit()]

    def _check_item(self, name: str, item: Any) -> None:
        self._check_member(name, item, Module)


class ParameterList(_List):
    """A list of parameters that are trained and saved with the module that holds it."""

    _holds = Parameter

    def __init__(self, values: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def extra_repr(self) -> str:
        return ", ".join(str(parameter.shape) for parameter in self)


class _Dict(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str) -> Any:
        module = self.__dict__.get(key)
        if not isinstance(module, self._holds):
            raise KeyError(f"This {type(self).__name__} has no {key!r}, only {self.keys()}.")
        return module

    def __setitem__(self, key: str, module: Any) -> None:
        self._put(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> list[str]:
        """The names, in the order in which they were added."""
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        """The items."""
        return [module for _, module in self.items()]

    def items(self) -> list[tuple[str, Any]]:
        """The names with their items."""
        return self._items()

    def pop(self, key: str) -> Any:
        """Remove an item and return it."""
        module = self[key]
        delattr(self, key)
        return module

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Add or replace items."""
        for key, module in dict(modules).items():
            self._put(key, module)


class ModuleDict(_Dict):
    """A dict of modules that are trained and saved with the module that holds it. Keys are strings with no dot."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_Dict):
    """A dict of parameters that are trained and saved with the module that holds it."""

    _holds = Parameter

    def __init__(self, parameters: Mapping[str, Parameter] | Iterable[tuple[str, Parameter]] | None = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)
