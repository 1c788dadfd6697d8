"""The base of all optimizers: groups, state, and one launch that applies a rule to every parameter."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

from minidl.backend.core import copies, dtypes, recording
from minidl.backend.core.array import Array
from minidl.backend.core.compute import describe
from minidl.backend.core.device import Device, launch
from minidl.backend.core.kernel import Launch
from minidl.backend.core.operators import Fixed, sqrt
from minidl.distributed.group import Group
from minidl.distributed.shards import marked, shard_of
from minidl.functional.inputs import require_number
from minidl.optim.groups import ParamGroup, State, checked_values, overwrite, parameters_of, plain, trainable
from minidl.optim.update import Choices, count_step, formulas_of, pattern
from minidl.tensors.gradients import Rows, clear_grads, raw_grad, row_table
from minidl.tensors.tensor import Tensor

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]

# The launches of a step, in order. A weight that shares elements with an earlier one is updated a launch later.
_COUNT, _NORMS, _UPDATE = range(3)


class Optimizer(recording.Watched):
    """Applies an update rule to every parameter that has a gradient.

    A subclass defines `initial_state` and the formula `rule(weight, grad, *state, **hyperparameters)`, which returns
    the new weight and state. The rule gets the hyperparameters that it names, and on request `step`, which counts
    each parameter's updates from 1. If the class defines the formula `norms`, with the same arguments, the rule gets
    as `norms` the Euclidean norm, over the whole tensor, of each value that it returns.

    Args:
        params: Tensors, or dicts that each hold "params" and the hyperparameters that differ for them.
        lr: The learning rate.
        weight_decay: λ in g ← g + λw. A rule that names `weight_decay` applies it itself instead.
        maximize: Whether to climb the gradient.
        hyperparameters: Numbers and tuples of numbers reach the rule as symbols; bools, strings and None as they are.

    Attributes:
        param_groups: For each group, a dict of its "params" and its hyperparameters, which may be set.
        defaults: The hyperparameters of a group that does not name its own.
    """

    initial_state: Any = ()
    """Each state's first value, as a tuple or by name; or a method that gives them for a group. None: not kept."""
    rule: ClassVar[Callable[..., Any]]
    norms: ClassVar[Callable[..., Any] | None] = None
    _limits: ClassVar[dict[str, float]] = {}  # Hyperparameters that must be in [0, limit).
    _arguments: ClassVar[dict[str, Any]]  # A built-in optimizer's constructor takes these, with these defaults.

    def __init_subclass__(cls) -> None:
        if "_arguments" in vars(cls):
            cls.__init__ = _constructor(cls, cls._arguments)  # type: ignore[method-assign]

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0,
        maximize: bool = False,
        **hyperparameters: Any,
    ) -> None:
        name = type(self).__name__
        if not hasattr(self, "rule"):
            raise TypeError(f"{name} has no update rule. Define rule(weight, grad, *state, **hyperparameters).")
        given = {"lr": lr, **hyperparameters, "weight_decay": weight_decay, "maximize": maximize}
        self.defaults = {key: plain(value) for key, value in given.items()}
        self._check(self.defaults)
        self.param_groups: list[ParamGroup] = []
        self._state = State()
        listed: Any = list(params) if isinstance(params, Iterable) and not isinstance(params, _WHOLE) else params
        grouped = isinstance(listed, list) and any(isinstance(one, Mapping) for one in listed)
        for group in listed if grouped else [listed if isinstance(listed, Mapping) else {"params": listed}]:
            self.add_param_group(group)
        if not parameters_of(self):
            raise ValueError(f"{name} got no parameters. Pass model.parameters(), from a model that has some.")

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Train more parameters: a dict of "params" and the hyperparameters that differ for them."""
        name = type(self).__name__
        recording.refuse("Adding a parameter group", "Add it between calls.")
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError(f'{name} needs each group as a dict with the key "params". Do not mix dicts and tensors.')
        for key in group.keys() - self.defaults.keys():
            for meant in difflib.get_close_matches(key, self.defaults, 1, 0.85):
                raise ValueError(f"{name} has no hyperparameter {key!r}. Did you mean {meant!r}?")
        parameters = trainable(name, group["params"])
        if not {id(one) for one in parameters_of(self)}.isdisjoint(map(id, parameters)):
            raise ValueError(f"{name} got one parameter in two groups. Keep it in one of them.")
        added = ParamGroup({**self.defaults, **group, "params": parameters}, type(self)._check)
        self.param_groups = [*self.param_groups, added]

    @property
    def lr(self) -> float:
        """The learning rate, which can be read and set while all groups agree on it."""
        rates = recording.guard("the learning rate", lambda: tuple(group["lr"] for group in self.param_groups))
        if len(set(rates)) > 1:
            raise ValueError(f'The groups have the learning rates {rates}. Use optimizer.param_groups[i]["lr"].')
        return rates[0]

    @lr.setter
    def lr(self, value: float) -> None:
        _ = self.lr  # One value must not erase the groups' differences.
        for group in self.param_groups:
            group["lr"] = value

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient; or with `set_to_none=False`, fill those that exist with zeros."""
        clear_grads(parameters_of(self), set_to_none)

    def step(self) -> None:
        """Update every parameter that has a gradient. Nothing changes after a bad label or a float16 overflow."""
        launches: dict[tuple[int, Device], list[Launch]] = defaultdict(list)
        written: dict[Any, list[tuple[Array, list[Array]]]] = defaultdict(list)
        partial_norms: list[tuple[Group, Array]] = []
        for group in self.param_groups:
            choices = recording.guard(f"a setting of {type(self).__name__}", functools.partial(self._choices, group))
            starts, numbers = self._starts(group), {}
            for parameter in group["params"]:
                weight, gradient = recording.read(parameter, "_data"), raw_grad(parameter)
                device = weight.buffer.device
                if gradient is None or not weight.size:
                    continue
                if device not in numbers:
                    numbers[device] = _numbers(device, group, choices)
                lowered = copies.live_copies(weight)
                prepared = self._prepare(parameter, gradient, group)
                *works, norms = self._kernels(parameter, *prepared, lowered, choices, starts, numbers[device])
                if norms and (shard := shard_of(parameter)) is not None:
                    partial_norms += [(shard.group, norm) for norm in norms]
                earlier = written[weight.buffer]
                turn = _UPDATE + sum(weight.overlaps(other) for other, _ in earlier) if earlier else _UPDATE
                for phase, work in zip((_COUNT, _NORMS, turn), works):
                    if work is not None and work.kernel.outer_size:
                        launches[phase, device].append(work)
                earlier.append((weight, lowered))
        for phase, device in sorted(launches, key=lambda key: key[0]):
            while phase >= _UPDATE and partial_norms:
                ranks, norm = partial_norms.pop()
                norm[...] = sqrt(ranks.all_reduce(Tensor(norm * norm)).data)
            launch(device, *launches[phase, device])
        for updated in written.values():
            for weight, lowered in updated:
                copies.mark_written(weight, lowered)

    def _prepare(self, parameter: Tensor, gradient: Tensor | Rows, group: Any) -> tuple[Tensor | Rows, tuple[Any, ...]]:
        """The gradient to apply, and operands that come from the whole tensor. The rule gets them after its norms."""
        return gradient, ()

    def _kernels(
        self,
        parameter: Tensor,
        gradient: Tensor | Rows,
        extras: tuple[Any, ...],
        lowered: list[Array],
        choices: Choices,
        starts: dict[str, float],
        numbers: list[Any],
    ) -> tuple[Launch | None, Launch | None, Launch, tuple[Array, ...]]:
        """The kernels that count one parameter's step, take its norms, and update it; and those norms."""
        weight, formulas = parameter.data, formulas_of(type(self))
        status = weight.buffer.device.status
        state = self._state.arrays(parameter, _with_master(parameter, starts))
        facts = None
        if isinstance(gradient, Tensor) and not (extras or formulas.hook) and recording.current.recorder is None:
            facts = choices, numbers, id(weight), [one.buffer for one in (weight, *state, *lowered)]
            if last := self._state.updates.again(parameter, facts, gradient.data):
                return last[0], None, last[1], ()
        step = state.pop() if choices.counts_steps else None
        count = None if step is None else describe(count_step, (step, *status.gate), out=[step])[1]
        stored: list[Any] = [*lowered, weight, *state]
        if isinstance(gradient, Rows):
            row, values, stored = gradient.places, gradient.values.data, list(map(row_table, stored))
        else:
            row, values = None, gradient.data
        operands: tuple[Any, ...] = (choices, row, values, step, *stored[len(lowered) :], *numbers)
        measure, norms = None, ()
        if formulas.hook is not None:
            _, measure, norms = describe(formulas.norms, operands, tuple(range(weight.ndim)))
        repeats = Fixed(len(lowered) + (weight.dtype in dtypes.HALVES))
        operands += (*status.gate, repeats, *norms, *extras)
        _, update, _ = describe(formulas.update, operands, out=[*stored, status.nonfinite])
        if facts:
            self._state.updates.keep(parameter, facts, values, count, update)
        return count, measure, update, norms

    def state_dict(self) -> dict[str, Any]:
        """The live "state" by parameter number, "param_groups" with those numbers, as in PyTorch, and "kind"."""
        state, groups, first = {}, [], 0
        for group in self.param_groups:
            for number, parameter in enumerate(group["params"], first):
                if self._state.existing(parameter):
                    self._state.arrays(parameter, _with_master(parameter, self._starts(group)))
                    state[number] = {
                        name: marked(array, None if name == "step" else shard_of(parameter))
                        for name, array in self._state.existing(parameter).items()
                    }
            groups.append({**group, "params": list(range(first, first + len(group["params"])))})
            first += len(group["params"])
        return {"state": state, "param_groups": groups, "kind": type(self).__name__}

    def _state_layout(self) -> dict[str, Any]:
        """For `md.load`: `state_dict` with each parameter in the place of its state, which may not exist yet."""
        pairs = [(parameter, group) for group in self.param_groups for parameter in group["params"]]
        state = [dict.fromkeys(("master", *self._initial(group)), parameter) for parameter, group in pairs]
        return {"state": dict(enumerate(state))}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` gave, as tensors or NumPy arrays. If any of it does not fit, nothing changes."""
        name = type(self).__name__
        recording.refuse("Loading an optimizer's state", "Load it between calls.")
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise ValueError(f'{name} needs a dict of "state" and "param_groups", as its state_dict() returns.')
        ours, theirs = ([len(one["params"]) for one in groups] for groups in (self.param_groups, saved["param_groups"]))
        if ours != theirs:
            raise ValueError(
                f"{name} has groups of {ours} parameters but the saved ones have {theirs}. Make them alike."
            )
        settings, loads = [], []
        for group, other in zip(self.param_groups, saved["param_groups"], strict=True):
            faults = [f"is {saved['kind']}'s"] if saved.get("kind", name) != name else []
            faults += [f"lacks {missing}"] if (missing := sorted(self.defaults.keys() - other.keys())) else []
            if faults:
                raise ValueError(
                    f"The saved state {' and '.join(faults)}, so it is not {name}'s. Use the optimizer that saved it."
                )
            settings.append(ParamGroup({**other, "params": group["params"]}, self._check))
            for parameter, number in zip(group["params"], other["params"], strict=True):
                loads.append((parameter, self._checked(parameter, number, saved["state"].get(number), settings[-1])))
        for group, new in zip(self.param_groups, settings, strict=True):
            group.update(new)
        for parameter, values in loads:
            for array, value in zip(self._state.arrays(parameter, dict.fromkeys(values, 0)), values.values()):
                overwrite(array, value)

    def _checked(self, parameter: Tensor, number: int, saved: Any, group: Mapping[str, Any]) -> dict[str, Any]:
        """What to write into a parameter's state: the saved values, and first values for whatever else exists."""
        name, starts = type(self).__name__, self._starts(group)
        values = {key: starts.get(key, 0) for key in self._state.existing(parameter)}
        if saved:
            if missing := sorted(starts.keys() - saved.keys()):
                raise ValueError(
                    f"{name} needs {missing} for parameter {number} but the saved state has {list(saved)}."
                )
            # In the saved order, not a set's: all ranks must list their state alike.
            for key in filter({*self._initial(group), *_with_master(parameter, starts)}.__contains__, saved):
                shape = () if key == "step" else parameter.shape
                values[key] = checked_values(name, f"{key} of parameter {number}", saved[key], shape)
        return values

    def __repr__(self) -> str:
        listed = [", ".join(f"{key}={group[key]!r}" for key in self.defaults) for group in self.param_groups]
        return f"{type(self).__name__}({'; '.join(listed)})"

    @classmethod
    def _check(cls, group: Mapping[str, Any]) -> None:
        for name, limit in {"lr": math.inf, "weight_decay": math.inf, **cls._limits}.items():
            for value in group[name] if name == "betas" else [group[name]]:
                require_number(cls.__name__, name, value, below=limit)

    def _counts_steps(self, group: Mapping[str, Any]) -> bool:
        return "step" in formulas_of(type(self)).names

    def _initial(self, group: Mapping[str, Any]) -> Mapping[str, float | None]:
        initial = self.initial_state(group) if callable(self.initial_state) else self.initial_state
        if not isinstance(initial, Mapping):
            return {f"state{number}": value for number, value in enumerate(initial)}
        if initial.keys() & {"step", "master"}:
            raise ValueError(
                f'{type(self).__name__} cannot call a state "step" or "master": both are taken. Rename it.'
            )
        return initial

    def _starts(self, group: Mapping[str, Any]) -> dict[str, float]:
        """The first value of each array that is kept for a parameter of `group`, the step count last."""
        kept = {name: value for name, value in self._initial(group).items() if value is not None}
        return {**kept, "step": 0} if self._counts_steps(group) else kept

    def _choices(self, group: Mapping[str, Any]) -> Choices:
        formulas = formulas_of(type(self))
        decays = group["weight_decay"] != 0 and "weight_decay" not in formulas.names
        names = [name for name in self.defaults if formulas.takes_all or name in formulas.names]
        return Choices(
            tuple((name, value is not None) for name, value in self._initial(group).items()),
            tuple({name: pattern(group[name]) for name in names + ["weight_decay"] * decays}.items()),
            self._counts_steps(group),
            decays,
            bool(group["maximize"]) and "maximize" not in formulas.names,
        )


_WHOLE = Tensor | Mapping | set | frozenset  # Iterables that are not a sequence of parameters or of groups.


def _constructor(kind: Any, defaults: Mapping[str, Any]) -> Any:
    """`__init__(self, params, <defaults>, *, maximize=False)`, which hands all of them to the base class."""

    def __init__(*args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"{kind.__name__}() {error}. It takes params, {', '.join(defaults)} and maximize."
            ) from None
        given.apply_defaults()
        super(kind, given.arguments.pop("self")).__init__(**given.arguments)

    new = inspect.Parameter
    positional = {"self": new.empty, "params": new.empty, **defaults}
    listed = [new(key, new.POSITIONAL_OR_KEYWORD, default=value) for key, value in positional.items()]
    signature = inspect.Signature([*listed, new("maximize", new.KEYWORD_ONLY, default=False)])
    vars(__init__)["__signature__"] = signature
    return __init__


def _with_master(parameter: Tensor, starts: dict[str, float]) -> dict[str, float]:
    # The update takes the weight in place of a master that disagrees with it, so any first value will do.
    return {"master": 0, **starts} if parameter.dtype in dtypes.HALVES else starts


def _numbers(device: Device, group: ParamGroup, choices: Choices) -> list[Any]:
    """An operand for each number among the settings, in the order in which the formula takes them."""

    def read(path: tuple[Any, ...]) -> float:
        value: Any = group
        for key in path:
            value = value[key]
        return float(value)

    def operands(shape: Any, *path: Any) -> list[Any]:
        if type(shape) is tuple:
            return [operand for index, one in enumerate(shape) for operand in operands(one, *path, index)]
        return [recording.late(device, (id(group), *path), lambda: read(path))] if shape is float else []

    return [operand for name, shape in choices.settings for operand in operands(shape, name)]
