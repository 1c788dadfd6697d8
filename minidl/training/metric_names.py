"""Metric objects and their keys in the history, from the names, functions and objects that users give."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from minidl import costs
from minidl.training.accuracy import Accuracy, BinaryAccuracy, RegressionAccuracy
from minidl.training.metrics import Mean, name_of
from minidl.training.objective import BINARY_COSTS


def named_metrics(given: Any, cost: Any) -> dict[str, Any]:
    """Metric objects by their keys in the history, from what `Trainer` takes as `metrics`."""
    if isinstance(given, Mapping):
        pairs = [(str(name), _metric(one, cost)) for name, one in given.items()]
    else:
        listed = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
        made = [_metric(one, cost) for one in listed]
        pairs = [(one if isinstance(one, str) else name_of(metric), metric) for one, metric in zip(listed, made)]
    names = ["loss", *(name for name, _ in pairs)]
    if len(set(names)) < len(names):
        raise ValueError(f"The loss and the metrics need different names but have {names}. Pass a dict of metrics.")
    return dict(pairs)


def _metric(given: Any, cost: Any) -> Any:
    if isinstance(given, str):
        if given == "accuracy" and isinstance(cost, BINARY_COSTS):
            return BinaryAccuracy()
        if match := re.fullmatch(r"accuracy|top[-_]?(\d+)(?:_accuracy)?", given):
            kind = RegressionAccuracy if isinstance(cost, costs.MSE | costs.L1 | costs.SmoothL1) else Accuracy
            return kind(int(match[1] or 1), getattr(cost, "ignore_index", -100))
        raise ValueError(f'There is no metric {given!r}. Use "accuracy", "top5" or another k, a function or an object.')
    if isinstance(given, type):
        raise TypeError(f"A metric must be an object but is the class {given.__name__}. Call it: {given.__name__}().")
    if all(hasattr(given, method) for method in ("reset", "update", "compute")):
        return given
    if callable(given):
        return Mean(given, None if hasattr(given, "__name__") else name_of(given))
    raise TypeError(f"A metric is a name, a function, or an object with reset, update and compute, but got {given!r}.")
