"""A compiled call gives what the eager call would, however its Python holds and changes state."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import importlib
import itertools
import logging
import operator
import os
import random
import signal
import sys
import time
import types
import warnings

import h5py
import numpy as np
import pytest
from compiler.twice import as_eager

import minidl as md
from minidl import modules as nn

quiet = pytest.mark.filterwarnings("ignore:md.compile keeps recording")


# Each holder keeps one value, and returns a function that reads it and one that replaces it.
def in_dict(value):
    held = {"a": value}
    return lambda: held["a"], lambda new: held.update(a=new)


def under_computed_key(value):
    held, key = collections.defaultdict(int, {"a1": value}), 1
    return lambda: held[f"a{key}"], lambda new: held.update(a1=new)


def in_list(value):
    held = ([0, value],)
    return lambda: held[0][-1], held[0].append


def in_closure(value):
    def replace(new):
        nonlocal value
        value = new

    return lambda: value, replace


def in_global(value):
    module = types.ModuleType("settings")
    exec("def read():\n    return VALUE", vars(module))
    module.VALUE = value
    return module.read, lambda new: setattr(module, "VALUE", new)


def in_default(value):
    def read(value=value):
        return value

    return read, lambda new: setattr(read, "__defaults__", (new,))


def in_partial(value):
    read = functools.partial(lambda value: value, value=value)
    return read, lambda new: read.keywords.update(value=new)


def in_context(value):
    variable = contextvars.ContextVar("variable", default=value)
    return variable.get, variable.set


def in_attribute(make):
    def hold(value):
        held = make()
        held.k = value
        return lambda: held.k, lambda new: setattr(held, "k", new)

    return hold


def in_base_class(value):
    base = type("Base", (), {"k": [value]})
    held = type("Derived", (base,), {})()
    return lambda: held.k[0], lambda new: setattr(base, "k", [new])


def by_computed_name(value):
    held, name = types.SimpleNamespace(k1=value), 1
    return lambda: getattr(held, f"k{name}"), lambda new: setattr(held, "k1", new)


def by_getter(value):
    held, getter = types.SimpleNamespace(unspoken=value), operator.attrgetter("unspoken")
    return lambda: getter(held), lambda new: vars(held).update(unspoken=new)


def by_pattern(value):
    kind = dataclasses.make_dataclass("Held", ["unspoken"])
    held = kind(value)

    def read():
        match held:
            case kind(found):
                return found

    return read, lambda new: vars(held).update(unspoken=new)


def behind_property(value):
    class Held:
        @property
        def k(self):
            return self._k

    held = Held()
    held._k = value
    return lambda: held.k, lambda new: setattr(held, "_k", new)


def behind_decorator(value):
    read, replace = in_global(value)
    return (lambda function: lambda *arguments: function(*arguments))(read), replace


def on_parameter(value):
    held = nn.Parameter(md.ones(1))
    held.lr_scale = value
    return lambda: held.lr_scale, lambda new: setattr(held, "lr_scale", new)


def in_library(value):
    module = types.ModuleType("minidl.patched")
    module.setting = value
    return lambda: module.setting, lambda new: setattr(module, "setting", new)


def in_metaclass(value):
    meta = type("Meta", (type,), {"k": [value]})
    held = meta("Held", (), {})
    return lambda: held.k[0], lambda new: setattr(meta, "k", [new])


def in_swapped_class(*bases):
    def hold(value):
        held = type("First", bases, {"k": [value]})()
        return lambda: held.k[0], lambda new: setattr(held, "__class__", type("Later", bases, {"k": [new]}))

    return hold


def in_absent_attribute(make):
    def hold(value):
        held = make()
        return lambda: getattr(held, "k", value), lambda new: setattr(held, "k", new)

    return hold


def in_parameter_group(value):
    optimizer = md.optim.SGD([nn.Parameter([1.0])])
    return lambda: optimizer.param_groups[0].get("k", value), lambda new: optimizer.param_groups[0].update(k=new)


def in_array(value):
    held = np.empty(2, object)
    held[1] = value
    return lambda: held[1], lambda new: held.__setitem__(1, new)


ATTRIBUTES = [
    types.SimpleNamespace,
    nn.Identity,
    lambda: type("Config", (), {}),
    lambda: type("Config", (), {})(),
    lambda: types.ModuleType("config"),
    lambda: lambda: None,
    lambda: dataclasses.make_dataclass("Slotted", ["k"], slots=True)(0),
]
HOLDERS = [in_dict, under_computed_key, in_list, in_closure, in_global, in_default, in_partial, in_context, in_array]
HOLDERS += [in_base_class, by_computed_name, by_getter, by_pattern, behind_property, behind_decorator]
HOLDERS += [on_parameter, in_library, in_metaclass, in_swapped_class(), in_swapped_class(nn.Module), in_parameter_group]
HOLDERS += map(in_absent_attribute, [*ATTRIBUTES[:-1], lambda: nn.Parameter([1.0])])
HOLDERS += map(in_attribute, ATTRIBUTES)


def nested(chance, depth):
    """A number under `depth` holders. It may be replaced at any level."""
    if depth == 1:
        return chance.choice(HOLDERS)(1.0)
    inner = nested(chance, depth - 1)
    read, replace = chance.choice(HOLDERS)(inner[0])
    latest = [inner[1]]

    def change(new):
        if chance.random() < 0.3:
            fresh, latest[0] = nested(chance, depth - 1)
            replace(fresh)
        latest[0](new)

    return lambda: read()(), change


def counted_inside(read, change):
    return lambda: (change(read() + 1), read())[1]


SOURCES = {
    "iterator": lambda: iter(range(99)).__next__,
    "generator": lambda: functools.partial(next, (number / 2 for number in itertools.count())),
    "cycle": lambda: functools.partial(next, itertools.cycle([1, 1, 1, 2])),
    "queue": lambda: collections.deque([1] * 5 + [2] * 20).popleft,
    "numpy": lambda: np.random.default_rng(0).uniform,
    "legacy numpy": lambda: (np.random.seed(0), lambda: np.random.rand())[1],
    "spawned seeds": lambda: functools.partial(lambda seeds: seeds.spawn(1)[0].spawn_key[0], np.random.SeedSequence(0)),
    "rare draw": lambda: (random.seed(3), lambda: 1 + (random.random() < 0.3))[1],
    "counter": lambda: counted_inside(*in_closure(0)),
    "counter in a module": lambda: counted_inside(*in_attribute(nn.Identity)(0)),
}
USES = [
    lambda x, number: x * number,
    lambda x, number: x + md.tensor(np.full(4, number, "float32")),
    lambda x, number: x + 1 if number > 2 else md.tanh(x),
    lambda x, number: x + x[int(number) % 4],
    lambda x, number: x - x[: 1 + int(number) % 3].sum(),
]


@quiet
@pytest.mark.parametrize("seed", range(60))
def test_random_ways_of_holding_and_changing_state(device, seed):
    def scenario(compile):
        chance = random.Random(seed)
        held = [nested(chance, chance.randint(1, 3)) for _ in range(2)]
        reads = [read for read, _ in held] + [chance.choice([*SOURCES.values()])() for _ in range(seed % 3 == 0)]
        uses = [(read, chance.choice(USES)) for read in reads]

        @compile
        def step(x):
            for read, use in uses:
                x = use(x, read())
            return x

        for _ in range(16):
            if chance.random() < 0.25:
                chance.choice(held)[1](chance.choice([0.0, 1.0, 2, 3.5, 4]))
            yield step(md.arange(4.0))

    as_eager(scenario)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("holder", HOLDERS)
def test_held_state_is_guarded_and_does_not_keep_the_python_running(holder, capsys):
    read, change = holder(2.0)
    step = md.compile(lambda x: (print(end="."), x * read())[1])
    assert [step(md.ones(())).item() for _ in range(5)] == [2] * 5
    change(3.0)
    assert [step(md.ones(())).item() for _ in range(5)] == [3] * 5
    assert capsys.readouterr().out == "...."


@pytest.mark.parametrize("source", SOURCES)
def test_state_that_moves_by_itself_is_followed_with_one_warning_and_no_new_kernels(device, source):
    def scenario(compile):
        draw = SOURCES[source]()
        step = compile(lambda x: x * draw())
        yield [step(md.ones((2,))) for _ in range(12)]

    with pytest.warns(UserWarning, match="keeps recording") as caught:
        assert as_eager(scenario) <= 3
    assert [one.filename for one in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_the_length_of_a_data_set_is_no_reason_to_run_the_python():
    samples, table = np.zeros(2**20), {"a": 1}
    step = md.compile(lambda x: x * len(samples) / samples.shape[0] * len(table) * table["a"])
    assert [step(md.ones(())).item() for _ in range(9)] == [1] * 9
    table["b"] = 0
    assert step(md.ones(())).item() == 2


def test_the_warning_names_the_line_and_the_faster_way():
    generator = np.random.default_rng(0)

    @md.compile
    def step(x):
        x = x + 1
        return x * generator.uniform(), sys._getframe().f_lineno

    with pytest.warns(UserWarning, match=r"draws from `generator`.*md\.rand") as caught:
        lines = {step(md.ones(()))[1] for _ in range(3)}
    assert {one.lineno for one in caught} == lines


@quiet
def test_the_clock_files_and_the_environment_are_followed(tmp_path, monkeypatch):
    path = tmp_path / "weight"
    readers = [lambda: float(path.read_text()), lambda: float(os.environ["WEIGHT"]), lambda: float(np.loadtxt(path))]
    steps = [md.compile(lambda x, read=read: x * read()) for read in readers]
    clock = md.compile(lambda: md.tensor(time.perf_counter_ns()))
    for weight in [1] * 4 + [2] * 2:
        path.write_text(str(weight))
        monkeypatch.setenv("WEIGHT", str(weight))
        assert [step(md.ones(())).item() for step in steps] == [weight] * 3
        assert time.perf_counter_ns() <= clock().item()


@quiet
def test_another_librarys_tensor_and_a_patched_layer_are_followed(monkeypatch):
    theirs, layer = pytest.importorskip("torch").tensor(2.0), nn.ReLU()
    steps = md.compile(lambda x: x * theirs.item()), md.compile(lambda x: layer(x) * 2)
    assert [step(md.ones(())).item() for step in steps * 3] == [2] * 6
    theirs.fill_(4)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x * 2)
    assert [step(md.ones(())).item() for step in steps] == [4] * 2


@quiet
def test_what_a_library_fetches_is_followed(tmp_path, monkeypatch):
    module, path = types.ModuleType("fetched"), tmp_path / "weight"
    monkeypatch.setitem(sys.modules, "fetched", module)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("weight", (1,), "float32")
        readers = [lambda: importlib.import_module("fetched").k, lambda: __import__("fetched").k, lambda: stored[0]]
        readers += [lambda: np.fromfile(path)[0], lambda: logging.getLogger("fetched").level]
        steps = [md.compile(lambda x, read=read: x * float(read())) for read in readers]
        for weight in [1] * 4 + [2] * 2:
            module.k = stored[0] = logging.getLogger("fetched").level = weight
            np.float64(weight).tofile(path)
            assert [step(md.ones(())).item() for step in steps] == [weight] * 5


def test_a_patched_call_of_all_modules_is_followed(monkeypatch):
    step = md.compile(nn.Sequential(nn.ReLU()))
    assert [step(md.ones(())).item() for _ in range(3)] == [1] * 3
    monkeypatch.setattr(nn.Module, "__call__", lambda self, x: self.forward(x) * 2)
    assert step(md.ones(())).item() == 4


def test_a_penalty_on_the_trainable_parameters_follows_freezing(device):
    def scenario(compile):
        layer = nn.Linear(2, 2).requires_grad_(False)
        step = compile(lambda x: x + sum((one * one).sum() for one in layer.parameters() if one.requires_grad))
        for number in range(8):
            layer.weight.requires_grad = number > 3
            yield step(md.ones(()))

    assert as_eager(scenario) == 2


def test_a_modules_cached_property_may_make_a_tensor(device):
    class Masked(nn.Module):
        @functools.cached_property
        def mask(self):
            return md.arange(3) * 2.0

    def scenario(compile):
        layer = Masked()
        step = compile(lambda x: x * layer.mask)
        yield [step(md.randn(3)) for _ in range(5)] + [layer.mask]

    as_eager(scenario)


def test_the_hooks_of_an_argument_run(device):
    def scenario(compile):
        step, x = compile(lambda x: (x * x).sum().backward()), md.ones(2).requires_grad_()
        x.register_hook(lambda gradient: gradient * 5)
        for _ in range(4):
            step(x)
            yield x.grad

    as_eager(scenario)


@pytest.mark.parametrize("value", [0.5, np.ones(2)])
def test_asking_the_type_of_an_argument_that_arrives_as_a_tensor_warns(value):
    step = md.compile(lambda x: 2 * x if isinstance(x, float | np.ndarray) else x)
    with warnings.catch_warnings(action="error"):
        step(md.ones(2))
    with pytest.warns(UserWarning, match="`isinstance` is False") as caught:
        step(value)
    assert caught[0].filename == __file__


def test_an_audit_finds_and_admits_what_no_guard_can_see():
    values = np.ones(2**18)
    frozen = np.lib.stride_tricks.as_strided(values, writeable=False)  # It looks as if it could not change.
    step = md.compile(lambda x: x * float(frozen[0]))
    assert [step(md.ones(())).item() for _ in range(3)] == [1] * 3
    values[0] = 2
    step.audit()
    with pytest.warns(UserWarning, match="may have used old values"):
        assert step(md.ones(())).item() == 2
    values[0] = 3
    assert step(md.ones(())).item() == 3


@quiet
def test_tensors_stored_outside_get_their_values(device):
    def scenario(compile):
        total, shadow, losses, module = md.ones(()), {"a": {"b": md.ones(())}}, [], nn.Identity()
        module.history = []

        @compile
        def step(x):
            nonlocal total
            total = total + x
            shadow["a"]["b"] = shadow["a"]["b"] * x
            losses.append(x * 2)
            module.history.append(total)

        for number in range(5):
            step(md.full((), number + 1.0))
        yield [total, shadow["a"]["b"], *losses, *module.history]

    assert as_eager(scenario) <= 3


@quiet
@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGINT)])
def test_stored_tensors_keep_their_values_through_an_error_or_ctrl_c(device, failure):
    def scenario(compile):
        state, losses = types.SimpleNamespace(total=md.zeros(()), fails=False), []

        @compile
        def step(x):
            state.total = state.total + x
            losses.append(x * 2)
            return state.fails and failure()

        for state.fails in (False, False, True, False):
            with pytest.raises((ZeroDivisionError, KeyboardInterrupt)) if state.fails else contextlib.nullcontext():
                step(md.randn(()))
        yield [state.total, *losses]

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        as_eager(scenario)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_each_of_many_lengths_is_recorded_once_and_all_share_their_memory(device):
    layer = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))
    lengths = np.random.default_rng(0).permutation(np.arange(120) % 40 + 100).tolist()

    def held(lengths):
        before = md.memory_stats()["allocated"]
        step = md.compile(md.no_grad()(lambda x: layer(x).sum()))
        for length in lengths:
            x = md.randn((length, 64))
            assert step(x).item() == pytest.approx(layer(x).sum().item(), abs=1e-3)
        return step.recordings, md.memory_stats()["allocated"] - before

    (_, longest), (recordings, together) = held([139]), held(lengths)
    assert recordings == 40
    assert together < 2 * longest


def test_training_on_growing_lengths_keeps_its_gradients_when_the_memory_moves(device):
    def scenario(compile):
        layer = nn.Linear(4, 4)
        first = compile(lambda x: (layer.zero_grad(), md.tanh(layer(x)).sum().backward()))
        for length in (2, 50, 2, 400, 50, 2):
            first(md.randn((length, 4)))
            yield [one.grad for one in layer.parameters()]

    assert as_eager(scenario) == 3


@quiet
@pytest.mark.parametrize("as_place", [int, md.tensor])
def test_generating_with_a_cache_records_a_fixed_number_of_times(device, as_place):
    def scenario(compile):
        project, keys = nn.Linear(4, 4), md.zeros((24, 4))

        @compile
        @md.no_grad()
        def next_token(x, place):
            keys[place] = project(x)
            scores = md.where(md.arange(24) <= place, keys @ x, -np.inf)
            return md.tanh(md.functional.softmax(scores, -1) @ keys)

        x = md.ones((4,))
        for place in range(24):
            yield (x := next_token(x, as_place(place)))

    assert as_eager(scenario) <= (3 if as_place is int else 1)


@pytest.mark.parametrize("between", [lambda x: x, lambda x: md.tanh(x).reshape(2, 2) * 2])
def test_backward_past_a_compiled_call_warns_that_it_gets_no_gradient(device, between):
    body, head, x = md.compile(nn.Linear(2, 2)), nn.Linear(2, 1), md.ones((2, 2))
    with warnings.catch_warnings(action="error"):
        with md.no_grad():
            features = body(x)
        unused = body(x)
        for one in (features, body(x).detach(), x):
            head(between(one)).sum().backward()
    with pytest.warns(UserWarning, match="Linear gets no gradient") as caught:
        head(between(unused)).sum().backward()
    assert caught[0].filename == __file__


def test_a_write_into_a_pandas_series_is_followed(device):
    weights = pytest.importorskip("pandas").Series({"a": 1.0})
    step = md.compile(lambda x: x * float(weights["a"]))
    with warnings.catch_warnings(action="ignore"):
        for value in (1, 1, 1, 1, 2, 2, 2, 3):
            weights["a"] = value
            assert step(md.ones(1)).item() == value
