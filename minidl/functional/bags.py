"""Looking up bags of indices, and reducing each to one vector."""

from minidl.autograd.observing import composite
from minidl.backend.core.operators import clip, where
from minidl.functional.inputs import require_indices
from minidl.functional.lookup import embedding, padding_row
from minidl.tensors import Tensor, creation
from minidl.tensors.indexing import take_along_axis
from minidl.tensors.scattering import index_add, scatter, searchsorted
from minidl.tensors.sorting import argsort


@composite
def embedding_bag(
    indices: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "mean", "sum" or "max" of the rows of `weight` in each bag; zeros for an empty one.

    A bag is a row of a matrix of `indices`, or the part of a vector from one of `offsets` to the next. `padding_idx`
    is left out of the bags. `per_sample_weights` multiply the rows of a sum.
    """
    require_indices("EmbeddingBag", indices)
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ValueError(f'EmbeddingBag needs the mode "mean", "max" or, as weights do, "sum" but got {mode!r}.')
    if indices.ndim != (2 if offsets is None else 1):
        raise ValueError(f"EmbeddingBag needs a matrix, or a vector with offsets, but got the shape {indices.shape}.")
    flat, places = indices.flatten(), creation.arange(indices.size, device=indices.device)
    if offsets is None:
        count, bags = len(indices), places // max(indices.shape[1], 1)
    else:
        count, bags = len(offsets) - include_last_offset, searchsorted(offsets, places, right=True) - 1
    if padding_idx is not None:
        bags = where(flat == padding_row(padding_idx, len(weight)), count, bags)  # One more bag, which is dropped.
    rows = embedding(flat, weight, sparse=sparse)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(len(flat), 1)
    blank = creation.zeros((count + 1, weight.shape[1]), rows.dtype, rows.device)
    if mode == "max":
        order = argsort(rows, 0)  # The last value that is written for a bag is then its largest.
        return scatter(blank, 0, bags[order], take_along_axis(rows, order, 0))[:count]
    sums = index_add(blank, 0, bags, rows)[:count]
    if mode == "sum":
        return sums
    sizes = index_add(creation.zeros(count + 1, "int64", bags.device), 0, bags, creation.ones_like(bags))
    return sums / clip(sizes[:count, None], 1)
