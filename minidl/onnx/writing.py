"""Writes a model and its weights with one copy of them in memory, where protocol buffers would make four."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from minidl.io.atomic import write_atomically
from minidl.onnx.reading import FIXED, TRAINED
from minidl.tensors.tensor import Parameter, Tensor

_MOST_INLINE = 2**31 - 2**26  # Protocol buffers end at 2 GiB.


def write(path: Path, proto: Any, weights: Mapping[str, Tensor]) -> None:
    """Write `proto`, with the weights as its graph's initializers."""
    external = sum(one.size * one.dtype.itemsize for one in weights.values()) > _MOST_INLINE
    # A message is the sequence of its fields, so the graph can be encoded a weight at a time.
    fields, contents, places, digest = [], list[bytes](), [], hashlib.sha256()
    for name, weight in weights.items():
        one = numpy_helper.from_array(weight.numpy(), name)
        one.doc_string = TRAINED if isinstance(weight, Parameter) else FIXED
        if external:
            places.append((sum(map(len, contents)), len(raw := one.raw_data)))
            contents += [raw, bytes(-len(raw) % 4096)]
            digest.update(raw)
            one.raw_data = b""
            proto.graph.initializer.append(one)
        else:
            fields.append(onnx.GraphProto(initializer=[one]).SerializeToString())
    if external:
        # Named by its contents, so that the old file stays whole until the new one replaces it.
        location = f"{path.name}.{digest.hexdigest()[:12]}.data"
        write_atomically(path.with_name(location), *contents)
        for one, place in zip(proto.graph.initializer, places):
            onnx.external_data_helper.set_external_data(one, location, *place)
            one.ClearField("raw_data")
    fields.insert(0, proto.graph.SerializeToString())
    rest = onnx.ModelProto(**{field.name: value for field, value in proto.ListFields() if field.name != "graph"})
    key = _varint(onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2)  # 2 says that a length follows.
    write_atomically(path, rest.SerializeToString(), key, _varint(sum(map(len, fields))), *fields)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
