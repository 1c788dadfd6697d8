"""Operations can be recorded: they read nothing on the host, and their work gives the eager result when run later."""

import numpy as np
import pytest
from oracle import normal

import minidl as md
from minidl.backend.core import recording
from minidl.tensors.indexing import take_rows


class Deferred:
    """The least recorder: it keeps work, and runs it in order on request."""

    def __init__(self):
        self.launches, self.constants = [], {}

    def add(self, device, works):
        self.launches.append((device, works))

    def read(self, owner, name):
        pass

    write = read

    def knows(self, buffer):
        return False

    def run(self):
        for device, works in self.launches:
            for view in (view for work in works for view in work.outputs if view.buffer.memory is None):
                device.carve(device.allocate(view.buffer.nbytes), 0, view.buffer)
            device.run(works)


class Cube(md.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def step(x, indices):
    y = md.concatenate([x[indices], take_rows(x, indices, sparse=True), md.sort(x, 0)])
    y[y < 0] = 0.5
    y[indices] = md.cumsum(x[:, [2, 0, 0]], 0)
    loss = md.topk(Cube.apply(y), 2)[0].sum()
    return loss, md.grad(loss, x)


def test_a_recorded_step_gives_the_eager_bits_for_later_values(device):
    x, indices, recorder = md.zeros((4, 3), requires_grad=True), md.zeros(4, "int64"), Deferred()
    with recording.using(recorder):
        results = step(x, indices)
    x.data.set(normal(4, 3))
    indices.data.set([3, 1, 3, 0])
    recorder.run()
    for found, expected in zip(results, step(x, indices), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy())


def test_reading_through_a_mask_cannot_be_recorded(device):
    x = md.ones(3)
    with recording.using(Deferred()), pytest.raises(RuntimeError, match="md.where"):
        x[x > 0]
