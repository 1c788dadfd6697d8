"""A copy that the compiler cannot see through."""

from dataclasses import dataclass

from minidl.backend.core.call import Call
from minidl.backend.core.compute import compute, identity


@dataclass(frozen=True, eq=False)
class Barrier(Call):
    """(x,) -> (copy,). Work on the copy is neither shared with earlier work on `x` nor done earlier."""

    pure = False

    def lower(self) -> None:
        """One plain copy."""
        compute(identity, *self.inputs, out=self.outputs)
