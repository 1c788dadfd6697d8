"""When a compiled function records again, and when it does not."""

import argparse
import array
import collections
import copy
import dataclasses
import functools
import gc
import pickle
import types
import weakref

import numpy as np
import pytest
from compiler.twice import as_eager, batch, gradients, network, state, training

import minidl as md
from minidl import modules as nn, optim

FACTOR = 2

MODULE_CHANGES = {
    "eval": lambda model: model.eval(),
    "dropout rate": lambda model: setattr(model[2], "p", 0.6),
    "swapped layer": lambda model: model.__setitem__(1, nn.Sigmoid()),
    "appended layer": lambda model: model.append(nn.Tanh()),
    "frozen module": lambda model: model[0].freeze(),
    "frozen parameter": lambda model: setattr(model[3].bias, "requires_grad", False),
    "new parameter": lambda model: setattr(model[0], "bias", nn.Parameter(md.ones((8,)))),
    "removed parameter": lambda model: setattr(model[0], "bias", None),
    "new data": lambda model: setattr(model[0].bias, "data", md.ones((8,)).data),
    "new dtype": lambda model: model.astype("float64"),
}


@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_a_changed_module_is_recorded_again(device, change):
    def scenario(compile):
        model = network()
        train, _ = training(model, momentum=0.5)
        step = compile(lambda x, y: (model.zero_grad(), train(x, y))[1])
        yield [step(*batch()) for _ in range(3)]
        MODULE_CHANGES[change](model)
        yield [step(*batch()) for _ in range(3)] + state(model) + gradients(model)

    assert as_eager(scenario) == 2


def test_going_back_to_an_earlier_mode_finds_its_recording(device):
    def scenario(compile):
        model = network()
        predict = compile(model)
        for mode in [True, True, False, False] * 3:
            model.train(mode)
            model[0].unrelated = object()
            yield predict(batch()[0])

    assert as_eager(scenario) == 2


def test_a_new_parameter_group_is_trained(device):
    def scenario(compile):
        model = network()
        optimizer = optim.SGD(model[0].parameters(), lr=0.1)

        @compile
        def step(x):
            model.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        for number in range(5):
            if number == 3:
                optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.5})
            step(batch()[0])
        yield state(model)

    assert as_eager(scenario) == 2


def follows(function, change, before=2, after=3):
    """After enough calls for the quickest checks to be in use, `change` takes one new recording."""
    compiled = md.compile(function)
    assert [compiled(md.ones(())).item() for _ in range(3)] == [before] * 3
    change()
    assert [compiled(md.ones(())).item() for _ in range(3)] == [after] * 3
    assert compiled.recordings == 2


def test_a_global_is_followed(device, monkeypatch):
    follows(lambda x: x * FACTOR, lambda: monkeypatch.setitem(globals(), "FACTOR", 3))


@pytest.mark.parametrize("kind", [int, float, np.float32, md.tensor, np.array])
def test_a_closure_is_followed(device, kind):
    factor = kind(2)

    def change():
        nonlocal factor
        factor = kind(3)

    follows(lambda x: sum(x * factor for _ in range(1)), change)


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: int


class Forwarding:
    def __init__(self, **values):
        self.values = values

    def __getattr__(self, name):
        return self.values[name] if name in self.values else object.__getattribute__(self, name)


@pytest.mark.parametrize(
    "make",
    [
        argparse.Namespace,
        types.SimpleNamespace,
        Slotted,
        Forwarding,
        lambda weight: type("Settings", (), {"weight": weight}),
        lambda weight: type("Settings", (), {"weight": weight})(),
    ],
)
def test_an_attribute_of_a_plain_object_is_followed(make):
    args = make(weight=2)
    change = (lambda: args.values.update(weight=3)) if make is Forwarding else lambda: setattr(args, "weight", 3)
    follows(lambda x: x * args.weight, change)


@pytest.mark.parametrize(
    ("values", "change"),
    [
        ([2], lambda values: values.__setitem__(0, 3)),
        ([2], lambda values: values.append(1)),
        ([2, -1, 1], lambda values: values.remove(-1)),
        ({2}, lambda values: values.add(1)),
        (collections.deque([2], 1), lambda values: values.append(3)),
        (np.array([2.0]), lambda values: values.fill(3)),
        (array.array("f", [2]), lambda values: values.__setitem__(0, 3)),
        (bytearray([2]), lambda values: values.append(1)),
        (collections.UserList([2]), lambda values: values.append(1)),
        (collections.UserDict(a=2), lambda values: values.update(a=3)),
        ({"a": 2}, lambda values: values.update(a=3)),
        ({"a": 2}, lambda values: values.update(b=1)),
        (collections.OrderedDict(a=2), lambda values: values.update(a=3)),
        (argparse.Namespace(a=2), lambda values: setattr(values, "a", 3)),
        (argparse.Namespace(a=2), lambda values: setattr(values, "__dict__", {"a": 3})),
    ],
)
@pytest.mark.parametrize("way", ["closure", "default", "partial", "module"])
def test_the_inside_of_a_container_is_followed(values, change, way):
    values = copy.deepcopy(values)

    def scale(x, values):
        values = vars(values) if isinstance(values, argparse.Namespace) else values
        return x * float(np.sum(list(values.values()) if hasattr(values, "keys") else list(values)))

    holder = nn.Identity()
    holder.values = values
    functions = {
        "closure": lambda x: scale(x, values),
        "default": lambda x, values=values: scale(x, values),
        "partial": functools.partial(scale, values=values),
        "module": lambda x: scale(x, holder.values),
    }
    follows(functions[way], lambda: change(values))


def test_a_read_only_mapping_is_followed():
    values = {"a": 2}
    shown = types.MappingProxyType(values)
    follows(lambda x: x * shown["a"], lambda: values.update(a=3))


def test_an_inherited_slot_is_followed():
    settings = type("Derived", (Slotted,), {"__slots__": "other"})(2)
    follows(lambda x, settings=settings: x * settings.weight, lambda: setattr(settings, "weight", 3))


def test_the_sign_of_a_zero_is_followed():
    values = [0.0]
    follows(lambda x: md.where(1 / (x * values[0]) > 0, 2 * x, 3 * x), lambda: values.__setitem__(0, -0.0))


def test_an_object_given_as_an_argument_is_followed():
    args, scale = argparse.Namespace(weight=2), md.compile(lambda x, args: x * args.weight)
    assert [scale(md.ones(()), args).item() for _ in range(3)] == [2] * 3
    args.weight = 3
    assert scale(md.ones(()), args).item() == 3


def test_equal_values_and_fields_that_are_not_named_cost_no_recording():
    args = argparse.Namespace(weight=2.0, epoch=0)
    scale = md.compile(lambda x: x * args.weight)
    for args.epoch in range(5):
        args.weight = float("2")
        assert scale(md.ones(())).item() == 2
    assert scale.recordings == 1
    args.weight = 3.0
    assert scale(md.ones(())).item() == 3


def test_a_write_into_a_named_tensor_costs_no_recording(device):
    factor = md.ones(())
    scale = md.compile(lambda x: x * factor)
    assert [(factor.copy_(number), scale(md.ones(())).item())[1] for number in range(3)] == [0, 1, 2]
    assert scale.recordings == 1


class Experiment:
    def __init__(self, weight):
        self.weight, self.shift, self.iteration, self.layer = weight, 0, 0, nn.Identity()

    @property
    def offset(self):
        return self.shift

    def loss(self, x):
        return self.layer(x) * self.weight + self.offset

    @md.compile
    def step(self, x):
        return self.loss(x)


def test_a_method_follows_the_fields_that_it_reaches_and_no_others(device):
    first, second, x = Experiment(2), Experiment(3), md.ones(())
    for first.iteration in range(6):
        assert (first.step(x).item(), second.step(x).item()) == (2, 3)
    first.weight = 4
    assert first.step(x).item() == 4
    first.shift = 1
    assert first.step(x).item() == 5
    assert (first.step.recordings, second.step.recordings) == (3, 1)
    assert Experiment.step(second, x).item() == 3


def test_a_method_may_be_replaced_on_the_instance():
    experiment = Experiment(2)
    follows(lambda x: experiment.loss(x), lambda: setattr(experiment, "loss", lambda x: x * 3))


def test_a_modules_class_attribute_and_replaced_method_are_followed():
    class Layer(nn.Module):
        factor = 2

        def forward(self, x):
            return x * self.factor

    layer = Layer()
    follows(lambda x: layer(x), lambda: setattr(Layer, "factor", 3))
    follows(lambda x: layer(x), lambda: setattr(layer, "forward", lambda x: x * 4), 3, 4)


def test_settings_read_from_an_optimizer_a_schedule_or_an_average_are_followed():
    layer = nn.Linear(1, 1)
    optimizer, ema = optim.SGD(layer.parameters(), lr=2), optim.EMA(layer, 0.5)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    follows(lambda x: x * optimizer.param_groups[0]["lr"], schedule.step, 2, 1)
    follows(lambda x: x * optimizer.lr, schedule.step, 1, 0.5)
    follows(lambda x: x * schedule.last_epoch, schedule.step, 2, 3)
    follows(lambda x: x * ema.decay, lambda: setattr(ema, "decay", 0.25), 0.5, 0.25)


def test_walking_the_groups_parameters_does_not_depend_on_the_rate():
    optimizer = optim.SGD([nn.Parameter([3.0])], lr=1)
    total = md.compile(lambda: sum(one.sum() for group in optimizer.param_groups for one in group["params"]))
    for optimizer.lr in (1, 2, 3):
        assert total().item() == 3
    assert total.recordings == 1


@md.compile
def doubled(x):
    return x * 2


def test_a_compiled_function_can_be_pickled_for_another_process():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(md.compile(nn.ReLU())))(md.tensor([-1.0, 2.0])).tolist() == [0, 2]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(md.full((), 2.0))

    @md.compile
    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_module_has_its_own_recordings(device, clone):
    model, x = Scale(), md.ones(())
    model(x)
    other = clone(model)
    other.weight = nn.Parameter(md.full((), 3.0))
    assert [one(x).item() for one in (other, model, other, model)] == [3, 2, 3, 2]
    assert (model.forward.recordings, list(other.state_dict())) == (1, ["weight"])


def test_a_compiled_method_does_not_keep_its_instance_alive():
    model = Scale()
    model(md.ones(()))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_an_inner_compiled_function_joins_the_outer_one(device):
    settings, model = {"shift": 0}, Scale()
    inner = md.compile(lambda x: model(x) + settings["shift"])
    follows(lambda x: inner(x), lambda: settings.update(shift=1))
    assert inner.recordings == 0
    assert md.compile(lambda x: md.grad(inner(x), model.weight))(md.full((), 7.0)).item() == 7


def test_a_function_compiled_twice_is_still_followed():
    settings = {"factor": 2}
    follows(md.compile(lambda x: x * settings["factor"]), lambda: settings.update(factor=3))


def test_no_grad_and_autocast_around_the_call_apply_inside(device):
    layer, x = nn.Linear(4, 3), batch()[0]
    run = md.compile(lambda x: (layer(x), layer(x).requires_grad))
    for _ in range(2):
        with md.autocast("bfloat16"):
            assert (run(x)[0].dtype.name, run(x)[1]) == ("bfloat16", True)
        with md.no_grad():
            assert (run(x)[0].dtype.name, run(x)[1]) == ("float32", False)
        assert (run(x)[0].dtype.name, run(x)[1]) == ("float32", True)
    assert run.recordings == 2  # With and without the tape, the work is the same.


def test_the_default_device_is_followed(gpu):
    make = md.compile(lambda: md.ones((2,)))
    assert make().device == gpu.name
    md.set_device("cpu")
    assert make().device == "cpu"


@pytest.mark.filterwarnings("ignore:md.compile keeps recording")
def test_the_cache_is_bounded_by_memory_and_keeps_what_is_in_use(device, monkeypatch):
    monkeypatch.setattr("minidl.compiler.compiled._MOST_BYTES", 0)
    work = md.compile(lambda x: (x + 1).sum())
    for size in range(2, 32):
        assert (work(md.ones((size,))).item(), work(md.ones((1,))).item()) == (2 * size, 2)
    assert work.recordings == 31
    gc.collect()
    work(md.ones((2,)))
    assert work.recordings == 32


@pytest.mark.parametrize("culprit", ["`count`", "`args.weight`", "`table['b']`", "`Dropout.p`"])
def test_repeated_recording_warns_once_and_names_what_changed(culprit):
    args, table, layer = argparse.Namespace(weight=0), {"a": 0, "b": 0}, nn.Dropout(0.5)
    run = md.compile(lambda x, count: layer(x) * args.weight + table["b"] + count)
    with pytest.warns(UserWarning, match="keeps recording") as caught:
        for number in range(9):
            args.weight, table["b"] = number * (culprit == "`args.weight`"), number * (culprit == "`table['b']`")
            layer.p = number / 10 * (culprit == "`Dropout.p`")
            run(md.ones((2,)), number * (culprit == "`count`"))
    assert [(culprit in str(one.message), one.filename) for one in caught] == [(True, __file__)]


@pytest.mark.filterwarnings("error")
def test_training_and_evaluation_with_short_last_batches_do_not_warn():
    model = network()
    predict = md.compile(model)
    for mode, size in [(True, 6), (True, 2), (False, 8), (False, 3)] * 2:
        model.train(mode)
        predict(batch(size)[0])
    assert predict.recordings == 4


def test_other_python_runs_only_while_recording_and_auditing(capsys):
    @md.compile
    def noisy(x):
        """Prints."""
        print(x.shape)

    for _ in range(9):
        noisy(md.ones((2,)))
    assert (capsys.readouterr().out, noisy.__name__, noisy.__doc__) == ("(2,)\n" * 2, "noisy", "Prints.")
