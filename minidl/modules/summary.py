"""The table that `Module.summary` returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from minidl.autograd.modes import no_grad
from minidl.backend.core import dtypes
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.random import random_state
from minidl.tensors import Tensor, creation

if TYPE_CHECKING:
    from minidl.modules.module import Module


def summarize(model: Module, inputs: Sequence[Any], dtype: DTypeLike | None) -> str:
    """A row for each module of `model`, and the totals."""
    parameters = list(model.parameters())
    device = parameters[0].device if parameters else None
    if dtype is None:
        dtype = next((one.dtype for one in parameters if dtypes.is_float(one.dtype)), dtypes.float32)
    shapes = _output_shapes(model, [x if isinstance(x, Tensor) else creation.zeros(x, dtype, device) for x in inputs])
    rows = [("Layer", "Output shape", "Parameters")]
    for name, module in model.named_modules():
        label = "  " * (name.count(".") + 1) + f"{name.rpartition('.')[2]}: " if name else ""
        count = sum(one.size for one in module.parameters())
        rows.append((label + type(module).__name__, shapes.get(id(module), "-"), f"{count:,}"))
    first, second, third = (max(map(len, column)) for column in zip(*rows))
    lines = [f"{layer:<{first}}  {shape:<{second}}  {count:>{third}}" for layer, shape, count in rows]
    total, trainable = sum(one.size for one in parameters), sum(one.size for one in parameters if one.requires_grad)
    megabytes = sum(one.data.nbytes for one in parameters) / 1e6
    rule = "-" * len(lines[0])
    return "\n".join(
        [lines[0], rule, *lines[1:], rule, f"{total:,} parameters, {trainable:,} trainable, {megabytes:,.2f} MB"]
    )


def _output_shapes(model: Module, inputs: Sequence[Tensor]) -> dict[int, str]:
    """What each module, by id, first returns in eval mode. The pass sees copies of the buffers."""
    shapes: dict[int, str] = {}

    def noted(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        shapes.setdefault(id(module), _describe(result))
        return result

    before, stream = [(module, dict(module.__dict__)) for module in model.modules()], random_state.state_dict()
    try:
        with no_grad():
            for module, _ in before:
                copies = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
                module.__dict__.update(copies, training=False, forward=partial(noted, module, module.forward))
            model(*inputs)
    finally:
        for module, attributes in before:
            module.__dict__.clear()
            module.__dict__.update(attributes)
        random_state.load_state_dict(stream)
    return shapes


def _describe(result: Any) -> str:
    if isinstance(result, dict):
        return ", ".join(f"{key}: {_describe(value)}" for key, value in result.items())
    if isinstance(result, tuple | list):
        return ", ".join(map(_describe, result))
    return str(result.shape) if isinstance(result, Tensor) else type(result).__name__
