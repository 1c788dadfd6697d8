"""The group of all ranks, as programs see it."""

from __future__ import annotations

import functools
import operator
import os
from typing import Any

from minidl.backend import cuda, devices
from minidl.backend.core import dtypes, recording
from minidl.backend.cuda.discovery import count_gpus
from minidl.distributed import collectives
from minidl.distributed.lockstep import agree
from minidl.distributed.ranks import Ranks, launched
from minidl.tensors.tensor import Tensor, require_tensor


class Group:
    """Processes that work together. `init` gives that of the whole job; `Group()` is this process alone.

    All ranks must make the same calls in the same order. The collectives return new tensors, and can be compiled. Their
    gradients are those of the sum of what all ranks call `backward` on.

    Attributes:
        rank: This process's number, from 0.
        size: How many processes there are.
        local_rank: This process's number among those on its machine.
    """

    def __init__(self) -> None:
        self.rank, self.size, self.local_rank = 0, 1, 0
        self._ranks: Any = None

    def share(self, count: int) -> slice:
        """This rank's contiguous part of `count` rows or classes. The first ranks get one more than the rest."""
        counts = self._counts(count)
        return slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        """The "sum" or the "max" of the ranks' tensors, element by element. Bools and small integers sum to int64."""
        require_tensor("all_reduce", x)
        if op not in ("sum", "max"):
            raise ValueError(f'all_reduce has no op {op!r}. Use "sum" or "max"; for a mean, divide by group.size.')
        if self.size == 1:
            return _own_sum(x) if op == "sum" else x.clone()
        return collectives.summed(self._ranks, x) if op == "sum" else collectives.largest(self._ranks, x)

    def broadcast(self, x: Tensor, root: int = 0) -> Tensor:
        """The tensor of rank `root`. The others pass one of its shape and dtype."""
        require_tensor("broadcast", x)
        root = self._root("broadcast", root)
        return x.clone() if self.size == 1 else collectives.broadcast(self._ranks, x, root)

    def all_gather(self, x: Tensor) -> Tensor:
        """The ranks' tensors joined along axis 0, in rank order. Their lengths may differ, and may be 0."""
        _require_rows("all_gather", x)
        if self.size == 1:
            return x.clone()
        return collectives.gathered(self._ranks, x, self._agree(f"all_gather of rows {x.shape[1:]}", len(x)))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The rows `share(len(x))` of the sum of the ranks' tensors."""
        _require_rows("reduce_scatter", x)
        if self.size == 1:
            return _own_sum(x)
        self._agree(f"reduce_scatter of {x.shape}")
        return collectives.scattered(self._ranks, x, self._counts(len(x)))

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's Python value, in rank order: for metrics, and for deciding together. It travels as a pickle."""
        return self._exchange("gather_objects", value)

    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        """The Python value of rank `root`. It travels as a pickle."""
        root = self._root("broadcast_object", root)
        return self._exchange(f"broadcast_object from rank {root}", value if self.rank == root else None)[root]

    def barrier(self) -> None:
        """Return once every rank has called this. It does not wait for their devices."""
        self._exchange("barrier", None)

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def _exchange(self, doing: str, value: Any) -> list[Any]:
        recording.refuse(f"Talking to the other ranks' hosts ({doing})", "Do it outside, or send a tensor.")
        return [value] if self.size == 1 else self._ranks.exchange(doing, value)

    def _agree(self, doing: str, fact: Any = None) -> list[Any]:
        """Every rank's `fact`, such as a shape. It may be asked in a recording."""
        return [fact] if self.size == 1 else agree(self._ranks, doing, fact)

    def _counts(self, count: int) -> list[int]:
        if operator.index(count) < 0:
            raise ValueError(f"A group cannot share {count} rows. Give a count of 0 or more.")
        return [count // self.size + (rank < count % self.size) for rank in range(self.size)]

    def _root(self, name: str, root: int) -> int:
        if not 0 <= operator.index(root) < self.size:
            raise ValueError(f"{name} got root={root}, but the ranks are 0 to {self.size - 1}. Name one of them.")
        return operator.index(root)


def _own_sum(x: Tensor) -> Tensor:
    return x.clone() if dtypes.is_float(x.dtype) or x.dtype.itemsize >= 4 else x.astype(dtypes.int64)


def _require_rows(name: str, x: Tensor) -> None:
    require_tensor(name, x)
    if not x.ndim:
        raise ValueError(f"{name} works along axis 0, but got a 0-d tensor. Use reshape(1).")


def checked_group(owner: str, group: Any) -> Group:
    """`group`, or for None this process alone."""
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"{owner} needs a Group as group but got {group!r}. Pass md.distributed.init().")
    return group or Group()


@functools.cache
def init() -> Group:
    """The group of all ranks that `mpiexec` started; without it, a group of one. Later calls return the same group.

    Call it before anything else: it makes the GPU of this process's local rank the default device, unless the CPU was
    chosen or `MINIDL_DEVICE` numbers a GPU. From then on an uncaught error on any rank ends them all.
    """
    group = Group()
    if launched():
        ranks = group._ranks = Ranks()
        group.rank, group.size, group.local_rank = ranks.rank, ranks.size, ranks.local_rank
        _choose_gpu(group.local_rank)
    return group


def _choose_gpu(local_rank: int) -> None:
    # "cuda", once it is the default, has the name "cuda:0".
    variable, default = os.environ.get("MINIDL_DEVICE", ""), devices._default
    free = variable in ("", "cuda") and (default is None or default.name == "cuda:0")
    if free and cuda.driver_present() and (count := count_gpus()):
        devices.set_device(f"cuda:{local_rank % count}")


def world() -> Group:
    """What `init` returned; before that, this process alone."""
    return init() if init.cache_info().currsize else Group()
