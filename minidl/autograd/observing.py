"""The one hook through which every application of an operation passes, whether it is taped or not."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from minidl.autograd.modes import Function, modes, setting
from minidl.backend.core.compute import name_of
from minidl.backend.core.methods import Methods


class Application:
    """One use of an operation, or with `backward` of its gradient.

    Attributes:
        operation: Which operation it is, such as "conv2d", "reshape" or "formula".
        name: What messages call it: its first argument if that is a name or a formula, and else the operation.
        arguments: All that it was given, by name. `inputs` and `attributes` divide them.
        outputs: The tensors that it returned.
        path: The dotted name of the `module` whose `forward` was running; "" for the outermost.
        parts: The applications that it is made of. Their `parent` is this one.
    """

    def __init__(self, operation: str, arguments: dict[str, Any], backward: bool = False) -> None:
        self.operation, self.arguments, self.backward = operation, arguments, backward
        first = next(iter(arguments.values()), None)
        self.name = first if isinstance(first, str) else name_of(first) if callable(first) else operation
        self.path, self.module = modes.layer
        self.parent: Application | None = modes.application
        self.parts: list[Application] = []
        self.outputs: list[Any] = []

    @property
    def inputs(self) -> list[Any]:
        """The tensors and arrays among the arguments, also inside tuples and lists."""
        return list(values_in(list(self.arguments.values())))

    @property
    def attributes(self) -> dict[str, Any]:
        """The arguments that are no tensor or array themselves."""
        return {name: value for name, value in self.arguments.items() if not isinstance(value, Methods)}

    def run(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Call `function` as this application, and then the hooks, whose own operations are not observed."""
        with setting(application=self):
            returned = function(*arguments, **named)
        self.outputs = list(values_in(returned))
        if self.parent is not None:
            self.parent.parts.append(self)
        hooks = modes.hooks
        with setting(hooks=(), taping=False):
            for hook in hooks:
                hook(self)
        return returned


def observe(hook: Callable[[Application], Any]) -> setting:
    """A block in which `hook` is called after each of this thread's applications, the innermost first."""
    return setting(hooks=(*modes.hooks, hook))


def composite(function: Function) -> Function:
    """Have hooks see a function as one operation. Its gradient, if any, is that of the operations that it calls."""

    @functools.wraps(function)
    def observed(*arguments: Any, **named: Any) -> Any:
        if not modes.hooks:
            return function(*arguments, **named)
        application = Application(observed.__name__.strip("_"), bind(function, arguments, named).arguments)
        return application.run(function, *arguments, **named)

    return cast(Function, observed)


def bind(function: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> inspect.BoundArguments:
    """The arguments of a call to `function`, with its defaults."""
    bound = _signature(function).bind(*arguments, **named)
    bound.apply_defaults()
    return bound


_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


def values_in(value: Any) -> Iterator[Any]:
    """The tensors and arrays in nested tuples and lists."""
    if isinstance(value, Methods):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from values_in(item)


def outside_level() -> int:
    """The `stacklevel` with which the caller's warning names the innermost line outside minidl."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("minidl."):
        frame, level = frame.f_back, level + 1
    return level
