"""Convolutions and their gradients on cuDNN's graph interface."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minidl._optional import require
from minidl.backend.calls import Convolution
from minidl.backend.core import dtypes, layout
from minidl.backend.cuda import tuning
from minidl.backend.cuda.operations import VECTOR_BYTES, Operation, operands

if TYPE_CHECKING:
    from minidl.backend.cuda.device import CudaDevice

# The frontend opens these by name alone, which finds pip's copies only once they are loaded.
for _library in ("cudart", "cublasLt", "cudnn"):
    require("cuda.pathfinder", "cuda").load_nvidia_dynamic_lib(_library)
cudnn = require("cudnn", "cuda")

_TYPES = {
    dtypes.float16: cudnn.data_type.HALF,
    dtypes.bfloat16: cudnn.data_type.BFLOAT16,
    dtypes.float32: cudnn.data_type.FLOAT,
    dtypes.float64: cudnn.data_type.DOUBLE,
}
_ROLES = {
    "forward": ("conv_fprop", "image", "weight"),
    "input": ("conv_dgrad", "loss", "filter"),
    "weight": ("conv_wgrad", "loss", "image"),
}
# Engines that differ from run to run, or round more than a plain sum of products does.
_BARRED = ("NONDETERMINISTIC", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")
_UNMARKED = {"weight": "eng17"}  # cuDNN 9.19 gives this Winograd engine no note. With 5 x 5 taps it keeps 3 digits.
_REFUSALS = (cudnn.cudnnGraphNotSupportedError, RuntimeError)  # The second comes from a descriptor that is refused.


def prepare(device: CudaDevice, call: Convolution, tune: bool) -> Operation | None:
    """The operation for a convolution, or None if cuDNN has no engine for it."""
    if any(view.address % VECTOR_BYTES for view in operands(call)):
        return None
    handle, library = _handle(device), (cudnn.__version__, version())
    for mode in (cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK):
        try:
            engines = _Engines(handle, call, mode)
        except _REFUSALS:
            continue
        if operation := tuning.choose(device, call, tune, (*library, mode.name), engines.count, engines.build):
            return operation
    return None


def version() -> int:
    """cuDNN's version."""
    return cudnn.backend_version()


@functools.cache
def _handle(device: CudaDevice) -> Any:
    return cudnn.create_handle()


class _Engines:
    """The engines that one of cuDNN's heuristics offers for a call."""

    def __init__(self, handle: Any, call: Convolution, mode: Any) -> None:
        dtype = call.outputs[0].dtype
        compute = _TYPES[dtypes.wide(dtype)]
        graph = cudnn.pygraph(
            io_data_type=_TYPES[dtype], intermediate_data_type=compute, compute_data_type=compute, handle=handle
        )
        extra = int(len(call.stride) == 1)  # cuDNN needs two spatial axes or three.
        *inputs, output = [(*view.shape[:2], *[1] * extra, *view.shape[2:]) for view in operands(call)]
        method, *ports = _ROLES[call.role]
        tensors = {
            port: graph.tensor(list(shape), list(layout.channels_last(shape)), _TYPES[dtype], name=port)
            for port, shape in zip(ports, inputs)
        }
        result = getattr(graph, method)(
            **tensors,
            padding=[0] * extra + list(call.padding),
            stride=[1] * extra + list(call.stride),
            dilation=[1] * extra + list(call.dilation),
        )
        result.set_output(True).set_data_type(_TYPES[dtype])
        result.set_dim(list(output)).set_stride(list(layout.channels_last(output)))
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([mode])
        barred = [*_BARRED, "TENSOR_CORE"] if dtype == dtypes.float32 and not call.tf32 else _BARRED
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
        # These compile for up to seconds, in every process.
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])

        self.count = graph.get_execution_plan_count()
        self._graph, self._handle, self._selected = graph, handle, -1
        self._uids = [tensor.uid for tensor in (*tensors.values(), result)]
        self._unmarked = _UNMARKED.get(call.role)
        self._workspace_limit = 2**28 + 2 * dtype.itemsize * sum(map(math.prod, (*inputs, output)))

    def build(self, rank: int) -> Operation | None:
        """The operation for one engine, or None if it is barred, unsupported or greedy."""
        try:
            self._select(rank)
        except _REFUSALS:
            return None
        if self._graph.get_plan_name_at_index(rank).partition("_")[0] == self._unmarked:
            return None
        workspace = self._graph.get_workspace_size()
        return Operation(workspace, functools.partial(self._run, rank)) if workspace <= self._workspace_limit else None

    def _select(self, rank: int) -> None:
        self._graph.build_plan_at_index(rank)  # For a plan that is already built, this only selects it.
        self._selected = rank

    def _run(self, rank: int, addresses: Sequence[int], scratch: int, stream: Any) -> None:
        if rank != self._selected:
            self._select(rank)
        cudnn.set_stream(self._handle, stream.handle)
        # With overrides, even none, the frontend passes the addresses on without first describing each as a tensor.
        self._graph.execute(dict(zip(self._uids, addresses)), scratch, self._handle, [], [], [])
