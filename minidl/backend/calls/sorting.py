"""Sorts and running sums, which each device implements itself."""

from dataclasses import dataclass

from minidl.backend.core.call import Call


@dataclass(frozen=True, eq=False)
class Argsort(Call):
    """(keys,) -> (order,): the stable ascending order of each row of C-contiguous (rows, n) int64 keys, as int64.

    If only the first few places of each row are `wanted`, a device may leave the others unwritten.
    """

    wanted: int | None = None


@dataclass(frozen=True, eq=False)
class Scan(Call):
    """(values[, segments]) -> (sums,): running sums along axis 1 of C-contiguous (a, n, b) values.

    Values and sums are both float32, float64 or int64. With `segments`, contiguous (a, n) int64 with sorted rows,
    the sum starts again wherever the segment changes.
    """
