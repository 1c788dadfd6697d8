"""One file for many ranks. It holds sharded tensors whole, so any number of ranks can load it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from minidl.distributed.group import Group, world
from minidl.distributed.shards import shard_of
from minidl.io.arrays import Groups, Stored, to_host


def whole_shape(value: Any) -> tuple[int, ...]:
    """The shape in which a file holds a tensor or an array."""
    shard = shard_of(value)
    return tuple(value.shape) if shard is None else (shard.total, *value.shape[1:])


def layout_of(owner: Any) -> Any:
    """A tree like the state of `owner`, with a sharded tensor wherever that has one; None in a single process."""
    return getattr(owner, "_state_layout", owner.state_dict)() if world().size > 1 else None


def own_part(stored: Stored, target: Any, name: str) -> np.ndarray:
    """Read an array; if `target` is a sharded tensor, only this rank's rows of it."""
    shard = shard_of(target)
    if shard is None:
        return stored.read()
    if stored.shape != whole_shape(target):
        raise ValueError(
            f"{name} holds the shape {stored.shape} for a sharded tensor of {whole_shape(target)}, so nothing was "
            "loaded. Use as many classes as when it was saved."
        )
    return stored.read(shard.rows)


def save_once(path: Path, groups: Groups, write: Callable[[Groups], None]) -> None:
    """Have the first of the ranks that name `path` write it. If a write fails, all ranks raise its error."""
    group = world()
    if group.size == 1:
        write(groups)
        return
    sharded = [(place, name) for place, arrays in groups.items() for name in arrays if shard_of(arrays[name])]
    doing = "md.save, which every rank must call" + f", with the sharded tensors {sharded}" * bool(sharded)
    paths = group._exchange(doing, os.path.abspath(path))
    writers, whole = sorted(set(map(paths.index, paths))), {place: dict(arrays) for place, arrays in groups.items()}
    for place, name in sharded:
        whole[place][name] = _joined(group, groups[place][name], name, writers)
    error = None
    if group.rank in writers:
        try:
            write(whole)
        except (OSError, TypeError, ValueError) as caught:
            error = caught
    for found in (error, *group._exchange("the end of md.save", error)):
        if found is not None:
            raise found


def _joined(group: Group, tensor: Any, name: str, writers: list[int]) -> np.ndarray | None:
    """All ranks' rows, on each of `writers`. They go from host to host, since no device may have room for them."""
    part, counts = to_host(tensor, repr(name)), group._counts(whole_shape(tensor)[0])
    return {writer: group._ranks.collect(part, counts, writer) for writer in writers}.get(group.rank)
