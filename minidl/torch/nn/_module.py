"""Gives minidl's one Module, and its containers, PyTorch's methods."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from minidl import modules
from minidl.modules import Module, Parameter
from minidl.torch._methods import conversion
from minidl.torch._spelling import adapted, caller_spelling, extend
from minidl.torch._types import CONVERSIONS, Mirror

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


def _overriding(module: Module, name: str) -> Iterator[tuple[str, Any]]:
    """The modules inside, with their prefixes, whose class has a method of its own under one of PyTorch's names."""
    return (pair for pair in module._walk() if getattr(type(pair[1]), name, None) is not getattr(Module, name, None))


def _state_dict(module: Module, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
    for name in ("get_extra_state", "_save_to_state_dict"):
        for _, one in _overriding(module, name):
            raise NotImplementedError(f"state_dict cannot call {one._path(name)}. Keep that state in a buffer.")
    found = {} if destination is None else destination
    for key, one in _RELEASED["state_dict"](module).items():
        found[prefix + key] = _member(module, key) if keep_vars else one
    return found


def _adapted(module: Module, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    """Saved weights, after each `_load_from_state_dict` has renamed, added or dropped what it wants to."""
    for prefix, one in _overriding(module, "_load_from_state_dict"):
        mapping = dict(mapping)
        one._load_from_state_dict(mapping, prefix, {"version": getattr(one, "_version", 1)}, True, [], [], [])
    return mapping


def _convert(module: Module, convert: Callable[..., Any]) -> Module:
    """`_apply` is overridden to move the tensors that are neither parameters nor buffers."""
    _RELEASED["_convert"](module, convert)
    for _, one in _overriding(module, "_apply"):
        one._apply(convert)
    return module


def _member(module: Module, target: str) -> Any:
    path, _, name = target.rpartition(".")
    return getattr(module.get_submodule(path), name)


def _refuse_hidden(module: Module, name: str, collection: Any, root: Module | None = None) -> None:
    """PyTorch programs keep a list of layers on the way to a Sequential, so only `parameters()` checks those."""
    if root is not None or (collection and caller_spelling(3) == "minidl"):
        _RELEASED["_refuse_hidden"](module, name, collection, root)


def _mirror(members: Callable[[Module], Any], register: Callable[..., None]) -> property:
    def write(module: Module, name: str, value: Any) -> Any:
        (setattr if name in dict(members(module)) else register)(module, name, value)
        return value

    return property(lambda module: Mirror(members(module), partial(write, module), partial(delattr, module)))


def install() -> None:
    """Add the methods."""
    members: dict[str, Any] = {
        "to": adapted(_to),
        "type": _to,
        "cpu": lambda module: _to(module, "cpu"),
        "cuda": lambda module, device=None: _to(module, "cuda", device),
        **{name: _converting(CONVERSIONS[name]) for name in ("half", "bfloat16", "float", "double")},
        **{name: _with_prefix(name) for name in ("named_parameters", "named_buffers", "named_modules")},
        "state_dict": _state_dict,
        "_adapted": _adapted,
        "_load_from_state_dict": lambda module, *args, **named: None,
        "_convert": _convert,
        "_apply": lambda module, fn, recurse=True: _RELEASED["_convert"](module, fn),
        "load_state_dict": adapted(_RELEASED["load_state_dict"]),
        **dict.fromkeys(("get_parameter", "get_buffer"), _member),
        "register_module": Module.add_module,
        "register_backward_hook": Module.register_full_backward_hook,
        "compile": lambda module, *args, **named: None,
        "_get_name": lambda module: type(module).__name__,
        "_modules": _mirror(lambda module: module._members(Module), Module.add_module),
        "_parameters": _mirror(lambda module: module._members(Parameter), Module.register_parameter),
        "_buffers": _mirror(Module._own_buffers, Module.register_buffer),
        "_refuse_hidden": _refuse_hidden,
    }
    extend(Module, members)
    extend(modules.ModuleList, {"__add__": lambda first, second: modules.ModuleList([*first, *second])})
    extend(modules.Sequential, {"__add__": lambda first, second: modules.Sequential(*first, *second)})
