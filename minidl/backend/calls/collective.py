"""Communication between processes, which each device implements itself."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from minidl.backend.core.call import Call


@dataclass(frozen=True, eq=False)
class Collective(Call):
    """(sent,) -> (received,): work that all `ranks` do together, each with its own flat, contiguous arrays.

    "sum" and "max" combine the ranks' elements, "broadcast" copies those of `root`, "gather" joins them in rank order,
    and "scatter" leaves each rank one equal piece of their sum. What is combined is int32, int64, float32 or float64.
    """

    kind: Literal["sum", "max", "broadcast", "gather", "scatter"]
    ranks: Any  # Has `rank`, `size`, and mpi4py's module `mpi` and a `communicator` of it.
    root: int = 0
    pure: ClassVar[bool] = False  # Every rank must run the same ones, in the same order.

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return f"collective {self.kind}"
