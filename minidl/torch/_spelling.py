"""How minidl's functions get PyTorch's keywords, its modules and its names; and whose spelling a caller uses."""

import difflib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from minidl.torch._types import as_device, as_dtype

_SYNONYMS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "start_dim": "start_axis", "end_dim": "end_axis"}
_SYNONYMS |= {"dim0": "first", "dim1": "second", "axis0": "first", "axis1": "second", "axis": "dim"}
_SYNONYMS |= {"gradient": "grad", "src": "source", "end": "stop", "fill_value": "value", "size": "shape"}
_SYNONYMS |= {"state_dict": "mapping", "to": "b", "sorted_sequence": "ordered"}
_OPERANDS = ("input", "tensor", "condition", "other", "exponent", "mat2", "shape", "size", "dims", "sizes", "repeats")
# These choose where or how something is computed, and never its value.
_HINTS = {"memory_format", "non_blocking", "pin_memory", "stable", "sorted", "sparse_grad", "output_size"}
_HINTS |= {"foreach", "fused", "capturable", "verbose", "compute_mode"}
# Switches that minidl lacks, or applies apart. They may be passed while they are off.
_SWITCHES = {"requires_grad", "create_graph", "scale_grad_by_freq", "differentiable", "decoupled_weight_decay"}
_SWITCHES |= {"assign", "is_grads_batched", "out_int32", "amsgrad"}

COLLECTIVE = "init_process_group destroy_process_group all_reduce all_gather broadcast barrier get_rank get_world_size"
_NEAREST = {
    "distributed": "minidl.distributed",
    "DistributedDataParallel": "minidl.distributed.average_gradients",
    "DistributedSampler": "minidl.Trainer with a group",
    "SyncBatchNorm": "BatchNorm2d",
    "hub": "load, on a file that you have downloaded",
    "vmap": "a batch axis",
    "multi_head_attention_forward": "nn.MultiheadAttention",
    "trace": "md.compile",
    **dict.fromkeys(COLLECTIVE.split(), "minidl.distributed.init, and the methods of its group"),
    **dict.fromkeys(("spawn", "Process", "Pool"), "mpiexec, with minidl.distributed"),
    "export": "minidl.onnx.export",
    "SummaryWriter": "tensorboardX's",
    "register_parametrization": "computing the weight in forward",
    **dict.fromkeys(("AveragedModel", "swa_utils"), "minidl.optim.EMA"),
    "as_strided": "unfold",
    **dict.fromkeys(("sparse", "sparse_coo_tensor", "to_sparse"), "a dense matrix, or index_add over the edges"),
    **dict.fromkeys(
        ("fft", "stft", "complex64", "polar", "view_as_complex", "view_as_real"), "real tensors, with sin and cos"
    ),
    **dict.fromkeys(("svd", "inverse", "inv", "qr", "eigh", "solve", "det", "cholesky"), "NumPy's, on x.numpy()"),
    **dict.fromkeys(("Adamax", "NAdam", "RAdam", "SparseAdam", "LBFGS"), "Adam"),
}


@functools.cache
def _parameters(function: Any) -> frozenset[str]:
    listed = inspect.signature(function).parameters.values()
    return frozenset(one.name for one in listed if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))


def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking PyTorch's keywords too. Any that it neither has nor can do without raises a TypeError."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **named: Any) -> Any:
        return _call(function, args, named) if named else function(*args)

    return call


def _call(function: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    known, given, extra = _parameters(function), {}, {}
    for name, value in named.items():
        if name in ("dtype", "device") and value is not None:
            value = as_dtype(value) if name == "dtype" else as_device(value)
        if name not in known and _SYNONYMS.get(name) in known:
            name = _SYNONYMS[name]
        if name in known and (value is not None or name != "dtype"):
            given[name] = value
        elif name not in _HINTS and value is not None and (value is not False or name not in _SWITCHES):
            extra[name] = value
    if not extra:
        return function(*args, **given)
    args += tuple(extra.pop(name) for name in _OPERANDS if name in extra)
    if "dtype" in extra:
        args = (args[0].astype(extra.pop("dtype")), *args[1:])
    out, generator, tracked = (extra.pop(name, None) for name in ("out", "generator", "requires_grad"))
    if extra.pop("layout", "strided") != "strided" or extra:
        owner = type(args[0]).__name__ if function.__name__ == "__init__" else function.__name__.strip("_")
        raise TypeError(
            f"minidl.torch does not support {owner}({', '.join(extra) or 'layout'}=...). "
            f"It takes: {', '.join(inspect.signature(function).parameters)}."
        )
    call = functools.partial(function, *args, **given)
    result = call() if generator is None else generator.run(call)
    result = result.requires_grad_() if tracked else result
    return result if out is None else out.copy_(result)


def adapted_class(kind: Any, module: str, *mixins: type, name: str = "") -> Any:
    """A subclass of `kind`, for `module`, whose constructor is `adapted`."""
    members = {"__init__": adapted(kind.__init__), "__module__": module, "__doc__": kind.__doc__}
    return type(name or kind.__name__, (kind, *mixins), members)


def extend(kind: Any, members: dict[str, Any]) -> None:
    """Add members to one of minidl's classes. `_own_members` keeps what it had, which the API reference describes."""
    kind._own_members = dict(vars(kind))
    for name, member in members.items():
        setattr(kind, name, member)


def exported(module: ModuleType, convert: Callable[[Any], Any] = lambda value: value) -> dict[str, Any]:
    """The public names of one of minidl's modules."""
    return {name: convert(getattr(module, name)) for name in module.__all__}


def unsupported(owner: str, name: str, names: Iterable[str]) -> AttributeError:
    """The error for something of PyTorch's that minidl lacks."""
    nearest = _NEAREST.get(name) or " or ".join(difflib.get_close_matches(name, names, 2, 0.5)) or "NumPy's, if any"
    return AttributeError(f"{owner} has no {name}. The nearest is {nearest}. docs/from-pytorch.md lists what differs.")


def publish(module_name: str, /, **names: Any) -> Any:
    """Add `names` to a module, which is made if it has no file, and have it say what to use for those it lacks."""
    module = sys.modules.setdefault(module_name, ModuleType(module_name))
    members = vars(module)
    members.update(names)
    members["__all__"] = sorted({*members.get("__all__", ()), *(name for name in names if name[0] != "_")})

    def missing(name: str) -> Any:
        raise unsupported(module_name, name, members["__all__"])

    members["__getattr__"] = missing
    members.setdefault("__path__", [])
    parent, _, child = module_name.rpartition(".")
    setattr(sys.modules[parent], child, module)
    return module


def refused(owner: str, names: str) -> dict[str, Any]:
    """Classes that raise when called. Programs import these, or ask `isinstance`, whether or not they use them."""

    def refuse(kind: type, *args: Any, **named: Any) -> None:
        raise NotImplementedError(f"{unsupported(owner, kind.__name__, ())}")

    return {name: type(name, (), {"__new__": refuse}) for name in names.split()}


def alias(module_name: str, files: str) -> None:
    """Let a module's names be imported from the files below it in which PyTorch happens to define them."""
    module = sys.modules[module_name]
    for file in files.split():
        sys.modules[f"{module_name}.{file}"] = module
        vars(module).setdefault(file, module)


def called_by_minidl() -> bool:
    """Whether the caller's caller is minidl's own code."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("minidl.")


def caller_spelling(depth: int = 2) -> str:
    """The spelling of the file `depth` calls up, by its imports: "minidl", "pytorch", or else "unknown"."""
    frame = sys._getframe(depth)
    if frame.f_globals.get("__name__", "").startswith("minidl."):
        return "minidl"
    found = _spellings(frame.f_globals)
    found = found if "pytorch" in found else found | _spellings(frame.f_locals)
    return found.pop() if len(found) == 1 else "unknown"


def _spellings(variables: dict[str, Any]) -> set[str]:
    names = [(name, value.__name__.split(".")) for name, value in variables.items() if type(value) is ModuleType]
    found = {"pytorch" if parts[1:2] == ["torch"] else "minidl" for _, parts in names if parts[0] == "minidl"}
    return found | {"pytorch"} if "minidl" in variables else found  # `import minidl.torch` binds just that name.
