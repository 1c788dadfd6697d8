"""What a PyTorch user might write either works, or raises an error that shows the way."""

import numpy as np
import pytest

import minidl as md
from minidl import costs, functional as F, modules as nn, optim

MISTAKES = [
    (lambda x: md.zeros(2, 3, 4), TypeError, "shape is one tuple"),
    (lambda x: md.randn(2, 3), TypeError, "shape is one tuple"),
    (lambda x: x.to("float16"), ValueError, "use astype"),
    (lambda x: nn.Linear(3, 2).to("float64"), ValueError, "use astype"),
    (lambda x: md.grad([x.sum()], [x]), TypeError, "one tensor as the output but got list"),
    (lambda x: md.grad(2 * x, x, md.ones_like(x)), TypeError, "grad_output="),
    (lambda x: nn.LeakyReLU(True), TypeError, "LeakyReLU.*negative_slope but got True"),
    (lambda x: nn.ELU(True), TypeError, "ELU.*alpha but got True"),
    (lambda x: nn.Dropout(None), TypeError, "Dropout.*p but got None"),
    (lambda x: nn.Penalty("l1", "0.1"), TypeError, "Penalty.*weight"),
    (lambda x: nn.Flatten(x), TypeError, "Flatten.*start_dim"),
    (lambda x: nn.Softmax(x), TypeError, "Softmax.*dim"),
    (lambda x: F.linear(x, x, np.ones(2)), TypeError, "Linear needs a tensor"),
    (lambda x: F.prelu(x, 0.2), TypeError, "PReLU needs a tensor"),
    (lambda x: F.embedding(md.tensor([0]), np.ones((2, 2))), TypeError, "Embedding needs a tensor"),
    (lambda x: nn.Embedding(3, 2)(md.tensor([3])).numpy(), IndexError, "Index 3 .* Embedding of 3 rows"),
    (lambda x: nn.init.zeros_(nn.Linear(3, 2, bias=False).bias), TypeError, "bias of a layer that has none"),
    (lambda x: nn.init.kaiming_normal_(nn.Linear(3, 2)), TypeError, "layer.weight, but got Linear"),
    (lambda x: nn.Conv2d(3, 4, 1)(md.ones((2, 5, 6, 6))), ValueError, "in_channels=5"),
    (lambda x: nn.Conv2d(3, 4, 1)(md.ones((2, 6, 6, 3))), ValueError, "permute"),
    (lambda x: nn.Conv2d(1, 4, 1)(md.ones((2, 6, 6))), ValueError, r"unsqueeze\(1\)"),
    (lambda x: optim.EMA(nn.Linear(3, 2), 2), ValueError, r"decay in \[0, 1\] but got 2"),
    (lambda x: costs.Hinge(np.inf), ValueError, r"margin in \(-inf, inf\)"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_a_mistake_is_named(device, mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(md.ones((2, 3), requires_grad=True))


def test_a_module_can_keep_its_gradients_as_zeros(device):
    layer = nn.Linear(2, 1)
    layer(md.ones((1, 2))).backward()
    layer.zero_grad(set_to_none=False)
    assert layer.weight.grad.tolist() == [[0, 0]]


def test_a_norm_shows_only_the_settings_that_it_was_given():
    assert repr(nn.InstanceNorm2d(4)) == "InstanceNorm2d(4)"
    assert repr(nn.BatchNorm2d(4, affine=False)) == "BatchNorm2d(4, affine=False)"
    assert repr(nn.BatchNorm2d(4, bias=False)) == "BatchNorm2d(4, bias=False)"


def test_a_loss_in_an_f_string_is_a_number(device):
    assert f"{md.tensor(0.5)}" == "0.5"
    assert f"{md.tensor([0.5])}".startswith("Tensor([0.5]")
    assert md.compile(lambda x: f"{x.sum()}")(md.ones((2,))).startswith("Tensor(")
