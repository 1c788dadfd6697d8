"""What cannot be replayed raises, names the fix, and changes nothing."""

import gc
import queue

import numpy as np
import pytest
from compiler.twice import as_eager, batch, gradients, network, state, training

import minidl as md
from minidl import modules as nn, optim


@pytest.mark.parametrize(
    "read", [md.Tensor.item, md.Tensor.numpy, md.Tensor.tolist, bool, float, np.asarray, lambda x: x[x > 0]]
)
def test_reading_on_the_host(device, read):
    with pytest.raises(RuntimeError, match="Return the tensor and read it outside"):
        md.compile(lambda x: read(x + 1))(md.ones((1,)))


def test_a_float_argument_that_python_needs_is_explained():
    with pytest.raises(RuntimeError, match="arrives as a 0-d tensor"):
        md.compile(lambda x, p: x * p if p > 0 else x)(md.ones((4,)), 0.5)


def test_a_float_argument_is_not_changed_in_place():
    @md.compile
    def halve(x, factor):
        factor /= 2
        return x * factor

    with pytest.raises(RuntimeError, match="float argument"):
        halve(md.ones(()), 1.0)


def test_stepping_a_schedule_setting_the_rate_or_seeding():
    optimizer = optim.SGD([nn.Parameter([1.0])], lr=0.5)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for action in (schedule.step, lambda: optimizer.param_groups[0].update(lr=1), lambda: md.seed(1)):
        with pytest.raises(RuntimeError, match="between calls|before the call"):
            md.compile(action)()
    assert (optimizer.lr, md.random_state.state_dict()["seed"]) == (0.5, 0)


def test_changing_a_container_argument():
    with pytest.raises(RuntimeError, match="among its arguments"):
        md.compile(lambda totals, x: totals.update(loss=x + 1))({}, md.ones(()))


def test_a_tensor_that_escapes_unseen_has_no_values(device):
    hidden = queue.SimpleQueue()
    md.compile(lambda x: hidden.put(x * 2))(md.ones((2,)))
    escaped = hidden.get()
    for use in (md.Tensor.numpy, lambda x: x + 1, md.compile(lambda x: x + 1)):
        with pytest.raises(RuntimeError, match="Return it from the compiled function"):
            use(escaped)


def test_gradients_do_not_flow_into_work_done_outside(device):
    with pytest.raises(RuntimeError, match="Move it inside"):
        md.compile(lambda x: x.sum().backward())(nn.Parameter([1.0]) * 2)


def test_creating_a_parameter(device):
    class Lazy(nn.Module):
        def forward(self, x):
            self.weight = nn.Parameter(md.ones(x.shape))
            return x * self.weight

    model = Lazy()
    with pytest.raises(RuntimeError, match="before the first call"):
        md.compile(model)(md.ones((2,)))
    assert list(model.parameters()) == []


def test_making_an_optimizer_that_every_call_would_start_afresh():
    weight = nn.Parameter([1.0])
    with pytest.raises(RuntimeError, match="between calls"):
        md.compile(lambda: optim.SGD([weight], momentum=0.9).step())()


def test_returning_work_that_is_yet_to_be_done():
    with pytest.raises(TypeError, match="cannot return a generator.*Return a list"):
        md.compile(lambda x: (x * number for number in range(2)))(md.ones(()))


def test_using_two_devices(gpu):
    with pytest.raises(RuntimeError, match="one device"):
        md.compile(lambda x, y: (x + 1, y + 1))(md.ones((2,)), md.ones((2,), device="cpu"))


def test_compiling_what_is_not_callable():
    with pytest.raises(TypeError, match="a function or a module but got int"):
        md.compile(3)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_while_recording_leaves_everything_as_it_was(device, error):
    def scenario(compile):
        model = nn.Sequential(nn.BatchNorm1d(4), network())
        train = md.autocast("bfloat16")(training(model, momentum=0.9)[0])

        @compile
        def step(x, y, fail):
            loss = train(x, y)
            if fail:
                model.eval()
                raise error
            return loss

        for _ in range(2):
            x, y = batch()
            if isinstance(step, md.compile):
                with pytest.raises(error):
                    step(x, y, True)
            yield state(model) + gradients(model)
            yield step(x, y, False)
        yield state(model)

    assert as_eager(scenario, "bfloat16") == 1
    assert gc.isenabled()
