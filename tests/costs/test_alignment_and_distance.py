"""CTC, and the costs of distances between embeddings."""

import numpy as np
import pytest
import torch
from compiler.twice import as_eager
from oracle import check, normal

import minidl as md
from minidl import costs, functional as F

LABELS = np.array([[1, 2, 2, 3], [3, 3, 0, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
FRAMES, COUNTS = np.array([7, 3, 5, 4]), np.array([4, 2, 0, 3])  # The last is too short to be aligned.


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("labels", [LABELS, LABELS[LABELS > 0]], ids=["padded", "joined"])
def test_ctc_matches_pytorch(device, reduction, labels):
    check(
        lambda x, *rest: costs.CTC(0, reduction, True)(F.log_softmax(x, 2), *rest),
        lambda x, *rest: torch.nn.CTCLoss(0, reduction, True)(x.log_softmax(2), *rest),
        *(normal(7, 4, 5), labels, FRAMES, COUNTS),
    )


def test_ctc_compiles_once_for_all_lengths_into_work_that_does_not_grow_with_time(device):
    def gradient(x, labels, frames, counts):
        x = x.detach().requires_grad_()
        return md.grad(costs.CTC(zero_infinity=True)(F.log_softmax(x, 2), labels, frames, counts), x)

    def scenario(compile):
        step = compile(gradient)
        for less in range(3):
            yield step(md.randn((7, 4, 5)), *map(md.tensor, (LABELS, FRAMES - less, COUNTS)))

    def lines(steps):
        step = md.compile(gradient)
        step(md.randn((steps, 4, 5)), *map(md.tensor, (LABELS, FRAMES, COUNTS)))
        return len(step.explain().splitlines())

    assert as_eager(scenario) == 1
    assert lines(40) <= lines(8) + 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((LABELS * 2, FRAMES, COUNTS), "labels in"),
        ((LABELS, FRAMES + 1, COUNTS), "7 steps"),
        ((LABELS, FRAMES, COUNTS + 1), "cannot hold"),
        ((LABELS, FRAMES[:2], COUNTS), "N of each length"),
    ],
)
def test_ctc_names_bad_input(device, given, message):
    with pytest.raises(ValueError, match=message):
        costs.CTC()(md.zeros((7, 4, 5)), *given).item()


def test_contrastive_is_a_hinge_on_the_distance(device):
    check(
        costs.Contrastive(3.0),
        lambda a, b, same: torch.nn.HingeEmbeddingLoss(3.0)((a - b).norm(dim=1), 2 * same - 1),
        *(normal(6, 4), normal(6, 4, seed=1), np.array([1, 0, 0, 1, 0, 0])),
    )


def test_bce_of_probabilities_has_pytorchs_slope_at_0_and_1_and_refuses_logits(device):
    y = [0, 0, 1, 1]
    for p in ([0, 1, 0, 1], [0.2, 0.9, 1e-3, 0.5]):
        check(
            lambda p: costs.ProbabilityBCE()(p, md.tensor(y)),
            lambda p: torch.nn.BCELoss()(p, torch.tensor(y).double()),
            np.array(p, float),
        )
    with pytest.raises(ValueError, match="For logits, use BCE"):
        costs.ProbabilityBCE()(md.tensor([1.5]), md.tensor([1.0])).item()
