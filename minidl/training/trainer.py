"""`Trainer`: from arrays to a trained, evaluated and checkpointed model, at the compiled step's speed."""

from __future__ import annotations

import copy
import functools
import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from minidl import costs, optim
from minidl.autograd.modes import no_grad
from minidl.backend.core import dtypes, recording
from minidl.data.batches import whole_number
from minidl.data.lengths import LengthBatches
from minidl.data.parts import Parts, each
from minidl.distributed import Group
from minidl.functional.inputs import require_number
from minidl.modules.modes import in_mode, lock_of
from minidl.modules.module import Module
from minidl.optim.groups import parameters_of
from minidl.tensors.tensor import Tensor
from minidl.training.checkpoints import Checkpoint, Position
from minidl.training.history import History
from minidl.training.inputs import Batches, Inputs
from minidl.training.judging import OfEmbeddings
from minidl.training.metrics import Mean, Tally, named_metrics
from minidl.training.objective import call, cost_of, modules_of, sharing_ranks
from minidl.training.ranks import Ranks
from minidl.training.run import Run, require_own_paths
from minidl.training.steps import EvaluationSteps, TrainingSteps

_PRECISIONS = ("auto", "float32", "bfloat16", "float16")


class Trainer(recording.Watched):
    """Trains, evaluates and runs a model, in compiled steps.

    Args:
        model: A module. The trainer works on the device that its parameters are on.
        cost: Called as `cost(model(x), y)`. Override `loss` for anything else.
        optimizer: Needed only by `fit`.
        precision: "float32"; or "bfloat16" or "float16" for products and convolutions, the latter with loss scaling.
            "auto" takes the fastest that the model's device has: float32 on the CPU.
        scheduler: A schedule of the learning rate. `ReduceLROnPlateau` is given the validation loss, if there is one.
        schedule_every: "step" or "epoch"; required with a scheduler.
        metrics: A list, or a dict by name, of "accuracy", "top5", "auc", "f1", "recall@1", "tar@1e-3" and the like,
            functions as in `Mean`, and objects with `reset()`, `update(prediction, target)` and `compute()`.
        max_grad_norm: A limit on the joint norm of all gradients.
        accumulate: How many batches make one update, which equals that of one large batch.
        group: The processes that share each batch, from `md.distributed.init()`.
        schedule_monitor: The key of the history that `ReduceLROnPlateau` is given, in place of the loss.
        compile: With False every step runs eagerly: for debugging, or for a model that reads tensors on the host.

    >>> x, y, x_test, y_test = data.digits()
    >>> model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    >>> trainer = md.Trainer(model, costs.CrossEntropy(), optim.Adam(model.parameters(), lr=0.02))
    >>> history = trainer.fit(x / 16, y, epochs=5)
    >>> trainer.evaluate(x_test / 16, y_test)["accuracy"] > 0.8
    True

    Attributes:
        model: The module that it trains.
        cost: The cost that it was given, or None.
        optimizer: The optimizer that it was given, or None.
        scheduler: The schedule that it was given, or None.
        scaler: Its `LossScaler`, which is enabled only for float16.
    """

    def __init__(
        self,
        model: Module,
        cost: Any = None,
        optimizer: Any = None,
        precision: str = "float32",
        scheduler: Any = None,
        schedule_every: str | None = None,
        metrics: Any = (),
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        group: Group | None = None,
        *,
        schedule_monitor: str | None = None,
        compile: bool = True,
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"Trainer needs a Module as its model but got {model!r}. It compiles the step itself.")
        if cost is not None and (isinstance(cost, type) or not callable(cost)):
            raise TypeError(f"Trainer needs a cost such as costs.CrossEntropy() second but got {cost!r}.")
        if optimizer is not None and not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"Trainer needs an optimizer such as optim.Adam(model.parameters()) but got {optimizer!r}.")
        if str(precision) not in _PRECISIONS:
            raise ValueError(f'precision must be "float32", "bfloat16" or "float16", or "auto", but is {precision!r}.')
        if str(precision) == "auto":
            precision = Inputs.of(model, None).device.fastest_dtype
        if max_grad_norm is not None:
            require_number("Trainer", "max_grad_norm", max_grad_norm, float(np.finfo(dtypes.float32).tiny))
        self.model, self.cost, self.optimizer, self.precision = model, cost, optimizer, str(precision)
        self.scheduler, self.schedule_every, self.schedule_monitor = scheduler, schedule_every, schedule_monitor
        self.max_grad_norm, self.accumulate = max_grad_norm, whole_number("accumulate", accumulate, 1)
        self.scaler = optim.LossScaler(enabled=self.precision == "float16")
        self._metrics, self._ranks, self._compiles = named_metrics(metrics), Ranks(group), compile
        self._check_schedule()
        self._position, self._batch_size, self._augment = Position(), 128, None
        self._fields: dict[str, tuple[Any, ...]] = {}
        self._run: Run | None = None
        self._training_steps: TrainingSteps | None = None
        self._evaluation_steps: EvaluationSteps | None = None

    @property
    def epoch(self) -> int:
        """How many epochs the present or latest run has finished."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """How many steps it has taken, with those that float16 skipped for overflow (`scaler.skipped_steps`)."""
        return self._position.step

    @property
    def step_loss(self) -> float:
        """The latest step's loss, over this rank's rows; NaN before the first. Reading it waits for the device."""
        return self._training_steps.tally.step_loss() if self._training_steps and self.step else float("nan")

    @property
    def history(self) -> History:
        """Its measures by epoch. They are here even if `fit` raised."""
        return self._position.history

    @property
    def group(self) -> Group:
        """The processes that train together: by default this one alone."""
        return self._ranks.group

    def loss(self, x: Any, y: Any) -> Tensor:
        """A batch's loss: `cost(model(x), y)`, where a tuple's members become arguments. Override it freely."""
        if self.cost is None:
            raise ValueError("This Trainer has no cost. Pass one, or override Trainer.loss(x, y).")
        if y is None and isinstance(self.cost, costs.Cost):
            raise ValueError(
                f"{type(self.cost).__name__} needs targets, but there is no y. Pass y apart from x (for an "
                "autoencoder, x again), or batches of (x, y), or override Trainer.loss(x, y)."
            )
        return cost_of(self.cost, call(self.model, x), y)

    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int = 1,
        batch_size: int = 128,
        validation: Any = None,
        augment: Any = None,
        drop_last: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
        callbacks: Iterable[Any] = (),
        progress: bool = True,
        *,
        sample_weight: Any = None,
        sampler: Any = None,
    ) -> History:
        """Train up to epoch `epochs`, counting from 0 or from a resumed checkpoint.

        Args:
            x: An array, list, pandas frame, tensor, memory map or HDF5 data set, or a tuple or dict of those, which
                are shuffled anew for each epoch. Or, with no `y`, a data set that is indexed by sample, such as
                `data.ImageFolder`; or an iterable of batches, (x, y) or dicts, or a function making one.
            y: The targets, in the same forms.
            epochs: The number of the last epoch.
            batch_size: The samples in a batch, over all ranks. A leftover of one joins the batch before it.
            validation: (x, y), a data set or an iterable of batches, evaluated after each epoch.
            augment: A `data.Augment`, whose normalisation `evaluate` and `predict` then apply too; or a function of a
                training batch's `x`, made of tensor operations.
            drop_last: Whether to leave out a short last batch.
            checkpoint: An HDF5 file, written after each epoch and on Ctrl-C.
            resume: Whether to continue from `checkpoint`, if it exists. Without this it must not exist.
            callbacks: Objects with any of `Callback`'s methods.
            progress: Whether to show a bar, on a terminal.
            sample_weight: How much each sample counts in the loss.
            sampler: Chooses each epoch's samples in place of a shuffle: `data.ClassBalanced()` or `data.PK(k)`.

        Raises:
            FloatingPointError: If the loss, a gradient or a weight becomes NaN or infinite.
        """
        epochs = whole_number("epochs", epochs, 0)
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
        if self._run is not None:
            raise RuntimeError("This Trainer is already in fit. A callback may call evaluate, predict and stop.")
        if resume and checkpoint is None:
            raise ValueError("resume=True needs a file to resume from. Pass checkpoint=path too.")
        self._check_trainable()
        require_own_paths(checkpoint, callbacks)
        inputs = Inputs.of(self.model, augment)
        batches = inputs.batches(x, y, batch_size, drop_last, sample_weight, sampler)
        held_out = None if validation is None else inputs.validation(validation, batch_size)
        fields = batches.fields
        if held_out is not None:
            held_out.expect(fields)
        steps = self._steps_for(inputs, batches, held_out)
        self._position, self._batch_size, self._augment, self._fields = Position(), batch_size, augment, fields
        file = None
        if checkpoint is not None:
            functions = {"augment": augment, "sampler": sampler, "x": x if callable(x) else None}
            file = Checkpoint(checkpoint, self, self._position, steps.tally, callbacks, functions)
        evaluate = functools.partial(self._evaluate, inputs)
        self._run = Run(self, self._position, self._ranks, steps, batches, held_out, evaluate, file)
        try:
            self._run.fit(epochs, resume, callbacks, progress)
        finally:
            self._run = None
        return self.history

    def stop(self) -> None:
        """From a callback: end `fit` at this step boundary, with a checkpoint."""
        if self._run is not None:
            self._run.stopping = True

    def evaluate(self, x: Any, y: Any = None, batch_size: int | None = None, augment: Any = None) -> dict[str, float]:
        """The "loss" and the metrics, in eval mode. With no metrics, a classifier's "accuracy" is given.

        `batch_size` and `augment`, which here only normalises, are by default those of the latest `fit`.
        """
        with lock_of(self.model):
            inputs, batches = self._as_in_fit(x, y, batch_size, augment)
            self._ranks.require_equal("data to evaluate", batches.settings)
            run = self._run  # For another thread, an epoch may start at any time.
            inside_epoch = run is not None and (self._position.batches or run.thread != threading.get_ident())
            with self._evaluation_steps_for(inputs).tally.on_copies() if inside_epoch else nullcontext():
                return self._evaluate(inputs, batches)

    def predict(self, x: Any, batch_size: int | None = None, augment: Any = None) -> Any:
        """The model's outputs in eval mode, as an array or a tuple of them. The arguments are as in `evaluate`."""
        with lock_of(self.model), no_grad(), in_mode(False, self.model):
            inputs, batches = self._as_in_fit(x, None, batch_size, augment)
            step = self._evaluation_steps_for(inputs).predict
            outputs = [each(Tensor.numpy, step(batch)) for batch in batches]
        order = np.argsort(np.concatenate(x.rows())) if isinstance(x, LengthBatches) else slice(None)
        if isinstance(outputs[0], dict):
            return {key: _joined([one[key] for one in outputs])[order] for key in outputs[0]}
        if isinstance(outputs[0], tuple):
            return tuple(_joined(parts)[order] for parts in zip(*outputs))
        return _joined(outputs)[order]

    @property
    def _has_own_loss(self) -> bool:
        return getattr(self.loss, "__func__", None) is not Trainer.loss

    @property
    def _verifies(self) -> bool:
        """Whether held-out identities may be new ones, for which the cost has no centres and so no loss."""
        judges = any(isinstance(one, OfEmbeddings) for one in self._metrics.values())
        return judges and getattr(self.cost, "target_kind", None) == "identities"

    def _as_in_fit(self, x: Any, y: Any, batch_size: int | None, augment: Any) -> tuple[Inputs, Batches]:
        inputs = Inputs.of(self.model, augment or self._augment)
        batches = inputs.batches(x, y, self._batch_size if batch_size is None else batch_size)
        batches.expect(self._fields)
        return inputs, batches

    def _evaluate(self, inputs: Inputs, batches: Iterable[Parts]) -> dict[str, float]:
        with lock_of(self.model):
            steps = self._evaluation_steps_for(inputs)
            steps.tally.reset()
            steps.audit()
            with no_grad(), in_mode(False, self.model, self.cost):
                for batch in batches:
                    if (pair := steps.evaluate(self._ranks.own_rows(batch))) is not None:
                        steps.tally.add_outside(pair)
            return steps.tally.results()

    def _steps_for(self, inputs: Inputs, batches: Batches, validation: Batches | None) -> TrainingSteps:
        """The latest run's steps if they suit this one, so that nothing is recorded again."""
        steps, validation = self._training_steps, None if self._verifies else validation
        window = batches.open_window(steps.window if steps else None)
        targets = {"y": batches.columns.get("y"), "The validation y": validation and validation.columns.get("y")}
        labels = {name: column.values for name, column in targets.items() if column and not column.on_disk}
        if steps is None or (steps.inputs, steps.window) != (inputs, window) or not steps.labels.accepts(labels):
            metrics = {name: one for name, one in self._metrics.items() if not isinstance(one, OfEmbeddings)}
            tally = Tally(metrics, self._ranks)
            steps = self._training_steps = TrainingSteps(self, inputs, window, tally, self._ranks, self._compiles)
            steps.labels.accepts(labels)
        return steps

    def _evaluation_steps_for(self, inputs: Inputs) -> EvaluationSteps:
        classifies = getattr(self.cost, "target_kind", None) in ("classes", "binary") and sharing_ranks(self.cost) == 1
        metrics = self._metrics or named_metrics("accuracy" if classifies and not self._has_own_loss else None)
        steps = self._evaluation_steps
        if steps is None or (steps.inputs, steps.tally.metrics.keys()) != (inputs, metrics.keys()):
            # Copies, so that an evaluation from a callback leaves the epoch's sums alone.
            metrics = {name: copy.copy(one) if isinstance(one, Mean) else one for name, one in metrics.items()}
            tally = Tally(metrics, self._ranks, has_loss=not self._verifies)
            steps = self._evaluation_steps = EvaluationSteps(self, inputs, tally, self._compiles)
        return steps

    def _check_schedule(self) -> None:
        scheduler, every = self.scheduler, self.schedule_every
        if every not in ("step", "epoch") and (scheduler is not None or every is not None):
            raise ValueError(
                f'A scheduler needs schedule_every="step" or "epoch", as its lengths count, but got {every!r}.'
            )
        if getattr(scheduler, "optimizer", self.optimizer) is not self.optimizer:
            raise ValueError("The scheduler belongs to another optimizer than the Trainer's. Make it from that one.")
        if not isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            if self.schedule_monitor is not None:
                raise ValueError("schedule_monitor names what ReduceLROnPlateau watches, but the scheduler is not one.")
        elif every != "epoch":
            raise ValueError('ReduceLROnPlateau judges the loss of an epoch, so it needs schedule_every="epoch".')
        elif scheduler.mode == "max" and self.schedule_monitor is None:
            raise ValueError(
                'ReduceLROnPlateau(mode="max") would be given the loss, which falls. '
                'Name a rising metric for it to watch: Trainer(..., schedule_monitor="val_accuracy").'
            )

    def _check_trainable(self) -> None:
        if self.optimizer is None:
            raise ValueError("fit needs an optimizer. Use Trainer(model, cost, optim.Adam(model.parameters())).")
        self._check_schedule()
        trained = {id(one) for one in parameters_of(self.optimizer) if one.requires_grad}
        if not trained:
            raise ValueError("Every parameter of the optimizer is frozen, so nothing can learn. Unfreeze some.")
        owned = [{id(one) for one in module.parameters() if one.requires_grad} for module in modules_of(self).values()]
        if not self._has_own_loss and all(map(trained.isdisjoint, owned)):
            raise ValueError("The optimizer holds none of this model's parameters. Make it from model.parameters().")
        if any(of_cost - trained for of_cost in owned[1:]):
            warnings.warn(
                f"The optimizer lacks the parameters of {type(self.cost).__name__}, so they will not learn. "
                "Give it [*model.parameters(), *cost.parameters()].",
                stacklevel=3,
            )


def _joined(outputs: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {one.shape[1:] for one in outputs}) > 1:
        raise ValueError(
            f"predict joins the batches' outputs, but their rows have the shapes {sorted(shapes)[:3]}. "
            "Pad all sequences to one length, or predict a batch at a time."
        )
    return np.concatenate(outputs)
