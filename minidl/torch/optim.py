"""`torch.optim` and its `lr_scheduler`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from minidl import optim
from minidl.autograd.modes import setting
from minidl.io.arrays import is_array
from minidl.optim.groups import parameters_of
from minidl.tensors import Tensor
from minidl.tensors.creation import tensor
from minidl.torch._spelling import adapted_class, exported, publish

__all__ = ["Optimizer"]


class Optimizer(optim.Optimizer):
    """The base of the built-in optimizers, and of a user's own that has `defaults`, `state` and a `step` method."""

    def __init__(self, params: Any, defaults: Mapping[str, Any] | None = None, **hyperparameters: Any) -> None:
        self._own_state: dict[Tensor, dict[str, Any]] | None = None
        if hasattr(self, "rule"):
            super().__init__(params, **hyperparameters)
            return
        self.defaults, self.param_groups, self._own_state = dict(defaults or {}), [], defaultdict(dict)
        listed = list(params)
        for group in listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    @classmethod
    def _check(cls, group: Mapping[str, Any]) -> None:
        if hasattr(cls, "rule"):
            super()._check(group)

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        """Each parameter's state by name."""
        if self._own_state is not None:
            return self._own_state
        found = ((one, self._state.existing(one)) for one in parameters_of(self))
        return defaultdict(dict, {one: {key: Tensor(kept[key]) for key in kept} for one, kept in found if kept})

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
publish(f"{__name__}.optimizer", Optimizer=Optimizer)
publish(f"{__name__}.lr_scheduler", **_SCHEDULES)
