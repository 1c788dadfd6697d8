"""Indexed data sets, dicts, samplers and weights under `Trainer`."""

import numpy as np
import pytest

import minidl as md
from minidl import costs, data, modules as nn, optim
from minidl.data import batches

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.normal(size=(24, 4)).astype("float32"), np.array([0] * 18 + [1] * 4 + [2] * 2)


class Samples:
    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return self.sample(row)


class Named(nn.Linear):
    def forward(self, left, right):
        return super().forward(md.concatenate([left, right], 1))


def trained(*arrays, kind=nn.Linear, cost=None, outputs=3, **options):
    md.seed(0)
    model = kind(4, outputs)
    trainer = md.Trainer(model, cost or costs.CrossEntropy(), optim.SGD(model.parameters(), lr=0.1))
    history = trainer.fit(*arrays, **{"epochs": 2, "batch_size": 100} | options)
    return np.append(model.weight.numpy(), history["loss"])


def test_every_form_of_the_data_trains_alike(device):
    halves = {"right": X[:, 2:], "left": X[:, :2]}
    for found in (
        trained(Samples(lambda row: (X[row], int(Y[row])))),
        trained(Samples(lambda row: X[row]), Y),
        trained(Samples(lambda row: {"label": Y[row], "image": X[row]})),
        trained([{"labels": Y, **halves}], kind=Named),
        trained(halves, Y, kind=Named),
    ):
        np.testing.assert_allclose(found, trained(X, Y), atol=1e-5)


@pytest.mark.parametrize(
    ("cost", "y"),
    [
        (lambda: costs.CrossEntropy([1, 2, 3]), np.where(np.arange(24) == 5, -100, Y)),
        (lambda: costs.CrossEntropy(reduction="sum"), Y),
        (costs.MSE, X[:, :3]),
    ],
)
def test_a_weight_counts_as_that_many_copies(device, cost, y):
    weights = np.arange(24) % 3
    copies = trained(X.repeat(weights, 0), y.repeat(weights, 0), cost=cost())
    np.testing.assert_allclose(trained(X, y, cost=cost(), sample_weight=weights), copies, rtol=1e-4, atol=1e-5)


def test_weights_that_cannot_act_are_refused():
    with pytest.raises(ValueError, match="none negative"):
        trained(X, Y, sample_weight=-np.ones(24))
    with pytest.raises(ValueError, match="a loss for each of the 24 rows"):
        trained(X, Y, sample_weight=np.ones(24), cost=lambda prediction, y: prediction.sum())


@pytest.mark.parametrize("source", ["device", "streamed", "indexed"])
def test_samplers_choose_the_batches(device, source, monkeypatch, tmp_path):
    def seen(sampler):
        class Labels:
            reset = compute = lambda self: 0

            def update(self, prediction, target):
                found.append(target.tolist())

        found, model = [], nn.Linear(4, 3)
        trainer = md.Trainer(model, costs.CrossEntropy(), optim.SGD(model.parameters(), lr=0.1), metrics=[Labels()])
        trainer.fit(*arrays, batch_size=6, epochs=2, sampler=sampler)
        return np.array(found)

    monkeypatch.setattr(batches, "_WINDOW_BYTES", 300)
    np.save(tmp_path / "x.npy", X)
    arrays = {
        "device": (X, Y),
        "streamed": (np.load(tmp_path / "x.npy", mmap_mode="r"), Y),
        "indexed": (Samples(lambda row: (X[row], Y[row])),),
    }[source]
    assert np.bincount(seen(data.ClassBalanced()).reshape(-1)).tolist() == [16, 16, 16]
    assert all(sorted(np.bincount(batch, minlength=3)) == [0, 3, 3] for batch in seen(data.PK(3)))
    with pytest.raises(ValueError, match="batch_size of k times"):
        seen(data.PK(4))


def test_mixed_images_get_mixed_losses(device):
    class Shown(nn.Module):
        def __init__(self):
            self.scale = nn.Parameter(md.ones(()))

        def forward(self, x):
            return x.mean((1, 2, 3)) * self.scale

    # Each image is filled with its target t. For a mixture m = s·a + (1 - s)·b the loss t·m then has the mean of m².
    model, targets, squares = Shown(), np.arange(16, dtype="float32"), lambda prediction, target: prediction**2
    optimizer = optim.SGD(model.parameters(), lr=0)
    trainer = md.Trainer(model, lambda prediction, target: prediction * target, optimizer, metrics={"square": squares})
    history = trainer.fit(
        targets.reshape(-1, 1, 1, 1) * np.ones((1, 6, 6)), targets, augment=data.Augment(mixup=1, cutmix=1)
    )
    assert history["loss"] == pytest.approx(history["square"]) and history["loss"][0] < np.mean(targets**2) - 1
