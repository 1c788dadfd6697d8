"""The optimizers: each is its hyperparameters, its state and one formula."""

import math
from collections.abc import Mapping
from typing import Any

from minidl.backend.core.operators import expm1, log1p, maximum, minimum, rsqrt, sqrt, where
from minidl.backend.core.scalar import Scalar
from minidl.optim.optimizer import Optimizer

_UP_TO_ONE = math.nextafter(1, 2)


def _average(old: Scalar, new: Scalar, keep: Scalar) -> Scalar:
    return keep * old + (1 - keep) * new


class SGD(Optimizer):
    """b ← μb + (1 − dampening)g, starting from b = g; w ← w − ηb, or with `nesterov`, w ← w − η(g + μb)."""

    _limits = {"momentum": math.inf, "dampening": math.inf}
    _arguments = {"lr": 1e-3, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float | None]:
        """The momentum buffer, if there is momentum."""
        return {"momentum_buffer": 0 if group["momentum"] else None}

    @staticmethod
    def rule(
        weight: Scalar,
        grad: Scalar,
        buffer: Scalar | None,
        *,
        lr: Scalar,
        momentum: Scalar,
        dampening: Scalar,
        nesterov: bool,
        step: Scalar | None,
    ) -> tuple[Scalar, Scalar | None]:
        """Step along the gradient, or along its decaying sum."""
        if buffer is None:
            return weight - lr * grad, None
        buffer = momentum * buffer + (grad if step is None else where(step == 1, 1, 1 - dampening) * grad)
        return weight - lr * (grad + momentum * buffer if nesterov else buffer), buffer

    def _counts_steps(self, group: Mapping[str, Any]) -> bool:
        # Only dampening treats the first step differently, and counting costs a launch.
        return bool(group["momentum"] and group["dampening"]) or type(self).rule is not SGD.rule

    @classmethod
    def _check(cls, group: Mapping[str, Any]) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError(
                f"{cls.__name__}(nesterov=True) needs momentum above 0 and dampening 0 "
                f"but got {group['momentum']} and {group['dampening']}."
            )


class Nesterov(Optimizer):
    """u ← μu + ηg; w ← w − μu − ηg.

    η is inside the velocity, so this differs from `SGD(nesterov=True)` when the learning rate changes.
    """

    initial_state = {"velocity": 0}
    _limits = {"momentum": math.inf}
    _arguments = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0}

    @staticmethod
    def rule(weight: Scalar, grad: Scalar, velocity: Scalar, *, lr: Scalar, momentum: Scalar) -> tuple[Scalar, Scalar]:
        """Step as the velocity will after one more of the same gradient."""
        velocity = momentum * velocity + lr * grad
        return weight - (momentum * velocity + lr * grad), velocity


def _correction(beta: Scalar, step: Scalar) -> Scalar:
    """1 − beta ** step. In this form float32 is accurate enough; float64 is slow on most cards."""
    return -expm1(step * log1p((beta - 1).astype(step.dtype)))


class Adam(Optimizer):
    """m ← β₁m + (1 − β₁)g; v ← β₂v + (1 − β₂)g²; w ← w − η·m̂/(√v̂ + ε), with m̂ = m/(1 − β₁ᵗ) and v̂ = v/(1 − β₂ᵗ).

    With `amsgrad`, v̂ comes from the largest v so far.

    >>> weight = nn.Parameter(md.ones(()))
    >>> optimizer = optim.Adam([weight], lr=0.25)
    >>> (weight**2).backward()
    >>> optimizer.step()
    >>> optimizer.zero_grad()
    >>> round(weight.item(), 3)
    0.75
    """

    _limits = {"betas": 1, "eps": math.inf}
    _arguments = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float | None]:
        """The two moments, and for AMSGrad the second one's peak."""
        return {"exp_avg": 0, "exp_avg_sq": 0, "max_exp_avg_sq": 0 if group["amsgrad"] else None}

    @staticmethod
    def rule(
        weight: Scalar,
        grad: Scalar,
        mean: Scalar,
        square: Scalar,
        peak: Scalar | None,
        *,
        lr: Scalar,
        betas: tuple[Scalar, Scalar],
        eps: Scalar,
        step: Scalar,
    ) -> tuple[Scalar, Scalar, Scalar, Scalar | None]:
        """Step along the mean gradient, divided by the root of its mean square."""
        first, second = betas
        mean = _average(mean, grad, first)
        square = second * square + (1 - second) * grad * grad
        peak = None if peak is None else maximum(peak, square)
        spread = sqrt(square if peak is None else peak) * rsqrt(_correction(second, step)) + eps
        return weight - (lr / _correction(first, step)) * (mean / spread), mean, square, peak

    @classmethod
    def _check(cls, group: Mapping[str, Any]) -> None:
        if not isinstance(group["betas"], tuple) or len(group["betas"]) != 2:
            raise ValueError(
                f"{cls.__name__} needs betas as two numbers, such as (0.9, 0.999), but got {group['betas']}."
            )
        super()._check(group)


class AdamW(Adam):
    """`Adam` with decoupled weight decay: w ← (1 − ηλ)w before each step."""

    _arguments = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2, "amsgrad": False}

    @staticmethod
    def rule(  # type: ignore[override]
        weight: Scalar, *rest: Any, lr: Scalar, betas: Any, eps: Scalar, step: Scalar, weight_decay: Scalar
    ) -> tuple[Scalar, Scalar, Scalar, Scalar | None]:
        """Shrink the weight, then take Adam's step."""
        return Adam.rule(weight * (1 - lr * weight_decay), *rest, lr=lr, betas=betas, eps=eps, step=step)


class Adagrad(Optimizer):
    """s ← s + g²; w ← w − η/(1 + (t − 1)·lr_decay) · g/(√s + ε)."""

    _limits = dict.fromkeys(("lr_decay", "initial_accumulator_value", "eps"), math.inf)
    _arguments = {"lr": 1e-2, "lr_decay": 0, "weight_decay": 0, "initial_accumulator_value": 0, "eps": 1e-10}

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        """The sum of squared gradients."""
        return {"sum": group["initial_accumulator_value"]}

    @staticmethod
    def rule(
        weight: Scalar, grad: Scalar, total: Scalar, *, lr: Scalar, lr_decay: Scalar, eps: Scalar, step: Scalar
    ) -> tuple[Scalar, Scalar]:
        """Scale each step by the root of the weight's summed squared gradients."""
        total = total + grad * grad
        return weight - (lr / (1 + (step - 1) * lr_decay)) * (grad / (sqrt(total) + eps)), total


class Adadelta(Optimizer):
    """v ← ρv + (1 − ρ)g²; Δ = g·√(u + ε)/√(v + ε); u ← ρu + (1 − ρ)Δ²; w ← w − ηΔ."""

    initial_state = {"square_avg": 0, "acc_delta": 0}
    _limits = {"rho": _UP_TO_ONE, "eps": math.inf}
    _arguments = {"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0}

    @staticmethod
    def rule(
        weight: Scalar, grad: Scalar, square: Scalar, moves: Scalar, *, lr: Scalar, rho: Scalar, eps: Scalar
    ) -> tuple[Scalar, Scalar, Scalar]:
        """Scale each step by the size of recent steps over the size of recent gradients."""
        square = _average(square, grad * grad, rho)
        move = grad * sqrt(moves + eps) * rsqrt(square + eps)
        return weight - lr * move, square, _average(moves, move * move, rho)


class RMSProp(Optimizer):
    """v ← αv + (1 − α)g²; b ← μb + g/(√v + ε); w ← w − ηb. If `centered`, v − m² stands for v, m the mean of g."""

    _limits = {"alpha": _UP_TO_ONE, "eps": math.inf, "momentum": math.inf}
    _arguments = {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0, "momentum": 0, "centered": False}

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float | None]:
        """The mean square; the mean if centered; a buffer if there is momentum."""
        mean, buffer = (0 if group[name] else None for name in ("centered", "momentum"))
        return {"square_avg": 0, "grad_avg": mean, "momentum_buffer": buffer}

    @staticmethod
    def rule(
        weight: Scalar,
        grad: Scalar,
        square: Scalar,
        mean: Scalar | None,
        buffer: Scalar | None,
        *,
        lr: Scalar,
        alpha: Scalar,
        eps: Scalar,
        momentum: Scalar,
    ) -> tuple[Scalar, Scalar, Scalar | None, Scalar | None]:
        """Scale each step by the root of the mean squared gradient."""
        variance = square = _average(square, grad * grad, alpha)
        if mean is not None:
            mean = _average(mean, grad, alpha)
            variance = maximum(square - mean * mean, 0)  # Rounding takes it below 0 under a constant gradient.
        move = grad / (sqrt(variance) + eps)
        if buffer is not None:
            move = buffer = momentum * buffer + move
        return weight - lr * move, square, mean, buffer


class RMSPropGraves(Optimizer):
    """m ← αm + (1 − α)g; v ← αv + (1 − α)g²; Δ ← μΔ + ηg/√(max(v − m², 0) + ε); w ← w − Δ."""

    initial_state = {"grad_avg": 0, "square_avg": 0, "delta": 0}
    _limits = {"alpha": _UP_TO_ONE, "momentum": math.inf, "eps": math.inf}
    _arguments = {"lr": 1e-4, "alpha": 0.95, "momentum": 0.9, "eps": 1e-4, "weight_decay": 0}

    @staticmethod
    def rule(
        weight: Scalar,
        grad: Scalar,
        mean: Scalar,
        square: Scalar,
        move: Scalar,
        *,
        lr: Scalar,
        alpha: Scalar,
        momentum: Scalar,
        eps: Scalar,
    ) -> tuple[Scalar, Scalar, Scalar, Scalar]:
        """Scale each step by the gradient's standard deviation, under momentum."""
        mean, square = _average(mean, grad, alpha), _average(square, grad * grad, alpha)
        move = momentum * move + lr * grad * rsqrt(maximum(square - mean * mean, 0) + eps)
        return weight - move, mean, square, move


class SMORMS3(Optimizer):
    """Squared mean over root mean squared, cubed. With r = 1/(n + 1), and n starting at 1:

    m ← (1 − r)m + rg; v ← (1 − r)v + rg²; x = m²/(v + ε); n ← 1 + n(1 − x); w ← w − g·min(η, x)/(√v + ε).
    """

    initial_state = {"grad_avg": 0, "square_avg": 0, "memory": 1}
    _limits = {"eps": math.inf}
    _arguments = {"lr": 1e-3, "eps": 1e-16, "weight_decay": 0}

    @staticmethod
    def rule(
        weight: Scalar, grad: Scalar, mean: Scalar, square: Scalar, memory: Scalar, *, lr: Scalar, eps: Scalar
    ) -> tuple[Scalar, Scalar, Scalar, Scalar]:
        """Average over more steps, and move less, the noisier the gradient is."""
        rate = 1 / (memory + 1)
        mean, square = _average(grad, mean, rate), _average(grad * grad, square, rate)
        signal = mean * mean / (square + eps)
        return weight - grad * minimum(lr, signal) / (sqrt(square) + eps), mean, square, 1 + memory * (1 - signal)
