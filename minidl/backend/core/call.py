"""Work that is not generated from a formula: a call, which declares what it reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import View


@dataclass(frozen=True, eq=False)
class Call:
    """Reads `inputs` and overwrites every element of `outputs`; a view that is updated in place is in both.

    No output is empty. A subclass adds hashable settings and a `lower` method. A device may have faster candidates.
    """

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    pure: ClassVar[bool] = True  # Whether it may be dropped, shared or reordered as its views allow.
    column_axis: ClassVar[int | None] = None  # Where the first output is a matrix that can take an epilogue.

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return type(self).__name__.lower()

    @property
    def settings(self) -> tuple[Any, ...]:
        """The type of call and its fields other than views."""
        return (type(self), *[*vars(self).values()][2:])

    @property
    def operands(self) -> Sequence[View]:
        """The inputs followed by the outputs."""
        return (*self.inputs, *self.outputs)

    @property
    def device(self) -> Any:
        """The device that holds the operands."""
        return self.operands[0].buffer.device

    def lower(self) -> None:
        """Launch kernels and simpler calls that give the same result, on any device."""
        raise NotImplementedError(f"{self.device} cannot run {self.name}. Move its operands to another device.")


Work: TypeAlias = Launch | Call
