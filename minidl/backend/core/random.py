"""The random stream. A value depends on the seed, the draw's number and its logical index, and on nothing else."""

import math
import operator
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from minidl.backend.core import recording
from minidl.backend.core.array import from_host
from minidl.backend.core.compute import position
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType, float32, float64, int64, wide
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import cos, log, philox, sqrt
from minidl.backend.core.scalar import Scalar


class RandomState:
    """The seed, and how many draws were made since it was set. Save it with a checkpoint to resume exactly."""

    def __init__(self) -> None:
        self._seed, self._draws = secrets.randbits(63), 0
        self._lock = threading.Lock()

    def state_dict(self) -> dict[str, int]:
        """The seed and the number of draws."""
        return {"seed": self._seed, "draws": self._draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` returned."""
        recording.refuse("Seeding the random stream", "Seed it before the call.")
        if set(state) != {"seed", "draws"}:
            raise ValueError(f"A random state has the keys 'seed' and 'draws' but got {sorted(state)}.")
        self._seed, self._draws = operator.index(state["seed"]) % 2**63, operator.index(state["draws"])

    def _advance(self, draws: int) -> int:
        with self._lock:
            self._draws += draws
            return self._draws - draws


random_state = RandomState()


def seed(value: int) -> None:
    """Restart the random stream. The same seed gives the same values on every device."""
    random_state.load_state_dict({"seed": value, "draws": 0})


def draw(device: Device, shape: Shape) -> tuple[Any, ...]:
    """The four operands that give each element of `shape` fresh random bits. A formula passes them on as `stream`."""
    recorder = recording.current.recorder
    if recorder is None:
        return random_state._seed, random_state._advance(1), 0, position(shape)
    recorder.draws += 1
    key = recorder.late(device, "seed", lambda: random_state._seed)
    # In memory, so that layers which differ only in this number share their kernels.
    earlier = from_host(recorder.draws - 1, device, int64)
    return key, recorder.late(device, "draws", lambda: random_state._draws), earlier, position(shape)


def mark() -> tuple[int, int]:
    """Where the stream stands: its seed and its draws, which in a recording are counted from that one's start."""
    recorder = recording.current.recorder
    return random_state._seed, random_state._draws if recorder is None else recorder.draws


@contextmanager
def rewound(place: tuple[int, int]) -> Iterator[None]:
    """A block that draws what was drawn after `mark` gave `place`. The stream then goes on as if it had not run."""

    def move(place: tuple[int, int]) -> None:
        if recording.current.recorder is None:
            random_state._seed, random_state._draws = place
        else:
            recording.current.recorder.draws = place[1]

    later = mark()
    move(place)
    try:
        yield
    finally:
        move(later)


def random_bits(stream: tuple[Scalar, ...]) -> Scalar:
    """A random int64."""
    key, base, offset, place = stream
    return philox(key, base + offset, place.astype("int64"))


def uniform(stream: tuple[Scalar, ...], dtype: DType = float32) -> Scalar:
    """A random multiple of `dtype`'s precision in [0, 1), so that no rounding gives 1."""
    digits = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}[dtype.name]
    whole = random_bits(stream) & (2**digits - 1)
    return (whole if dtype == float64 else whole.astype("int32")).astype(wide(dtype)) * 2.0**-digits


def normal(stream: tuple[Scalar, ...], dtype: DType = float32) -> Scalar:
    """A standard normal value, by the Box-Muller transform."""
    bits = random_bits(stream)
    radius = ((bits & (2**32 - 1)) + 1).astype(wide(dtype)) * 2.0**-32
    angle = (bits & -(2**32)).astype(wide(dtype)) * (math.pi * 2.0**-63)
    return sqrt(-2 * log(radius)) * cos(angle)
