"""Muon: momentum whose steps are made nearly orthogonal."""

import math
from collections.abc import Mapping
from typing import Any

from minidl.autograd.modes import setting
from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute, widened
from minidl.backend.core.operators import clip
from minidl.backend.core.scalar import Scalar
from minidl.distributed.shards import shard_of
from minidl.optim.optimizer import Optimizer
from minidl.tensors.distances import norm
from minidl.tensors.elementwise import apply
from minidl.tensors.gradients import Rows
from minidl.tensors.tensor import Tensor


def _look_ahead(grad: Scalar, buffer: Scalar, momentum: Scalar, nesterov: bool, maximize: bool) -> Scalar:
    grad = (-grad if maximize else grad).astype(buffer.dtype)
    buffer = momentum * buffer + (1 - momentum) * grad
    return momentum * buffer + (1 - momentum) * grad if nesterov else buffer


def _blend(first: Scalar, second: Scalar, first_share: Scalar, second_share: Scalar) -> Scalar:
    return (first_share * widened(first) + second_share * widened(second)).astype(first.dtype)


@setting(taping=False, autocast=None)
def _orthogonalized(matrix: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """`matrix` with its singular values driven towards 1. That need not be exact, so bfloat16 does."""
    (a, b, c), tall = coefficients, matrix.shape[0] > matrix.shape[1]
    x = matrix / clip(norm(matrix), eps)
    x = (x.T if tall else x).astype(x.dtype if x.dtype == dtypes.float64 else dtypes.bfloat16)
    for _ in range(steps):
        gram = x @ x.T
        x = apply(_blend, (x, apply(_blend, (gram, gram @ gram, b, c)) @ x, a, 1.0))
    return x.T if tall else x


class Muon(Optimizer):
    """b ← μb + (1 − μ)g; w ← (1 − ηλ)w − ηs·O(u), where u is b, or with `nesterov` μb + (1 − μ)g.

    O is `ns_steps` Newton-Schulz steps towards the nearest orthogonal matrix. For R rows and C columns, s is
    √max(1, R/C), or with `adjust_lr_fn="match_rms_adamw"` 0.2·√max(R, C). A filter's later axes count as one. It is
    meant for hidden layers' weights: give biases, norms and embeddings to `AdamW`.
    """

    initial_state = {"momentum_buffer": 0}
    _limits = {"momentum": math.inf, "eps": math.inf, "ns_steps": 100}
    _arguments = {
        "lr": 1e-3,
        "weight_decay": 0.1,
        "momentum": 0.95,
        "nesterov": True,
        "ns_coefficients": (3.4445, -4.775, 2.0315),
        "eps": 1e-7,
        "ns_steps": 5,
        "adjust_lr_fn": None,
    }

    @staticmethod
    def rule(
        weight: Scalar, grad: Scalar, buffer: Scalar, *, lr: Scalar, weight_decay: Scalar, momentum: Scalar, norms: Any
    ) -> tuple[Scalar, Scalar]:
        """Step along the direction that was worked out from the whole matrix."""
        direction, scale = norms
        weight = weight * (1 - lr * weight_decay) - lr * scale * direction.astype(weight.dtype)
        return weight, momentum * buffer + (1 - momentum) * grad

    def _prepare(self, parameter: Tensor, gradient: Tensor | Rows, group: Any) -> tuple[Tensor | Rows, tuple[Any, ...]]:
        gradient = gradient.dense() if isinstance(gradient, Rows) else gradient
        names = ("nesterov", "maximize", "adjust_lr_fn", "ns_coefficients", "ns_steps", "eps")
        nesterov, maximize, adjust, *iteration = recording.guard("a setting of Muon", lambda: (*map(group.get, names),))
        (buffer,) = self._state.arrays(parameter, self._starts(group))
        momentum = recording.late(buffer.buffer.device, (id(group), "momentum"), lambda: float(group["momentum"]))
        ahead: Array = compute(_look_ahead, gradient.data, buffer, momentum, bool(nesterov), bool(maximize))
        matrix = _orthogonalized(Tensor(ahead).flatten(1), *iteration)
        rows, columns = matrix.shape
        scale = 0.2 * max(rows, columns) ** 0.5 if adjust == "match_rms_adamw" else max(1, rows / columns) ** 0.5
        return gradient, (matrix.data.reshape(parameter.shape), scale)

    @classmethod
    def _check(cls, group: Mapping[str, Any]) -> None:
        super()._check(group)
        adjust, coefficients, steps = group["adjust_lr_fn"], group["ns_coefficients"], group["ns_steps"]
        if adjust not in (None, "original", "match_rms_adamw"):
            raise ValueError(f'Muon needs adjust_lr_fn None, "original" or "match_rms_adamw" but got {adjust!r}.')
        if not isinstance(coefficients, tuple) or len(coefficients) != 3 or not isinstance(steps, int):
            raise ValueError(f"Muon needs 3 ns_coefficients and whole ns_steps but got {coefficients} and {steps}.")
        for one in group.get("params", ()):
            if one.ndim < 2 or shard_of(one) is not None:
                found = f"a parameter of shape {one.shape}" if one.ndim < 2 else "one rank's part of a matrix"
                raise ValueError(f"Muon trains whole matrices but got {found}. Give that one to AdamW.")
