"""What each rank of one job checks: `mpiexec -n 2 python checks.py FOLDER CHECKPOINT [NAME ...]`.

The reference is NumPy, or one process that works on the whole batch on the CPU. A failed check ends the job.
"""

import copy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import costs, modules as nn, optim
from minidl.distributed import Group, average_gradients, gradients, replicate, sum_gradients

CHECKS = {}
MODES = (lambda function: function, md.compile)
# Uneven shards; a change on only some ranks; empty shards; and sizes that were seen before.
BATCHES = (7, 6, 1, 7, 6)
CLASSES, WIDTH = 23, 8


def check(function):
    CHECKS[function.__name__] = function
    return function


def close(actual, expected, tolerance=3e-5):
    actual, expected = (np.asarray(one, np.float64) for one in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.nanmax(np.abs(expected), initial=1e-2))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def batch(seed, rows, classes=CLASSES):
    return normal(seed, rows, 5), np.random.default_rng(seed).integers(0, classes, rows)


@contextmanager
def on_the_cpu():
    device = md.get_device()
    md.set_device("cpu")
    yield
    md.set_device(device)


def same_on_all(group, tensors):
    found = group.gather_objects([tensor.numpy().tobytes() for tensor in tensors])
    assert all(one == found[0] for one in found)


def network(outputs):
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, outputs))


@check
def collectives_match_numpy(group):
    def everything(x, ragged):
        joined, scattered = group.all_gather(ragged), group.reduce_scatter(x)
        return group.all_reduce(x.T), group.all_reduce(x, "max"), group.broadcast(x, 1), joined, scattered

    for mode, dtypes in zip(MODES, (("float32", "bfloat16", "int64", "uint8", "bool"), ("float64", "int32"))):
        function = mode(everything)
        for seed, dtype in enumerate(dtypes * 2):
            parts = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 80, (group.size, 5, 3))
            ragged = [part[: 2 * rank] for rank, part in enumerate(parts)]
            found = function(md.tensor(parts[group.rank], dtype), md.tensor(ragged[group.rank], dtype))
            total = parts.sum(0)
            expected = total.T, parts.max(0), parts[1], np.concatenate(ragged), total[group.share(5)]
            for actual, wanted in zip(found, expected, strict=True):
                close(actual, wanted, 0)
            summed = "int64" if dtype in ("uint8", "bool") else dtype
            assert [one.dtype.name for one in found] == [summed, dtype, dtype, dtype, summed]
    close(group.all_reduce(md.tensor(2.0)), 2 * group.size)
    assert group.all_reduce(md.zeros((0, 3))).shape == group.all_gather(md.zeros((0, 3))).shape == (0, 3)
    mixed = md.tensor([np.nan if group.rank else 1, 1 if group.rank else np.nan, -np.inf])
    np.testing.assert_array_equal(group.all_reduce(mixed, "max").numpy(), [np.nan, np.nan, -np.inf])
    assert group.gather_objects({group.rank}) == [{rank} for rank in range(group.size)]
    assert group.broadcast_object(str(group.rank), 1) == "1"
    assert group.local_rank == group.rank


@check
def collectives_have_gradients(group):
    rank, size = group.rank, group.size
    values, weights = normal(0, size, 4, 2), normal(1, size, 4, 2)
    values[:, 0, 0] = 9  # A tie.
    long, total = normal(2, size, 4 * size, 2), weights.sum(0)
    winners = values == values.max(0)
    scattered = np.concatenate([weights[other, :count] for other, count in enumerate(group._counts(4))])
    cases = [
        (group.all_reduce, weights[rank], total),
        (lambda x: group.all_reduce(x, "max"), weights[rank], winners[rank] * total / winners.sum(0)),
        (lambda x: group.broadcast(x, 1), weights[rank], total * (rank == 1)),
        (group.all_gather, long[rank], long.sum(0)[4 * rank : 4 * rank + 4]),
        (group.reduce_scatter, weights[rank, : len(values[0, group.share(4)])], scattered),
    ]

    def slopes(x, factors):
        return [md.grad((case[0](x) * factor).sum(), x) for case, factor in zip(cases, factors)]

    for mode in MODES:
        found = mode(slopes)(md.tensor(values[rank], requires_grad=True), [md.tensor(case[1]) for case in cases])
        for actual, case in zip(found, cases, strict=True):
            close(actual, case[2])


@check
def compiled_steps_keep_every_collective_in_order(group):
    @md.compile
    def step(x):
        first, second = group.all_reduce(x), group.all_reduce(x)
        third = group.all_reduce(2 * x)
        return (third, first) if group.rank else (third, second)  # Each rank leaves another one unused.

    for value in (1.0, 2.0):
        close(md.stack(step(md.full((3,), value))), np.full((2, 3), value * group.size) * [[2], [1]])
    assert step.explain().count("collective sum") == 3 and step.recordings == 1


@check
def collectives_longer_than_a_message_travel_in_pieces(group):
    values = np.arange(group.size * 14.0).reshape(-1, 2)
    x, total = md.tensor(values * (group.rank + 1)), values * sum(range(group.size + 1))
    with mock.patch("minidl.backend.cpu.collectives._MESSAGE_BYTES", 48):  # In place of MPI 3's 2 GiB.
        close(group.all_reduce(x), total)
        close(group.all_reduce(x, "max"), values * group.size)
        close(group.broadcast(x), values)
        close(group.all_gather(x), np.concatenate([values * (rank + 1) for rank in range(group.size)]))
        close(group.reduce_scatter(x), total[group.share(len(x))])


@check
def a_change_on_one_rank_makes_all_record_again(group):
    layer = nn.Identity()

    @md.compile
    def step(x):
        return group.all_gather(x * factor + layer.training)

    # Rank 1's rows, rank 0's factor, and the mode of all. Each case comes up again after others.
    cases = [(1, 1, True), (2, 1, True), (1, 5, True), (1, 1, False), (2, 5, True)]
    for number in (0, 0, 1, 0, 2, 1, 2, 3, 0, 4, 3, 2, 1, 4, 4, 0):
        rows, first, training = cases[number]
        factor = first if group.rank == 0 else 1
        layer.train(training)
        found = step(md.ones((rows if group.rank == 1 else 1,)))
        close(found, np.array([first, *[1] * (rows + group.size - 2)]) + training)
    assert step.recordings <= len(cases)


@check
def state_that_changes_on_one_rank_makes_all_record_again(group):
    layer, total = nn.Linear(1, 1), md.zeros((1,))

    @md.compile
    def step(x):
        (layer.bias * x).sum().backward()
        total.copy_(total + 1)
        return group.all_gather(layer.bias.grad + layer.training + x)

    # On rank 1 alone: a module's mode, a gradient kept from before, and an argument that the step also names.
    for case in ("aliased", "usual", "eval", "kept", "aliased", "eval", "usual", "kept", "aliased"):
        own = case if group.rank == 1 else "usual"
        layer.train(own != "eval")
        layer.bias.grad = md.full((1,), 10.0) if own == "kept" else None
        total[...] = 1
        found = step(total if own == "aliased" else md.ones((1,)))
        close(found, [3, {"usual": 3, "eval": 2, "kept": 13, "aliased": 4}[case], 3][: group.size])
    assert step.recordings <= 5


@check
def mismatches_raise_on_every_rank(group):
    with pytest.raises(RuntimeError, match=r"out of step: rank 0 is at .*\(1,\).*rank 1 is at .*\(2,\)"):
        group.all_reduce(md.zeros((group.rank + 1,)))
    with pytest.raises(RuntimeError, match="rank 0 is at barrier; rank 1 is at gather_objects"):
        group.gather_objects(0) if group.rank else group.barrier()
    with pytest.raises(RuntimeError, match="rank 0 is at md.save, which every rank must call; rank 1"):
        group.barrier() if group.rank else md.save(FOLDER / "alone.h5", nn.Linear(1, 1))
    with pytest.raises(ValueError, match="ranks 0 and 1 differ in .*weight"):
        replicate(nn.Linear(2, 3 + group.rank), group)
    with pytest.raises(RuntimeError, match="barrier.*not allowed inside md.compile"):
        md.compile(group.barrier)()
    with pytest.raises(ValueError, match=f"at least {group.size} as classes"):
        costs.PartialFC(4, 1, costs.MarginCrossEntropy(), group)


def train_classifier(group, mode, reduction):
    md.seed(group.rank)
    model, cost = network(4), costs.CrossEntropy(reduction=reduction)
    model.unused = nn.Parameter(md.ones((2,)))
    replicate(model, group)
    optimizer = optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=0.01)

    @mode
    def step(x, y):
        optimizer.zero_grad()
        cost(model(x), y).backward()
        if reduction == "sum":
            sum_gradients(model.parameters(), group)
        else:
            average_gradients(model.parameters(), group, (y != -100).sum() if reduction == "mean" else len(x))
        optim.clip_grad_norm(model.parameters(), 0.5)
        optimizer.step()

    for seed, rows in enumerate(BATCHES):
        x, y = batch(seed, rows, 4)
        y[1:3] = -100
        step(md.tensor(x[group.share(rows)]), md.tensor(y[group.share(rows)]))
    assert getattr(step, "recordings", 3) == 3
    return list(model.parameters())


@check
def data_parallel_equals_one_process(group):
    for mode, reduction in zip((*MODES, *MODES), ("mean", "mean", "sum", "batchmean")):
        with on_the_cpu():
            expected = train_classifier(Group(), MODES[0], reduction)
        found = train_classifier(group, mode, reduction)
        same_on_all(group, found)
        for actual, wanted in zip(found, expected, strict=True):
            close(actual, wanted)


@check
def missing_and_sparse_gradients_are_combined(group):
    def gradients_of(table, extra, indices):
        table.zero_grad()
        extra.grad = None
        if len(indices):
            (table(indices).sum() + extra.sum()).backward()
        average_gradients([table.weight, extra], group)
        optimizer.step()
        return extra.grad

    for mode in MODES:
        table, extra = nn.Embedding(6, 2, sparse=True), nn.Parameter(md.zeros((2, 3), "float64").T)
        replicate(table, group)
        optimizer, before = optim.SGD(table.parameters(), lr=1.0, weight_decay=0.5), table.weight.numpy()
        found = mode(gradients_of)(table, extra, md.tensor([[], [1, 1, 4], [4, 0]][group.rank], "int64"))
        close(found, np.full((3, 2), 1 - 1 / group.size))
        uses = np.bincount([1, 1, 4, 4, 0][: 2 * group.size - 1], minlength=6)[:, None]
        close(table.weight, np.where(uses, 0.5 * before - uses / group.size, before))


@check
def buckets_travel_during_the_backward_pass(group):
    md.seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    x = normal(0, group.size, 3, 16)
    expected = md.grad(model(md.tensor(x)).sum() / group.size, list(model.parameters()))

    @md.compile
    def step(x):
        model.zero_grad()
        model(x).sum().backward()
        average_gradients(model.parameters(), group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradients, "_FIRST_BUCKET_BYTES", 1024)
        patch.setattr(gradients, "_BUCKET_BYTES", 1024)
        step(md.tensor(x[group.rank]))
    for parameter, wanted in zip(model.parameters(), expected, strict=True):
        close(parameter.grad, wanted)
    lines = step.explain().splitlines()
    sums, products = ([at for at, line in enumerate(lines) if word in line] for word in ("collective", "matmul"))
    assert len(sums) == 4 and sums[1] < products[-1]


@check
def dropout_differs_by_rank_even_after_a_load(group):
    md.seed(0)
    alone = nn.Dropout(0.5)(md.ones((64,))).numpy().tobytes()
    md.seed(0)
    dropout = nn.Dropout(0.5)
    replicate(dropout, group)
    replicate(dropout, group)
    md.save(FOLDER / "random.h5", dropout, state={"random": md.random_state})
    masks = group.gather_objects(dropout(md.ones((64,))).numpy().tobytes())
    assert len(set(masks)) == group.size and masks[0] == alone
    md.load(FOLDER / "random.h5", dropout, state={"random": md.random_state})
    assert dropout(md.ones((64,))).numpy().tobytes() == masks[group.rank]


@check
def class_parallel_margin_equals_one_process(group):
    def outcome(cost, cosines, labels, factors):
        loss, softmax = cost(cosines, labels, return_softmax=True)
        return loss, softmax, md.grad((loss * factors).sum(), cosines)

    cosines, labels = np.tanh(normal(0, 5, 9)), np.array([0, 8, -100, 3, 4])
    for reduction, factors in (("mean", np.float32(2)), ("none", normal(1, 5))):
        with on_the_cpu():
            whole = costs.MarginCrossEntropy(reduction=reduction)
            expected = outcome(whole, md.tensor(cosines, requires_grad=True), md.tensor(labels), md.tensor(factors))
        for mode in MODES:
            function, cost = mode(outcome), costs.MarginCrossEntropy(group=group, reduction=reduction)
            # With three ranks, the first keeps its width while the others' change.
            for bounds in {2: ([0, 1, 9], [0, 9, 9]), 3: ([0, 1, 4, 9], [0, 1, 1, 9])}[group.size]:
                own = slice(*bounds[group.rank : group.rank + 2])
                part = md.tensor(cosines[:, own], requires_grad=True)
                loss, *slices = function(cost, part, md.tensor(labels), md.tensor(factors))
                close(loss, expected[0])
                for actual, wanted in zip(slices, expected[1:], strict=True):
                    close(np.concatenate(group.gather_objects(actual.numpy()), 1), wanted)
                if mode is md.compile:
                    sent = [
                        line.split(": ")[1].split("  ")[0]
                        for line in function.explain().splitlines()
                        if "collective" in line
                    ]
                    assert sent == ["(5,)", "(10,)"]
    with pytest.raises(ValueError, match=f"label 99, but with {2 * group.size} classes"):
        cost(md.zeros((1, 2)), md.tensor([99])).numpy()


class TrustRatio(optim.Optimizer):
    def norms(weight, grad):
        return weight, grad

    def rule(weight, grad, *, lr, norms):
        return weight - lr * grad * norms[0] / (norms[1] + 1e-3)


class Recogniser:
    """A network and a sharded head, with all that goes into a checkpoint."""

    def __init__(self, group, mode=MODES[0], reduction="mean", kind=optim.Adam, sample_rate=1.0):
        md.seed(group.rank)
        margin = costs.MarginCrossEntropy(margin2=0.3, scale=8, reduction=reduction)
        self.group, self.model = group, network(WIDTH)
        self.head = costs.PartialFC(WIDTH, CLASSES, margin, group, sample_rate)
        self.both = nn.Sequential(self.model, self.head)
        replicate(self.both, group)
        self.optimizer, self.ema = kind(self.both.parameters(), lr=0.01), optim.EMA(self.both, 0.5)
        self.step = mode(self._step)

    def _step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.head(self.model(x), y)
        (loss if loss.ndim == 0 else (loss * x[:, 0]).sum()).backward()
        if self.head.reduction in ("sum", "none"):
            sum_gradients(self.both.parameters(), self.group)
        else:
            weight = (y != -100).sum() if self.head.reduction == "mean" else len(x)
            average_gradients(self.both.parameters(), self.group, weight)
        norm = optim.clip_grad_norm(self.both.parameters(), 5.0)
        self.optimizer.step()
        self.ema.update()
        return loss if loss.ndim == 0 else self.group.all_gather(loss), norm

    def train(self, seeds):
        results = []
        for seed in seeds:
            x, y = batch(seed, rows := BATCHES[seed % len(BATCHES)])
            y[2:3] = -100
            results += self.step(md.tensor(x[self.group.share(rows)]), md.tensor(y[self.group.share(rows)]))
        return results

    def weights(self):
        return [*self.model.parameters(), self.group.all_gather(self.head.weight.detach())]

    def file(self, action, path):
        action(path, self.model, self.optimizer, {"head": self.head, "ema": self.ema})


@check
def partial_fc_equals_one_process(group):
    cases = [("mean", optim.Adam), ("mean", optim.Adam), ("none", TrustRatio), ("batchmean", TrustRatio)]
    for mode, (reduction, kind) in zip(MODES * 3, [*cases, ("sum", optim.Adam)]):
        with on_the_cpu():
            alone = Recogniser(Group(), MODES[0], reduction, kind)
            expected = [*alone.train(range(5)), *alone.weights()]
        shared = Recogniser(group, mode, reduction, kind)
        assert shared.head.weight.shape == (len(range(CLASSES)[group.share(CLASSES)]), WIDTH)
        for actual, wanted in zip([*shared.train(range(5)), *shared.weights()], expected, strict=True):
            close(actual, wanted, 2e-4)
        same_on_all(group, shared.model.parameters())


@check
def sampled_partial_fc_is_the_cost_of_the_sampled_classes(group):
    def step(head, x, y):
        optimizer.zero_grad()
        loss = head(x, y)
        loss.backward()
        optimizer.step()
        return loss

    for mode in MODES:
        md.seed(0)
        margin = costs.MarginCrossEntropy(scale=4)
        head = costs.PartialFC(5, 100, margin, group, sample_rate=0.2)
        optimizer, function = optim.SGD(head.parameters(), lr=1.0), mode(step)
        for seed in range(2):
            (x, y), own = batch(seed, 8, 100), group.share(8)
            before = group.all_gather(head.weight.detach()).numpy()
            embeddings = md.tensor(x[own], requires_grad=True)
            loss = function(head, embeddings, md.tensor(y[own]))
            change = before - group.all_gather(head.weight.detach()).numpy()
            assert change[group.share(100)].any(1).sum() == max(-(-len(head.weight) // 5), 8)
            rows = np.flatnonzero(change.any(1))
            assert set(y) <= set(rows)
            with on_the_cpu():
                whole, centres = (md.tensor(one, requires_grad=True) for one in (x, before[rows]))
                wanted = margin(md.functional.cosine_linear(whole, centres), md.tensor(np.searchsorted(rows, y)))
                wanted.backward()
            close(loss, wanted)
            close(change[rows], centres.grad)
            close(embeddings.grad, whole.grad.numpy()[own] * 8 / len(x[own]))


@check
def an_overflow_on_one_rank_skips_the_step_on_all(group):
    def step(parts, scaler, x, y, spoilers):
        parts.optimizer.zero_grad()
        loss = parts.head(parts.model(x), y)
        loss = loss + spoilers[0] * parts.head.weight.sum() + spoilers[1] * parts.model[0].bias.sum()
        scaler.scale(loss).backward()
        average_gradients(parts.both.parameters(), group)
        scaler.step(parts.optimizer)
        scaler.update()

    for mode in MODES:
        parts, scaler, function = Recogniser(group), optim.LossScaler(4.0), mode(step)
        x, y = map(md.tensor, batch(group.rank, 3))
        before = [one.numpy() for one in parts.weights()]
        for spoilers in ([np.inf, 0], [0, np.inf], [0.0, 0.0]):
            assert all(np.array_equal(now, old) for now, old in zip(parts.weights(), before))
            function(parts, scaler, x, y, md.tensor(spoilers if group.rank == 1 else [0.0, 0.0]))
        assert not any(np.array_equal(now, old) for now, old in zip(parts.weights(), before))
        assert (scaler.skipped_steps, scaler.get_scale()) == (2, 1.0)


@check
def a_bad_label_on_one_rank_stops_the_step_on_all(group):
    md.seed(0)
    model, cost = network(4), costs.CrossEntropy()
    optimizer, before = optim.SGD(model.parameters(), lr=1.0), copy.deepcopy(list(model.parameters()))

    @md.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = cost(model(x), y)
        loss.backward()
        average_gradients(model.parameters(), group)
        optimizer.step()
        return loss

    with pytest.raises(ValueError, match="label 7" if group.rank == 1 else "Another rank found a label"):
        step(md.ones((2, 5)), md.tensor([0, 7 if group.rank == 1 else 1])).item()
    assert all(np.array_equal(now, old) for now, old in zip(model.parameters(), before))
    step(md.ones((2, 5)), md.tensor([0, 1])).item()
    assert not any(np.array_equal(now, old) for now, old in zip(model.parameters(), before))


@check
def checkpoints_resume_on_another_number_of_ranks(group):
    parts = Recogniser(group, md.compile)
    parts.file(md.load, CHECKPOINT)
    parts.train([10 * group.size])
    parts.file(md.save, FOLDER / "resumed.h5")
    assert md.load(FOLDER / "resumed.h5").keys() == parts.model.state_dict().keys()  # It is there on return.

    twin = copy.deepcopy(parts.head)
    twin.reset_parameters()
    md.save(FOLDER / "head.safetensors", parts.head)
    md.load(FOLDER / "head.safetensors", twin)
    close(twin.weight, parts.head.weight, 0)
    for state in (md.load(FOLDER / "head.safetensors"), parts.head.state_dict()):  # All rows, and this rank's.
        twin.reset_parameters()
        twin.load_state_dict(state)
        close(twin.weight, parts.head.weight, 0)
    other = costs.PartialFC(WIDTH, CLASSES + 1, parts.head.margin, group)
    with pytest.raises(ValueError, match=rf"\({CLASSES}, {WIDTH}\)"):
        md.load(FOLDER / "head.safetensors", other)
    with pytest.raises(ValueError, match="Use as many classes"):
        md.load(FOLDER / "resumed.h5", state={"head": other})


@check
def one_rank_writes_each_file(group):
    md.save(FOLDER / "one.h5", {"rank": np.array(group.rank)})
    md.save(FOLDER / f"own{group.rank}.h5", {"rank": np.array(group.rank)})
    assert md.load(FOLDER / "one.h5")["rank"] == 0 and md.load(FOLDER / f"own{group.rank}.h5")["rank"] == group.rank
    with pytest.raises(IsADirectoryError):
        md.save(FOLDER, {"rank": np.array(0)})


def fit_recogniser(group, **options):
    md.seed(0)
    model = network(WIDTH)
    head = costs.PartialFC(WIDTH, CLASSES, costs.MarginCrossEntropy(margin2=0.3, scale=8), group)
    optimizer = optim.SGD([*model.parameters(), *head.parameters()], lr=0.002, momentum=0.9)
    trainer = md.Trainer(model, head, optimizer, max_grad_norm=50.0, group=group, **options)
    history = trainer.fit(*batch(0, 17), epochs=2, batch_size=7, validation=batch(1, 5), progress=False)
    return [history["loss"], history["val_loss"], *model.parameters(), group.all_gather(head.weight.detach())]


@check
def partial_fc_trains_under_trainer(group):
    with on_the_cpu():
        expected = fit_recogniser(Group())
    for actual, wanted in zip(fit_recogniser(group), expected, strict=True):
        close(actual, wanted, 2e-4)


if __name__ == "__main__":
    FOLDER, CHECKPOINT = map(Path, sys.argv[1:3])
    GROUP = md.distributed.init()
    for name in sys.argv[3:] or CHECKS:
        CHECKS[name](GROUP)
        md.synchronize()
        GROUP.barrier()
        if GROUP.rank == 0:
            print(f"passed {name} on {GROUP.size} ranks", flush=True)
