"""Calling a module between its hooks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from minidl.tensors.hooks import watch_together
from minidl.tensors.tensor import Tensor


class Hook(NamedTuple):
    """A user's function, and whether it runs "before" the module, "after" it or on its "gradients"."""

    moment: str
    function: Callable[..., Any]
    with_kwargs: bool = False


def call_with_hooks(module: Any, hooks: tuple[Hook, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`module.forward(*args, **kwargs)`. A hook that returns something replaces what it was shown."""
    before, after, backward = ([one for one in hooks if one.moment == at] for at in ("before", "after", "gradients"))
    for hook in before:
        new = hook.function(module, args, *[kwargs] * hook.with_kwargs)
        if new is not None:
            args, kwargs = new if hook.with_kwargs else (new if isinstance(new, tuple) else (new,), kwargs)
    watcher = _GradientWatcher(module, backward) if backward else None
    args = watcher.inputs(args) if watcher else args
    result = module.forward(*args, **kwargs)
    for hook in after:
        new = hook.function(module, args, *[kwargs] * hook.with_kwargs, result)
        result = result if new is None else new
    return watcher.outputs(result) if watcher else result


class _GradientWatcher:
    """Shows hooks the gradients of one call's inputs and outputs, once it has both."""

    def __init__(self, module: Any, hooks: list[Hook]) -> None:
        self._module, self._hooks = module, hooks
        self._of_outputs: tuple[Any, ...] = ()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        watched = watch_together(args, self._report)
        self._count, self._inputs_watched = len(args), watched is not args
        return watched

    def outputs(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            return watch_together((result,), self._keep)[0]
        if not isinstance(result, tuple):
            raise TypeError(f"A backward hook needs a tensor or a tuple as the output but got {type(result).__name__}.")
        return getattr(result, "_make", tuple)(watch_together(result, self._keep))

    def _keep(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        self._of_outputs = grads
        if not self._inputs_watched:
            self._report((None,) * self._count)
        return grads

    def _report(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        for hook in self._hooks:
            new = hook.function(self._module, grads, self._of_outputs)
            grads = grads if new is None else tuple(new)
        return grads
