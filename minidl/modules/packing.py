"""Sequences of several lengths, padded or packed. Packing reads the lengths on the host, so it cannot be compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.functional.padding import pad
from minidl.tensors import Tensor, creation
from minidl.tensors.joining import stack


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


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """The first `lengths` steps of each sequence. With `enforce_sorted` the longest must come first."""
    x, lengths = input.swapaxes(0, 1) if batch_first else input, np.asarray(lengths).astype(np.int64)
    if lengths.shape != x.shape[1:2] or not lengths.size or lengths.min() < 1 or lengths.max() > len(x):
        raise ValueError(f"pack_padded_sequence needs {x.shape[1]} lengths in [1, {len(x)}] but got {lengths}.")
    if enforce_sorted and (np.diff(lengths) > 0).any():
        raise ValueError(f"pack_padded_sequence needs falling lengths but got {lengths}. Pass enforce_sorted=False.")
    order = np.argsort(-lengths, kind="stable")
    indices = [] if enforce_sorted else [creation.tensor(one, device=x.device) for one in (order, np.argsort(order))]
    sizes = (np.arange(lengths.max())[:, None] < lengths).sum(1)
    return repack(x, PackedSequence(x, creation.tensor(sizes, device="cpu"), *indices))


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Tensors of shape (length, ...), packed."""
    return pack_padded_sequence(pad_sequence(sequences), [len(x) for x in sequences], False, enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The sequences in their first order, padded to the longest or to `total_length`; and their lengths, on the CPU."""
    data, (times, columns) = sequence.data, _places(sequence)
    longest, lengths = len(sequence.batch_sizes), np.bincount(columns)
    if total_length is not None and total_length < longest:
        raise ValueError(f"pad_packed_sequence needs a total_length of at least {longest} but got {total_length}.")
    padded = creation.full(
        (total_length or longest, len(lengths), *data.shape[1:]), padding_value, data.dtype, data.device
    )
    padded[times, columns] = data
    return padded.swapaxes(0, 1) if batch_first else padded, creation.tensor(lengths, device="cpu")


def repack(padded: Tensor, like: PackedSequence) -> PackedSequence:
    """(time, batch, ...) packed with the lengths and order of `like`."""
    return like._replace(data=padded[_places(like)])


def _places(packed: PackedSequence) -> tuple[np.ndarray, np.ndarray]:
    """The step and the sequence of each packed row."""
    sizes = packed.batch_sizes.numpy()
    times, ranks = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    return times, ranks if packed.sorted_indices is None else packed.sorted_indices.numpy()[ranks]
