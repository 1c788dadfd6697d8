"""Schedules of the learning rate, with PyTorch's names, arguments and values."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.backend.core import recording
from minidl.functional.inputs import require_number
from minidl.optim.groups import plain
from minidl.optim.held import is_plain, restored, state_of
from minidl.optim.optimizer import Optimizer

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class LRScheduler:
    """Sets every group's learning rate each time `step` is called, which is outside any compiled function.

    A subclass sets its attributes, calls this constructor, and defines `get_lr`, or else `step`.

    Attributes:
        optimizer: The optimizer whose rates it sets.
        last_epoch: How many times it has been stepped.
        base_lrs: Each group's "initial_lr".
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        if last_epoch != -1 and any("initial_lr" not in group for group in optimizer.param_groups):
            raise ValueError(
                f'{type(self).__name__}(last_epoch={last_epoch}) needs "initial_lr" in every group. '
                "To resume, leave last_epoch out and call load_state_dict."
            )
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        if type(self).get_lr is LRScheduler.get_lr:  # It sets the rates in a `step` of its own.
            self.step()
        else:
            self._advance()

    def get_lr(self) -> list[float]:
        """Each group's rate for step number `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} has no rates. Define get_lr(self).")

    def get_last_lr(self) -> list[float]:
        """Each group's present rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def __getattr__(self, name: str) -> Any:
        # Schedules and logs written for PyTorch read these two.
        if name in ("_last_lr", "_step_count"):
            return self.get_last_lr() if name == "_last_lr" else self.last_epoch + 1
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def step(self, epoch: float | None = None) -> None:
        """Advance by one step or epoch, whichever the schedule's lengths count; or on to the number `epoch`."""
        if epoch is not None and (epoch < self.last_epoch or epoch % 1):
            raise ValueError(
                f"{type(self).__name__}.step needs a whole epoch from {self.last_epoch} on but got {epoch}."
            )
        for _ in range(1 if epoch is None else int(epoch) - self.last_epoch):
            self._advance()

    def state_dict(self) -> dict[str, Any]:
        """The position, the settings, the present rates, and the state of what it holds. Functions are left out."""
        kept = {name: copy.deepcopy(value) for name, value in vars(self).items() if is_plain(value)}
        held = {name: state_of(value, (self,)) for name, value in vars(self).items() if name not in kept}
        held = {name: state for name, state in held.items() if state is not None}
        return {**kept, "lrs": self.get_last_lr(), "kind": type(self).__name__, "held": held}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave. If any of it does not fit, nothing changes."""
        name, own, advice = type(self).__name__, self.state_dict(), "Use the schedule that saved it."
        if saved.get("kind", name) != name:
            raise ValueError(f"The saved state is {saved['kind']}'s, so it is not {name}'s. {advice}")
        if missing := sorted(own.keys() - {"kind", "held", *saved, *saved.get("held", ())}):
            raise ValueError(f"The saved state lacks {missing}, so it is not {name}'s. {advice}")
        extra = sorted(saved.keys() - {*own, *vars(self)})
        if extra and "kind" not in saved and type(self).__module__ == __name__:
            raise ValueError(f"The saved state has {extra}, so it is not {name}'s. {advice}")
        try:
            self._take(saved)
        except ValueError:
            self._take(own)
            raise

    def _take(self, saved: Mapping[str, Any]) -> None:
        rates = self._each("saved rate", saved["lrs"])
        for key, state in saved.get("held", {}).items():
            setattr(self, key, restored(getattr(self, key, None), state))
        self._set(rates)
        for key in saved.keys() - {"lrs", "kind", "held"}:
            old = getattr(self, key, None)
            convert = np.array if isinstance(old, np.ndarray) else list if isinstance(old, list) else copy.deepcopy
            setattr(self, key, None if saved[key] is None else convert(saved[key]))

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} needs an optimizer first but got a {type(optimizer).__name__}.")
        self.optimizer = optimizer

    def _advance(self) -> None:
        recording.refuse("Stepping a schedule", "Call scheduler.step() between calls, which records nothing.")
        self.last_epoch += 1
        try:
            self._set(self._each("rate", self.get_lr()))
        except Exception:
            self.last_epoch -= 1
            raise

    def _set(self, rates: list[float]) -> None:
        for rate in rates:
            require_number(type(self).__name__, "every learning rate", rate)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if group["lr"] != rate:
                group["lr"] = rate

    def _each(self, what: str, values: Any) -> list[Any]:
        """One value for each group, from a list of them or from one for all."""
        count, values = len(self.optimizer.param_groups), plain(values)
        if isinstance(values, tuple) and len(values) != count:
            raise ValueError(
                f"{type(self).__name__} needs one {what} for each of the optimizer's {count} groups but has "
                f"{len(values)}. Add all groups before making the schedule."
            )
        return list(values) if isinstance(values, tuple) else [values] * count

    def _number(self, name: str, value: Any, low: float = 0, high: float = math.inf, below: float = math.inf) -> Any:
        require_number(type(self).__name__, name, value, low, high, below=below)
        return plain(value)

    def _choice(self, name: str, value: str, *allowed: str) -> str:
        if value not in allowed:
            raise ValueError(f"{type(self).__name__} has no {name} {value!r}. Use {' or '.join(map(repr, allowed))}.")
        return value

    def _times(self, factor: float) -> list[float]:
        # From the present rates and not the first, so that schedules and changes by hand combine.
        return [rate * factor for rate in self.get_last_lr()]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = self._number("step_size", step_size, 1), self._number("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else 1)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the steps `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = [self._number("each milestone", one) for one in milestones]
        self.gamma = self._number("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma ** self.milestones.count(self.last_epoch))


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = self._number("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma if self.last_epoch else 1)


class LinearLR(LRScheduler):
    """Multiplies the rate by a factor that goes evenly from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = self._number("start_factor", start_factor, 1e-30, 1)
        self.end_factor = self._number("end_factor", end_factor, 0, 1)
        self.total_iters = self._number("total_iters", total_iters, 1)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        def factor(step: int) -> float:
            done = min(step / self.total_iters, 1)
            return 1 if step < 0 else (1 - done) * self.start_factor + done * self.end_factor

        before = factor(self.last_epoch - 1)
        return self._times(factor(self.last_epoch) / before if before else 1)


class CosineAnnealingLR(LRScheduler):
    """η = eta_min + (η₀ − eta_min)(1 + cos(πt/T_max))/2."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = self._number("T_max", T_max, 1), self._number("eta_min", eta_min)
        self._resuming = last_epoch != -1
        super().__init__(optimizer, last_epoch)
        del self._resuming

    def get_lr(self) -> list[float]:
        before, now = ((1 + math.cos(math.pi * (self.last_epoch - back) / self.T_max)) / 2 for back in (1, 0))
        if self.last_epoch == 0:
            return self.get_last_lr()
        if before == 0 or getattr(self, "_resuming", False):
            return [self.eta_min + (base - self.eta_min) * now for base in self.base_lrs]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self.get_last_lr()]


class LambdaLR(LRScheduler):
    """η = η₀ · lr_lambda(t), with one function for all groups or one for each."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._each("lr_lambda", lr_lambda)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"LambdaLR needs a function of the step number but got {lr_lambda!r}.")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class MultiplicativeLR(LambdaLR):
    """Multiplies the rate by lr_lambda(t) at every step."""

    def get_lr(self) -> list[float]:
        pairs = zip(self.get_last_lr(), self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) if self.last_epoch else rate for rate, factor in pairs]


class ConstantLR(LRScheduler):
    """Multiplies the rate by `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self.factor = self._number("factor", factor, 1e-30, 1)
        self.total_iters = self._number("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.factor ** ((self.last_epoch == 0) - (self.last_epoch == self.total_iters)))


class PolynomialLR(LRScheduler):
    """η = η₀(1 − t/total_iters)^power, and 0 from then on."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = self._number("total_iters", total_iters, 1), self._number("power", power)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left = self.total_iters - self.last_epoch
        return self._times((left / (left + 1)) ** self.power if self.last_epoch and left >= 0 else 1)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half a cosine from η₀ to `eta_min` in `T_0` steps, and then again, each time `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_0, self.T_mult = self._number("T_0", T_0, 1), self._number("T_mult", T_mult, 1)
        self.eta_min = self._number("eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: float | None = None) -> None:
        """Advance by one, or go to `epoch`, which may be a fraction."""
        if epoch is None:
            return self._advance()
        recording.refuse("Stepping a schedule", "Call scheduler.step() between calls, which records nothing.")
        self._set(self._rates_at(self._number("epoch", epoch)))
        self.last_epoch = math.floor(epoch)

    def get_lr(self) -> list[float]:
        return self._rates_at(self.last_epoch)

    def _rates_at(self, time: float) -> list[float]:
        length, time = self.T_0, time % self.T_0 if self.T_mult == 1 else time
        while time >= length:
            time, length = time - length, length * self.T_mult
        share = (1 + math.cos(math.pi * time / length)) / 2
        return [self.eta_min + (base - self.eta_min) * share for base in self.base_lrs]


class _Combined(LRScheduler):
    """A schedule that steps others."""

    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name, self._schedulers = type(self).__name__, list(schedulers)
        if not self._schedulers or any(isinstance(one, ReduceLROnPlateau) for one in self._schedulers):
            raise ValueError(f"{name} needs at least one schedule, and none that is stepped with a metric.")
        self._attach(self._schedulers[0].optimizer if optimizer is None else optimizer)
        if any(one.optimizer is not self.optimizer for one in self._schedulers):
            raise ValueError(f"{name} needs schedules of one optimizer. Make them all with the same one.")
        self.base_lrs, self.last_epoch = list(self._schedulers[0].base_lrs), 0

    def _take(self, saved: Mapping[str, Any]) -> None:
        _, states = saved["held"]["_schedulers"]
        if len(states) != len(self._schedulers):
            raise ValueError(f"The saved state is not that of a {type(self).__name__} of {len(self._schedulers)}.")
        # The schedule that is in charge goes last, since one may also set the momentum.
        for one, (_, state) in sorted(zip(self._schedulers, states), key=lambda pair: pair[1][1]["last_epoch"] > 0):
            one.load_state_dict(state)
        super()._take({**saved, "held": {}})


class SequentialLR(_Combined):
    """Follows each of `schedulers` in turn. The next one starts, from its first rate, at each of `milestones`."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        self.milestones = [self._number("each milestone", one) for one in milestones]
        if len(self.milestones) != len(self._schedulers) - 1 or self.milestones != sorted(self.milestones):
            raise ValueError(f"SequentialLR needs {len(self._schedulers) - 1} rising milestones but got {milestones}.")
        self.last_epoch = -1
        for _ in range(last_epoch + 2):
            self._advance()

    def _advance(self) -> None:
        now = self.last_epoch + 1
        current = self._schedulers[sum(now >= one for one in self.milestones)]
        if now in (0, *self.milestones):
            self._set(current.base_lrs)
            current.last_epoch = -1
        current._advance()
        self.last_epoch = now


class ChainedScheduler(_Combined):
    """Steps all of `schedulers` at every step, so that their factors multiply."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers)

    def _advance(self) -> None:
        for one in self._schedulers:
            one.last_epoch = self.last_epoch
            one._advance()
        self.last_epoch += 1


class OneCycleLR(LRScheduler):
    """The rate rises from max_lr/div_factor to `max_lr`, then falls to its first value over `final_div_factor`.

    The rise takes the share `pct_start` of `total_steps`, or of `epochs` × `steps_per_epoch`. With `cycle_momentum`,
    the momentum, or Adam's first beta, goes the opposite way. With `three_phase`, the fall first mirrors the rise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs its length. Pass total_steps, or epochs and steps_per_epoch.")
            total_steps = self._number("epochs", epochs, 1) * self._number("steps_per_epoch", steps_per_epoch, 1)
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError(f"{type(optimizer).__name__} has no momentum to cycle. Pass cycle_momentum=False.")
        self.total_steps = self._number("total_steps", total_steps, 1)
        self.pct_start = self._number("pct_start", pct_start, 0, 1)
        self.anneal_strategy = self._choice("anneal_strategy", anneal_strategy, "cos", "linear")
        self.final_div_factor = self._number("final_div_factor", final_div_factor, 1e-30)
        self.cycle_momentum, self.three_phase = cycle_momentum, three_phase
        self.max_lrs = [self._number("max_lr", one) for one in self._each("max_lr", max_lr)]
        self.base_momenta = [self._number("base_momentum", one) for one in self._each("base_momentum", base_momentum)]
        self.max_momenta = [self._number("max_momentum", one) for one in self._each("max_momentum", max_momentum)]
        div_factor = self._number("div_factor", div_factor, 1e-30)
        for group, peak in zip(optimizer.param_groups, self.max_lrs, strict=True):
            group["initial_lr"] = peak / div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR was stepped more than its {self.total_steps} times. Raise total_steps.")
        return [
            self._value(base, peak, base / self.final_div_factor) for base, peak in zip(self.base_lrs, self.max_lrs)
        ]

    def _value(self, first: float, middle: float, last: float) -> float:
        rise = self.pct_start * self.total_steps - 1
        corners = [(0, first), (rise, middle), *[(2 * rise, first)] * self.three_phase, (self.total_steps - 1, last)]
        for (start, low), (end, high) in zip(corners, corners[1:]):
            if self.last_epoch <= end:
                done = (self.last_epoch - start) / (end - start) if end != start else 1
                done = done if self.anneal_strategy == "linear" else (1 - math.cos(math.pi * done)) / 2
                return low * (1 - done) + high * done
        return last

    def _advance(self) -> None:
        super()._advance()
        self._set_momenta()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        self._set_momenta()

    def _set_momenta(self) -> None:
        if self.cycle_momentum:
            for group, low, high in zip(self.optimizer.param_groups, self.base_momenta, self.max_momenta):
                value = self._value(high, low, high)
                group.update({"betas": (value, *group["betas"][1:])} if "betas" in group else {"momentum": value})


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for more than `patience` steps.

    To improve is to beat the best so far by `threshold`, as a share of it or ("abs") as an amount. After a cut,
    `cooldown` steps are not counted. No rate goes below `min_lr`, and a cut of at most `eps` is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self.mode = self._choice("mode", mode, "min", "max")
        self.threshold_mode = self._choice("threshold_mode", threshold_mode, "rel", "abs")
        self.factor, self.patience = self._number("factor", factor, below=1), self._number("patience", patience)
        self.threshold, self.cooldown = self._number("threshold", threshold), self._number("cooldown", cooldown)
        self.min_lrs = [self._number("min_lr", one) for one in self._each("min_lr", min_lr)]
        self.eps, self.best = self._number("eps", eps), math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Judge one value of the metric: a number or a tensor."""
        recording.refuse("Stepping a schedule", "Call scheduler.step(metric) between calls, which records nothing.")
        value, sign = float(metrics), 1 if self.mode == "max" else -1
        self.last_epoch += 1
        margin = self.threshold * (abs(self.best) if self.threshold_mode == "rel" and math.isfinite(self.best) else 1)
        self.num_bad_epochs += 1
        if sign * (value - self.best) > margin:
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._set(self.get_lr())
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def get_lr(self) -> list[float]:
        """Each group's rate after a cut."""
        floors = self._each("min_lr", self.min_lrs)
        cuts = [(rate, max(rate * self.factor, floor)) for rate, floor in zip(self.get_last_lr(), floors, strict=True)]
        return [new if old - new > self.eps else old for old, new in cuts]
