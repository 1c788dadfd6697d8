"""What a compiled function takes and returns."""

import collections
import dataclasses
import gc

import numpy as np
import pytest
from compiler.twice import as_eager, batch, network, training

import minidl as md
from minidl import modules as nn, optim

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    values: object
    weight: float


def test_results_are_detached_and_never_overwritten(device):
    weight = nn.Parameter(md.ones((3,)))
    scale = md.compile(lambda x: (x * weight, (x * weight).sum()))
    results = [scale(md.full((3,), float(number))) for number in range(4)]
    assert [(vector.tolist(), total.item()) for vector, total in results] == [([n] * 3, 3 * n) for n in range(4)]
    assert not results[0][1].requires_grad
    with pytest.raises(RuntimeError, match="returned by a compiled function"):
        results[0][1].backward()


def test_returned_inputs_parameters_and_constants_are_the_callers_own(device):
    weight, x = nn.Parameter(md.ones((2,))), md.full((2,), 2.0)

    @md.compile
    def grow(x):
        with md.no_grad():
            weight.copy_(weight + 1)
        return x, x[1:], weight, md.tensor([5.0]), md.zeros((1,))

    first = grow(x)
    for one in grow(x):
        one += 10
    assert [one.tolist() for one in first] == [[2, 2], [2], [2, 2], [5], [0]]
    assert [one.tolist() for one in grow(x)] == [[2, 2], [2], [4, 4], [5], [0]]


def test_results_keep_their_nesting_and_plain_values(device):
    nest = md.compile(lambda x: {"pair": Pair(x + 1, None), "list": [Sample(x * 2, 0.5), "text", 3], "raw": x.data})
    nest(md.ones(()))["list"].clear()
    found = nest(md.full((), 3.0))
    assert (found["pair"].left.item(), found["pair"].right, found["raw"].item()) == (4, None, 3)
    assert (found["list"][0].values.item(), found["list"][0].weight, found["list"][1:]) == (6, 0.5, ["text", 3])


def test_a_result_can_be_the_next_argument(device):
    double, x = md.compile(lambda x: x + x), md.ones((5,))
    for _ in range(4):
        x = double(x)
    assert (x.tolist(), double.recordings) == ([16] * 5, 1)


def test_a_function_with_no_work_or_an_empty_batch(device):
    assert [md.compile(lambda number: number + 1)(2), md.compile(lambda: None)()] == [3, None]
    assert md.compile(network())(md.zeros((0, 4))).numpy().shape == (0, 3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
def test_a_new_float_needs_no_new_recording_and_widens_nothing(device, dtype):
    def scenario(compile):
        scale, x = compile(lambda x, factor, shift: x * (1 - factor) + shift), md.arange(4).astype(dtype)
        for factor in (0.5, np.float64(0.25), -3.0):
            yield scale(x, factor, 2.0)

    assert as_eager(scenario) == 1


def test_a_float64_tensor_gets_every_bit_of_a_float(device):
    assert md.compile(lambda x, factor: x * factor)(md.ones((), "float64"), 0.1).item() == 0.1


def test_shapes_dtypes_layouts_and_plain_values_each_get_a_recording(device):
    def scenario(compile):
        total, x = compile(lambda x, axis=0, name="sum": getattr(x, name)(axis)), md.randn((4, 4))
        for _ in range(2):
            yield [total(x), total(x[:2]), total(x.astype("float64")), total(x.T), total(x[::-1])]
            yield [total(x, 1), total(x, None), total(x, name="max")]

    assert as_eager(scenario) == 8


def test_equal_values_of_different_types_are_told_apart():
    kind = md.compile(lambda value: type(value).__name__)
    assert [kind(value) for value in (1, True, (1,), [1])] == ["int", "bool", "tuple", "list"]


def test_tensors_and_floats_are_found_inside_containers(device):
    def scenario(compile):
        @compile
        def mix(parts, *, more):
            return sum(parts[0]) + parts[1].left * more["sample"].values * more["sample"].weight

        for number, count in enumerate([2, 2, 3, 2]):
            parts = [md.randn((3,)) for _ in range(count)], Pair(md.randn((3,)), None)
            yield mix(parts, more={"sample": Sample(md.randn((3,)), number / 2)})

    assert as_eager(scenario) == 2


def test_slices_of_a_data_set_share_a_recording_wherever_they_start(device):
    def scenario(compile):
        rows, labels = md.randn((20, 3)), md.arange(20)

        @compile
        def use(x, y):
            x *= 2
            return x.sum(1) + y

        for start in range(7):
            yield use(rows[start : start + 3], labels[start : start + 3])
        yield rows

    assert as_eager(scenario) == 1


def test_numpy_arrays_are_read_at_every_call(device):
    total, values = md.compile(lambda parts: (parts["x"] * md.ones((2, 3))).sum(0)), np.ones((2, 3), np.float32)
    assert total({"x": values}).tolist() == [2, 2, 2]
    values[0] = [1, 2, 3]
    assert total({"x": values}).tolist() == [2, 3, 4]
    assert total({"x": np.asfortranarray(values.astype(">f4"))[:, ::-1]}).tolist() == [4, 3, 2]
    assert (total({"x": values}).device, total.recordings) == (device, 1)
    assert (total({"x": values.astype(np.float64)}).dtype, total.recordings) == (np.float64, 2)


def test_a_write_reaches_a_numpy_argument(device):
    @md.compile
    def bump(first, second):
        first += 1
        return second * 1

    values, other = np.zeros(2), np.zeros(2)
    assert [bump(values, values).tolist(), bump(values, other).tolist()] == [[1, 1], [0, 0]]
    assert (values.tolist(), other.tolist()) == ([2, 2], [0, 0])


def test_a_write_into_a_read_only_or_overlapping_numpy_argument_is_refused(device):
    values, count = np.zeros(3), md.zeros(())

    @md.compile
    def bump(x, y):
        x += y
        count.copy_(count + 1)

    for x, y in [(np.broadcast_to(1.0, (2,)), values[:2]), (values[:2], values[1:])]:
        with pytest.raises(ValueError, match="read-only or overlaps"):
            bump(x, y)
    assert count.item() == 0


@pytest.mark.filterwarnings("ignore:md.compile keeps recording")
def test_arguments_that_share_memory_see_each_others_writes(device):
    def scenario(compile):
        @compile
        def bump(first, second):
            first += 1
            return second * 2

        for _ in range(2):
            x, y = md.randn((8,)), md.randn((8,))
            yield [bump(x[:4], y[:4]), bump(x[:4], x[4:]), bump(x[:4], x[2:6]), bump(x[1:5], x[:4]), bump(x, x), x]

    assert as_eager(scenario) == 4


def test_an_argument_may_be_a_tensor_that_the_function_also_names(device):
    def scenario(compile):
        total = md.ones((4,))

        @compile
        def add(x):
            total.copy_(total + x)
            return x * 2

        for x in (md.randn((4,)), total, md.randn((4,)), total, total[::-1]):
            yield [add(x), total]

    as_eager(scenario)


def test_models_optimizers_and_parameters_may_be_arguments(device):
    def scenario(compile):
        @compile
        def step(model, optimizer, extra, x):
            optimizer.zero_grad()
            (model(x) * extra).sum().backward()
            optimizer.step()

        models, extras = [network(), network()], [nn.Parameter(md.randn((3,))) for _ in range(2)]
        optimizers = [optim.SGD([*model.parameters(), extra], lr=0.1) for model, extra in zip(models, extras)]
        for number in (0, 1, 0, 1):
            step(models[number], optimizers[number], extras[number], batch()[0])
        yield [*models[0].parameters(), *models[1].parameters(), *extras]

    assert as_eager(scenario) == 2


def test_an_input_can_be_trained(device):
    def scenario(compile):
        model, picture = network().freeze(), md.tensor(batch()[0], requires_grad=True)
        optimizer = optim.SGD([picture], lr=0.5)

        @compile
        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        for _ in range(3):
            step(picture)
            yield [picture, picture.grad]

    as_eager(scenario)


def test_calls_leak_no_memory_and_a_dropped_function_frees_its_own(device):
    model = network()
    step, _ = training(model)
    step(*batch())
    model.zero_grad()
    gc.collect()
    before, step = md.memory_stats()["allocated"], md.compile(step)
    step(*batch(64))
    step(*batch(64))  # The first audit's constants stay beside the plan's. Later audits replace them.
    gc.collect()
    steady = md.memory_stats()["allocated"]
    for _ in range(20):
        step(*batch(64))
    assert md.memory_stats()["allocated"] == steady > before
    del step
    model.zero_grad()
    gc.collect()
    assert md.memory_stats()["allocated"] == before
