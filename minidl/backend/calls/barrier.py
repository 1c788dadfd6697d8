"""A call that does nothing, for the compiler to stop at."""

from dataclasses import dataclass

from minidl.backend.core.call import Call


@dataclass(frozen=True, eq=False)
class Barrier(Call):
    """(x,) -> (x,): claims to change `x`, so that work on it is neither shared with earlier work nor done earlier."""

    pure = False

    def lower(self) -> None:
        """Launch nothing."""
