"""Matrix products on cuBLASLt.

cuBLASLt's matrices are column-major, so it is asked for transpose(c) = transpose(b) @ transpose(a): its A is our b.
"""

import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidl._optional import require
from minidl.backend.calls import Fused, Matmul
from minidl.backend.core import dtypes
from minidl.backend.core.view import View
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.discovery import load_library
from minidl.backend.cuda.operations import VECTOR_BYTES, Candidate, Operation

load_library("cublasLt")
lt = require("nvmath.bindings.cublasLt", "cuda")

_ALGORITHMS = 8
_WORKSPACE_BYTES = 2**25  # What NVIDIA recommends from Hopper on.
# The values of cudaDataType, cublasComputeType_t and cublasStatus_t.
_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_INVALID_VALUE, _NOT_SUPPORTED = 7, 15
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtype) for dtype in (dtypes.float32, dtypes.float64)}


def candidates(context: Context, call: Any, tune: bool) -> Iterator[Candidate]:
    """cuBLASLt's algorithms for a product, which may be followed by a ReLU."""
    relu = isinstance(call, Fused)
    if relu:
        if not call.only_rectifies or not isinstance(call.call, Matmul) or call.outputs[0].shape[0] > 1:
            return
        product, rectified = call.outputs
        call = replace(call.call, outputs=(product.moved(rectified.buffer, rectified.offset),))
    # The heuristic cannot be told a vector's alignment.
    vector = call.sums if call.bias is None else call.bias
    if vector is not None and (vector.address % VECTOR_BYTES or (1,) not in (vector.element_strides, vector.shape)):
        return
    # Only a transposed factor can be summed. Where the result is a vector, some algorithms leave sums unwritten.
    if call.sums is not None and (_is_row_major(call.inputs[0]) or 1 in call.outputs[0].shape[1:]):
        return
    with context.lock:
        found = _Product(context, call, relu).algorithms(_ALGORITHMS if tune else 1)
    yield from found


def version() -> int:
    """cuBLASLt's version."""
    return lt.get_version()


@functools.cache
def _handle(context: Context) -> int:
    return lt.create()


class _Product:
    """cuBLASLt's description of one call."""

    def __init__(self, context: Context, call: Matmul, relu: bool) -> None:
        a, b, c = *call.inputs[:2], call.outputs[0]
        scale = dtypes.wide(a.dtype)
        tf32 = call.tf32 and a.dtype == dtypes.float32
        compute = _COMPUTE_64F if scale == dtypes.float64 else _COMPUTE_TF32 if tf32 else _COMPUTE_32F
        self._handle = _handle(context)
        self._one = _ONE_AND_ZERO[scale].ctypes.data
        self._zero = self._one + scale.itemsize
        self._description = lt.matmul_desc_create(compute, _TYPES[scale])
        self._layouts = [_layout(view) for view in (b, a, c)]
        self._preference = _preference(b, a, c)
        context.on_release(self, _destroy, self._description, self._layouts, self._preference)

        biased, summed = call.bias is not None, call.sums is not None
        self._result = -2 if summed else -1  # Places among the addresses.
        self._vector = 2 if biased else 3 if summed else None
        epilogue = "BGRADB" if summed else "_".join(["RELU"] * relu + ["BIAS"] * biased) or "DEFAULT"
        self._set(lt.MatmulDescAttribute.TRANSA, ctypes.c_int32(not _is_row_major(b)))
        self._set(lt.MatmulDescAttribute.TRANSB, ctypes.c_int32(not _is_row_major(a)))
        self._set(lt.MatmulDescAttribute.EPILOGUE, ctypes.c_uint32(lt.Epilogue[epilogue]))
        if self._vector:  # The heuristic wants an aligned pointer, which it does not follow.
            self._point_at(2**32)

    def _point_at(self, vector: int) -> None:
        self._set(lt.MatmulDescAttribute.BIAS_POINTER, ctypes.c_uint64(vector))
        self._pointer = vector

    def _set(self, attribute: int, value: Any) -> None:
        lt.matmul_desc_set_attribute(self._description, attribute, *_by_pointer(value))

    def algorithms(self, wanted: int) -> list[Candidate]:
        """Those that the heuristic offers."""
        results, found = np.zeros(wanted, lt.matmul_heuristic_result_dtype), ctypes.c_int32(0)
        problem = (self._handle, self._description, *self._layouts, self._layouts[2], self._preference)
        try:
            lt.matmul_algo_get_heuristic(*problem, wanted, results.ctypes.data, ctypes.addressof(found))
        except lt.cuBLASLtError as error:
            if error.status not in (_INVALID_VALUE, _NOT_SUPPORTED):
                raise
            found.value = 0

        usable = []
        for rank in np.flatnonzero(results["state"][: found.value] == 0):
            workspace = int(results["workspace_size"][rank])
            algorithm = lt.MatmulAlgo.from_data(results["algo"][rank : rank + 1].copy())
            build = functools.partial(Operation, workspace, functools.partial(self._run, algorithm, workspace))
            usable.append(Candidate(f"cuBLASLt {version()}: {rank}", build))
        return usable

    def _run(self, algorithm: Any, workspace: int, addresses: Sequence[int], scratch: int, stream: Any) -> None:
        if self._vector and addresses[self._vector] != self._pointer:
            self._point_at(addresses[self._vector])
        b_layout, a_layout, c_layout = self._layouts
        a, b, c = addresses[0], addresses[1], addresses[self._result]
        lt.matmul(
            self._handle, self._description, self._one, b, b_layout, a, a_layout, self._zero, c, c_layout, c, c_layout,
            algorithm.ptr, scratch, workspace, stream.handle,
        )  # fmt: skip


def _is_row_major(view: View) -> bool:
    (_, rows, columns), (_, row_step, column_step) = view.shape, view.element_strides
    return (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns)


def _layout(view: View) -> int:
    fast, slow = (2, 1) if _is_row_major(view) else (1, 2)
    leading = view.element_strides[slow] if view.shape[slow] > 1 else view.shape[fast]
    layout = lt.matrix_layout_create(_TYPES[view.dtype], view.shape[fast], view.shape[slow], leading)
    if view.shape[0] > 1:
        count, step = ctypes.c_int32(view.shape[0]), ctypes.c_int64(view.element_strides[0])
        lt.matrix_layout_set_attribute(layout, lt.MatrixLayoutAttribute.BATCH_COUNT, *_by_pointer(count))
        lt.matrix_layout_set_attribute(layout, lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, *_by_pointer(step))
    return layout


def _preference(first: View, second: View, result: View) -> int:
    # The other schemes add the parts of a split product in the result's own type.
    schemes = lt.ReductionScheme.COMPUTE_TYPE if result.dtype in dtypes.HALVES else lt.ReductionScheme.MASK
    settings: dict[str, Any] = {
        "MAX_WORKSPACE_BYTES": ctypes.c_uint64(_WORKSPACE_BYTES),
        "REDUCTION_SCHEME_MASK": ctypes.c_uint32(schemes),
    }
    for letter, view in zip("ABCD", (first, second, result, result)):
        batch_bytes = view.element_strides[0] * view.dtype.itemsize if view.shape[0] > 1 else 0
        settings[f"MIN_ALIGNMENT_{letter}_BYTES"] = ctypes.c_uint32(math.gcd(VECTOR_BYTES, view.address, batch_bytes))
    preference = lt.matmul_preference_create()
    for name, value in settings.items():
        lt.matmul_preference_set_attribute(preference, lt.MatmulPreferenceAttribute[name], *_by_pointer(value))
    return preference


def _by_pointer(value: Any) -> tuple[int, int]:
    return ctypes.addressof(value), ctypes.sizeof(value)


def _destroy(description: int, layouts: list[int], preference: int) -> None:
    lt.matmul_desc_destroy(description)
    lt.matmul_preference_destroy(preference)
    for layout in layouts:
        lt.matrix_layout_destroy(layout)
