"""`Module`: a function with parameters, and a tree of others like it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from minidl.autograd.hooks import Handle
from minidl.autograd.modes import modes, setting
from minidl.backend import devices
from minidl.backend.core import dtypes, recording
from minidl.backend.core.dtypes import DTypeLike
from minidl.modules import loading, summary
from minidl.modules.hooks import Hook, call_with_hooks
from minidl.tensors import Parameter, Tensor
from minidl.tensors.gradients import clear_grads

_COLLECTIONS = (list, tuple, set, frozenset, dict)


class Module(recording.Watched):
    """The base class of layers and models. Assign parameters and other modules as attributes, and define `forward`.

    >>> class Residual(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.inner = nn.Linear(4, 4)
    ...
    ...     def forward(self, x):
    ...         return x + self.inner(x)
    >>> list(Residual().state_dict())
    ['inner.weight', 'inner.bias']

    Attributes:
        training: Whether it is in training mode. `train` and `eval` set it.
    """

    training: bool = True
    _call_hooks: tuple[Hook, ...] = ()
    _buffer_names: tuple[str, ...] = ()
    _unsaved_names: frozenset[str] = frozenset()
    _running_names: tuple[str, ...] = ()  # Buffers that move in steps too small, or too far, for 16 bits.
    _mode_after_freeze: bool | None = None  # None unless it is frozen.

    def __init__(self) -> None:
        self.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} cannot be called, since it defines no forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hooks = self._call_hooks
        if not modes.hooks:
            return call_with_hooks(self, hooks, args, kwargs) if hooks else self.forward(*args, **kwargs)
        path, outer = modes.layer
        if outer is not None:
            own = next((prefix[:-1] for prefix, one in outer._walk() if one is self), type(self).__name__)
            path = f"{path}.{own}".strip(".")
        with setting(layer=(path, self)):
            return call_with_hooks(self, hooks, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, _COLLECTIONS):
            self._refuse_hidden(name, value)
        if value is not None:
            if name in self._buffer_names and not isinstance(value, Tensor):
                raise TypeError(f"{self._path(name)} is a buffer but got {dtypes.kind_of(value)}. Use md.tensor.")
            if isinstance(self.__dict__.get(name), Parameter) and not isinstance(value, Parameter):
                raise TypeError(
                    f"{self._path(name)} is a parameter, and a {type(value).__name__} in its place would not train. "
                    "Assign nn.Parameter(value), or write into it with copy_() under md.no_grad()."
                )
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. It is saved if it is `persistent`."""
        self._check_member(name, tensor, Tensor)
        if name not in self._buffer_names:
            self._buffer_names = (*self._buffer_names, name)
        self._unsaved_names = self._unsaved_names - {name} if persistent else self._unsaved_names | {name}
        setattr(self, name, tensor.detach() if isinstance(tensor, Parameter) else tensor)

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        """Add a parameter, as assigning it to an attribute does."""
        self._check_member(name, parameter, Parameter)
        setattr(self, name, parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child, as assigning it to an attribute does."""
        self._check_member(name, module, Module)
        setattr(self, name, module)

    def register_forward_pre_hook(self, hook: Any, *, prepend: bool = False, with_kwargs: bool = False) -> Handle:
        """Call `hook(module, args)` before each call, until the result's `remove()`. It may return new arguments."""
        return Handle(self, "_call_hooks", Hook("before", hook, with_kwargs), prepend)

    def register_forward_hook(self, hook: Any, *, prepend: bool = False, with_kwargs: bool = False) -> Handle:
        """Call `hook(module, args, output)` after each call, until the result's `remove()`. It may return an output."""
        return Handle(self, "_call_hooks", Hook("after", hook, with_kwargs), prepend)

    def register_full_backward_hook(self, hook: Any, prepend: bool = False) -> Handle:
        """Call `hook(module, input_grads, output_grads)` on the way back. It may return new input gradients."""
        return Handle(self, "_call_hooks", Hook("gradients", hook), prepend)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly inside this one, each once, with their attribute names."""
        return _each_once(self._members(Module))

    def children(self) -> Iterator[Module]:
        """The modules directly inside this one, each once."""
        return (child for _, child in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, called "", and all inside it, each once, with dotted names."""
        return _each_once((prefix[:-1], module) for prefix, module in self._walk())

    def modules(self) -> Iterator[Module]:
        """This module and all inside it, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Every parameter, frozen or not, with its dotted name. A shared one comes once."""
        found = []
        for prefix, module in self._walk() if recurse else [("", self)]:
            # A list may have been filled after it was assigned.
            for name, collection in module._members(_COLLECTIONS):
                module._refuse_hidden(name, collection, self)
            found += [(prefix + name, parameter) for name, parameter in module._members(Parameter)]
        return _each_once(found)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Every parameter, frozen or not. A shared one comes once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Every buffer with its dotted name. A shared one comes once."""
        owners = self._walk() if recurse else [("", self)]
        return _each_once((prefix + name, buffer) for prefix, owner in owners for name, buffer in owner._own_buffers())

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Every buffer. A shared one comes once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, name: str) -> Module:
        """The module with this dotted name."""
        found = {prefix[:-1]: module for prefix, module in self._walk()}
        if name not in found:
            raise AttributeError(f"{type(self).__name__} has no module {name!r}. See named_modules() for the names.")
        return found[name]

    def apply(self, function: Callable[[Module], Any]) -> Self:
        """Call `function` on every module inside this one, children first, and then on this one."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and persistent buffers, under PyTorch's keys and in its order. A shared one has all its names.

        The tensors are detached but live: they show later training. Keep a snapshot with `copy.deepcopy`.
        """
        return {
            prefix + name: tensor.detach()
            for prefix, module in self._walk()
            for name, tensor in (*module._members(Parameter), *module._own_buffers())
            if name not in module._unsaved_names
        }

    def load_state_dict(self, mapping: Mapping[str, Any], strict: bool = True) -> loading.Unmatched:
        """Copy tensors, NumPy arrays or PyTorch tensors into this module's, converting dtype and device.

        If any has the wrong shape, or with `strict` if any is missing or extra, nothing changes and a `ValueError`
        lists them all. Returns the lists `missing_keys` and `unexpected_keys`.
        """
        mapping = self._adapted(mapping) if isinstance(mapping, Mapping) else mapping
        return loading.load_into(type(self).__name__, self.state_dict(), mapping, strict)

    def _adapted(self, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
        """Saved weights under this module's own names."""
        return mapping

    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it, except frozen ones, in training mode; or with False, in eval mode."""
        if not isinstance(mode, bool):
            raise TypeError(
                f"train() sets the mode, True or False, but got {type(mode).__name__}. To fit, see Trainer."
            )
        if self._mode_after_freeze is None:
            self.training = mode
        else:
            self._mode_after_freeze = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Turn dropout off, and have batch norms use their running statistics."""
        return self.train(False)

    def freeze(self) -> Self:
        """Stop all learning inside this module: no gradients, and eval mode whatever `train` says, until `unfreeze`."""
        for module in self.modules():
            if module._mode_after_freeze is None:
                module._mode_after_freeze, module.training = module.training, False
        self.zero_grad()
        return self.requires_grad_(False)

    def unfreeze(self) -> Self:
        """Give every parameter gradients again, and go back to the mode that was last asked for."""
        for module in self.modules():
            if module._mode_after_freeze is not None:
                module.training, module._mode_after_freeze = module._mode_after_freeze, None
        return self.requires_grad_(True)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on every floating parameter. Unlike `freeze`, this leaves the mode alone."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad and dtypes.is_float(parameter.dtype)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient; or with `set_to_none=False`, fill those that exist with zeros."""
        clear_grads(self.parameters(), set_to_none)

    def to(self, device: str) -> Self:
        """Move parameters, gradients and buffers to `device`. They stay the same objects."""
        name = devices.resolve(device).name
        return self._convert(lambda tensor: tensor.to(name))

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert floating parameters, gradients and buffers to `dtype`. They stay the same objects.

        Running statistics stay in 32 bits or more.
        """
        chosen = dtypes.as_dtype(dtype)
        if not dtypes.is_float(chosen):
            raise TypeError(f"A module's weights are floating, so they cannot become {chosen}. Use a float dtype.")
        running = [getattr(module, name) for module in self.modules() for name in module._running_names]
        wide = {one.data.buffer: dtypes.wide(chosen) for one in running if one is not None}
        return self._convert(
            lambda one: one.astype(wide.get(one.data.buffer, chosen)) if dtypes.is_float(one.dtype) else one
        )

    def summary(self, input_shape: Sequence[int] | Tensor, *more: Any, dtype: DTypeLike | None = None) -> str:
        """A table of every layer's output shape and parameter count, from one pass that changes no state.

        Give a shape, with its batch axis, or an example tensor for each input. A shape stands for zeros of `dtype`:
        by default the parameters', so ask for "int64" where the input holds indices.
        """
        return summary.summarize(self, (input_shape, *more), dtype)

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, a layer's constructor arguments that it keeps as attributes."""
        shown, attributes, named = [], self.__dict__, False
        for name, argument in list(inspect.signature(type(self).__init__).parameters.items())[1:]:
            value = attributes.get(name, argument.default)
            if isinstance(argument.default, bool) and (value is None or isinstance(value, Tensor)):
                value = value is not None
            if value is argument.empty or isinstance(value, Tensor | Module) or repr(value) == repr(argument.default):
                named = True
            elif named or argument.default is not argument.empty:
                shown.append(f"{name}={value!r}")
            else:
                shown.append(repr(value))
        return ", ".join(shown)

    def __repr__(self) -> str:
        settings, children = self.extra_repr(), self._members(Module)
        if not children:
            return f"{type(self).__name__}({settings})"
        lines = [settings] * bool(settings) + [f"({name}): {child!r}" for name, child in children]
        return "\n".join([f"{type(self).__name__}(", *lines]).replace("\n", "\n  ") + "\n)"

    def _members(self, kind: Any) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.__dict__.items() if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        found = [(name, self.__dict__.get(name)) for name in self._buffer_names]
        return [(name, value) for name, value in found if value is not None and not isinstance(value, Parameter)]

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Every module under every name that it has, with the prefix of its members' keys."""
        yield prefix, self
        for name, child in self._members(Module):
            yield from child._walk(f"{prefix}{name}.")

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> Self:
        for tensor in (*self.parameters(), *self.buffers()):
            converted = convert(tensor.detach()).data
            if converted is not tensor.data:
                gradient = None if tensor.grad is None else convert(tensor.grad)
                tensor.data = converted
                tensor.grad = gradient
        return self

    def _path(self, name: str) -> str:
        return f"{type(self).__name__}.{name}"

    def _check_member(self, name: str, value: Any, kind: type) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"{type(self).__name__} needs a name that is a string with no dot but got {name!r}.")
        if hasattr(type(self), name):
            raise ValueError(f"{self._path(name)} is already a method or setting of the class. Choose another name.")
        if value is not None and not isinstance(value, kind):
            found = f"the class {value.__name__}; call it" if isinstance(value, type) else type(value).__name__
            raise TypeError(f"{self._path(name)} must be a {kind.__name__} but got {found}.")

    def _refuse_hidden(self, name: str, collection: Any, root: Module | None = None) -> None:
        """Raise if a plain collection holds a module or parameter that no attribute under `root` leads to."""
        held = list(_trainables_in(collection))
        if not held:
            return
        owners = [module for _, module in (self if root is None else root)._walk()]
        known = {*map(id, owners), *(id(one) for owner in owners for _, one in owner._members(Parameter))}
        for one in held:
            if id(one) not in known:
                raise TypeError(
                    f"{self._path(name)} is a plain {type(collection).__name__} that holds a {type(one).__name__}, "
                    "which would be neither trained nor saved. Use nn.ModuleList or nn.ModuleDict for modules, and "
                    "nn.ParameterList for parameters."
                )


def _trainables_in(collection: Any, depth: int = 4) -> Iterator[Module | Parameter]:
    for value in collection.values() if isinstance(collection, dict) else collection:
        if isinstance(value, Module | Parameter):
            yield value
        elif depth and isinstance(value, _COLLECTIONS):
            yield from _trainables_in(value, depth - 1)


def _each_once(pairs: Any) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in pairs:
        first.setdefault(id(value), (name, value))
    return iter(first.values())
