"""A recorded step as the passes see it: launches and calls in order, and who reads and writes each buffer."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch, Store
from minidl.backend.core.view import Buffer, View
from minidl.compiler.rewriting import rebuilt

Moves: TypeAlias = Mapping[Buffer, tuple[Buffer, int]]  # The buffer that takes another's place, and at which byte.


@dataclass
class Trace:
    """`indirect` buffers are named anew by each replay. `kept` ones are planned, but outlive the step."""

    items: list[Work]
    indirect: set[Buffer] = field(default_factory=set)
    kept: set[Buffer] = field(default_factory=set)
    _batches: int = 0

    def new_batch(self) -> int:
        """A number that no launch has as its `batch` yet."""
        self._batches -= 1
        return self._batches

    def is_planned(self, buffer: Buffer) -> bool:
        """Whether `buffer` will lie in the step's arena."""
        return buffer.memory is None and buffer not in self.indirect

    def is_temporary(self, buffer: Buffer) -> bool:
        """Whether nothing outside the step can see `buffer`."""
        return self.is_planned(buffer) and buffer not in self.kept


def reads(item: Work) -> list[Buffer]:
    """The buffers that an item reads, each once."""
    return list({view.buffer: None for view in item.inputs})


def writes(item: Work) -> list[Buffer]:
    """The buffers that an item writes, each once."""
    return list({view.buffer: None for view in item.outputs})


def overwrites(item: Work) -> list[Buffer]:
    """The buffers whose every byte an item replaces, whatever they held."""
    if isinstance(item, Launch):
        return [item.arguments[store.slot].buffer for store in item.kernel.stores if _fills(item, store)]
    return [view.buffer for view in item.outputs if view.covers_buffer() and view.buffer not in reads(item)]


def _fills(work: Launch, store: Store) -> bool:
    slot = work.kernel.slots[store.slot]
    own = tuple(size if stride else 1 for size, stride in zip(work.kernel.shape, slot.strides, strict=True))
    view = work.arguments[store.slot].restride(own, slot.strides)
    return not store.condition and not store.indices and view.covers_buffer()


def relocated(item: Work, read: Moves, written: Moves) -> Work:
    """The same work with buffers replaced in what it reads and in what it writes."""
    if not any(view.buffer in read for view in item.inputs) and not any(
        view.buffer in written for view in item.outputs
    ):
        return item

    def move(operand: Any, moves: Moves) -> Any:
        if not isinstance(operand, View) or operand.buffer not in moves:
            return operand
        buffer, start = moves[operand.buffer]
        return operand.moved(buffer, operand.offset + start // operand.dtype.itemsize)

    if isinstance(item, Launch):  # A slot that is loaded and stored may become two.
        loaded, stored = (replace(item, arguments=[move(one, to) for one in item.arguments]) for to in (read, written))
        stores = [store._replace(slot=store.slot + len(item.arguments)) for store in item.kernel.stores]
        return rebuilt(loaded, stores, loaded.accesses + stored.accesses)
    inputs, outputs = (move(view, read) for view in item.inputs), (move(view, written) for view in item.outputs)
    return replace(item, inputs=tuple(inputs), outputs=tuple(outputs))


def sole_store(item: Work) -> Store | None:
    """The one store of a launch that does nothing but fill one buffer; else None."""
    alone = isinstance(item, Launch) and len(item.kernel.stores) == 1 and overwrites(item)
    return item.kernel.stores[0] if alone and isinstance(item, Launch) else None


class Uses:
    """The places in a list of items at which each buffer is read and written."""

    def __init__(self, items: Iterable[Work]) -> None:
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for place, item in enumerate(items):
            for buffer in reads(item):
                self.readers[buffer].append(place)
            for buffer in writes(item):
                self.writers[buffer].append(place)

    def version(self, buffer: Buffer, place: int) -> int:
        """How many writes to `buffer` come before `place`."""
        return bisect.bisect_left(self.writers[buffer], place)

    def unchanged(self, buffers: Iterable[Buffer], start: int, stop: int) -> bool:
        """Whether the items from `start` up to but not including `stop` leave `buffers` alone."""
        return all(self.version(buffer, start) == self.version(buffer, stop) for buffer in buffers)
