"""Copies a state dict into a module's tensors: all of it, or nothing."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from minidl.autograd import undoing
from minidl.backend.core.array import Array, to_numpy
from minidl.distributed.shards import shard_of
from minidl.tensors import Tensor


class Unmatched(NamedTuple):
    """The keys that only the module has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def missing_from(given: Container[str], targets: Mapping[str, Any]) -> list[str]:
    """The keys of `targets` that need a value. Tied weights need only one, and many files have no count of batches."""

    def place(key: str) -> Any:
        array = getattr(targets[key], "_data", None)
        return (array.buffer, array.offset, array.shape, array.element_strides) if isinstance(array, Array) else key

    filled = {place(key) for key in targets if key in given}
    return [key for key in targets if place(key) not in filled and key.rpartition(".")[2] != "num_batches_tracked"]


def load_into(owner: str, targets: Mapping[str, Tensor], mapping: Mapping[str, Any], strict: bool) -> Unmatched:
    """Write each value of `mapping` into the detached tensor of its name."""
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f"load_state_dict needs a mapping from names to arrays but got {type(mapping).__name__}. "
            "Pass other.state_dict(), or read a file with md.load(path, model)."
        )
    unmatched = Unmatched(missing_from(mapping, targets), [key for key in mapping if key not in targets])
    problems = [
        f"{kind}: {', '.join(map(str, keys))}" for kind, keys in zip(("missing", "extra"), unmatched) if keys and strict
    ]
    written = {target.data.buffer for target in targets.values()}
    sources = {}
    for key, target in targets.items():
        if key not in mapping:
            continue
        try:
            source = sources[key] = _source(mapping[key], target)
        except (TypeError, ValueError) as error:
            problems.append(f"unreadable: {key}: {error}")
            continue
        if source.shape != target.shape:
            problems.append(f"wrong shape: {key} is {source.shape} but the model's is {target.shape}")
        elif isinstance(source, Array) and source.buffer in written and not source.coincides(target.data):
            sources[key] = source.copy()  # An earlier key's copy could overwrite it.
    if problems:
        raise ValueError(
            "\n  ".join([f"The state dict does not fit this {owner}, so nothing was loaded.", *problems])
            + "\nRename or drop entries; strict=False allows missing and extra ones."
        )
    for key, source in sources.items():
        targets[key].data[...] = source
    undoing.forget(targets[key].data for key in sources)
    return unmatched


def _source(value: Any, target: Tensor) -> Any:
    """An array on the device of `target`, or a NumPy array of its dtype. Of a whole for a shard, this rank's rows."""
    if (shard := shard_of(target)) is not None and getattr(value, "shape", ())[:1] == (shard.total,):
        value = value[shard.rows]
    if isinstance(value, Tensor | Array):
        return (value.detach() if isinstance(value, Tensor) else Tensor(value)).to(target.device).data
    if hasattr(value, "detach"):  # PyTorch's tensor, whose bfloat16 NumPy cannot read.
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype).endswith("bfloat16") else value).numpy()
    return to_numpy(value, target.dtype)
