"""A cosine head and its margin cost in one, for more classes than one step, or one device, can take."""

from __future__ import annotations

import math
import numbers
from typing import Any

from minidl.backend import devices
from minidl.backend.core import dtypes, random, recording
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute
from minidl.backend.core.dtypes import DType
from minidl.backend.core.operators import where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar
from minidl.costs.classes import MarginCrossEntropy
from minidl.costs.cost import Cost
from minidl.costs.rows import row_statistics
from minidl.costs.sampling import label_cosines, sample_classes, unit_rows
from minidl.distributed import collectives
from minidl.distributed.group import Group, checked_group
from minidl.distributed.shards import Shard, ShardedParameter
from minidl.functional.unit_norm import unit_vectors
from minidl.tensors.matmul import product
from minidl.tensors.operation import with_gradient
from minidl.tensors.precision import compute_dtype
from minidl.tensors.tensor import Parameter, Tensor


def _initial_centre(first: Scalar, *stream: Scalar) -> Scalar:
    return 0.01 * random.normal((*stream[:-1], stream[-1].astype(dtypes.int64) + first))


def _own_count(index: Scalar, whole: Scalar, dtype: DType) -> tuple[Scalar, Scalar]:
    own = sum_of((index >= 0).astype(dtype))
    return own, where(own == 0, 0, whole / own)


class PartialFC(Cost):
    """`margin(CosineLinear(in_features, classes)(embeddings), labels)`, with the classes sampled and shared out.

    Each rank passes its own embeddings (N, in_features) and labels, and gets the loss of the whole batch; with the
    reduction "none", its own rows' terms. The embeddings' gradient is that of this rank's own mean, like any other
    cost's, so `average_gradients` completes it. The label's cosine is computed in float32 even under `autocast`.

    Args:
        margin: The cost of the cosines. Its `reduction` and `ignore_index` hold here too.
        group: The ranks that share the classes; by default the margin's.
        sample_rate: Below 1, a training step takes every class in the batch and random others: this share of the
            rank's classes, but at least the global batch size. It reads and updates no other row. Eval mode takes all.

    Attributes:
        weight: The centres of the classes `group.share(classes)`. Their first values depend on the seed and the class,
            and not on the number of ranks.
    """

    target_kind = "identities"

    def __init__(
        self,
        in_features: int,
        classes: int,
        margin: MarginCrossEntropy,
        group: Group | None = None,
        sample_rate: float = 1.0,
    ) -> None:
        if not isinstance(margin, MarginCrossEntropy):
            raise TypeError(f"PartialFC needs a MarginCrossEntropy() as margin but got {margin!r}.")
        self.margin = margin
        super().__init__(margin.reduction)
        self.group = margin.group if group is None else group
        ranks = checked_group("PartialFC", self.group)
        for name, value, least in (("in_features", in_features, 1), ("classes", classes, ranks.size)):
            if not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"PartialFC needs a whole number of at least {least} as {name} but got {value!r}.")
        self.in_features, self.classes, self.sample_rate = int(in_features), int(classes), sample_rate
        rows = ranks.share(self.classes)
        centres = devices.resolve().empty((rows.stop - rows.start, self.in_features), dtypes.float32)
        self.weight = Parameter(centres) if ranks.size == 1 else ShardedParameter(centres, Shard(ranks, self.classes))
        self.reset_parameters()

    @property
    def reduction(self) -> str:
        """The margin's."""
        return self.margin.reduction

    @reduction.setter
    def reduction(self, value: str) -> None:
        self.margin.reduction = value

    @property
    def ignore_index(self) -> int:
        """The margin's."""
        return self.margin.ignore_index

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sample_rate" and not (value := self._number(name, value, 0, 1)):
            raise ValueError("PartialFC needs a sample_rate in (0, 1] but got 0. Use 1 to take all classes.")
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Draw the centres normally, with deviation 0.01, from rank 0's random stream."""
        recording.refuse("Resetting PartialFC", "Do it between calls.")
        group, centres = checked_group("PartialFC", self.group), self.weight.data
        *stream, places = random.draw(centres.buffer.device, centres.shape)
        first = group.share(self.classes).start * self.in_features
        compute(_initial_centre, first, *group.broadcast_object(stream), places, out=[centres])

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of this rank's embeddings and labels together with those of the other ranks."""
        target, group, margin = self._checked(prediction, target), checked_group("PartialFC", self.group), self.margin
        wide, dtype = dtypes.wide(self.weight.dtype), compute_dtype(self.weight.dtype)
        units = unit_vectors(prediction, wide)
        counts = group._agree(f"PartialFC({self.in_features}, {self.classes})", len(prediction))
        own = slice(sum(counts[: group.rank]), sum(counts[: group.rank + 1]))
        whole = collectives.gathered(group._ranks, target.detach(), counts) if group.size > 1 else target
        labels, divisor = margin._labels((sum(counts), self.classes), wide, whole, name="PartialFC")
        own_divisor = divisor
        if group.size > 1:
            units, own_divisor = self._as_own_mean(units, labels.indices[own], divisor)
            units = collectives.gathered(group._ranks, units, counts)

        local = labels.indices - group.share(self.classes).start
        centres, columns = self._centres(local, dtype)
        cosines = product(units.astype(dtype), centres, False, True)
        top, rest, rounded, _ = row_statistics(cosines, columns, float(margin.scale))
        # The exact value takes the rounded one's place. Its gradient goes the same way as those of the other cosines.
        exact = label_cosines(units.data, self.weight.data, local)
        chosen = with_gradient("PartialFC", rounded, lambda grad: grad, exact)
        loss, _ = margin._from_statistics(labels.indices, top, rest, chosen, divisor, group)
        if divisor is not None or group.size == 1:
            return self._reported(loss, own_divisor, prediction, target, self.classes)
        return with_gradient("PartialFC", loss, group.all_gather, loss.data[own])

    def _checked(self, embeddings: Tensor, target: Any) -> Tensor:
        """The labels as a vector."""
        target, name = self._target(embeddings, target), f"PartialFC({self.in_features}, {self.classes})"
        self._beside("centres", self.weight, embeddings)
        if embeddings.shape[1:] != (self.in_features,):
            raise ValueError(
                f"{name} needs embeddings of shape (N, {self.in_features}) but got {embeddings.shape}. "
                "Pass the embeddings themselves: it computes the cosines."
            )
        if target.shape not in ((len(embeddings),), (len(embeddings), 1)):
            raise ValueError(f"{name} needs one label for each of {len(embeddings)} rows but got {target.shape}.")
        return target.reshape(len(embeddings))

    def _as_own_mean(self, units: Tensor, labels: Array, divisor: Any) -> tuple[Tensor, Any]:
        """`units`, whose gradient is divided by this rank's divisor and not the whole batch's; and that divisor."""
        if self.reduction == "mean":
            own, ratio = compute(_own_count, labels, divisor, units.dtype, axis=(0, 1))
            factor: Any = Tensor(ratio)
        elif self.reduction == "batchmean":
            own, factor = len(units), divisor / max(len(units), 1)
        else:
            return units, divisor
        return with_gradient("PartialFC", units, lambda grad: grad * factor), own

    def _centres(self, labels: Array, dtype: DType) -> tuple[Tensor, Array]:
        """This step's centres, of unit length, and each label's place among them."""
        held = len(self.weight)
        # Rounded first, since 0.07 * 100 is a little more than 7.
        count = max(math.ceil(round(self.sample_rate * held, 6)), labels.size, 1)
        if count >= held or not self.training:
            return unit_vectors(self.weight, dtype), labels
        rows, places = sample_classes(labels, held, count)
        return unit_rows(self.weight, rows, dtype)[0], places
