"""Values inside nested lists, tuples, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any


def branches(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values one level inside a container; None for a leaf."""
    if isinstance(tree, (tuple, list)):
        return enumerate(tree)
    if isinstance(tree, dict):
        return tree.items()
    if hasattr(type(tree), "__dataclass_fields__") and not callable(tree):
        fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return {**fields, **getattr(tree, "__dict__", {})}.items()
    return None


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the nesting, with `change` applied to each leaf."""
    if isinstance(tree, (tuple, list)):
        items = [mapped(item, change) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if (inside := branches(tree)) is None:
        return change(tree)
    result = copy.copy(tree)
    store = type(tree).__setitem__ if isinstance(tree, dict) else object.__setattr__
    for key, value in inside:
        store(result, key, mapped(value, change))
    return result


def leaves(tree: Any) -> list[Any]:
    """The leaves, in `mapped`'s order."""
    inside = branches(tree)
    return [tree] if inside is None else [leaf for _, item in inside for leaf in leaves(item)]
