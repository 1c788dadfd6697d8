"""Users' functions that a module or a tensor calls, and the handle that removes one."""

import weakref
from typing import Any, Self

from minidl.backend.core import recording


class Handle:
    """Adds `hook` to a tuple in an attribute of `owner`, until `remove` is called or its `with` block ends.

    The tuple is replaced and never changed, so a compiled function sees that it must record again.
    """

    def __init__(self, owner: Any, attribute: str, hook: Any, first: bool = False) -> None:
        self._owner, self._attribute, self._hook = weakref.ref(owner), attribute, hook
        hooks = recording.read(owner, attribute)
        recording.write(owner, attribute, (hook, *hooks) if first else (*hooks, hook))

    def remove(self) -> None:
        """Stop calling the hook."""
        if (owner := self._owner()) is not None:
            hooks = recording.read(owner, self._attribute)
            recording.write(owner, self._attribute, tuple(one for one in hooks if one is not self._hook))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
