"""Attention and its deterministic gradient on cuDNN's fused kernels. Their plans compile, so they are kept on disk."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minidl.backend import cache
from minidl.backend.calls import Attention, AttentionGradient
from minidl.backend.core import dtypes
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.view import View
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.cudnn_library import REFUSALS, TYPES, cudnn, handle_of
from minidl.backend.cuda.operations import VECTOR_BYTES, Candidate, Operation

# The deterministic gradient stores every score. So it takes the heads in pieces, of no more scores than this many for
# each element of q, which is linear in the length. Pieces below the least would starve the GPU.
_SCORES_PER_ELEMENT, _LEAST_SCORES, _MOST_SCORES = 32, 2**26, 2**30
_PORTS = ("q", "k", "v", "bias", "seed", "o", "stats", "dO", "dQ", "dK", "dV", "dBias", "offset")


class _Operand(NamedTuple):
    """One of the `_PORTS`, as cuDNN is told of it."""

    port: str
    dtype: DType
    shape: Shape
    strides: Shape


def candidates(context: Context, call: Attention, tune: bool) -> Iterator[Candidate]:
    """One, for 16-bit operands whose rows are aligned."""
    q, k, v = call.inputs[:3]
    fits = q.dtype in dtypes.HALVES and q.shape[3] % 8 == v.shape[3] % 8 == 0 and call.dropout < 1
    if fits and 1 < k.shape[2] <= _MOST_SCORES // q.shape[2] and context.card.compute_capability() >= (8, 0):
        yield Candidate(f"cudnn {cudnn.backend_version()}", functools.partial(_build, context, call))


def _build(context: Context, call: Attention) -> Operation | None:
    absent = {"bias": not call.biased, "seed": not call.dropout}
    views = dict(zip((port for port in _PORTS if not absent.get(port)), call.operands))
    batch, heads = views["q"].shape[:2]
    # Dropout's choices depend on the pieces, so the forward pass must then take those of the gradient.
    samples, share = _piece(call) if call.dropout or isinstance(call, AttentionGradient) else (batch, heads)
    operands = [_operand(port, view, samples, view.shape[1] * share // heads) for port, view in views.items()]
    if call.biased and views["bias"].shape[2] < (length := views["q"].shape[2]):
        # cuDNN's gradient is wrong for a bias with one row for all queries, so it is told of a row for each.
        port, dtype, shape, strides = operands[3]
        operands[3] = _Operand(port, dtype, (*shape[:2], length, shape[3]), (*strides[:2], 0, 1))
    with context.lock:
        graph = _plan(context, call, operands)
    if graph is None:
        return None
    handle, numbers = handle_of(context), [_PORTS.index(port) + 1 for port in views]
    shifts = [
        [_shift(view, sample, view.shape[1] * head // heads) for view in views.values()]
        for sample in range(0, batch, samples)
        for head in range(0, heads, share)
    ]

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        cudnn.set_stream(handle, stream.handle)
        for piece in shifts:
            pointers = {number: address + shift for number, address, shift in zip(numbers, addresses, piece)}
            if call.dropout:  # One random word serves as the seed and as the place in its stream.
                pointers[_PORTS.index("offset") + 1] = pointers[_PORTS.index("seed") + 1]
            graph.execute(pointers, scratch, handle, [], [], [])

    return Operation(graph.get_workspace_size(), run)


def _piece(call: Attention) -> tuple[int, int]:
    """The samples and heads of the largest piece within the limit, or else of the smallest piece."""
    (batch, heads, length, width), (_, groups, keys, _) = call.inputs[0].shape, call.inputs[1].shape
    limit = max(_SCORES_PER_ELEMENT * batch * heads * length * width, _LEAST_SCORES)
    pieces = [(count, heads) for count in range(batch, 0, -1) if batch % count == 0]
    pieces += [(1, heads // parts) for parts in range(2, groups + 1) if groups % parts == 0]
    aligned = [pieces[0], *(piece for piece in pieces if math.prod(piece) * length * 4 % VECTOR_BYTES == 0)]
    return next((piece for piece in aligned if math.prod(piece) * length * keys <= limit), aligned[-1])


def _shift(view: View, sample: int, head: int) -> int:
    """The bytes to the start of a piece."""
    return (
        sample * view.element_strides[0] * (view.shape[0] > 1) + head * view.element_strides[1]
    ) * view.dtype.itemsize


def _operand(port: str, view: View, samples: int, heads: int) -> _Operand:
    """A piece of `view`. cuDNN checks even the strides of axes of size 1, so they get those of a dense array."""
    shape = (1, 1, 1, 1) if port == "seed" else (min(samples, view.shape[0]), max(heads, 1), *view.shape[2:])
    strides, reach = [1], 1 if shape[3] == 1 else -(-shape[3] // 8) * 8
    for size, stride in zip(shape[2::-1], view.element_strides[2::-1]):
        strides.insert(0, stride if size > 1 else reach)
        reach = max(reach, size * strides[0])
    return _Operand(port, view.dtype, shape, tuple(strides))


def _plan(context: Context, call: Attention, operands: list[_Operand]) -> Any:
    """A graph that is ready to execute, or None if cuDNN has no engine for it."""
    versions = cudnn.__version__, cudnn.backend_version()
    name = cache.entry_name("plan", context.card.name(), versions, call.scale, call.causal, call.dropout, operands)
    if stored := cache.read(name):
        graph = cudnn.pygraph(handle=handle_of(context))
        graph.deserialize(handle_of(context), list(stored))
        return graph
    if call.dropout:
        # The lowering would drop other weights than cuDNN does, so cuDNN takes both directions or neither.
        forward = [operand for operand in operands if not operand.port.startswith("d")]
        gradients = [one._replace(port=f"d{one.port.upper()}") for one in forward if one.port in ("q", "k", "v", "o")]
        if not (_supported(context, call, forward) and _supported(context, call, forward + gradients)):
            return None
    graph = _supported(context, call, operands)
    if graph is None and call.dropout:
        raise RuntimeError(
            "cuDNN has no gradient for this attention's mask under dropout. Use dropout_p=0, or float32."
        )
    if graph is not None:
        graph.build_plans()
        cache.write(name, bytes(graph.serialize()))
    return graph


def _supported(context: Context, call: Attention, operands: list[_Operand], **options: Any) -> Any:
    """The graph, not yet compiled, if cuDNN has an engine for it."""
    wide, types = TYPES[dtypes.float32], {**TYPES, dtypes.int64: cudnn.data_type.INT64}
    graph = cudnn.pygraph(
        io_data_type=TYPES[operands[0].dtype],
        intermediate_data_type=wide,
        compute_data_type=wide,
        handle=handle_of(context),
        **options,
    )
    ports = {operand.port: operand for operand in operands}
    written = ("dQ", "dK", "dV") if "dO" in ports else ("o", "stats")
    if call.dropout:
        ports["offset"] = ports["seed"]
    given = {
        port: graph.tensor(list(shape), list(strides), types[dtype], name=port, uid=_PORTS.index(port) + 1)
        for port, (_, dtype, shape, strides) in ports.items()
        if port not in written
    }
    given |= {"attn_scale": call.scale, "diagonal_band_right_bound": 0 if call.causal else None}
    if call.dropout:
        given["dropout"] = call.dropout, given.pop("seed"), given.pop("offset")
    if "dO" in ports:
        results = graph.sdpa_backward(**given, use_deterministic_algorithm=True)
    else:
        results = graph.sdpa(**given, generate_stats=True)
    for port, result in zip(written, results, strict=True):
        _, dtype, shape, strides = ports[port]
        result.set_output(True).set_data_type(types[dtype]).set_dim(list(shape)).set_stride(list(strides))
        result.set_uid(_PORTS.index(port) + 1)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A])
        graph.check_support()
    except REFUSALS:
        return None
    return graph
