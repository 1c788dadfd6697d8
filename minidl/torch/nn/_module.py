"""Gives minidl's one Module, and its containers, PyTorch's methods."""

import functools
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

from minidl import modules
from minidl.modules import Module, Parameter, convolution
from minidl.torch._methods import conversion
from minidl.torch._spelling import adapted, caller_spelling, extend
from minidl.torch._types import CONVERSIONS

_RELEASED = dict(vars(Module))


def _to(module: Module, *args: Any, device: Any = None, dtype: Any = None) -> Module:
    device, dtype = conversion(*args, device=device, dtype=dtype)
    module = module if device is None else _RELEASED["to"](module, device)
    return module if dtype is None else module.astype(dtype)


def _converting(dtype: str) -> Callable[[Module], Module]:
    return lambda module: module.astype(dtype)


def _with_prefix(name: str) -> Callable[..., Iterator[tuple[str, Any]]]:
    def named(module: Module, prefix: str = "", *recurse: bool, **options: Any) -> Iterator[tuple[str, Any]]:
        found = _RELEASED[name](module, **dict(zip(["recurse"], recurse)), **options)
        return ((f"{prefix}.{key}".strip("."), one) for key, one in found) if prefix else found

    return named


def _state_dict(module: Module, *, prefix: str = "") -> dict[str, Any]:
    return {prefix + key: one for key, one in _RELEASED["state_dict"](module).items()}


def _member(module: Module, target: str) -> Any:
    path, _, name = target.rpartition(".")
    return getattr(module.get_submodule(path), name)


def _refuse_hidden(module: Module, name: str, collection: Any, root: Module | None = None) -> None:
    """PyTorch programs keep a list of layers on the way to a Sequential, so only `parameters()` checks those."""
    if root is not None or (collection and caller_spelling(3) == "minidl"):
        _RELEASED["_refuse_hidden"](module, name, collection, root)


def _conv_forward(layer: Any, x: Any, weight: Any, bias: Any) -> Any:
    if layer.padding_mode != "zeros":
        raise NotImplementedError(f"_conv_forward cannot pad in {layer.padding_mode} mode. Call F.pad first.")
    return type(layer)._function(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def install() -> None:
    """Add the methods."""
    members: dict[str, Any] = {
        "to": adapted(_to),
        "type": _to,
        "cpu": lambda module: _to(module, "cpu"),
        "cuda": lambda module, device=None: _to(module, "cuda", device),
        **{name: _converting(CONVERSIONS[name]) for name in ("half", "bfloat16", "float", "double")},
        **{name: _with_prefix(name) for name in ("named_parameters", "named_buffers", "named_modules")},
        "state_dict": adapted(_state_dict),
        "load_state_dict": adapted(_RELEASED["load_state_dict"]),
        **dict.fromkeys(("get_parameter", "get_buffer"), _member),
        "register_module": Module.add_module,
        "register_backward_hook": Module.register_full_backward_hook,
        "compile": lambda module, *args, **named: None,
        "_get_name": lambda module: type(module).__name__,
        "_modules": property(functools.partial(_Members, Module)),
        "_parameters": property(functools.partial(_Members, Parameter)),
        "_buffers": property(lambda module: MappingProxyType(dict(module._own_buffers()))),
        "_refuse_hidden": _refuse_hidden,
    }
    extend(Module, members)
    extend(modules.ModuleList, {"__add__": lambda first, second: modules.ModuleList([*first, *second])})
    extend(modules.Sequential, {"__add__": lambda first, second: modules.Sequential(*first, *second)})
    extend(convolution._Conv, {"_conv_forward": _conv_forward})


class _Members(dict[str, Any]):
    """A module's attributes of one kind. Setting an item sets the attribute."""

    def __init__(self, kind: type, module: Module) -> None:
        super().__init__(module._members(kind))
        self._module = module

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._module, name)
