"""What a checkpoint knows of a run besides its tensors: how it was set up, and what was changed on the way."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from minidl.optim.held import is_plain
from minidl.training.objective import Learner, modules_of

_BINDING = ("the schedule", "schedule_every", "the columns")  # With others of these, the saved state means nothing.


class Settings:
    """`facts` are compared on resuming. The plain attributes that changed during the run are set again."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.facts: dict[str, Any] = {}
        self._layers: dict[
            str, str
        ] = {}  # Further facts, too many to store one by one: each module's class and settings.
        self._first: dict[str, Any] = {}
        self._changed: dict[str, Any] = {}

    def describe(self, batching: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        """Note how this run is set up."""
        learner, cost = self._learner, self._learner.cost
        self.facts = {
            "the schedule": None if learner.scheduler is None else type(learner.scheduler).__name__,
            "the cost": None if cost is None else getattr(cost, "__name__", type(cost).__name__),
            **{name: repr(getattr(learner, name)) for name in ("schedule_every", "precision", "max_grad_norm")},
            **batching,
            **({"the columns": repr(dict(fields))} if fields else {}),
        }
        self._layers = {name: repr(one) for name, one in self._values().items() if _is_setting(name)}
        for path, module in learner.model.named_modules():
            self._layers[f"model/{path}"] = type(module).__name__

    def compare(self, path: Any, saved: Mapping[str, Any]) -> None:
        """Raise, or where the run can go on warn, if the saved run was set up in another way."""
        ours, theirs = self.facts | self._layers, {**saved["facts"], **json.loads(saved.get("layers", "{}"))}
        different = {name: old for name, old in theirs.items() if ours.get(name, old) != old}
        different = {name: old for name, old in different.items() if name not in saved["changed"]}
        listed = "; ".join(f"{name} was {different[name]} and is now {ours[name]}" for name in [*different][:8])
        if not different.keys().isdisjoint(_BINDING):
            raise ValueError(
                f"{path} is from another kind of run: {listed}. Set this one up as that was; or for a new run, take "
                "the weights with md.load(path, model), and give the checkpoint another path."
            )
        if different:
            warnings.warn(f"The run in {path} goes on with other settings: {listed}.", stacklevel=6)

    def start(self) -> None:
        """Call once the run is set up. It repeats the changes of the run that was loaded, if any."""
        self._first = self._values()
        for name, owner, attribute in self._attributes() if self._changed else ():
            if name in self._changed:
                setattr(owner, attribute, self._changed[name])

    def state_dict(self) -> dict[str, Any]:
        """The facts, and the present value of each attribute that has changed."""
        now = self._values() if self._first else self._changed
        changed = {name: one for name, one in now.items() if name in self._changed or one != self._first.get(name, one)}
        return {"facts": self.facts, "layers": json.dumps(self._layers), "changed": changed}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Keep the changes for `start`."""
        self._changed = dict(saved["changed"])

    def _values(self) -> dict[str, Any]:
        values = {name: getattr(owner, attribute) for name, owner, attribute in self._attributes()}
        return {name: value for name, value in values.items() if is_plain(value) and not isinstance(value, list)}

    def _attributes(self) -> Iterator[tuple[str, Any, str]]:
        """The public attributes of the trainer and its modules, and what is frozen, each with a name."""
        yield from ((name, self._learner, name) for name in _public(self._learner))
        for part, root in modules_of(self._learner).items():
            for path, module in root.named_modules():
                for name in (*_public(module), "_mode_after_freeze"):
                    yield f"{part}/{path}/{name}", module, name
            for path, parameter in root.named_parameters():
                yield f"{part}/{path}/requires_grad", parameter, "requires_grad"


def _is_setting(name: str) -> bool:
    """Whether an attribute is a module's, and not one of the modes that `fit` sets itself."""
    return "/" in name and not name.endswith(("/training", "/_mode_after_freeze"))


def _public(owner: Any) -> list[str]:
    """An object's own attributes, and those for which its class gives a plain default."""
    defaults = [name for kind in type(owner).__mro__ for name, value in vars(kind).items() if is_plain(value)]
    return [name for name in dict.fromkeys([*vars(owner), *defaults]) if name[0] != "_"]
