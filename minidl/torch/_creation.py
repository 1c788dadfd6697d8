"""New tensors, with their sizes given as PyTorch takes them. They go to minidl's default device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minidl as md
from minidl.backend import devices
from minidl.backend.core import dtypes, layout, recording
from minidl.tensors import Tensor
from minidl.torch._functions import sizes_of
from minidl.torch._types import CONVERSIONS, Size


def _sized(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def sized(*size: Any, dtype: Any = "float32", device: str | None = None) -> Tensor:
        return make(sizes_of(size), dtype, device)

    sized.__name__ = sized.__qualname__ = make.__name__
    return sized


def tensor(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    """A copy of `data`. In a list, a tensor of one element counts as a number, and NumPy's values keep their dtype."""
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if first is not data and isinstance(first, Tensor) and first.size == 1:
        parts = [one.detach().reshape(()) if isinstance(one, Tensor) else tensor(one) for one in data]
        return md.tensor(md.stack([one.to(first.device) for one in parts]), dtype, device or md.get_device())
    return md.tensor(np.asarray(data) if isinstance(first, np.ndarray | np.generic) else data, dtype, device)


def as_tensor(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    """`data` as a tensor, copied only where that is needed."""
    found = data if isinstance(data, Tensor) else from_numpy(data) if isinstance(data, np.ndarray) else None
    if found is None:
        return tensor(data, dtype, device)
    return found.to(device or found.device).astype(found.dtype if dtype is None else dtype)


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor of the array. It shares the array's memory if the default device is the CPU, outside `md.compile`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy needs a NumPy array but got {type(array).__name__}. Use torch.tensor.")
    plain = array.flags.writeable and array.flags.aligned and array.dtype.isnative and array.dtype.kind in "biuf"
    shares = plain and array.size and devices.resolve() is devices.cpu and recording.current.recorder is None
    return md.from_dlpack(array) if shares else md.tensor(array)


def randint(
    *args: Any, low: int = 0, high: Any = None, size: Any = None, dtype: Any = "int64", device: Any = None
) -> Tensor:
    """Uniform random integers, as `randint(high, size)` or `randint(low, high, size)`."""
    *bounds, shape = [*args, *(one for one in (high, size) if one is not None)]
    low, high = bounds if len(bounds) == 2 else (low, *bounds)
    return md.randint(int(low), int(high), shape, device=device).astype(dtype)


def arange(start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None, device: str | None = None) -> Tensor:
    """The numbers from `start` up to but not including `end`."""
    start, end, step = (one.item() if isinstance(one, Tensor) else one for one in (start, end, step))
    return md.arange(start, end, step, dtype, device)


def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, dtype: Any = None, device: str | None = None) -> Tensor:
    """Normal random values, with a mean and a deviation for all or for each. They have no gradient."""
    given = [one for one in (mean, std) if isinstance(one, Tensor)]
    shape = layout.broadcast_shapes(*(one.shape for one in given)) if size is None else size
    dtype, device = (given[0].dtype, given[0].device) if given else (dtype or "float32", device)
    return (mean + std * md.randn(shape, dtype, device)).detach()


def _pairs(indices: Any, device: str | None) -> Tensor:
    return md.tensor(np.stack(indices), "int64", device)


def like(make: Callable[..., Tensor], with_shape: bool) -> Callable[..., Tensor]:
    """`make`, with the dtype and device, and perhaps the shape, of a tensor that is given first."""

    def alike(x: Tensor, *args: Any, dtype: Any = None, device: Any = None, fill_value: Any = None) -> Tensor:
        args = (*[x.shape] * with_shape, *args, *[fill_value] * (fill_value is not None))
        return make(*args, dtype=x.dtype if dtype is None else dtype, device=device or x.device)

    return alike


def legacy(*args: Any, dtype: Any = "float32", device: str | None = None) -> Tensor:
    """What `torch.Tensor(2, 3)` and `torch.Tensor([1, 2])` make."""
    if len(args) == 1 and isinstance(args[0], Sequence | np.ndarray | Tensor) and not isinstance(args[0], Size):
        return tensor(args[0], dtype, device)
    return md.zeros(sizes_of(args or (0,)), dtype, device)


class TensorType(type):
    """The class of `FloatTensor` and its like, which make tensors and answer `isinstance`."""

    dtype: dtypes.DType
    device: str | None

    def __call__(cls, *args: Any, device: str | None = None) -> Tensor:
        return legacy(*args, dtype=cls.dtype, device=device or cls.device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype == cls.dtype and value.device.startswith(cls.device or "")


def tensor_types(device: str | None) -> dict[str, TensorType]:
    """`FloatTensor` and its like, by name."""
    kinds = {f"{name.title().replace('Bf', 'BF')}Tensor": dtypes.ALL[dtype] for name, dtype in CONVERSIONS.items()}
    return {name: TensorType(name, (), {"dtype": dtype, "device": device}) for name, dtype in kinds.items()}


CREATORS: dict[str, Callable[..., Tensor]] = {
    make.__name__: _sized(make) for make in (md.zeros, md.ones, md.rand, md.randn)
}
CREATORS |= {"empty": CREATORS["zeros"], "full": md.full, "tensor": tensor, "as_tensor": as_tensor}
CREATORS |= {"from_numpy": from_numpy, "from_dlpack": md.from_dlpack, "randint": randint, "randperm": md.randperm}
CREATORS |= {"arange": arange, "linspace": md.linspace, "eye": md.eye, "normal": normal}
CREATORS |= {name: getattr(md, name) for name in ("zeros_like", "ones_like", "rand_like", "randn_like")}
CREATORS |= {"empty_like": md.zeros_like, "full_like": like(md.full, True)}
CREATORS["randint_like"] = like(lambda shape, *bounds, **named: randint(*bounds, shape, **named), True)
CREATORS["logspace"] = lambda start, end, steps, base=10.0, dtype="float32", device=None: (
    base ** md.linspace(start, end, steps, dtype="float64", device=device)
).astype(dtype)
CREATORS["scalar_tensor"] = lambda value, dtype="float32", device=None: md.full((), value, dtype, device)
CREATORS["triu_indices"] = lambda row, col, offset=0, device=None: _pairs(np.triu_indices(row, offset, col), device)
CREATORS["tril_indices"] = lambda row, col, offset=0, device=None: _pairs(np.tril_indices(row, offset, col), device)
