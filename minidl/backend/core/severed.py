"""Marks the values that came out of a compiled call with no history, and all that is computed from them."""

import weakref
from collections.abc import Iterable

from minidl.backend.core.call import Work
from minidl.backend.core.view import Buffer

# By a buffer's id: the compiled function's name, and a reference that removes the entry. Nearly always it is empty.
marks: dict[int, tuple[str, weakref.ref[Buffer]]] = {}


def mark(buffer: Buffer, name: str) -> None:
    """No gradient can flow from `buffer` back into the function `name`, although the eager call would pass one."""
    key, forget = id(buffer), marks.pop
    marks[key] = name, weakref.ref(buffer, lambda _: forget(key, None))


def spread(works: Iterable[Work]) -> None:
    """Pass the marks of what is read on to the new buffers that are written."""
    for work in works:
        for found in filter(None, (marks.get(id(view.buffer)) for view in work.inputs)):
            for view in work.outputs:
                if not view.buffer.version:
                    mark(view.buffer, found[0])


def take(buffer: Buffer) -> str | None:
    """Remove a buffer's mark, and return its name."""
    return marks.pop(id(buffer), (None,))[0]
