"""Batching sequences by their length."""

import numpy as np
import pytest

import minidl as md
from minidl import costs, data, modules as nn, optim

SEQUENCES = [np.full(length, number + 1) for number, length in enumerate(np.random.default_rng(0).integers(1, 30, 41))]


def test_every_epoch_has_each_sequence_once_in_the_same_few_shapes():
    batches = data.LengthBatches(SEQUENCES, np.arange(41), 8, with_lengths=True)
    first, second = list(batches), list(batches)
    assert len(first) == len(batches) == 5
    assert sorted(x.shape for (x, _), _ in first) == sorted(x.shape for (x, _), _ in second)
    assert {x.shape[1] for (x, _), _ in first} <= {8, 16, 24, 32}
    orders = [np.concatenate([y for _, y in epoch]).tolist() for epoch in (first, second)]
    assert orders[0] != orders[1] and sorted(orders[0]) == list(range(41))
    for (x, lengths), y in first:
        for row, length, number in zip(x, lengths, y):
            assert row[:length].tolist() == SEQUENCES[number].tolist() and not row[length:].any()


def test_sequences_of_targets_are_padded_with_the_ignored_label():
    ((x, y),) = data.LengthBatches([[5, 6, 7], [8]], [np.uint8([1, 2, 3]), np.uint8([4])], multiple=1, shuffle=False)
    assert (x.tolist(), y.tolist()) == ([[8, 0, 0], [5, 6, 7]], [[4, -100, -100], [1, 2, 3]])


def test_a_trainer_fits_them_and_predicts_in_the_given_order(device):
    class First(nn.Embedding):
        def forward(self, x):
            return super().forward(x[:, 0])

    model, labels = First(42, 2), np.arange(41) % 2
    trainer = md.Trainer(model, costs.CrossEntropy(), optim.Adam(model.parameters(), lr=0.5))
    trainer.fit(data.LengthBatches(SEQUENCES, labels, 8), epochs=6)
    assert trainer.predict(data.LengthBatches(SEQUENCES, batch_size=8)).argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "x is empty"),
        ([["some text"]], r"x\[0\] is .*some text"),
        ([[np.ones((2, 3)), np.ones((2, 4))]], "only along their first axis"),
        ([[[1], [2]], [0]], "2 sequences but y has 1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        data.LengthBatches(*arguments)
