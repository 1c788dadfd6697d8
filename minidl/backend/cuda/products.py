"""Launches the generated Hopper products, which run their epilogue on the tile that they have just multiplied."""

import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from minidl.backend.calls import Fused
from minidl.backend.codegen import product
from minidl.backend.core.view import View
from minidl.backend.cuda.context import Context, checked
from minidl.backend.cuda.graphs import start_early
from minidl.backend.cuda.operations import Candidate, Operation


def candidates(context: Context, call: Fused, tune: bool) -> Iterator[Candidate]:
    """A few tilings."""
    if context.arch == "sm_90" and product.applies(call):
        for tiling in product.tilings(call, context.processors):
            yield Candidate(str(tiling), functools.partial(_build, context, call, tiling), trusted=False)


def _build(context: Context, call: Fused, tiling: product.Tiling) -> Operation | None:
    made = product.Product(call, tiling, context.processors)
    functions = [context.handle(made.source, grid.entry, "sm_90a") for grid in made.launches]
    attributes, threads = driver.CUfunction_attribute, made.launches[0].threads
    # The consumers wait for the registers that the producer gives up, for ever if the block did not start with them.
    if checked(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_NUM_REGS, functions[0])) < 8192 // threads * 8:
        return None
    limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(functions[0], limit, made.shared_bytes))
    layouts = [_layout(call.inputs[0], tiling.rows), _layout(call.inputs[1], 64 if made.b_by_rows else tiling.columns)]

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        words = made.arguments(addresses, scratch)
        parameters = [*map(_tensor_map, addresses, layouts), struct.pack(f"{len(words)}Q", *words)]
        for function, grid, given, shared in zip(
            functions, made.launches, (parameters, parameters[2:]), (made.shared_bytes, 0)
        ):
            start_early(context, stream)
            pointers = (ctypes.c_char_p * len(given))(*given)
            sizes = grid.blocks, 1, 1, grid.threads, 1, 1
            checked(driver.cuLaunchKernel(function, *sizes, shared, stream.handle, ctypes.addressof(pointers), 0))

    return Operation(made.scratch, run)


def _layout(matrix: View, lines: int) -> list[list[Any]]:
    """A matrix's sizes, the bytes between its lines, and the box that one copy takes: the fastest axis first."""
    (_, *sizes), (_, *strides) = matrix.shape, matrix.element_strides
    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    sizes = sizes[::-1] if strides[1] == 1 else sizes
    return [[*map(wide, sizes)], [wide(2 * max(strides))], [narrow(64), narrow(lines)], [narrow(1), narrow(1)]]


def _tensor_map(address: int, layout: list[list[Any]]) -> bytes:
    found = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            *layout,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(found.getPtr(), 128)
