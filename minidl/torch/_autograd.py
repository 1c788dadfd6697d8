"""`torch.autograd`, and the switches for gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import minidl as md
from minidl.autograd.modes import modes, setting
from minidl.autograd.tape import entries_behind
from minidl.tensors import Tensor
from minidl.tensors.tensor import edge_of
from minidl.torch._spelling import adapted, publish


def _switch(taping: bool) -> Callable[..., Any]:
    def switch(function: Any = True, *, mode: bool = True) -> Any:
        """A block or a decorator, with or without parentheses."""
        block = setting(taping=taping) if function and mode else setting()
        return block(function) if callable(function) else block

    return switch


class set_grad_enabled(setting):
    """Turns gradients on or off at once. As a `with` block, it sets them back at the end."""

    def __init__(self, mode: bool) -> None:
        super().__init__(taping=bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        pass

    def __call__(self, function: Any) -> Any:
        self.__exit__()
        return super().__call__(function)


class set_detect_anomaly(set_grad_enabled):
    """Turns `md.detect_anomaly` on or off at once. As a `with` block, it sets it back at the end."""

    def __init__(self, mode: bool) -> None:
        setting.__init__(self, hooks=())
        self._values = md.detect_anomaly()._values if mode else self._values
        setting.__enter__(self)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Sequence) or hasattr(values, "__next__") else [values]


def _joined(outputs: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
    """One output and its weights, with the gradient of several."""
    outputs = _listed(outputs)
    pairs = list(zip(outputs, [None] * len(outputs) if weights is None else _listed(weights), strict=True))
    if len(pairs) == 1:
        return pairs[0]
    terms = [output.reshape(()) if weight is None else (output * weight.detach()).sum() for output, weight in pairs]
    return functools.reduce(Tensor.__add__, terms), None


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """A tuple of the gradients of `outputs` for `inputs`."""
    (output, weights), inputs = _joined(outputs, grad_outputs), _listed(inputs)
    reached = {edge_of(output), *(edge for entry in entries_behind([edge_of(output)]) for edge in entry.inputs)}
    used = [materialize_grads or edge_of(one) in reached for one in inputs]
    found = md.grad(output, inputs, create_graph, grad_output=weights, retain_graph=retain_graph)
    if not (all(used) or allow_unused):
        raise RuntimeError(f"The outputs do not depend on input {used.index(False)}. Pass allow_unused=True for None.")
    return tuple(one if wanted else None for one, wanted in zip(found, used))


def backward(tensors: Any, grad_tensors: Any = None, retain_graph: bool | None = None) -> None:
    """`backward` of one tensor or of several."""
    output, weights = _joined(tensors, grad_tensors)
    output.backward(weights, bool(retain_graph))


class _VariableType(type):
    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:
        return data.detach().requires_grad_(requires_grad)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor)


MODES: dict[str, Any] = {"no_grad": _switch(False), "inference_mode": _switch(False), "enable_grad": _switch(True)}
MODES |= {"set_grad_enabled": set_grad_enabled, "is_grad_enabled": lambda: modes.taping}

publish(
    "minidl.torch.autograd",
    **MODES,
    Function=md.Function,
    Variable=_VariableType("Variable", (), {}),
    grad=adapted(grad),
    backward=adapted(backward),
    detect_anomaly=md.detect_anomaly,
    set_detect_anomaly=set_detect_anomaly,
)
publish("minidl.torch.autograd.function", Function=md.Function, once_differentiable=lambda backward: backward)
