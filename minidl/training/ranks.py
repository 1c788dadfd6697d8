"""What data-parallel training asks of a process group. For a process alone, each answer takes no work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.device import Device
from minidl.backend.core.random import random_state
from minidl.data.parts import Parts, common_length
from minidl.distributed.group import Group, checked_group
from minidl.distributed.replicas import replicate
from minidl.distributed.shards import shard_of
from minidl.modules.module import Module
from minidl.tensors.tensor import Tensor
from minidl.training.objective import sharing_ranks


class Ranks:
    """Every rank sees the same batches, and takes its own rows of each."""

    def __init__(self, group: Group | None) -> None:
        self.group = checked_group("Trainer", group)
        self.rank, self.size = self.group.rank, self.group.size

    def share(self, rows: int) -> range:
        """This rank's places in a batch. Of a small one some ranks get none, since batch norm cannot take one row."""
        busy = max(min(self.size, rows // 2), 1)
        each, extra = divmod(rows, busy)
        return range(*(min(rank * each + min(rank, extra), rows) for rank in (self.rank, self.rank + 1)))

    def own_rows(self, batch: Parts) -> Parts:
        """This rank's share of a batch."""
        if self.size == 1:
            return batch
        places = self.share(common_length(batch))
        return {name: part[places.start : places.stop] for name, part in batch.items()}

    def any(self, flag: bool) -> bool:
        """Whether any rank says so."""
        return flag if self.size == 1 else any(self.group.gather_objects(flag))

    def total(self, weight: Array | float, device: Device) -> Array:
        """The sum of the ranks' numbers, inside a step."""
        own = device.empty((), dtypes.float64)
        own[...] = weight
        return self.group.all_reduce(Tensor(own)).data

    def stacked(self, values: np.ndarray) -> np.ndarray:
        """The ranks' host arrays along a new first axis."""
        return np.stack(self.group.gather_objects(values))

    def joined(self, rows: Any) -> Any:
        """The whole batch's rows, from each rank's share."""
        return self.group.all_gather(rows) if self.size > 1 and isinstance(rows, Tensor) else rows

    def require_equal(self, what: str, value: Any) -> None:
        """Raise on all ranks unless they have the same value."""
        values = self.group.gather_objects(value)
        if (rank := next((rank for rank, one in enumerate(values) if one != values[0]), None)) is not None:
            raise ValueError(
                f"Every rank must pass the same {what}, but rank 0 has {values[0]} and rank {rank} has {values[rank]}. "
                "Give each the whole data set: Trainer shares out every batch."
            )

    def check_sharing(self, cost: Any) -> None:
        """Raise if a cost that shares out its classes does not suit these ranks, which share out the rows."""
        sharing, kind = sharing_ranks(cost), getattr(cost, "target_kind", None)
        if kind == "identities" and sharing not in (1, self.size):
            raise ValueError("PartialFC is shared by several ranks, but the Trainer is not. Give both the same group.")
        if kind == "classes" and sharing > 1 and self.size > 1:
            raise ValueError(
                "MarginCrossEntropy(group=...) needs all rows on every rank, but Trainer(group=...) shares them out. "
                "Use costs.PartialFC to share both the rows and the classes."
            )

    def start(self, modules: Iterable[Module]) -> None:
        """Take rank 0's weights and seed, and a part of its random stream that is this rank's alone."""
        if self.size > 1:
            random_state.load_state_dict(self.group.broadcast_object(random_state.state_dict()))
            for module in modules:
                replicate(module, self.group)

    def share_buffers(self, modules: Iterable[Module]) -> None:
        """Take rank 0's running statistics, which are those that are saved, so that all evaluate one model."""
        if self.size > 1:
            for buffer in (one for module in modules for one in module.buffers() if shard_of(one) is None):
                buffer.detach().copy_(self.group.broadcast(buffer.detach()))
