"""Finding the operation that first made a NaN."""

import os
import traceback
from typing import Any

from minidl.autograd import scaling
from minidl.autograd.modes import setting
from minidl.autograd.observing import Application, observe
from minidl.backend.core import dtypes, recording
from minidl.backend.core.operators import isfinite

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def detect_anomaly() -> setting:
    """A block, or a decorator, in which the first operation or gradient that gives a NaN raises `FloatingPointError`.

    The error names the operation, its layer and the line that ran it. Every result is read on the host, and compiled
    functions run eagerly, so it is slow. Put `backward` or `Trainer.fit` inside it too.
    """
    return observe(_check)


def _floats(values: list[Any]) -> list[Any]:
    return [one for one in values if dtypes.is_float(one.dtype) and one.size]


def _has_nan(values: list[Any]) -> bool:
    return any(bool((one != one).any()) for one in _floats(values))


def _buffers(values: list[Any]) -> set[Any]:
    return {getattr(one, "_data", one).buffer for one in values}


def _gave_nan(application: Application) -> bool:
    """Whether it computed a NaN. A view of one, or a tensor that was made from given numbers, does not count."""
    inputs, outputs = application.inputs, application.outputs
    writes = application.operation in ("assign", "setitem")
    if not (application.backward or writes) and (not inputs or _buffers(outputs) <= _buffers(inputs)):
        return False
    return _has_nan(inputs[:1] if writes else outputs)


def _check(application: Application) -> None:
    # Inside an operation a NaN may be harmless: computed, and then not chosen.
    if application.parent is not None or recording.current.recorder is not None or not _gave_nan(application):
        return
    application = _culprit(application)
    inputs = _floats(application.inputs)
    infinite = not all(bool(isfinite(one).all()) for one in inputs)
    if infinite and application.backward and scaling.current.scale is not None:
        return  # An overflow, which the loss scaler expects.
    if _has_nan(inputs) and application.operation not in ("assign", "setitem"):
        cause = "It was given a NaN, so check the data and the weights"
    else:
        cause = f"Its inputs, of shapes {[one.shape for one in inputs]}, hold {'an infinity' if infinite else 'none'}"
    what = f"The gradient of {_name(application)}" if application.backward else _name(application)
    module, path = type(application.module).__name__, application.path
    layer = "" if application.module is None else f" in the layer {path} ({module})" if path else f" in {module}"
    own = [one for one in traceback.extract_stack() if not one.filename.startswith(_PACKAGE)]
    raise FloatingPointError(f"{what}{layer} gave the first NaN, under {own[-1].filename}:{own[-1].lineno}. {cause}.")


def _culprit(application: Application) -> Application:
    """The application itself, unless it ran other layers or other gradients, as a checkpoint does."""
    for part in application.parts:
        if (part.backward or part.module is not application.module) and _gave_nan(part):
            return _culprit(part)
    return application


def _name(application: Application) -> str:
    return str(application.arguments["name"] if application.operation == "reduced" else application.name).strip("_")
