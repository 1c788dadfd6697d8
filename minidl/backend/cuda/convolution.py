"""Convolutions and their gradients on cuDNN's graph interface."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from minidl.backend.calls import Convolution
from minidl.backend.core import dtypes, layout
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.cudnn_library import REFUSALS, TYPES, cudnn, handle_of, version
from minidl.backend.cuda.operations import VECTOR_BYTES, Candidate, Operation

_ROLES = {
    "forward": ("conv_fprop", "image", "weight"),
    "input": ("conv_dgrad", "loss", "filter"),
    "weight": ("conv_wgrad", "loss", "image"),
}
# Engines that differ from run to run, or round more than a plain sum of products does.
_BARRED = ("NONDETERMINISTIC", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")


def candidates(context: Context, call: Convolution, tune: bool) -> Iterator[Candidate]:
    """cuDNN's engines: those of its heuristic, and if none can be built, those that it keeps as a last resort."""
    if any(view.address % VECTOR_BYTES for view in call.operands):
        return
    # Not every Winograd engine has a note that says so. They keep about 3 digits, as 16-bit floats and TF32 do.
    weight = call.as_xwy(*call.operands)[1]
    trusted = weight.dtype in dtypes.HALVES or call.tf32 or max(call.stride) > 1 or max(weight.shape[2:]) == 1
    for mode in (cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK):
        try:
            with context.lock:
                engines = _Engines(context, call, mode)
        except REFUSALS:
            continue
        for rank in range(engines.count):
            name = f"cuDNN {version()}, {cudnn.__version__}: {mode.name} {rank}"
            yield Candidate(name, functools.partial(engines.build, rank), trusted)
        if engines.any_built:
            return


class _Engines:
    """The engines that one of cuDNN's heuristics offers for a call."""

    def __init__(self, context: Context, call: Convolution, mode: Any) -> None:
        handle, dtype = handle_of(context), call.outputs[0].dtype
        compute = TYPES[dtypes.wide(dtype)]
        graph = cudnn.pygraph(
            io_data_type=TYPES[dtype], intermediate_data_type=compute, compute_data_type=compute, handle=handle
        )
        extra = int(len(call.stride) == 1)  # cuDNN needs two spatial axes or three.
        *inputs, output = [(*view.shape[:2], *[1] * extra, *view.shape[2:]) for view in call.operands]
        method, *ports = _ROLES[call.role]
        tensors = {
            port: graph.tensor(list(shape), list(layout.channels_last(shape)), TYPES[dtype], name=port)
            for port, shape in zip(ports, inputs)
        }
        result = getattr(graph, method)(
            **tensors,
            padding=[0] * extra + list(call.padding),
            stride=[1] * extra + list(call.stride),
            dilation=[1] * extra + list(call.dilation),
        )
        result.set_output(True).set_data_type(TYPES[dtype])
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
        self._lock, self.any_built = context.lock, False
        self._workspace_limit = 2**28 + 2 * dtype.itemsize * sum(map(math.prod, (*inputs, output)))

    def build(self, rank: int) -> Operation | None:
        """The operation for one engine, or None if it is barred, unsupported or greedy."""
        with self._lock:
            try:
                self._select(rank)
            except REFUSALS:
                return None
            workspace = self._graph.get_workspace_size()
        if workspace > self._workspace_limit:
            return None
        self.any_built = True
        return Operation(workspace, functools.partial(self._run, rank))

    def _select(self, rank: int) -> None:
        self._graph.build_plan_at_index(rank)  # For a plan that is already built, this only selects it.
        self._selected = rank

    def _run(self, rank: int, addresses: Sequence[int], scratch: int, stream: Any) -> None:
        if rank != self._selected:
            self._select(rank)
        cudnn.set_stream(self._handle, stream.handle)
        # With overrides, even none, the frontend passes the addresses on without first describing each as a tensor.
        self._graph.execute(dict(zip(self._uids, addresses)), scratch, self._handle, [], [], [])
