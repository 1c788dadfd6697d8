"""From integer indices to vectors."""

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes, status
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute, position
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar, Write
from minidl.functional.inputs import require_indices
from minidl.tensors import Tensor
from minidl.tensors.indexing import take_rows
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import require_tensor


@composite
def embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None, *, sparse: bool = False) -> Tensor:
    """The rows of `weight` at `indices`, of any shape. The row `padding_idx` gets a zero gradient.

    With `sparse` the gradient holds only the rows that were used, and an optimizer updates only those.
    """
    require_indices("Embedding", indices)
    require_tensor("Embedding", weight)
    if weight.ndim != 2:
        raise ValueError(f"Embedding needs a weight of shape (count, size) but got {weight.shape}.")
    rows = take_rows(weight, indices, sparse)
    padding = padding_row(padding_idx, weight.shape[0])
    return rows if padding is None else _padded_rows(rows, indices, padding)


@Operation
def _padded_rows(rows: Tensor, indices: Tensor, padding: int) -> Array:
    return rows.data


@_padded_rows.gradient("indices")
def _(taped: Taped, grad: Tensor, rows: Like, indices: Tensor, padding: int) -> Gradients:
    return [where(indices.to(grad.device).unsqueeze(-1) == padding, 0, grad)]


def padding_row(padding_idx: int | None, count: int) -> int | None:
    """`padding_idx` counted from the front."""
    if padding_idx is not None and not -count <= padding_idx < count:
        raise ValueError(f"Embedding has {count} rows, so padding_idx={padding_idx} is out of range.")
    return None if padding_idx is None else int(padding_idx) % count


def _one_hot(label: Scalar, place: Scalar, classes: Scalar, code: Scalar) -> tuple[Scalar, Write]:
    return (label == place).astype(dtypes.int64), status.report((label < 0) | (label >= classes), label, code)


@composite
def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    """int64 vectors along a new last axis: 1 at each label and 0 elsewhere.

    `num_classes=-1` takes the largest label plus 1, which waits for the device and cannot be compiled.
    """
    require_indices("one_hot", labels)
    classes = max(int(labels.max()), 0) + 1 if num_classes == -1 and labels.size else int(num_classes)
    if classes < 1:
        raise ValueError(f"one_hot needs num_classes >= 1, or labels to count them from, but got {num_classes}.")
    message = f"one_hot got the label {{value}}, outside the range [0, {classes}). Check the labels and num_classes."
    operands = labels.data.unsqueeze(-1), position((classes,)), classes, status.fault_code(ValueError, message)
    return Tensor(compute(_one_hot, *operands, out=[None, labels.data.buffer.device.status.fault])[0])
