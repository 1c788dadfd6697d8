"""Each thread's switches: whether operations are taped or observed, and the precision of matrix products."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

from minidl.backend import devices
from minidl.backend.core import dtypes
from minidl.backend.core.dtypes import DType, DTypeLike

Function = TypeVar("Function", bound=Callable[..., Any])


class _Modes(threading.local):
    taping = True
    autocast: DType | None = None
    recomputing = False  # Whether this is a checkpoint's second call, which must change no lasting state.
    hooks: tuple[Callable[[Any], Any], ...] = ()
    # Kept only while there are hooks: the application in progress, and the running module's path and the module.
    application: Any = None
    layer: tuple[str, Any] = ("", None)


modes = _Modes()


class setting:
    """Holds some modes at given values, as a `with` block or as a function's decorator."""

    def __init__(self, **values: Any) -> None:
        self._values = values
        self._previous: list[dict[str, Any]] = []

    def __enter__(self) -> None:
        self._previous.append({name: getattr(modes, name) for name in self._values})
        vars(modes).update(self._values)

    def __exit__(self, *error: object) -> None:
        vars(modes).update(self._previous.pop())

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with setting(**self._values):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def stepped(*args: Any, **kwargs: Any) -> Any:
            """The modes hold while the generator runs, and not while it waits."""
            generator, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield self(generator.send)(sent)
            except StopIteration as end:
                return end.value
            finally:
                generator.close()

        return cast(Function, stepped if inspect.isgeneratorfunction(function) else wrapped)


def no_grad() -> setting:
    """A block, or a decorator, in which operations keep nothing for `backward`.

    >>> with md.no_grad():
    ...     nn.Linear(3, 2)(md.ones((1, 3))).requires_grad
    False
    """
    return setting(taping=False)


def autocast(dtype: DTypeLike | None = "bfloat16") -> setting:
    """A block, or a decorator, in which matrix products and convolutions run in "bfloat16" or "float16".

    "auto" is bfloat16 where the default device has it in hardware, and else off.
    "float32" or None turns it off. Weights stay float32, and float64 operands are left alone. Under float16, sums,
    variances, products, powers, squares and exponentials of float16 tensors are float32.
    """
    if isinstance(dtype, str) and dtype == "auto":  # float16 would need a LossScaler.
        dtype = "bfloat16" if devices.resolve().fastest_dtype == "bfloat16" else None
    chosen = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
    if chosen not in (*dtypes.HALVES, dtypes.float32):
        raise ValueError(f'autocast needs "bfloat16", "float16" or "float32" but got {chosen}.')
    return setting(autocast=None if chosen == dtypes.float32 else chosen)


class allow_tf32:
    """Let float32 matrix products and convolutions on a GPU round their factors to TF32's 10 bits. Off by default.

    The call sets it for the whole process; used as a `with` block, it is set back at the end.
    """

    enabled: ClassVar[bool] = False

    def __init__(self, enabled: bool = True) -> None:
        self._previous, allow_tf32.enabled = allow_tf32.enabled, bool(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        allow_tf32.enabled = self._previous
