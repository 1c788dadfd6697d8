"""A launch of a user's own CUDA kernel."""

from dataclasses import dataclass, field

from minidl.backend.core.call import Call
from minidl.backend.core.layout import Shape


@dataclass(frozen=True, eq=False)
class RawKernel(Call):
    """A user's kernel. Each argument is a scalar's bytes, or an array's place among the inputs and then the outputs."""

    entry: str
    cubin: bytes = field(repr=False)
    symbol: str
    arguments: tuple[bytes | int, ...]
    grid: Shape
    block: Shape
    shared: int
    pure = False

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return self.entry
