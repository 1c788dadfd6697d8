"""Attention a head at a time, and in each a block of queries at a time, whose scores never leave the thread's cache."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from minidl.backend.calls import Attention, AttentionGradient, Matmul
from minidl.backend.calls.attention import softmax_weights, weights_and_slopes
from minidl.backend.core.call import Work
from minidl.backend.core.compute import describe, identity, position
from minidl.backend.core.dtypes import int64, wide
from minidl.backend.core.operators import add, multiply
from minidl.backend.core.scalar import Scalar
from minidl.backend.core.view import Buffer
from minidl.backend.llvm import runtime
from minidl.backend.llvm.jobs import Job, Nested, Task, evenly, temporary, with_operands
from minidl.backend.llvm.runtime import JobField

_BLOCK_SCORES, _LEAST_QUERIES, _MOST_QUERIES = 2**15, 48, 128
_LEAST_TASKS = 4  # With fewer, the threads share each head's work instead.


def attention_jobs(call: Attention, jobs_for: Callable[[Work, bool], Iterator[Job]]) -> Iterator[Job]:
    """A task is one sample's heads that share their keys. `jobs_for(work, alone)` may be for a thread that is alone."""
    (batch, _, length, _), (_, groups, keys, _) = call.inputs[0].shape, call.inputs[1].shape
    count = evenly(length, min(max(_BLOCK_SCORES // keys, _LEAST_QUERIES), _MOST_QUERIES), 16)
    blocks = [slice(start, min(start + count, length)) for start in range(0, length, count)]
    # How far each operand moves from one sample to the next, and from one group to the next.
    steps = [
        (
            (view.shape[0] > 1) * view.element_strides[0],
            view.shape[1] // groups * view.element_strides[1] * (groups > 1),
        )
        for view in call.operands
    ]
    firsts: list[Any] = [view[:1, : max(view.shape[1] // groups, 1)] for view in call.operands]  # type: ignore[index]
    works = _gradient if isinstance(call, AttentionGradient) else _forward
    if batch * groups < _LEAST_TASKS:
        for sample, group in itertools.product(range(batch), range(groups)):
            shifts = [sample * between + group * beside for between, beside in steps]
            own = [view.restride(view.shape, view.element_strides, shift) for view, shift in zip(firsts, shifts)]
            for work in list(works(with_operands(call, own), blocks)):  # Only the last block settles the spares' sizes.
                yield from jobs_for(work, False)
        return
    blanks = [view.moved(Buffer(call.device, 0), 0) for view in firsts]
    moves = [word for view, pair in zip(firsts, steps) for word in (view, *(one * view.dtype.itemsize for one in pair))]
    # The blocks of a gradient add to the same sums, so one task has them all.
    for number, share in enumerate([blocks] if works is _gradient else [[block] for block in blocks]):
        jobs = [job for work in works(with_operands(call, blanks), share) for job in jobs_for(work, True)]
        words = [runtime.perform(), *moves, Nested(jobs, [view.buffer for view in blanks])]
        cycles = sum(job.cycles * job.tasks for job in jobs)
        yield Job(_driver(len(blanks)), words, (batch, groups), (1, 1), cycles, beside=number > 0)


@functools.cache
def _driver(operands: int) -> str:
    task = Task()
    jobs, count, words, scratch = (task.words[1 + 3 * operands + number] for number in range(4))
    bases = task.stack(int64, 2 + operands)
    bases[0], bases[1] = 0, task.room.address
    for number in range(operands):
        first, between, beside = (task.words[1 + 3 * number + field] for field in range(3))
        bases[2 + number] = first + task.range(0).start * between + task.range(1).start * beside
    with task.loop(0, count) as place:
        job = jobs.pointer() + place * len(JobField)
        with task.loop(0, job[JobField.TASKS]) as own:
            task.call(task.words[0], job.address, words, bases.address, own, task.room.address + scratch)
    return task.source()


class _Block:
    """Some queries of one head, and the keys that they see. Its arrays are batches of one matrix."""

    def __init__(self, call: Attention, head: int, rows: slice, spares: dict[str, Any]) -> None:
        self._call, self._head, self._rows, self._spares = call, head, rows, spares
        keys = call.inputs[1].shape[2]
        self.shape = 1, rows.stop - rows.start, min(keys, rows.stop) if call.causal else keys

    def queries(self, array: Any) -> Any:
        """This block's rows of (1, heads, L, n), any of which may be 1."""
        return array[:, self._head % array.shape[1], self._rows if array.shape[2] > 1 else slice(None)]

    def keys(self, array: Any) -> Any:
        """The visible rows of (1, 1, S, n)."""
        return array[:, 0, : self.shape[2]]

    def spare(self, name: str, shape: tuple[int, ...], narrow: bool = False) -> Any:
        """An array that all blocks share. Its rows start cache lines."""
        q, pitch = self._call.inputs[0], evenly(shape[2], shape[2], 16)
        if name not in self._spares:
            self._spares[name] = temporary(q, (0,), q.dtype if narrow else wide(q.dtype))
        array = self._spares[name]
        array.buffer.nbytes = max(array.buffer.nbytes, shape[1] * pitch * array.dtype.itemsize)
        return array.restride(shape, (0, pitch, 1))

    def softmax(self, formula: Any, sources: list[Any], targets: list[Any]) -> Work:
        """The kernel of one of attention's formulas on this block."""
        call = self._call
        bias = self.queries(call.inputs[3])[..., : self.shape[2]] if call.biased else None
        places = position(self.shape, 1), position(self.shape, 2)
        seeds = self.queries(call.inputs[3 + call.biased]) if call.dropout else None
        dropout = [] if seeds is None else [call.dropout, seeds[..., :1], seeds[..., 1:]]
        operands = [*dropout, *sources, call.scale, bias, call.causal]
        return describe(_attend, [formula, bool(dropout), self._rows.start, *places, *operands], (2,), targets)[1]


def _attend(formula: Any, drops: bool, start: Scalar, row: Scalar, key: Scalar, *operands: Any) -> Any:
    return formula(*operands[3 * drops :], start + row, key, *operands[: 3 * drops])


def _blocks(call: Attention, blocks: list[slice]) -> list[_Block]:
    spares: dict[str, Any] = {}
    return [_Block(call, head, rows, spares) for head in range(call.inputs[0].shape[1]) for rows in blocks]


def _map(formula: Any, *operands: Any, out: Any) -> Work:
    return describe(formula, operands, out=[out])[1]


def _forward(call: Attention, blocks: list[slice]) -> Iterator[Work]:
    (q, k, v), (out, logsumexp) = call.inputs[:3], call.outputs
    for block in _blocks(call, blocks):
        scores, weights = block.spare("scores", block.shape), block.spare("weights", block.shape, narrow=True)
        yield Matmul((block.queries(q), block.keys(k).swapaxes(1, 2)), (scores,))
        yield block.softmax(softmax_weights, [scores], [weights, block.queries(logsumexp)])
        yield Matmul((weights, block.keys(v)), (block.queries(out),))


def _gradient(call: Attention, blocks: list[slice]) -> Iterator[Work]:
    (q, k, v), dout, (dq, dk, dv, *dbias) = call.inputs[:3], call.inputs[-1], call.outputs
    for_keys, for_values = (temporary(one, one.shape, wide(q.dtype)) for one in (dk, dv))
    yield from (_map(identity, 0.0, out=total) for total in (for_keys, for_values))
    for block in _blocks(call, blocks):
        queries, grads = block.queries(q), block.queries(dout)
        scores, pulls = (block.spare(name, block.shape) for name in ("scores", "pulls"))
        weights, slopes = (block.spare(name, block.shape, narrow=True) for name in ("weights", "slopes"))
        yield Matmul((queries, block.keys(k).swapaxes(1, 2)), (scores,))
        yield Matmul((grads, block.keys(v).swapaxes(1, 2)), (pulls,))
        yield block.softmax(weights_and_slopes, [pulls, scores], [weights, slopes])
        yield Matmul((slopes, block.keys(k)), (term := block.spare("term", queries.shape),))
        yield _map(multiply, term, call.scale, out=block.queries(dq))
        for total, left, right in ((block.keys(for_keys), slopes, queries), (block.keys(for_values), weights, grads)):
            yield Matmul((left.swapaxes(1, 2), right), (term := block.spare("term", total.shape),))
            yield _map(add, total, term, out=total)
        yield from (_map(identity, slopes, out=block.queries(one)[..., : block.shape[2]]) for one in dbias)
    yield _map(multiply, for_keys, call.scale, out=dk)
    yield _map(identity, for_values, out=dv)
