"""Sequences of several lengths, padded or packed."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from minidl.autograd.observing import composite
from minidl.backend.core import recording
from minidl.backend.core.operators import where
from minidl.backend.core.view import Buffer
from minidl.functional.padding import pad
from minidl.tensors import Tensor, creation
from minidl.tensors.joining import stack
from minidl.tensors.scattering import refuse_where


class PackedSequence(NamedTuple):
    """Sequences without their padding: the first step of each, longest first, then the second steps, and so on."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, device: str) -> "PackedSequence":
        """The same on `device`. `batch_sizes` stays on the CPU."""
        data, *indices = (None if part is None else part.to(device) for part in (self.data, *self[2:]))
        return PackedSequence._make([data, self.batch_sizes, *indices])


class Unpacked:
    """Stands for a `PackedSequence` whose lengths, and so its shape, only the device knows: it stays padded."""

    def __init__(self, padded: Tensor, lengths: Tensor) -> None:
        self.padded, self.lengths = padded, lengths

    def __getitem__(self, part: Any = None) -> Any:
        raise RuntimeError(
            "Inside md.compile, a sequence packed by a tensor of lengths can only go to a recurrent layer or to "
            "pad_packed_sequence, since its shape depends on them. Give the lengths as a list, or mask the padding."
        )

    data = batch_sizes = sorted_indices = unsorted_indices = property(__getitem__)


_recorded: WeakKeyDictionary[Buffer, np.ndarray] = WeakKeyDictionary()  # The values of what `_numbers` made.


def _numbers(values: np.ndarray, beside: Tensor, on_host: bool = False) -> Tensor:
    """A tensor of lengths or indices. A recording has only one device, and cannot read the values back from it."""
    if recording.current.recorder is None:
        return creation.tensor(values, device="cpu" if on_host else beside.device)
    made = creation.tensor(values, device=beside.device)
    _recorded[made.data.buffer] = values
    return made


def _known(values: Any) -> Any:
    """Values on the host; None for a tensor's during a recording, unless `_numbers` made it."""
    if recording.current.recorder is None or not isinstance(values, Tensor):
        return np.asarray(values)
    buffer = values.data.buffer
    return _recorded.get(buffer) if buffer.version == 1 and values.data.covers_buffer() else None


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Tensors of shape (length, ...), padded to the longest and stacked as (time, batch, ...) or batch first."""
    if padding_side not in ("left", "right"):
        raise ValueError(f'pad_sequence needs padding_side="left" or "right" but got {padding_side!r}.')
    longest, padded = max(map(len, sequences), default=0), []
    for x in sequences:
        amounts = (0, longest - len(x)) if padding_side == "right" else (longest - len(x), 0)
        padded.append(pad(x, (0, 0) * (x.ndim - 1) + amounts, value=padding_value))
    return stack(padded, 0 if batch_first else 1)


def pack_padded_sequence(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    """A `PackedSequence` of the first `lengths` steps of each. With `enforce_sorted` the longest must come first."""
    x, known = input.swapaxes(0, 1) if batch_first else input, _known(lengths)
    if known is None:
        lengths, message = lengths.astype("int64"), f"pack_padded_sequence needs lengths in [1, {len(x)}]"
        refuse_where((lengths < 1) | (lengths > len(x)), lengths, message + " but got {value}.")
        return Unpacked(x, lengths)
    lengths = known.astype(np.int64)
    if lengths.shape != x.shape[1:2] or not lengths.size or lengths.min() < 1 or lengths.max() > len(x):
        raise ValueError(f"pack_padded_sequence needs {x.shape[1]} lengths in [1, {len(x)}] but got {lengths}.")
    if enforce_sorted and (np.diff(lengths) > 0).any():
        raise ValueError(f"pack_padded_sequence needs falling lengths but got {lengths}. Pass enforce_sorted=False.")
    order = np.argsort(-lengths, kind="stable")
    indices = [] if enforce_sorted else [_numbers(one, x) for one in (order, np.argsort(order))]
    sizes = (np.arange(lengths.max())[:, None] < lengths).sum(1)
    return repack(x, PackedSequence(x, _numbers(sizes, x, on_host=True), *indices))


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Tensors of shape (length, ...), packed."""
    return pack_padded_sequence(pad_sequence(sequences), [len(x) for x in sequences], False, enforce_sorted)


def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The sequences in their first order, padded to the longest or to `total_length`; and their lengths, on the CPU."""
    if isinstance(sequence, Unpacked):
        padded = _padded_again(sequence, padding_value, total_length)
        return padded.swapaxes(0, 1) if batch_first else padded, sequence.lengths
    data, (times, columns) = sequence.data, _places(sequence)
    longest, lengths = len(sequence.batch_sizes), np.bincount(columns)
    if total_length is not None and total_length < longest:
        raise ValueError(f"pad_packed_sequence needs a total_length of at least {longest} but got {total_length}.")
    padded = creation.full(
        (total_length or longest, len(lengths), *data.shape[1:]), padding_value, data.dtype, data.device
    )
    padded[times, columns] = data
    return padded.swapaxes(0, 1) if batch_first else padded, _numbers(lengths, data, on_host=True)


@composite
def _padded_again(sequence: Unpacked, value: float, total_length: int | None) -> Tensor:
    x, lengths, longest = sequence.padded, sequence.lengths, sequence.lengths.max()
    if total_length is None:
        message = f"Inside md.compile, pad_packed_sequence cannot cut {len(x)} steps to the longest length, {{value}}."
        refuse_where(longest != len(x), longest, f"{message} Pass total_length={len(x)}.")
    else:
        message = f"pad_packed_sequence needs a total_length of at least {{value}} but got {total_length}."
        refuse_where(longest > total_length, longest, message)
        x = pad(x, (0, 0) * (x.ndim - 1) + (0, total_length - len(x)))
    inside = creation.arange(len(x), device=x.device).unsqueeze(1) < lengths
    return where(inside.reshape(inside.shape + (1,) * (x.ndim - 2)), x, value).astype(x.dtype)


def unpack(sequence: Any) -> tuple[Tensor, Any]:
    """(time, batch, ...) and the lengths, for a layer that will `repack` its result."""
    if isinstance(sequence, Unpacked):
        return _padded_again(sequence, 0, len(sequence.padded)), sequence.lengths
    padded, lengths = pad_packed_sequence(sequence)
    return padded, _known(lengths)


def repack(padded: Tensor, like: Any) -> Any:
    """(time, batch, ...) packed with the lengths and order of `like`."""
    if isinstance(like, Unpacked):
        return Unpacked(padded, like.lengths)
    return like._replace(data=padded[_places(like)])


def _places(packed: PackedSequence) -> tuple[np.ndarray, np.ndarray]:
    """The step and the sequence of each packed row."""
    sizes = _known(packed.batch_sizes)
    if sizes is None:
        recording.refuse("Reading a PackedSequence that was made outside", "Pack inside the compiled function.")
    times, ranks = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    return times, ranks if packed.sorted_indices is None else _known(packed.sorted_indices)[ranks]
