"""Gradient checkpointing: computing a function again in place of keeping what its gradient reads."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from minidl.autograd import tape
from minidl.autograd.modes import modes, setting
from minidl.backend.calls.barrier import Barrier
from minidl.backend.core import layout, random
from minidl.backend.core.array import Array
from minidl.backend.core.device import launch
from minidl.tensors import gradients
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.tensor import Tensor, edge_of, edges_of


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, which keeps none of its inner tensors: `backward` calls it a second time for them.

    The second call draws the same random values and has the same precision, and it leaves running statistics alone.
    Gradients reach all that the function uses, and not just its arguments.
    """
    if not modes.taping:
        return function(*args, **kwargs)
    start, stream = tape.now(), random.mark()
    again = setting(taping=True, recomputing=True, autocast=modes.autocast, layer=modes.layer)
    result = function(*args, **kwargs)
    outputs = _made_since(start, result)
    sources, shapes = tape.sources(edges_of(outputs), start), [one.shape for one in outputs]

    def rule(taped: Taped, grads: list[Any], given: list[Tensor]) -> Gradients:
        restart, twice = tape.now(), modes.taping
        with again, random.rewound(stream):
            copies = {id(one): _fresh(one) for one in given}
            named = {name: copies.get(id(one), one) for name, one in kwargs.items()}
            # An argument that is simply returned was made before the call, and so is no output.
            outputs = _made_since(tape.now(), function(*(copies.get(id(one), one) for one in args), **named))
        if [one.shape for one in outputs] != shapes or {*tape.sources(edges_of(outputs), restart)} != {*sources}:
            raise RuntimeError(
                "A checkpointed function used other tensors, or gave other shapes, when backward called it again. "
                "Give it what changes as arguments, and change no layer before backward."
            )
        found = gradients.backward_since(restart, outputs, grads, twice)
        return [found.get(edge) for edge in sources]

    given = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
    taped = Taped("checkpoint", rule, [given], list(sources), True)
    taped.kept = tuple(one for entry in tape.entries_behind(edges_of(outputs), start) for one in entry.kept)
    for output, linked in zip(outputs, taped.link(tuple(one.data for one in outputs), [0], [])):
        output._edge, output._base = linked._edge, None
    for source, number in sources:
        if number is None:
            taped.watch(source.data)
    return result


def _made_since(time: int, result: Any) -> list[Tensor]:
    """The tensors in `result`, each once, whose entries on the tape are later than `time`."""
    tracked = ((one, edge) for one in _tensors_in(result) if (edge := edge_of(one)))
    return list({id(one): one for one, (entry, number) in tracked if number is not None and entry.time > time}.values())


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


@Operation
def _fresh(x: Tensor) -> Array:
    """A copy behind a barrier, without which the compiler would keep the first call's results for the second."""
    device = x.data.buffer.device
    copy = device.empty(x.shape, x.dtype, layout.dense_strides(x.shape, x.element_strides))
    if copy.size:
        launch(device, Barrier((x.data,), (copy,)))
    return copy


_fresh.gradient()(lambda taped, grad, x: [grad])
