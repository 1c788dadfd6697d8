"""Training and eval mode for a while, and the lock without which threads would switch them under each other."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from minidl.modules.module import Module

_locks: WeakKeyDictionary[Module, Any] = WeakKeyDictionary()
_making = threading.Lock()


def lock_of(model: Module) -> threading.RLock:
    """What a thread holds while it runs `model`, for any trainer. Models with a part in common share one."""
    with _making:
        if model not in _locks:
            parts = list(model.modules())
            lock = next((_locks[part] for part in parts if part in _locks), None) or threading.RLock()
            _locks.update({part: lock for part in parts if part not in _locks})
        return _locks[model]


@contextmanager
def in_mode(training: bool, model: Module, *others: Any) -> Iterator[None]:
    """Modules in training or eval mode for a while. Each one inside them gets its own mode back."""
    roots = [part for part in (model, *others) if isinstance(part, Module)]
    with lock_of(model):
        before = [(module, _mode(module)) for root in roots for module in root.modules()]
    try:
        with lock_of(model):
            for root in roots:
                root.train(training)
        yield
    finally:
        with lock_of(model):
            for module, mode in before:
                if _mode(module) != mode:
                    setattr(module, "training" if module._mode_after_freeze is None else "_mode_after_freeze", mode)


def _mode(module: Module) -> bool:
    return module.training if module._mode_after_freeze is None else module._mode_after_freeze


def held_still(model: Module) -> dict[str, Module]:
    """The layers with running statistics that the user seems to have fixed, by `eval()` and not by `freeze()`."""
    with lock_of(model):
        return {
            name: layer
            for name, layer in model.named_modules()
            if not layer.training and layer._running_names and any(True for _ in layer.buffers(recurse=False))
            if model.training or {one.requires_grad for one in layer.parameters()} == {False}
        }


def warn_if_moving(layers: dict[str, Module]) -> None:
    """Warn if training mode has reached any of these layers."""
    if moving := [name for name, layer in layers.items() if layer.training]:
        warnings.warn(
            f"{moving[0]} was in eval mode, but fit trains in training mode, so its running statistics will move, "
            "whatever requires_grad says. To hold a part of the model still, call freeze() on it.",
            stacklevel=4,
        )
