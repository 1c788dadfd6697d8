"""What a provider offers the device: candidates, each of which builds an operation that runs one kind of call."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from minidl.backend.core.call import Call

# For each kind of call, the modules of this package that define `candidates(context, call, tune)`, best guess first.
# They are imported on first use, and may depend on no more than the call's `signature`. They run in any thread, with
# the context current, and take its lock around a library's handle.
PROVIDERS = {
    "Argsort": ("sorting",),
    "Attention": ("attention",),
    "AttentionGradient": ("attention",),
    "Collective": ("collectives",),
    "Convolution": ("convolution",),
    "Fused": ("matmul", "products"),
    "Matmul": ("matmul",),
    "RawKernel": ("raw_kernel",),
    "Recurrence": ("recurrence",),
    "Scan": ("sorting",),
}

VECTOR_BYTES = 16  # No kernel needs more alignment than this.


class Operation(NamedTuple):
    """Work made ready for any addresses.

    `run(addresses, scratch, stream)` queues it on a PyCUDA stream, which may be capturing a graph. It gets the
    addresses of the operands, and that of `scratch` bytes to use as it likes. The context's lock is held.
    """

    scratch: int
    run: Callable[[Sequence[int], int, Any], None]


class Candidate(NamedTuple):
    """One way to do some work. `build` gives None if it cannot be used, and `name` is the same in every process.

    Unless it is `trusted`, it is used only once its result has matched that of one that is.
    """

    name: str
    build: Callable[[], Operation | None]
    trusted: bool = True


Offer: TypeAlias = Callable[[], Iterator[Candidate]]


def offers(context: Any, call: Call, tune: bool) -> list[Offer]:
    """For each provider, a function that lists its candidates for `call`."""
    modules = [importlib.import_module(f"{__package__}.{name}") for name in PROVIDERS.get(type(call).__name__, ())]
    return [partial(module.candidates, context, call, tune) for module in modules]


def signature(call: Call) -> tuple[Any, ...]:
    """All of a call but where its operands are. An unplanned buffer counts as aligned, as it will be."""
    layouts = [(view.dtype, view.shape, view.element_strides, view.address % VECTOR_BYTES) for view in call.operands]
    return call.settings, len(call.inputs), *layouts
