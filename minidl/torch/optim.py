"""`torch.optim` and its `lr_scheduler`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from minidl import optim
from minidl.autograd.modes import setting
from minidl.io.arrays import is_array
from minidl.optim.groups import overwrite, parameters_of
from minidl.tensors import Tensor
from minidl.tensors.creation import tensor
from minidl.torch._spelling import adapted_class, alias, exported, publish
from minidl.torch._types import Mirror

__all__ = ["Optimizer"]


class _States(Mirror):
    def __missing__(self, parameter: Tensor) -> Any:
        return self._write(parameter, {})


class Optimizer(optim.Optimizer):
    """The base of the built-in optimizers, and of a user's own that has `defaults`, `state` and a `step` method."""

    _own_state: dict[Tensor, dict[str, Any]] | None = None

    def __init__(self, params: Any, defaults: Mapping[str, Any] | None = None, **hyperparameters: Any) -> None:
        if hasattr(self, "rule"):
            super().__init__(params, **hyperparameters)
            return
        self.defaults, self.param_groups, self._own_state = dict(defaults or {}), [], defaultdict(dict)
        listed = list(params)
        for group in listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)
            # Such a `step` may write into its lists, which a group would hold as tuples.
            lists = {key: one for key, one in (self.defaults | group).items() if type(one) is list and key != "params"}
            dict.update(self.param_groups[-1], lists)

    @classmethod
    def _check(cls, group: Mapping[str, Any]) -> None:
        if hasattr(cls, "rule"):
            super()._check(group)

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        """Each parameter's state by name."""
        if self._own_state is not None:
            return self._own_state
        found = {one: self._kept(one) for one in parameters_of(self) if self._state.existing(one)}
        return _States(found, self._replace, lambda one: self._replace(one, {}))

    @state.setter
    def state(self, states: dict[Tensor, dict[str, Any]]) -> None:
        if not hasattr(self, "rule"):
            self._own_state = states
        for one in parameters_of(self) if hasattr(self, "rule") else ():
            self._replace(one, states.get(one, {}))

    def _kept(self, parameter: Tensor) -> Mirror:
        """A rule's state. Compiled steps hold its arrays, so a write goes into them, and a deletion restarts one."""

        def starts() -> dict[str, float]:
            group = next(one for one in self.param_groups if id(parameter) in map(id, one["params"]))
            return {"master": 0} | self._starts(group)

        def write(key: str, value: Any) -> Tensor:
            if key not in starts():
                raise NotImplementedError(f"{type(self).__name__} keeps no {key!r}. Keep it in a dict of your own.")
            (array,) = self._state.arrays(parameter, {key: 0})
            overwrite(array, value)
            return Tensor(array)

        found = {key: Tensor(array) for key, array in self._state.existing(parameter).items()}
        return Mirror(found, write, lambda key: write(key, starts().get(key, 0)))

    def _replace(self, parameter: Tensor, values: Mapping[str, Any]) -> Mirror:
        kept = self._kept(parameter)
        for key in kept.keys() - values.keys():
            del kept[key]
        kept.update(values)
        return kept

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, after calling `closure` if there is one, whose result it returns."""
        loss = None if closure is None else setting(taping=True)(closure)()
        super().step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        if self._own_state is None:
            return super().state_dict()
        numbers = {one: number for number, one in enumerate(parameters_of(self))}
        groups = [{**group, "params": [numbers[one] for one in group["params"]]} for group in self.param_groups]
        return {"state": {numbers[one]: state for one, state in self._own_state.items()}, "param_groups": groups}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if self._own_state is None:
            return super().load_state_dict(saved)
        parameters, state = parameters_of(self), defaultdict[Tensor, dict[str, Any]](dict)
        for number, values in saved["state"].items():
            for key, one in values.items():
                state[parameters[number]][key] = tensor(one, device=parameters[number].device) if is_array(one) else one
        for group, other in list(zip(self.param_groups, saved["param_groups"], strict=True)):
            group.update({**other, "params": group["params"]})
        self._own_state = state


_KINDS = ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop", "Muon")
_SCHEDULES = exported(optim.lr_scheduler, lambda kind: adapted_class(kind, f"{__name__}.lr_scheduler"))
_SCHEDULES |= dict.fromkeys(("LRScheduler", "_LRScheduler"), optim.lr_scheduler.LRScheduler)

publish(__name__, **{name: adapted_class(getattr(optim, name), __name__, Optimizer, name=name) for name in _KINDS})
publish(__name__, required=object())
alias(__name__, f"optimizer {' '.join(_KINDS).lower()}")
publish(f"{__name__}.lr_scheduler", **_SCHEDULES)
