"""Marks values whose history is not on the tape, and all that is computed from them.

A mark is the name of the compiled function that a value came out of, or the old statistics of a layer with no gradient.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from minidl.backend.core.call import Work
from minidl.backend.core.view import Buffer

# By a buffer's id: its marks, and a reference that removes the entry. Nearly always it is empty.
marks: dict[int, tuple[dict[Any, None], weakref.ref[Buffer]]] = {}


def mark(buffer: Buffer, *new: Any) -> None:
    """Add to a buffer's marks."""
    key, forget = id(buffer), marks.pop
    marks.setdefault(key, ({}, weakref.ref(buffer, lambda _: forget(key, None))))[0].update(dict.fromkeys(new))


def spread(works: Iterable[Work]) -> None:
    """Pass the marks of what is read on to the new buffers that are written."""
    for work in works:
        for found in filter(None, (marks.get(id(view.buffer)) for view in work.inputs)):
            for view in work.outputs:
                if not view.buffer.version:
                    mark(view.buffer, *found[0])


def take(buffer: Buffer, kind: type = str) -> list[Any]:
    """Remove a buffer's marks of one kind, and return them."""
    found = marks.pop(id(buffer), ((),))[0]
    if others := [one for one in found if not isinstance(one, kind)]:
        mark(buffer, *others)
    return [one for one in found if isinstance(one, kind)]
