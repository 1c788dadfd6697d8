"""The compiled steps: one that trains on a batch, and those that evaluate and predict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from minidl.autograd.modes import autocast
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array, filled
from minidl.backend.core.compute import compute
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar
from minidl.compiler import compile
from minidl.data.parts import Parts, each
from minidl.data.window import Window
from minidl.distributed import average_gradients, sum_gradients
from minidl.optim.gradients import clip_grad_norm, scale_gradients, scaled_loss, with_gradients
from minidl.optim.groups import parameters_of
from minidl.tensors.gradients import set_raw_grad
from minidl.tensors.tensor import Tensor
from minidl.training import objective
from minidl.training.inputs import Inputs
from minidl.training.metrics import Tally, widened
from minidl.training.objective import Learner, Outcome, measure
from minidl.training.ranks import Ranks


def _shares(before: Scalar, weight: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    total = before + weight
    return total, where(total == 0, 0, before / total), where(total == 0, 0, weight / total)


class TrainingSteps:
    """Trains on one batch at a time. Given a `window` of samples on the device, a step gathers its batch by itself."""

    def __init__(
        self, learner: Learner, inputs: Inputs, window: Window | None, tally: Tally, ranks: Ranks, compiles: bool
    ) -> None:
        self.inputs, self.window, self.tally, self.labels = inputs, window, tally, objective.LabelCheck()
        self._learner, self._ranks, self._compiles = learner, ranks, compiles
        self._weight = filled(inputs.device, (), 0, dtypes.float64)  # Of the batches since the last update.
        self._steps: dict[tuple[int | None, bool, bool], Callable[..., Any]] = {}

    def run(self, batch: int | Parts, first: bool, update: bool) -> None:
        """Train on the window's next `batch` rows, or on a batch of tensors. `first` starts the gradients afresh."""
        if isinstance(batch, int):
            key = batch, first, update
            pair = (self._steps.get(key) or self._make(*key))()
        else:
            step = self._steps.get((None, first, update)) or self._make(None, first, update)
            pair = step(self._ranks.own_rows(batch))
        if pair is not None:
            self.tally.add_outside(pair)

    def audit(self) -> None:
        """Have the next steps check that their Python still does the same."""
        _audit(self._steps.values())

    def _make(self, size: int | None, first: bool, update: bool) -> Callable[..., Any]:
        def training_step(batch: Parts | None = None) -> Any:
            return self._step(batch, size, first, update)

        step = self._steps[size, first, update] = compile(training_step) if self._compiles else training_step
        return step

    def _step(self, batch: Any, size: int | None, first: bool, update: bool) -> Any:
        learner, window = self._learner, self.window
        if window is not None and size is not None:
            x, y, weighting = self.inputs.batch(window.arrays, window.next_rows(self._ranks.share(size)), training=True)
        else:
            x, y, weighting = self.inputs.batch(batch, None, training=True)
        optimized = parameters_of(learner.optimizer)
        parameters = [
            *optimized,
            *(one for part in objective.modules_of(learner).values() for one in part.parameters()),
        ]
        if first:
            for parameter in parameters:
                set_raw_grad(parameter, None)
        outcome = measure(learner, x, y, weighting, bool(self.tally.metrics))
        self._ranks.check_sharing(outcome.cost)
        if outcome.report is not None:
            self.labels.check(outcome.report, y)
            objective.warn_of_probabilities(outcome.cost, outcome.report.prediction)
        pair = self.tally.add(outcome, first)
        self._backward(parameters, outcome, first, update)
        if update:
            if learner.max_grad_norm is not None:
                learner.scaler.unscale(learner.optimizer)
                clip_grad_norm(optimized, learner.max_grad_norm)
            learner.scaler.step(learner.optimizer)
            learner.scaler.update()
        if window is not None and size is not None:
            window.advance(size)  # Last, so that all that reads the cursor may be fused into later kernels.
        return pair

    def _backward(self, parameters: list[Tensor], outcome: Outcome, first: bool, update: bool) -> None:
        """Add a batch to the gradients. Before an `update` they become those of all ranks' batches."""
        learner, group, loss, weight = self._learner, self._ranks.group, outcome.loss, outcome.weight
        if weight is None:
            learner.scaler.scale(loss).backward()
            if update:
                sum_gradients(parameters_of(learner.optimizer), group)
            return
        # Class centres get the whole batch's gradient, so all ranks must give the batch one share, and average each.
        whole = group.size > 1 and objective.sharing_ranks(outcome.cost) > 1
        if not (first and update):
            counted = self._ranks.total(weight, self.inputs.device) if whole else weight
            if first:
                self._weight[...] = counted
            else:  # The gradients stay the weighted mean of the batches so far: a sum could grow out of float16.
                shares = [self.inputs.device.empty((), dtypes.wide(loss.dtype)) for _ in range(2)]
                _, kept, added = compute(_shares, self._weight, counted, out=[self._weight, *shares])
                scale_gradients(with_gradients("Trainer", parameters), kept)
                loss = scaled_loss(loss, added)
            # Never 0 on all ranks, or a batch of ignored labels would erase the earlier gradients.
            weight = weight + 1e-30 if whole else self._weight
        learner.scaler.scale(loss).backward()
        if update or whole:
            share = Tensor(weight) if isinstance(weight, Array) else weight
            average_gradients(parameters_of(learner.optimizer), group, share)


class EvaluationSteps:
    """`evaluate` counts a batch in `tally`, and `predict` returns its output. Call them in eval mode, with no tape."""

    def __init__(self, learner: Learner, inputs: Inputs, tally: Tally, compiles: bool) -> None:
        self._learner, self.inputs, self.tally = learner, inputs, tally
        self.evaluate, self.predict = (compile(one) if compiles else one for one in (self._evaluate, self._predict))

    def audit(self) -> None:
        """Have the next evaluation check that its Python still does the same."""
        _audit([self.evaluate])

    def _evaluate(self, batch: Parts) -> Any:
        x, y, weighting = self.inputs.batch(batch, None, training=False)
        if not self.tally.has_loss:
            return self.tally.show(self._output(x), y, self._learner.cost)
        return self.tally.add(measure(self._learner, x, y, weighting, bool(self.tally.metrics)))

    def _predict(self, batch: Parts) -> Any:
        return self._output(self.inputs.batch(batch, None, training=False)[0])

    def _output(self, x: Any) -> Any:
        with autocast(self._learner.precision):
            return each(widened, objective.call(self._learner.model, x))


def _audit(steps: Iterable[Any]) -> None:
    for step in steps:
        if isinstance(step, compile):
            step.audit()
